"""Where Headrace keeps what it can make again. No start depends on a cache being whole, or writable."""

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
    """Creates it for this user alone, since the files that it is filled from may be no more public than that."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with suppress(OSError):  # On a read-only volume.
        folder.chmod(0o700)


def read_entry(file: Path) -> bytes | None:
    """What `write_entry` stored. None if that is missing or damaged."""
    with suppress(OSError):
        stored = file.read_bytes()
        checksum, data = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
        return data if hashlib.sha256(data).digest() == checksum else None
    return None


def write_entry(file: Path, data: bytes) -> None:
    """Stores all of it, or on a full or read-only disk nothing."""
    unfinished = file.with_name(f".{secrets.token_hex(8)}")
    with suppress(OSError):
        try:
            make_private(file.parent)
            unfinished.write_bytes(hashlib.sha256(data).digest() + data)
            unfinished.replace(file)
        finally:
            unfinished.unlink(missing_ok=True)


def source_digest(package: Path) -> str:
    """For the key of what that code makes."""
    return hashlib.sha256(b"".join(each.read_bytes() for each in sorted(package.rglob("*.py")))).hexdigest()
