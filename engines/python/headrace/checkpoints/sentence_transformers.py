"""Reads how sentence-transformers would embed or rerank with a model, from the files that it saves beside the weights.

A key that would change the result is either in the recipe, or stops the load.
"""

import json
from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from headrace.checkpoints.files import read_config
from headrace.contracts.errors import ConfigError

# In the order in which sentence-transformers concatenates several poolings.
POOLINGS = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")
TOKEN_STATES, VECTOR = "token_embeddings", "sentence_embedding"  # The library's names for modules' inputs and outputs.

_MODULE_KINDS = ("Pooling", "Dense", "Normalize")
_MODEL_FILE = "config_sentence_transformers.json"
_FAMILIES = ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
_TOKENIZER_KEYS = ("model_max_length", "truncation_side", "padding_side", "add_bos_token", "add_eos_token")
_WITHOUT_EFFECT = ("trust_remote_code", "use_cache", "attn_implementation", "add_pooling_layer")
# These apply only to `encode_query` and `encode_document`, or only to speed.
_NOT_FOR_ENCODE = ("query_length", "document_length", "query_expansion", "unpad_inputs")
# By `transformer_task`: the model's output that the library takes, and its name for that.
_OUTPUTS = {
    "feature-extraction": ("last_hidden_state", TOKEN_STATES),
    "sequence-classification": ("logits", "scores"),
    "text-generation": ("logits", "causal_logits"),
}
_PLAIN_PROCESSING = {"padding": (True, "longest"), "truncation": (True, "longest_first"), "return_tensors": ("pt",)}


@dataclass(frozen=True, slots=True)
class Module:
    """A module that runs after the transformer."""

    kind: str
    folder: Path
    config: Mapping[str, Any]


@dataclass(slots=True)
class Recipe:
    transformer_dir: Path
    modules: list[Module]
    prompt: str = ""  # The default one.
    prompts: dict[str, str] = field(default_factory=dict)  # By name.
    num_dimensions: int | None = None
    max_tokens: int | None = None
    lowers_case: bool = False
    adds_special_tokens: bool = True
    tokenizer_options: dict[str, Any] = field(default_factory=dict)
    uses_chat_template: bool | None = None  # None: use the template if the tokenizer has one.
    message_format: str = "auto"  # Or "flat", for a string as a message's content, or "structured", for parts.
    template_variables: dict[str, Any] = field(default_factory=dict)
    keeps_template_end: bool = True  # When a text is truncated.


def read_recipe(folder: Path) -> Recipe:
    if not (folder / "modules.json").exists():
        is_causal = _is_language_model(folder) and read_config(folder).get("is_causal", True)
        return Recipe(folder, [Module("Pooling", folder, {"pooling_mode": ["lasttoken" if is_causal else "mean"]})])
    return _read_files(folder, "SentenceTransformer", "feature-extraction", _MODULE_KINDS)


def read_classifier_recipe(folder: Path) -> Recipe:
    """A language model's one module is a LogitScore, which names the tokens for yes and no if the files do."""
    scores_tokens = _is_language_model(folder)
    if not ((folder / "modules.json").exists() and is_cross_encoder(folder)):
        return Recipe(folder, [Module("LogitScore", folder, {})] * scores_tokens)
    task, kinds = ("text-generation", ("LogitScore",)) if scores_tokens else ("sequence-classification", ())
    return _read_files(folder, "CrossEncoder", task, kinds)


def is_cross_encoder(folder: Path) -> bool:
    return read_config(folder, _MODEL_FILE).get("model_type") == "CrossEncoder"


def _is_language_model(folder: Path) -> bool:
    return str((read_config(folder).get("architectures") or [""])[0]).endswith("ForCausalLM")


def _read_files(folder: Path, model_type: str, task: str, module_kinds: Container[str]) -> Recipe:
    (first, transformer_dir), *others = _listed_modules(folder)
    if unknown := [first] if first != "Transformer" else [kind for kind, _ in others if kind not in module_kinds]:
        raise _unsupported(folder / "modules.json", f"the module {unknown[0]}")
    recipe = Recipe(transformer_dir, [_read_module(kind, home) for kind, home in others])
    _read_model_config(recipe, folder / _MODEL_FILE, model_type)
    files = (transformer_dir / f"sentence_{family}_config.json" for family in _FAMILIES)
    file = next(filter(Path.exists, files), transformer_dir / "sentence_bert_config.json")
    _read_transformer_config(recipe, file, task)
    return recipe


def _listed_modules(folder: Path) -> list[tuple[str, Path]]:
    """A custom module class keeps its full name, so that it cannot match a supported kind."""
    file = folder / "modules.json"
    try:
        listed = [(str(module["type"]), folder / module["path"]) for module in json.loads(file.read_bytes())]
    except (ValueError, TypeError, KeyError) as error:
        raise ConfigError(f"{file}: expected a list of modules, each with a type and a path") from error
    short = [
        (name.rpartition(".")[2] if name.startswith("sentence_transformers.") else name, at) for name, at in listed
    ]
    return [(kind, home) for kind, home in short if kind != "Dropout"] or [("(none)", folder)]


def _read_module(kind: str, home: Path) -> Module:
    config, file = read_config(home), home / "config.json"
    for key in ("module_input_name", "module_output_name"):
        _expect(file, key, config.get(key), (None, TOKEN_STATES, VECTOR, "causal_logits"))
    if not str(activation := config.setdefault("activation_function", "torch.nn.Tanh")).startswith("torch.nn."):
        raise _unsupported(file, f"activation_function={activation}")
    if kind == "Pooling":
        flags = {key.removesuffix("_tokens").removesuffix("_token") for key, is_on in config.items() if is_on}
        flagged = [name for name in POOLINGS if f"pooling_mode_{name.removesuffix('_tokens')}" in flags]
        named = config.get("pooling_mode") or flagged or "mean"
        config["pooling_mode"] = [named] if isinstance(named, str) else named
        for name in config["pooling_mode"]:
            _expect(file, "pooling_mode", name, POOLINGS)
    return Module(kind, home, config)


def _read_model_config(recipe: Recipe, file: Path, model_type: str) -> None:
    config = read_config(file.parent, file.name)
    _expect(file, "model_type", config.get("model_type"), (None, model_type))
    prompts, name = config.get("prompts") or {}, config.get("default_prompt_name")
    _expect(file, "default_prompt_name", name, (None, "query", "document", *prompts))
    recipe.prompt, recipe.num_dimensions = prompts.get(name) or "", config.get("truncate_dim")
    recipe.prompts = {name: prompt or "" for name, prompt in prompts.items()}


def _read_transformer_config(recipe: Recipe, file: Path, task: str) -> None:
    config = {key: value for key, value in read_config(file.parent, file.name).items() if value not in (None, {})}
    recipe.lowers_case = config.pop("do_lower_case", False)
    _expect(file, "transformer_task", config.pop("transformer_task", None), (None, task))
    _expect(file, "module_output_name", config.pop("module_output_name", None), (None, _OUTPUTS[task][1]))
    method = {"method": "forward", "method_output_name": _OUTPUTS[task][0]}
    _read_modalities(recipe, file, config.pop("modality_config", {"text": method}), method)
    for name in ("tokenizer_args", "processor_kwargs", "model_args", "model_kwargs", "config_args", "config_kwargs"):
        for key, value in config.pop(name, {}).items():
            if name.startswith(("tokenizer", "processor")) and key in _TOKENIZER_KEYS:
                recipe.tokenizer_options[key] = value
            elif key not in _WITHOUT_EFFECT:
                raise _unsupported(file, f"{name}.{key}")
    recipe.max_tokens = recipe.tokenizer_options.get("model_max_length", config.get("max_seq_length"))
    _read_processing(recipe, file, config.pop("processing_kwargs", {}))
    if unknown := config.keys() - {"max_seq_length", *_NOT_FOR_ENCODE}:
        raise _unsupported(file, min(unknown))


def _read_modalities(
    recipe: Recipe, file: Path, modalities: Mapping[str, Mapping[str, Any]], method: Mapping[str, str]
) -> None:
    recipe.uses_chat_template = "message" in modalities
    name = "message" if recipe.uses_chat_template else "text"
    for key, plain in method.items():
        _expect(file, f"modality_config.{name}.{key}", modalities.get(name, {}).get(key), (plain, [plain]))
    recipe.message_format = modalities[name].get("format", "auto")


def _read_processing(recipe: Recipe, file: Path, processing: Mapping[str, Mapping[str, Any]]) -> None:
    sections = ("text", "common", "chat_template") if recipe.uses_chat_template else ("text", "common")
    for section, key, value in ((name, *pair) for name in sections for pair in processing.get(name, {}).items()):
        if key == "max_length":
            recipe.max_tokens = value
        elif key == "add_special_tokens" and not recipe.uses_chat_template:
            recipe.adds_special_tokens = value
        elif key == "restore_suffix":
            recipe.keeps_template_end = value
        elif section == "chat_template" and key not in (*_PLAIN_PROCESSING, "chat_template", "tokenize"):
            recipe.template_variables[key] = value
        elif key != "padding_side":
            _expect(file, f"processing_kwargs.{section}.{key}", value, _PLAIN_PROCESSING.get(key, ()))


def _expect(file: Path, key: str, value: object, supported: Container[object]) -> None:
    if value not in supported:
        raise _unsupported(file, f"{key}={value}")


def _unsupported(file: Path, what: str) -> ConfigError:
    return ConfigError(f"{file}: {what} is not supported, and without it the results would be wrong")
