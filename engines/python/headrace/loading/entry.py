"""Finds the user's Python code in a model directory."""

from dataclasses import dataclass
from pathlib import Path

from headrace.contracts.settings import Settings

_KEY = "option.entryPoint"
_BUILT_IN = (
    "huggingface",
    "deepspeed",
    "fastertransformer",
    "transformers-neuronx",
    "transformers_neuronx",
    "tensorrt_llm",
    "tensorrt_llm_python",
    "sentence_transformer",
    "lmi_vllm.vllm_async_service",
    "lmi_trtllm.trtllm_async_service",
)


@dataclass(frozen=True, slots=True)
class Entry:
    target: Path | str  # A file, or a module's name.
    may_handle: bool  # False if the settings name a built-in handler, so that only its formatters count.


def find_entry(model_dir: Path | None, settings: Settings) -> Entry | None:
    """None if Headrace's own services are all that runs."""
    named: str | None = settings[_KEY]
    default = model_dir / "model.py" if model_dir and (model_dir / "model.py").is_file() else None
    if not named or named == "DEFAULT":
        return Entry(default, may_handle=True) if default else None
    if named.startswith("djl_python."):
        if named.removeprefix("djl_python.") not in _BUILT_IN:
            raise settings.error(_KEY, "Headrace has no such built-in handler; load the model in a model.py")
        return Entry(default, may_handle=False) if default and b"_formatter" in default.read_bytes() else None
    if not named.endswith(".py"):
        return Entry(named, may_handle=True)
    file = (model_dir or Path.cwd()) / named
    if not file.is_file():
        raise settings.error(_KEY, f"there is no {file}")
    return Entry(file, may_handle=True)
