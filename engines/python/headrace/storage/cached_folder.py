"""Fills a folder of the cache once, however many processes ask for it."""

import errno
import json
import logging
import os
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from headrace.contracts.errors import ConfigError
from headrace.storage.cache_files import entry_name, make_private, read_entry, write_entry
from headrace.storage.identity import file_digests

log = logging.getLogger(__name__)

_FULL_BYTES = 1 << 20  # A disk with less free space counts as full.
_LARGE_FILE_BYTES = 1 << 20
_MANY_FILES = 1000


class _UnwritableError(Exception):
    pass


def cached_folder(root: Path, key: object, fill: Callable[[Path], None]) -> Path:
    """`key` must change whenever the contents would. A folder that is unfinished or damaged is made again."""
    try:
        return _filled(root / entry_name(key), fill)
    except _UnwritableError as error:
        log.warning("The cache cannot be written, so a temporary folder takes its place: %s", error)
    try:
        return _filled(_temporary_root() / entry_name(key), fill)
    except _UnwritableError as error:
        raise ConfigError(f"Neither {root} nor a temporary folder can be written: {error}") from error


def _filled(home: Path, fill: Callable[[Path], None]) -> Path:
    if folder := _intact_copy(home):
        return folder
    from filelock import FileLock  # Slow to import, and most starts fill nothing.

    try:
        make_private(home)
        lock = FileLock(home / "lock").acquire()
    except OSError as error:
        raise _UnwritableError(error) from error
    with lock:
        return _intact_copy(home) or _new_copy(home, fill)


def _new_copy(home: Path, fill: Callable[[Path], None]) -> Path:
    """Keeps the previous copy, which may look damaged only because a running handler writes to it."""
    last = _manifest(home).get("number", 0)
    folder = home / f"files{last + 1}"
    for unused in (home / f"files{last - 1}", folder):
        shutil.rmtree(unused, ignore_errors=True)
    try:
        folder.mkdir()
        fill(folder)
    except Exception as error:
        is_full = shutil.disk_usage(home).free < _FULL_BYTES or getattr(error, "errno", None) == errno.EDQUOT
        shutil.rmtree(folder, ignore_errors=True)
        if is_full:
            raise _UnwritableError(error) from error
        raise
    files = (file for file in folder.rglob("*") if file.is_file() and not file.is_symlink() and file.suffix != ".pyc")
    names = [str(file.relative_to(folder)) for file in files]
    manifest = {"number": last + 1, "names": names, "fingerprints": _fingerprints(folder, names)}
    write_entry(home / "copy", json.dumps(manifest).encode())
    return folder


def _intact_copy(home: Path) -> Path | None:
    """Ignores files that were added after the folder was filled, for example by a handler."""
    with suppress(OSError):
        if (manifest := _manifest(home)) and (folder := home / f"files{manifest['number']}").is_dir():
            return folder if _fingerprints(folder, manifest["names"]) == manifest["fingerprints"] else None
    return None


def _manifest(home: Path) -> dict[str, Any]:
    return dict(json.loads(read_entry(home / "copy") or "{}"))


def _fingerprints(folder: Path, names: list[str]) -> list[int | str]:
    """Reading all the small files of a Python environment would take longer than the rest of start-up."""
    sizes = {name: (folder / name).stat().st_size for name in names}
    read = [name for name in names if len(names) < _MANY_FILES or sizes[name] > _LARGE_FILE_BYTES]
    return [*sizes.values(), *(digest.hex() for digest in file_digests(folder / name for name in read))]


def _temporary_root() -> Path:
    """The same folder each time, unless another user has taken that name."""
    root = Path(tempfile.gettempdir()) / f"headrace-{os.getuid()}"
    root.mkdir(mode=0o700, exist_ok=True)
    is_own = root.lstat().st_uid == os.getuid() and not root.lstat().st_mode & 0o077
    return root if is_own else Path(tempfile.mkdtemp(prefix="headrace-"))
