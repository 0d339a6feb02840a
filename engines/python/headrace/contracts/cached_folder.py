"""Fills a folder of the cache once, however many processes ask for it."""

import fcntl
import json
import logging
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO

from headrace.contracts.caches import entry_name, make_private, read_entry, write_entry
from headrace.contracts.identity import file_digests

log = logging.getLogger(__name__)

_LARGE_FILE_BYTES = 1 << 20


def cached_folder(root: Path, key: object, fill: Callable[[Path], None]) -> Path:
    """`key` must change whenever the contents would. A folder that is unfinished or damaged is made again."""
    home = root / entry_name(key)
    try:
        make_private(home)
        lock = _locked(home)
    except OSError as error:
        if _is_whole(home):
            return home / "files"
        log.warning("The cache cannot be written, so a temporary folder takes its place: %s", error)
        lock = _locked(home := Path(tempfile.mkdtemp(prefix="headrace-")))
    with lock:
        if not _is_whole(home):
            _refill(home, fill)
    return home / "files"


def _locked(home: Path) -> IO[str]:
    lock = (home / "lock").open("w")
    fcntl.flock(lock, fcntl.LOCK_EX)
    return lock


def _refill(home: Path, fill: Callable[[Path], None]) -> None:
    folder = home / "files"
    (home / "manifest").unlink(missing_ok=True)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    try:
        fill(folder)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    files = (file for file in folder.rglob("*") if file.is_file() and not file.is_symlink() and file.suffix != ".pyc")
    manifest = {str(file.relative_to(folder)): _fingerprint(file) for file in files}
    write_entry(home / "manifest", json.dumps(manifest).encode())


def _is_whole(home: Path) -> bool:
    """Files that have been added since, as by a handler, do not count."""
    with suppress(OSError):
        if (manifest := read_entry(home / "manifest")) and (home / "files").is_dir():
            return all(_fingerprint(home / "files" / name) == old for name, old in json.loads(manifest).items())
    return False


def _fingerprint(file: Path) -> int | str:
    """Reading all the small files of a Python environment would take longer than the rest of a start."""
    size = file.stat().st_size
    return file_digests([file])[0].hex() if size > _LARGE_FILE_BYTES else size
