"""Locates, reads and writes the disk cache. Start-up never depends on the cache being intact or writable."""

import hashlib
import os
import secrets
from contextlib import suppress
from pathlib import Path

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def cache_dir(kind: str) -> Path:
    root = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))  # noqa: PTH111  It never raises.
    return root / "headrace" / kind


def download_root() -> Path:
    chosen = os.environ.get("SERVING_DOWNLOAD_DIR") or os.environ.get("DJL_CACHE_DIR")
    return Path(chosen).absolute() if chosen else cache_dir("models")


def entry_name(key: object) -> str:
    return hashlib.sha256(repr(key).encode()).hexdigest()[:20]


def make_private(folder: Path) -> None:
    """Creates the folder for this user alone, because the files that it is filled from may be private."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with suppress(OSError):  # On a read-only volume.
        folder.chmod(0o700)


def read_entry(file: Path) -> bytes | None:
    """The data that `write_entry` stored, or None if the entry is missing or damaged."""
    with suppress(OSError):
        stored = file.read_bytes()
        checksum, data = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
        return data if hashlib.sha256(data).digest() == checksum else None
    return None


def write_entry(file: Path, data: bytes) -> None:
    """Stores the data atomically. On a full or read-only disk it stores nothing, and does not raise."""
    unfinished = file.with_name(f".{secrets.token_hex(8)}")
    with suppress(OSError):
        try:
            make_private(file.parent)
            unfinished.write_bytes(hashlib.sha256(data).digest() + data)
            unfinished.replace(file)
        finally:
            unfinished.unlink(missing_ok=True)


def source_digest(package: Path) -> str:
    """Hashes a package's source, for the cache key of anything that the package builds."""
    return hashlib.sha256(b"".join(file.read_bytes() for file in sorted(package.rglob("*.py")))).hexdigest()
