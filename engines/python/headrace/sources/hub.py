"""Fetches a model's files from the Hugging Face Hub."""

import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path

from headrace.checkpoints.files import (
    FILE_KEY,
    MODEL_KEY,
    NOT_A_MODEL,
    ONNX_FOLDERS,
    ONNX_NAMES,
    has_pytorch_weights,
    onnx_files,
    read_config,
    wants_onnx,
)
from headrace.contracts.errors import ConfigError, NoModelError
from headrace.contracts.settings import Settings

_PYTORCH_FORMATS = ("*.safetensors", "*_model*.bin")
_SIDECAR = re.compile(r"(?i)imatrix|(^|[-./])(mtp|eagle3|dflash|draft)[-.]")  # Files that may lie beside a model.
_HEADER_BYTES = 32 << 20  # Twice what the largest vocabularies take in a GGUF file.


def download(model_id: str, settings: Settings, prefers_pickles: bool = False) -> Path:
    """Downloads the weights in one format, since a repository may have several."""
    with _hub_errors(model_id, settings):
        return _fetch(model_id, settings, _PYTORCH_FORMATS[:: -1 if prefers_pickles else 1])


def outline(model_id: str, settings: Settings, folder: Path) -> Path:
    """Fills a folder with a repository's config files and GGUF headers, and a sparse placeholder for all the rest."""
    from huggingface_hub import HfApi, RepoFile, constants, hf_hub_download

    if constants.HF_HUB_OFFLINE:
        return download(model_id, settings)
    with _hub_errors(model_id, settings):
        (repository, named), revision = _split(model_id, settings), settings["option.revision"]
        for entry in HfApi().list_repo_tree(repository, revision=revision, recursive=True):
            if isinstance(entry, RepoFile) and ".." not in (file := folder / entry.path.lstrip("/")).parts:
                file.parent.mkdir(parents=True, exist_ok=True)
                if file.name.endswith("config.json") or file.name in (
                    "modules.json",
                    "config_sentence_transformers.json",
                ):
                    shutil.copyfile(hf_hub_download(repository, entry.path, revision=revision), file)
                else:
                    is_wanted = fnmatch(entry.path, named.replace("-00001-of-", "-*-of-")) and named.lower().endswith(
                        ".gguf"
                    )
                    file.write_bytes(_start_of(repository, entry.path, revision) if is_wanted else b"")
                    os.truncate(file, entry.size)
    if named.lower().endswith(".gguf") and not (folder / named).is_file():
        raise settings.error(MODEL_KEY, f"{repository} has no {named}")
    return folder / named if named.lower().endswith(".gguf") else folder


def _split(model_id: str, settings: Settings) -> tuple[str, str]:
    """The repository, and the name of a file in it, or "" if no file is named."""
    if tagged := re.fullmatch(r"([\w.-]+/[\w.-]+):([\w.-]+)", model_id):
        if settings[FILE_KEY]:
            raise settings.error(FILE_KEY, f"{model_id} already chooses a file")
        return tagged[1], _tagged_file(tagged[1], tagged[2], settings)
    in_id = re.fullmatch(r"(?i)([\w.-]+/[\w.-]+)/(.+\.gguf)", model_id)
    return (in_id[1], in_id[2]) if in_id else (model_id, settings[FILE_KEY] or "")


def _tagged_file(repository: str, tag: str, settings: Settings) -> str:
    """The GGUF file that llama.cpp means by `repository:Q4_K_M`. Without the Hub, one that was downloaded before."""
    import httpx2
    from huggingface_hub import HfApi, constants

    try:
        names = HfApi().list_repo_files(repository, revision=settings["option.revision"])
    except (OSError, httpx2.TransportError):
        snapshots = Path(constants.HF_HUB_CACHE, f"models--{repository.replace('/', '--')}", "snapshots")
        if not (names := [str(Path(*file.relative_to(snapshots).parts[1:])) for file in snapshots.rglob("*.gguf")]):
            raise
    models = sorted(name for name in names if name.lower().endswith(".gguf") and not NOT_A_MODEL.search(name))
    if found := [name for name in models if re.search(rf"(?i)(^|[-./]){re.escape(tag)}[-.]", name)]:
        return min(found, key=lambda name: (bool(_SIDECAR.search(name)), len(name.partition("-00001-of-")[0])))
    raise settings.error(MODEL_KEY, f"{repository} has no such GGUF file. It has: {', '.join(models)[:500] or 'none'}")


def _start_of(repository: str, name: str, revision: str | None) -> bytes:
    from huggingface_hub import HfFileSystem

    with HfFileSystem().open(f"{repository}/{name}", revision=revision, block_size=0) as stream:
        return bytes(stream.read(_HEADER_BYTES))


@contextmanager
def _hub_errors(model_id: str, settings: Settings) -> Iterator[None]:
    from huggingface_hub import errors  # Slow to import, and local models do without.

    try:
        yield
    except errors.HFValidationError as error:
        raise NoModelError(str(settings.error(MODEL_KEY, "there is no such folder, and it is not a Hub id"))) from error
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
        raise kind(str(settings.error(MODEL_KEY, f"{problem}: {cause}"))) from error


def _pinned(repository: str, revision: str | None) -> str | None:
    """The commit that config.json comes from, so that a push between two downloads cannot mix two versions."""
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(repository, "config.json", revision=revision)).parent.name
    except (errors.EntryNotFoundError, errors.HfHubHTTPError):  # The download itself reports any real fault.
        return revision


def _fetch(model_id: str, settings: Settings, formats: Sequence[str]) -> Path:
    from huggingface_hub import snapshot_download

    repository, named = _split(model_id, settings)
    revision = _pinned(repository, settings["option.revision"])

    def fetch(*patterns: str, ignored: tuple[str, ...] = ("[!0-9]*/*", "consolidated*")) -> Path:
        """By default skips all subfolders but sentence-transformers' numbered modules."""
        options = {"allow_patterns": [*patterns], "ignore_patterns": [*ignored]}
        return Path(snapshot_download(repository, revision=revision, **options))  # type: ignore[call-overload]

    def fetch_onnx() -> None:
        for name in [named] if named else [f"{stem}.onnx" for stem in ONNX_NAMES]:
            files = [f"{place}{pattern}" for place in ONNX_FOLDERS for pattern in (f"{name}*", "model.data")]
            fetch(*files, "deployment/*.json", "deployment/*.txt", "deployment/*.model", ignored=())
            if onnx_files(folder):
                return

    if named.lower().endswith(".gguf"):
        file = fetch(named.replace("-00001-of-", "-*-of-"), ignored=()) / named
        if not file.is_file():
            raise settings.error(MODEL_KEY, f"{repository} has no {named}")
        return file
    code = ["*.py"] if settings["option.trust_remote_code"] else []
    folder = fetch("*.json", "*.txt", "*.model", "*.spm", "*.jinja", "*.tiktoken", *code)
    has_other_head = bool(re.search("For(?!CausalLM)", str(read_config(folder).get("architectures"))))
    has_other_head = has_other_head and not (folder / "modules.json").exists()  # Embedding ignores the head.
    if named or (wants_onnx(folder, settings) and not has_other_head):
        fetch_onnx()
        if onnx_files(folder):
            return folder
    for pattern in formats:
        if has_pytorch_weights(fetch(pattern)) or (folder / "adapter_model.bin").exists():
            return folder
    fetch_onnx()
    if not onnx_files(folder):
        raise settings.error(
            MODEL_KEY,
            f"it has no safetensors, PyTorch or ONNX weights; for GGUF, add a type such as :Q4_K_M or set {FILE_KEY}",
        )
    return folder
