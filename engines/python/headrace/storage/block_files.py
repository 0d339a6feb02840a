"""A folder of checksummed files within a size limit, which processes may share. A fault is only ever a miss."""

import fcntl
import hashlib
import logging
import os
import re
import secrets
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import xxhash

from headrace.storage.cache_files import make_private

log = logging.getLogger(__name__)

SUBFOLDER = "prefixes"

_OWN_NAME = re.compile(r"[0-9a-f]{64}(\.[0-9a-f]{16})?")
_CHECKSUM_BYTES = 16
_DISK_BLOCK_BYTES = 4096
_SLACK = 0.1  # Of the limit. A full folder is trimmed to leave this much room.
_TALLY = "bytes"  # A file with the folder's size, at most. Writers lock it.


class BlockFolder:
    def __init__(self, folder: Path, version: object, max_bytes: int) -> None:
        """Raises OSError if the folder cannot be made. Only a file of the same `version` is ever found."""
        self._folder, self._max_bytes = folder / SUBFOLDER, max_bytes
        self._version = hashlib.sha256(repr(version).encode()).digest()
        self._has_warned = False
        self._make_folder()
        self._trim(0)  # The limit may have been lowered.

    def has(self, name: bytes) -> bool:
        return os.path.exists(self._file(name))  # noqa: PTH110  It never raises.

    def read(self, name: bytes) -> bytes | None:
        file = self._file(name)
        with suppress(OSError), file.open("rb") as stream:
            checksum, data = stream.read(_CHECKSUM_BYTES), stream.read()
            if checksum == _checksum(file, data):
                return data
        with suppress(OSError):
            file.unlink()
            log.warning("%s is damaged, so its tokens are computed again", file)
        return None

    def write(self, name: bytes, data: bytes) -> None:
        file, size = self._file(name), _on_disk(_CHECKSUM_BYTES + len(data))
        unfinished = file.with_suffix(f".{secrets.token_hex(8)}")
        try:
            if size > self._max_bytes:
                raise OSError(f"one of its blocks takes {size} bytes, which is over the folder's limit")
            self._make_folder()  # Someone may have deleted it.
            with _open_private(self._folder / _TALLY) as tally:
                fcntl.flock(tally, fcntl.LOCK_EX)
                num_bytes = int.from_bytes(os.pread(tally.fileno(), 8, 0), "little")
                if not 0 < num_bytes <= self._max_bytes - size:
                    num_bytes = self._trim(max(size, int(self._max_bytes * _SLACK)))
                os.pwrite(tally.fileno(), (num_bytes + size).to_bytes(8, "little"), 0)
                with _open_private(unfinished) as stream:
                    stream.writelines([_checksum(file, data), data])
                unfinished.replace(file)
        except OSError as error:
            log.log(logging.DEBUG if self._has_warned else logging.WARNING, "A prefix was not saved: %s", error)
            self._has_warned = True
            with suppress(OSError):
                unfinished.unlink()

    def touch(self, name: bytes, nanoseconds: int) -> None:
        with suppress(OSError):
            os.utime(self._file(name), ns=(nanoseconds, nanoseconds))

    def _file(self, name: bytes) -> Path:
        return self._folder / hashlib.sha256(self._version + name).hexdigest()

    def _make_folder(self) -> None:
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if self._folder.lstat().st_uid != os.geteuid():
            raise PermissionError(f"{self._folder} belongs to another user")
        make_private(self._folder)

    def _trim(self, room: int) -> int:
        """The least recently used go first. Returns the bytes that are left."""
        files = []
        for entry in (entry for entry in os.scandir(self._folder) if _OWN_NAME.fullmatch(entry.name)):
            with suppress(FileNotFoundError):
                files.append((entry.stat().st_mtime_ns, _on_disk(entry.stat().st_size), entry.path))
        num_bytes = sum(size for _, size, _ in files)
        for _, size, path in sorted(files):
            if num_bytes + room > self._max_bytes:
                Path(path).unlink(missing_ok=True)
                num_bytes -= size
        return num_bytes


def _open_private(file: Path) -> BinaryIO:
    return os.fdopen(os.open(file, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600), "r+b")


def _checksum(file: Path, data: bytes) -> bytes:
    """With the name, so that one file cannot pass for another."""
    (digest := xxhash.xxh3_128(file.name.encode())).update(data)
    return digest.digest()


def _on_disk(num_bytes: int) -> int:
    return -(-num_bytes // _DISK_BLOCK_BYTES) * _DISK_BLOCK_BYTES
