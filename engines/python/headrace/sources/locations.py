"""Resolves a path or a URL to a local file or folder, downloading it if need be."""

import hashlib
import logging
import os
import re
import shutil
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path
from urllib.parse import unquote, urlsplit

from headrace.contracts.errors import ConfigError, NoModelError
from headrace.sources.archives import SUFFIXES, is_archive, unpack
from headrace.storage.cache_files import download_root
from headrace.storage.cached_folder import cached_folder
from headrace.storage.stamps import stamp

log = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 60
_AS_STORED = {"Accept-Encoding": "identity"}


def is_url(text: str) -> bool:
    return re.match(r"(?i)(file:/|[a-z][a-z0-9]*://)", text) is not None


def fetch_folder(source: str) -> Path:
    """The folder that `source` names, or that its archive unpacks to, below any single wrapping folders."""
    path, label = fetch(source), without_secrets(source)
    if path.is_file() and not (is_archive(path.name) or source.lower().startswith("http")):
        raise ConfigError(f"{label}: that is a file; name the model's directory, or an archive: {', '.join(SUFFIXES)}")
    path = _unwrapped(_unpacked(path, label) if path.is_file() else path)
    children = _visible(path)
    if len(children) == 1 and children[0].suffix.lower() == ".zip":
        return _unwrapped(_unpacked(children[0], f"{label}/{children[0].name}"))
    return path


def fetch(source: str) -> Path:
    """Returns a local file or folder that exists."""
    scheme = source.partition(":")[0].lower() if is_url(source) else None
    if scheme in ("http", "https"):
        return _download(source)
    if scheme == "s3":
        from headrace.sources.s3 import download_s3

        return download_s3(source)
    if scheme not in (None, "file"):
        raise ConfigError(f"{without_secrets(source)}: expected a path, or a file:, http:, https: or s3: URL")
    path = Path(unquote(urlsplit(source).path) if scheme else source).expanduser().absolute()
    if not path.exists():
        raise NoModelError(f"{source}: there is no such file or folder")
    return path


def without_secrets(source: str) -> str:
    """A URL may carry a password, or a signature in its query."""
    return re.sub(r"(?<=//)[^/]*@|\?.*", "", source) if is_url(source) else source


def _download(url: str) -> Path:
    import httpx2  # Slow to import, and local models do without.

    logging.getLogger("httpx2").setLevel(logging.WARNING)  # It would log the whole URL, secrets included.
    label, root = without_secrets(url), download_root()
    name = Path(urlsplit(url).path).name.lstrip(".") or "download"
    log.info("Downloading %s", label)
    with ExitStack() as stack:
        try:
            with httpx2.stream("GET", url, headers=_AS_STORED, timeout=_TIMEOUT_SECONDS, follow_redirects=True) as got:
                if not got.is_success:
                    kind = NoModelError if got.status_code == 404 else ConfigError
                    raise kind(f"{label}: cannot be downloaded: HTTP Error {got.status_code}: {got.reason_phrase}")
                place = _if_roomy(root, int(got.headers.get("content-length", 0)))
                file = stack.enter_context(tempfile.TemporaryFile(dir=place))
                file.writelines(got.iter_raw())
        except (OSError, ValueError, ImportError, httpx2.HTTPError, httpx2.InvalidURL) as error:
            raise ConfigError(f"{label}: cannot be downloaded: {error}") from error

        def keep(folder: Path) -> None:
            file.seek(0)
            with (folder / name).open("wb") as target:
                shutil.copyfileobj(file, target)

        file.seek(0)
        return cached_folder(root, (name, hashlib.file_digest(file, "sha256").digest()), keep) / name


def _if_roomy(folder: Path, num_bytes: int) -> Path | None:
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        return folder if os.access(folder, os.W_OK) and shutil.disk_usage(folder).free > num_bytes else None
    return None


def _unpacked(archive: Path, label: str) -> Path:
    return cached_folder(download_root(), stamp(archive), lambda folder: unpack(archive, folder, label))


def _unwrapped(folder: Path) -> Path:
    while len(children := _visible(folder)) == 1 and children[0].is_dir():
        folder = children[0]
    return folder


def _visible(folder: Path) -> list[Path]:
    return [child for child in folder.iterdir() if not child.name.startswith((".", "__MACOSX", "__pycache__"))]
