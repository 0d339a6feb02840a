"""Embeds texts as sentence-transformers does, from the files that it saves beside the weights."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers import AutoTokenizer

from headrace.backends.weights import read_config
from headrace.contracts.errors import ConfigError, InvalidRequestError
from headrace.contracts.plan import Share
from headrace.contracts.settings import Settings
from headrace.dialects.call import Call
from headrace.dialects.lmi_older import asks_for_rolling_batch
from headrace.dialects.openai_embeddings import Embeddings, unit_length
from headrace.dialects.parsing import quote
from headrace.tasks.batching import MAX_ROWS, Work, read_inputs
from headrace.tasks.encoders import load_encoder

_Step = Callable[[Tensor], Tensor]

# Each takes one text's [tokens, size], in the order in which sentence-transformers joins several.
_POOLINGS: dict[str, _Step] = {
    "cls": lambda states: states[0],
    "max": lambda states: states.amax(0),
    "mean": lambda states: states.mean(0),
    "mean_sqrt_len_tokens": lambda states: states.sum(0) / len(states) ** 0.5,
    "weightedmean": lambda states: states.flip(0).cumsum(0).sum(0) / (len(states) * (len(states) + 1) / 2),
    "lasttoken": lambda states: states[-1],
}
_MAX_TOKEN_CHARACTERS = 100  # Spares tokenising megabytes that would be cut off.


class Embedding:
    def __init__(self, weights_dir: str, settings: Settings, share: Share) -> None:
        folder = Path(weights_dir)
        self.tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=settings["option.trust_remote_code"])
        self.model, self._encode = load_encoder(folder, settings, share)
        own, prompts = _read(folder / "sentence_bert_config.json"), _read(folder / "config_sentence_transformers.json")
        limits = (self.tokenizer.model_max_length, read_config(folder).get("max_position_embeddings") or 512)
        self._max_length: int = settings["option.max_model_len"] or own.get("max_seq_length") or min(limits)
        self._lowers_case = own.get("do_lower_case", False)
        self._prefix = (prompts.get("prompts") or {}).get(prompts.get("default_prompt_name"), "")
        poolings, self._steps = _read_modules(folder)
        self._poolings = [settings["pooling"]] if settings["pooling"] else poolings
        self._normalizes: bool = settings["normalize"]
        # vLLM's embeddings are always a list of vectors.
        is_vllm = asks_for_rolling_batch(settings) or settings["option.async_mode"]
        self._always_lists = is_vllm or "vllm" in (settings["option.entryPoint"] or "")

    def read(self, call: Call) -> Work:
        inputs, parameters = (None, {}) if call.route == "/v1/embeddings" else read_inputs(call)
        if inputs is None or (isinstance(inputs, dict) and "input" in inputs):
            request = Embeddings(call)
            if not all(request.inputs):
                raise InvalidRequestError("`input` is empty, or has an empty part.", "input")
            rows = [self._tokenise(each, "input") for each in request.inputs]
            count = sum(map(len, rows))
            return Work(rows, lambda got: request.answer(self._scaled(got, self._normalizes), count), num_tokens=count)
        is_list = isinstance(inputs, list) and not call.header("content-type").lower().startswith("text/plain")
        rows = [self._tokenise(each, "inputs") for each in (inputs if isinstance(inputs, list) else [inputs])]

        def answer(vectors: list[Any]) -> Any:
            values = [each.tolist() for each in self._scaled(vectors, parameters.get("normalize", self._normalizes))]
            return values if is_list or self._always_lists else values[0]

        return Work(rows, answer, num_tokens=sum(map(len, rows)))

    @torch.inference_mode()
    def run(self, items: list[Any], parameters: dict[str, Any]) -> list[Any]:
        order = sorted(range(len(items)), key=lambda number: len(items[number]))  # Like lengths need little padding.
        vectors = {}
        for numbers in (order[first : first + MAX_ROWS] for first in range(0, len(order), MAX_ROWS)):
            rows = [torch.tensor(items[number]) for number in numbers]
            ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1)
            states = self._encode(ids.masked_fill(ids < 0, self.tokenizer.pad_token_id or 0), (ids >= 0).long())
            for number, row in zip(numbers, states, strict=True):
                vector = torch.cat([_POOLINGS[name](row[: len(items[number])]) for name in self._poolings])
                for step in self._steps:
                    vector = step(vector)
                vectors[number] = vector.numpy()
        return [vectors[number] for number in range(len(items))]

    def _tokenise(self, given: Any, field: str) -> list[int]:
        if isinstance(given, str):
            text = (self._prefix + given).strip()[: self._max_length * _MAX_TOKEN_CHARACTERS]
            given = self.tokenizer.encode(
                text.lower() if self._lowers_case else text, truncation=True, max_length=self._max_length
            )
        is_ids = isinstance(given, list) and all(
            type(each) is int and 0 <= each < len(self.tokenizer) for each in given
        )
        if not is_ids or not 0 < len(given) <= self._max_length:
            message = (
                f"`{field}` takes texts, or up to {self._max_length} of this model's token ids, not {quote(given)}."
            )
            raise InvalidRequestError(message, field)
        return list(given)

    @staticmethod
    def _scaled(vectors: list[Any], normalizes: bool) -> list[Any]:
        return [unit_length(each) for each in vectors] if normalizes else vectors


def _read_modules(folder: Path) -> tuple[list[str], list[_Step]]:
    """The poolings, and the layers after them. Whether to normalise is a setting."""
    poolings, steps = ["mean"], []
    for module in _read(folder / "modules.json"):
        kind, home = module["type"].rpartition(".")[2], folder / module["path"]
        if kind == "Pooling":
            poolings = _read_poolings(_read(home / "config.json"))
        elif kind == "Dense":
            steps.append(_read_dense(home))
        elif kind not in ("Transformer", "Normalize"):
            raise ConfigError(f"{folder / 'modules.json'}: the module {module['type']} is not supported")
    return poolings, steps


def _read_poolings(config: dict[str, Any]) -> list[str]:
    if named := config.get("pooling_mode"):
        return [named] if isinstance(named, str) else list(named)
    flags = {key.removesuffix("_tokens").removesuffix("_token") for key, is_on in config.items() if is_on}
    return [name for name in _POOLINGS if f"pooling_mode_{name.removesuffix('_tokens')}" in flags] or ["mean"]


def _read_dense(home: Path) -> _Step:
    safe = home / "model.safetensors"
    weights = load_file(safe) if safe.exists() else torch.load(home / "pytorch_model.bin", "cpu", weights_only=True)
    weights = {name: tensor.float().clone() for name, tensor in weights.items()}
    activation = getattr(torch.nn, _read(home / "config.json")["activation_function"].rpartition(".")[2])()
    return lambda vector: activation(weights["linear.weight"] @ vector + weights.get("linear.bias", 0))


def _read(file: Path) -> Any:
    return json.loads(file.read_bytes()) if file.exists() else {}
