"""Finds a model's weights, in a folder or on the Hub."""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from headrace.contracts.errors import ConfigError, NoModelError
from headrace.contracts.settings import Settings

MERGED = "merged"  # In an adapter's folder: its base model with it added.
MERGED_FROM = "adapter.sha256"  # In that: the adapter's digest.

_MODEL_ID = "option.model_id"
_FILE = "option.model_file"
_NOT_A_MODEL = re.compile(r"mmproj|-(?!00001)\d{5}-of-\d{5}\.gguf$")  # An image projector, or a later shard.
_PYTORCH_FORMS = ("*.safetensors", "*_model*.bin")
_ONNX_FOLDERS = ("", "onnx/", "deployment/")
_ONNX_NAMES = ("model", "decoder_model_merged", "decoder_with_past_model", "model_quantized")


def find_weights(model_dir: Path | None, settings: Settings) -> Path:
    """A folder, or a GGUF file. `model_dir` is None for a model that was named by its Hub id or its file alone."""
    model_id = (settings[_MODEL_ID] or "").removeprefix("hf:")
    path = (model_dir or Path.cwd()) / Path(model_id).expanduser()
    if not path.exists():
        path = download(model_id, settings)
    if path.is_file():
        if path.suffix.lower() != ".gguf":
            raise settings.error(_MODEL_ID, "that is a file; name the model's directory, or a .gguf file")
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
        raise settings.error(_MODEL_ID, f"there is no config.json, .gguf or .onnx file in {path}")
    looked_for = f"config.json, model.py, a .gguf or .onnx file, and a serving.properties that sets {_MODEL_ID}"
    raise NoModelError(f"{model_dir}: there is no model here: looked for {looked_for}")


def find_onnx(folder: Path, settings: Settings) -> Path | None:
    if named := settings[_FILE]:
        found = [folder / each / named for each in _ONNX_FOLDERS if (folder / each / named).is_file()]
        if not found:
            raise settings.error(_FILE, f"there is no such file in {folder}")
        return Path(found[0])
    usual = (folder / f"{place}{name}.onnx" for name in _ONNX_NAMES for place in _ONNX_FOLDERS)
    return next((each for each in usual if each.is_file()), None) or _only(_onnx_files(folder), settings)


def is_adapter(folder: Path) -> bool:
    has_own_weights = any(folder.glob("model*.safetensors")) or any(folder.glob("pytorch_model*.bin"))
    return (folder / "adapter_config.json").is_file() and not has_own_weights


def adapter_digest(folder: Path) -> str:
    files = sorted([*folder.glob("adapter_config.json"), *folder.glob("adapter_model.*")])
    return hashlib.sha256(b"".join(each.read_bytes() for each in files)).hexdigest()


def is_onnx_only(weights: Path) -> bool:
    return bool(_onnx_files(weights)) and not _has_pytorch_weights(weights)


def wants_onnx(weights: Path, settings: Settings) -> bool:
    return is_onnx_only(weights) or "onnxruntime" in (settings["option.engine"], settings["engine"])


def read_config(weights: Path) -> dict[str, Any]:
    """The plain config.json, for decisions that should import nothing heavy. Empty if there is none."""
    file = weights / "config.json"
    try:
        return dict(json.loads(file.read_text(encoding="utf-8"))) if file.exists() else {}
    except (ValueError, TypeError) as error:
        raise ConfigError(f"{file}: expected a JSON object: {error}") from error


def _find_gguf(folder: Path, settings: Settings) -> Path | None:
    if (named := settings[_FILE] or "").lower().endswith(".gguf"):
        if not (folder / named).is_file():
            raise settings.error(_FILE, f"there is no such file in {folder}")
        return Path(folder / named)
    if named or (_has_pytorch_weights(folder) and settings["option.engine"] != "llama.cpp"):
        return None
    return _only([each for each in folder.glob("*.[gG][gG][uU][fF]") if not _NOT_A_MODEL.search(each.name)], settings)


def _onnx_files(folder: Path) -> list[Path]:
    return [file for place in _ONNX_FOLDERS for file in folder.glob(f"{place}*.onnx")]


def _has_pytorch_weights(folder: Path) -> bool:
    return any(folder.glob("*.safetensors")) or any(folder.glob("pytorch_model*.bin"))


def _only(files: list[Path], settings: Settings) -> Path | None:
    if len(files) > 1:
        raise settings.error(_FILE, f"set it to one of {', '.join(sorted(each.name for each in files))}")
    return next(iter(files), None)


def download(model_id: str, settings: Settings, prefers_pickles: bool = False) -> Path:
    """Takes one form of the weights: a repository may have many."""
    with _hub_errors(model_id, settings):
        return _fetch(model_id, settings, _PYTORCH_FORMS[:: -1 if prefers_pickles else 1])


def outline(model_id: str, settings: Settings, folder: Path) -> Path:
    """Fills a folder with a repository's configuration, and with empty files of the others' names and sizes."""
    from huggingface_hub import HfApi, RepoFile, constants, hf_hub_download

    if constants.HF_HUB_OFFLINE:
        return download(model_id, settings)
    (repository, named), revision = _split(model_id, settings), settings["option.revision"]
    with _hub_errors(model_id, settings):
        for entry in HfApi().list_repo_tree(repository, revision=revision, recursive=True):
            if isinstance(entry, RepoFile) and ".." not in (file := folder / entry.path.lstrip("/")).parts:
                file.parent.mkdir(parents=True, exist_ok=True)
                if file.name == "config.json":
                    shutil.copyfile(hf_hub_download(repository, entry.path, revision=revision), file)
                else:
                    file.touch()
                    os.truncate(file, entry.size)
    if named.lower().endswith(".gguf") and not (folder / named).is_file():
        raise settings.error(_MODEL_ID, f"{repository} has no {named}")
    return folder / named if named.lower().endswith(".gguf") else folder


def _split(model_id: str, settings: Settings) -> tuple[str, str]:
    """The repository, and the file in it that is named, if any."""
    in_id = re.fullmatch(r"(?i)([\w.-]+/[\w.-]+)/(.+\.gguf)", model_id)
    return (in_id[1], in_id[2]) if in_id else (model_id, settings[_FILE] or "")


@contextmanager
def _hub_errors(model_id: str, settings: Settings) -> Iterator[None]:
    from huggingface_hub import errors  # Slow to import, and local models do without.

    try:
        yield
    except errors.HFValidationError as error:
        raise NoModelError(str(settings.error(_MODEL_ID, "there is no such folder, and it is not a Hub id"))) from error
    except errors.RevisionNotFoundError as error:
        raise settings.error("option.revision", f"{model_id} has no such revision") from error
    except OSError as error:
        cause = str(error).strip().partition("\n")[0]
        what = f"it at option.revision={settings['option.revision']}" if settings["option.revision"] else "it"
        problem = f"there is no such folder, and the Hub did not supply {what} (a private model needs HF_TOKEN)"
        kind = (
            NoModelError
            if isinstance(error, errors.RepositoryNotFoundError | errors.LocalEntryNotFoundError)
            else ConfigError
        )
        raise kind(str(settings.error(_MODEL_ID, f"{problem}: {cause}"))) from error


def _fetch(model_id: str, settings: Settings, forms: Sequence[str]) -> Path:
    from huggingface_hub import snapshot_download

    repository, named = _split(model_id, settings)

    def fetch(*patterns: str, ignored: tuple[str, ...] = ("[!0-9]*/*", "consolidated*")) -> Path:
        """Of the folders, only the numbered ones of sentence-transformers are usually needed."""
        options = {"allow_patterns": [*patterns], "ignore_patterns": [*ignored]}
        return Path(snapshot_download(repository, revision=settings["option.revision"], **options))  # type: ignore[call-overload]

    def fetch_onnx() -> None:
        for name in [named] if named else [f"{each}.onnx" for each in _ONNX_NAMES]:
            files = [f"{place}{each}" for place in _ONNX_FOLDERS for each in (f"{name}*", "model.data")]
            fetch(*files, "deployment/*.json", "deployment/*.txt", "deployment/*.model", ignored=())
            if _onnx_files(folder):
                return

    if named.lower().endswith(".gguf"):
        file = fetch(named.replace("-00001-of-", "-*-of-"), ignored=()) / named
        if not file.is_file():
            raise settings.error(_MODEL_ID, f"{repository} has no {named}")
        return file
    code = ["*.py"] if settings["option.trust_remote_code"] else []
    folder = fetch("*.json", "*.txt", "*.model", "*.spm", "*.jinja", "*.tiktoken", *code)
    has_other_head = bool(re.search("For(?!CausalLM)", str(read_config(folder).get("architectures"))))
    has_other_head = has_other_head and not (folder / "modules.json").exists()  # An embedding drops its head.
    if named or (wants_onnx(folder, settings) and not has_other_head):
        fetch_onnx()
        if _onnx_files(folder):
            return folder
    for pattern in forms:
        if _has_pytorch_weights(fetch(pattern)) or (folder / "adapter_model.bin").exists():
            return folder
    fetch_onnx()
    if not _onnx_files(folder):
        raise settings.error(_MODEL_ID, f"it has no safetensors, PyTorch or ONNX weights; for a GGUF file, set {_FILE}")
    return folder
