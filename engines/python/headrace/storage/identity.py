"""Identifies a model's files by their contents, so that caches and replay never mix two versions of it."""

import hashlib
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path

import xxhash

from headrace.contracts.errors import ConfigError
from headrace.storage.cache_files import cache_dir, entry_name, read_entry, write_entry
from headrace.storage.stamps import Stamp, model_files, stamp

_CLOCK_TICK_NANOSECONDS = 50_000_000
_SMALL_FILE_BYTES = 1 << 20


def model_identity(weights: Path) -> bytes:
    """Hashes a folder's weights, config and tokenizer, or a GGUF file. Every copy has the same hash."""
    files = model_files(weights)
    named = zip((file.name for file in files), file_digests(files), strict=True)
    return hashlib.sha256(repr([*named]).encode()).digest()


def check_unchanged(weights: Path, identity: bytes) -> None:
    """Call this at the end of a load, which might otherwise have mixed two versions of the files."""
    if model_identity(weights) != identity:
        raise ConfigError(f"{weights}: the model's files changed while it loaded")


def file_digests(files: Iterable[Path]) -> list[bytes]:
    with ThreadPoolExecutor() as readers:
        return list(readers.map(_file_digest, files))


def _file_digest(file: Path) -> bytes:
    """A large file is read only once for each stamp, by any process."""
    current = stamp(file.resolve())
    # A file that has only just been written can be written again under the same ctime.
    is_settled = abs(time.time_ns() - current.ctime_nanoseconds) > _CLOCK_TICK_NANOSECONDS
    return _remembered_digest(current) if is_settled and current.size > _SMALL_FILE_BYTES else _read_digest(file)


@lru_cache(maxsize=1024)
def _remembered_digest(file: Stamp) -> bytes:
    entry = cache_dir("digests") / entry_name(file)
    if not (digest := read_entry(entry)):
        write_entry(entry, digest := _read_digest(Path(file.path)))
    return digest


def _read_digest(file: Path) -> bytes:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, xxhash.xxh3_128).digest()
