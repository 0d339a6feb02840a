"""Finds a model's weights, in a folder or on the Hub."""

from pathlib import Path

from headrace.checkpoints.files import (
    FILE_KEY,
    MERGED,
    MERGED_FROM,
    MODEL_KEY,
    NOT_A_MODEL,
    adapter_digest,
    find_onnx,
    has_pytorch_weights,
    is_adapter,
    only_file,
)
from headrace.contracts.errors import ConfigError, NoModelError
from headrace.contracts.settings import Settings
from headrace.sources.hub import download


def find_weights(model_dir: Path | None, settings: Settings) -> Path:
    """A folder, or a GGUF file. `model_dir` is None for a model that was named by its Hub id or its file alone."""
    model_id = (settings[MODEL_KEY] or "").removeprefix("hf:")
    path = (model_dir or Path.cwd()) / Path(model_id).expanduser()
    if not path.exists():
        path = download(model_id, settings)
    if path.is_file():
        if path.suffix.lower() != ".gguf":
            raise settings.error(MODEL_KEY, "that is a file; name the model's directory, or a .gguf file")
        return path
    if is_adapter(path):
        if not (record := path / MERGED / MERGED_FROM).is_file():
            ways = (
                "name its base model and list it in option.lora_adapters, or run headrace download-weights --merge-lora"
            )
            raise ConfigError(f"{model_id or path}: this is an adapter, not a whole model: {ways}")
        if record.read_text() != adapter_digest(path):
            raise ConfigError(f"{path}: the adapter has changed; run headrace download-weights --merge-lora again")
        return path / MERGED
    if gguf := _find_gguf(path, settings):
        return gguf
    if (path / "deployment/config.json").is_file() and not (path / "config.json").exists():  # As SparseML exports.
        return path / "deployment"
    if (path / "config.json").is_file() or find_onnx(path, settings):
        return path
    if model_id:
        raise settings.error(MODEL_KEY, f"there is no config.json, .gguf or .onnx file in {path}")
    looked_for = f"config.json, model.py, a .gguf or .onnx file, and a serving.properties that sets {MODEL_KEY}"
    raise NoModelError(f"{model_dir}: there is no model here: looked for {looked_for}")


def _find_gguf(folder: Path, settings: Settings) -> Path | None:
    if (named := settings[FILE_KEY] or "").lower().endswith(".gguf"):
        if not (folder / named).is_file():
            raise settings.error(FILE_KEY, f"there is no such file in {folder}")
        return Path(folder / named)
    if named or (has_pytorch_weights(folder) and settings["option.engine"] != "llama.cpp"):
        return None
    return only_file(
        [file for file in folder.glob("*.[gG][gG][uU][fF]") if not NOT_A_MODEL.search(file.name)], settings
    )
