"""Where Headrace keeps what it can make again."""

import fcntl
import hashlib
import os
import shutil
from collections.abc import Callable
from pathlib import Path


def cache_dir(kind: str) -> Path:
    root = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))  # noqa: PTH111  It never raises.
    return root / "headrace" / kind


def download_root() -> Path:
    chosen = os.environ.get("SERVING_DOWNLOAD_DIR") or os.environ.get("DJL_CACHE_DIR")
    return Path(chosen).absolute() if chosen else cache_dir("models")


def cached_folder(root: Path, key: object, fill: Callable[[Path], None]) -> Path:
    """`key` must change whenever the contents would. A folder that was not finished is made again."""
    home = root / hashlib.sha256(repr(key).encode()).hexdigest()[:20]
    folder, marker = home / "files", home / "complete"
    home.mkdir(parents=True, exist_ok=True)
    with (home / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (marker.exists() and folder.exists()):
            marker.unlink(missing_ok=True)
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            try:
                fill(folder)
            except BaseException:
                shutil.rmtree(folder, ignore_errors=True)
                raise
            marker.touch()
    return folder


def source_digest(package: Path) -> str:
    """For the key of what that code makes."""
    return hashlib.sha256(b"".join(each.read_bytes() for each in sorted(package.rglob("*.py")))).hexdigest()


def stamp(file: Path) -> tuple[str, int, int]:
    status = file.stat()
    return str(file), status.st_size, status.st_ctime_ns
