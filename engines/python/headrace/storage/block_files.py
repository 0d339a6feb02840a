"""A folder of checksummed files within a size limit, which processes may share. A fault is only ever a miss."""

import hashlib
import logging
import os
import re
import secrets
from contextlib import suppress
from pathlib import Path

import xxhash

from headrace.storage.cache_files import make_private

log = logging.getLogger(__name__)

_OWN_NAME = re.compile(r"[0-9a-f]{64}(\.[0-9a-f]{16})?")
_CHECKSUM_BYTES = 16
_DISK_BLOCK_BYTES = 4096
_SLACK = 0.1  # Of the limit. The folder is listed, and trimmed to leave this much room, whenever half of it is written.


class BlockFolder:
    def __init__(self, folder: Path, version: object, max_bytes: int) -> None:
        """Raises OSError if the folder cannot be made. Only a file of the same `version` is ever found."""
        self._folder, self._max_bytes = folder / "prefixes", max_bytes
        self._version = hashlib.sha256(repr(version).encode()).digest()
        self._has_warned = False
        make_private(self._folder)
        if self._folder.stat().st_uid != os.geteuid():
            raise PermissionError(f"{self._folder} belongs to another user")
        self._trim()

    def has(self, name: bytes) -> bool:
        return os.path.exists(self._file(name))  # noqa: PTH110  It never raises.

    def read(self, name: bytes) -> bytes | None:
        file = self._file(name)
        with suppress(OSError):
            with file.open("rb") as stream:
                checksum, data = stream.read(_CHECKSUM_BYTES), stream.read()
            if checksum == _checksum(file, data):
                return data
            log.warning("%s is damaged, so its tokens are computed again", file)
            file.unlink()
        return None

    def write(self, name: bytes, data: bytes) -> None:
        file, size = self._file(name), _on_disk(_CHECKSUM_BYTES + len(data))
        unfinished = file.with_suffix(f".{secrets.token_hex(8)}")
        try:
            if size > self._num_bytes_allowed:
                self._trim(size)
            if size <= self._max_bytes:
                self._num_bytes_allowed -= size
                with os.fdopen(os.open(unfinished, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as stream:
                    stream.writelines([_checksum(file, data), data])
                unfinished.replace(file)
        except OSError as error:
            log.log(logging.DEBUG if self._has_warned else logging.WARNING, "A prefix was not saved: %s", error)
            self._has_warned, self._num_bytes_allowed = True, 0
            with suppress(OSError):
                unfinished.unlink()

    def touch(self, name: bytes, nanoseconds: int) -> None:
        with suppress(OSError):
            os.utime(self._file(name), ns=(nanoseconds, nanoseconds))

    def _file(self, name: bytes) -> Path:
        return self._folder / hashlib.sha256(self._version + name).hexdigest()

    def _trim(self, num_bytes_needed: int = 0) -> None:
        """The least recently used go first."""
        make_private(self._folder)  # Someone may have deleted it.
        files = []
        for entry in (entry for entry in os.scandir(self._folder) if _OWN_NAME.fullmatch(entry.name)):
            with suppress(FileNotFoundError):
                files.append((entry.stat().st_mtime_ns, _on_disk(entry.stat().st_size), entry.path))
        room = max(int(self._max_bytes * _SLACK), num_bytes_needed)
        excess = sum(size for _, size, _ in files) + room - self._max_bytes
        for _, size, path in sorted(files) if room <= self._max_bytes else ():
            if excess > 0:
                Path(path).unlink(missing_ok=True)
                excess -= size
        self._num_bytes_allowed = room // 2


def _checksum(file: Path, data: bytes) -> bytes:
    """With the name, so that one file cannot pass for another."""
    (digest := xxhash.xxh3_128(file.name.encode())).update(data)
    return digest.digest()


def _on_disk(num_bytes: int) -> int:
    return -(-num_bytes // _DISK_BLOCK_BYTES) * _DISK_BLOCK_BYTES
