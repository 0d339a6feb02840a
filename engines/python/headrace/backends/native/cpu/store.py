"""Keeps packed weights in files, which every worker maps, so that they are made once and in memory once.

A file is the arrays' bytes; an index, which is a pickle of the objects without them and of those bytes' checksums;
the index's length; and its hash with the version.
"""

import hashlib
import logging
import mmap
import os
import pickle
import shutil
import struct
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO, Any

import xxhash
from filelock import FileLock

from headrace.storage.cache_files import cache_dir, entry_name, make_private

log = logging.getLogger(__name__)

_TRAILER = struct.Struct("<Q32s")
_ALIGNMENT = 64
_CHECKED_SPAN_BYTES = 16 << 20
_ROOM = 1.5  # Others need the disk too.
_MAX_IDLE_SECONDS = 30 * 24 * 3600


def mapped(name: object, version: object, num_bytes: int, make: Callable[[], Iterable[Any]]) -> list[Any]:
    """The objects that `make` yields, with read-only arrays, which take about `num_bytes`.

    `version` must change whenever they would.
    """
    file = cache_dir("weights") / f"{entry_name(name)}.packed"
    mark = hashlib.sha256(repr(version).encode()).digest()
    try:
        make_private(file.parent)
        with suppress(OSError, ValueError):
            return _read(file, mark)
        with FileLock(lock_file := file.with_suffix(".lock")):
            lock_file.touch()  # Or `_evict` could delete an old lock file while it is held.
            with suppress(OSError, ValueError):  # Another worker may just have made it.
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
        with unfinished.open("w+b") as stream:
            unfinished.chmod(0o600)
            pickles = [*map(partial(_put, stream), objects)]
            stream.flush()
            with mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as pages:
                index = pickle.dumps((pickles, _checksums(pages, len(pages))))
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
    """Raises ValueError if it is damaged, or of another version."""
    with file.open("rb") as stream:
        pages = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
    length, checksum = _TRAILER.unpack(pages[-_TRAILER.size :].rjust(_TRAILER.size))
    index = pages[-_TRAILER.size - length : -_TRAILER.size] if length < len(pages) else b""
    if hashlib.sha256(mark + index).digest() != checksum:
        raise ValueError(file)
    with suppress(OSError):  # Huge pages are quicker to stream through, where the file system has them.
        pages.madvise(getattr(mmap, "MADV_HUGEPAGE", mmap.MADV_NORMAL))
    pickles, checksums = pickle.loads(index)
    if _checksums(pages, len(pages) - _TRAILER.size - length) != checksums:
        log.warning("%s is damaged, so the weights are packed again", file)
        raise ValueError(file)
    with suppress(OSError):
        os.utime(file)
    log.info("The packed weights are mapped from %s", file)
    view = memoryview(pages)
    return [pickle.loads(data, buffers=[view[place] for place in places]) for data, places in pickles]


def _checksums(pages: mmap.mmap, num_bytes: int) -> list[int]:
    """On several threads. The first step would have had to fault these pages in anyway."""
    with memoryview(pages) as view, ThreadPoolExecutor() as threads:

        def checksum(first: int) -> int:
            return xxhash.xxh3_64_intdigest(view[first : min(first + _CHECKED_SPAN_BYTES, num_bytes)])

        return list(threads.map(checksum, range(0, num_bytes, _CHECKED_SPAN_BYTES)))


def _evict(folder: Path) -> None:
    """Those unused for a month go, and the least recently used while the folder outweighs the free space."""
    statuses = {}
    for file in folder.iterdir():
        with suppress(FileNotFoundError):
            statuses[file] = file.stat()
    surplus = sum(status.st_size for status in statuses.values()) - shutil.disk_usage(folder).free
    for file, status in sorted(statuses.items(), key=lambda item: item[1].st_mtime):
        if (surplus > 0 and file.suffix == ".packed") or status.st_mtime < time.time() - _MAX_IDLE_SECONDS:
            file.unlink(missing_ok=True)  # A worker that has it mapped keeps it.
            surplus -= 2 * status.st_size
