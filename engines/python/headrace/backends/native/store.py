"""Keeps packed weights in files, which every worker maps, so that they are made once and in memory once.

A file is the arrays' bytes; a pickle of the objects without them; the pickle's length; and its hash with the version.
"""

import fcntl
import hashlib
import logging
import mmap
import os
import pickle
import shutil
import struct
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO, Any

from headrace.contracts.caches import cache_dir

log = logging.getLogger(__name__)

_TRAILER = struct.Struct("<Q32s")
_ALIGNMENT = 64
_ROOM = 1.5  # Others need the disk too.
_MAX_IDLE_SECONDS = 30 * 24 * 3600


def mapped(name: object, version: object, num_bytes: int, make: Callable[[], Iterable[Any]]) -> list[Any]:
    """The objects that `make` yields, with read-only arrays, which take about `num_bytes`.

    `version` must change whenever they would.
    """
    file = cache_dir("weights") / f"{hashlib.sha256(repr(name).encode()).hexdigest()[:20]}.packed"
    mark = hashlib.sha256(repr(version).encode()).digest()
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileNotFoundError, ValueError):
            return _read(file, mark)
        with file.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            with suppress(FileNotFoundError, ValueError):  # Another worker may just have made it.
                return _read(file, mark)
            file.unlink(missing_ok=True)
            _evict(file.parent)
            if (free := shutil.disk_usage(file.parent).free) < num_bytes * _ROOM:
                raise OSError(f"they take {num_bytes >> 20} MiB, and {file.parent} has {free >> 20} MiB free")
            _write(file, mark, make())
            return _read(file, mark)
    except OSError as error:
        log.warning("The packed weights cannot be cached, so this worker keeps its own: %s", error)
        return list(make())


def _write(file: Path, mark: bytes, objects: Iterable[Any]) -> None:
    unfinished = file.with_suffix(".partial")
    try:
        with unfinished.open("wb") as stream:
            index = pickle.dumps([*map(partial(_put, stream), objects)])
            stream.write(index + _TRAILER.pack(len(index), hashlib.sha256(mark + index).digest()))
            stream.flush()
            os.fsync(stream.fileno())
        unfinished.replace(file)
    finally:
        unfinished.unlink(missing_ok=True)


def _put(stream: IO[bytes], value: Any) -> tuple[bytes, list[slice]]:
    places = []

    def write(array: pickle.PickleBuffer) -> None:
        first = stream.tell() + stream.write(bytes(-stream.tell() % _ALIGNMENT))
        places.append(slice(first, first + stream.write(array.raw())))

    return pickle.dumps(value, protocol=5, buffer_callback=write), places


def _read(file: Path, mark: bytes) -> list[Any]:
    """Raises ValueError if it is cut short, or of another version."""
    with file.open("rb") as stream:
        pages = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
    length, checksum = _TRAILER.unpack(pages[-_TRAILER.size :].rjust(_TRAILER.size))
    index = pages[-_TRAILER.size - length : -_TRAILER.size] if length < len(pages) else b""
    if hashlib.sha256(mark + index).digest() != checksum:
        raise ValueError(file)
    with suppress(OSError):
        os.utime(file)
    with suppress(OSError):  # Huge pages are quicker to stream through, where the file system has them.
        pages.madvise(getattr(mmap, "MADV_HUGEPAGE", mmap.MADV_NORMAL))
    log.info("The packed weights are mapped from %s", file)
    view = memoryview(pages)
    return [pickle.loads(data, buffers=[view[each] for each in places]) for data, places in pickle.loads(index)]


def _evict(folder: Path) -> None:
    """Those unused for a month go, and the least recently used while the folder outweighs the free space."""
    statuses = {}
    for file in folder.iterdir():
        with suppress(FileNotFoundError):
            statuses[file] = file.stat()
    surplus = sum(each.st_size for each in statuses.values()) - shutil.disk_usage(folder).free
    for file, status in sorted(statuses.items(), key=lambda each: each[1].st_mtime):
        if (surplus > 0 and file.suffix == ".packed") or status.st_mtime < time.time() - _MAX_IDLE_SECONDS:
            file.unlink(missing_ok=True)  # A worker that has it mapped keeps it.
            surplus -= 2 * status.st_size
