"""Helps a handler that was written for the libraries in DJL's images, such as `transformers` 4."""

import logging
import traceback
from functools import wraps
from importlib import metadata, util
from pathlib import Path
from typing import Any

from djl_python.hosting.modules import code_in
from headrace.contracts.extras import missing_extra, needs

_REMOVED_ERRORS = (AttributeError, ImportError, KeyError, TypeError)  # What using a removed name raises.
_BITS_KEYWORDS = ("load_in_8bit", "load_in_4bit", "bnb_4bit_", "llm_int8_")


def restore_removed_methods(model_dir: Path | None) -> None:
    """Importing `transformers` takes seconds, so it looks for their names in the model's code first."""
    code = code_in(model_dir)
    if b"init_inference" in code and b"pipeline" in code and util.find_spec("deepspeed"):
        _let_deepspeed_pass_for_its_model()
    if not _has_version_5():
        return
    if b"encode_plus" in code:
        _restore_encode_plus()
    if b"load_in_8bit" in code or b"load_in_4bit" in code:
        _restore_load_in_bits()


def _let_deepspeed_pass_for_its_model() -> None:
    """A pipeline now reads attributes, such as `device`, that only the model inside DeepSpeed's engine has."""
    from deepspeed import InferenceEngine

    own = InferenceEngine.__getattr__

    def own_or_models(self: Any, name: str) -> Any:
        try:
            return own(self, name)
        except AttributeError:
            return getattr(own(self, "module"), name)

    InferenceEngine.__getattr__ = own_or_models


def _restore_encode_plus() -> None:
    from transformers import PreTrainedTokenizerBase

    def encode_plus(self: Any, text: Any, text_pair: Any = None, **options: Any) -> Any:
        return self(text, text_pair, **options)

    def batch_encode_plus(self: Any, batch_text_or_text_pairs: Any, **options: Any) -> Any:
        batch = list(batch_text_or_text_pairs)
        has_pairs = batch and not isinstance(batch[0], str) and not options.get("is_split_into_words")
        return self(*map(list, zip(*batch, strict=True)), **options) if has_pairs else self(batch, **options)

    for method in (encode_plus, batch_encode_plus):
        if not hasattr(PreTrainedTokenizerBase, method.__name__):
            setattr(PreTrainedTokenizerBase, method.__name__, method)


def _restore_load_in_bits() -> None:
    from transformers import BitsAndBytesConfig, PreTrainedModel

    original = PreTrainedModel.from_pretrained.__func__

    @wraps(original)
    def from_pretrained(cls: Any, *arguments: Any, **options: Any) -> Any:
        bits = {name: options.pop(name) for name in list(options) if name.startswith(_BITS_KEYWORDS)}
        if (bits.get("load_in_8bit") or bits.get("load_in_4bit")) and not options.get("quantization_config"):
            if util.find_spec("bitsandbytes"):
                options["quantization_config"] = BitsAndBytesConfig(**bits)
            else:
                logging.warning("The weights load as stored. To quantize them, add to requirements.txt: bitsandbytes")
        return original(cls, *arguments, **options)

    PreTrainedModel.from_pretrained = classmethod(from_pretrained)


def advice_for(error: BaseException) -> str:
    """A sentence that says what mends the error, or nothing."""
    if extra := missing_extra(error):
        return f"The handler {needs(extra)}"
    if isinstance(error, ImportError) and (error.name or "").partition(".")[0] == "djl_python":
        return "Headrace has none of DJL's internals. Remove that import: docs/handlers.md lists what there is."
    if isinstance(error, ModuleNotFoundError) and error.name and "." not in error.name:
        return f"Add the package that has `{error.name}` to the model's requirements.txt."
    if isinstance(error, _REMOVED_ERRORS) and _is_from_transformers(error) and _has_version_5():
        return "If the handler was written for transformers 4, add this line to its requirements.txt: transformers<5"
    return ""


def _is_from_transformers(error: BaseException) -> bool:
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
    modules += [type(getattr(error, "obj", None)).__module__, getattr(error, "name", None) or ""]
    return any(module.partition(".")[0] == "transformers" for module in modules)


def _has_version_5() -> bool:
    return any(not own.version.startswith("4.") for own in [*metadata.distributions(name="transformers")][:1])
