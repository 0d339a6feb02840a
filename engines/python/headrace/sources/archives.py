"""Unpacks a model's archive, refusing paths outside the folder and contents above a size limit."""

import lzma
import posixpath
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

from headrace.contracts.errors import ConfigError

SUFFIXES = (".zip", ".tar.gz", ".tgz", ".tar", ".mar")
MAX_MEMBERS = 100_000
MAX_RATIO = 20  # Of unpacked to packed size. Weights compress to about half.
ALWAYS_ALLOWED_BYTES = 1 << 30


@dataclass(frozen=True, slots=True)
class _Member:
    name: str
    size: int
    open: Callable[[], Any] | None = None  # For a file.
    link: str | None = None  # For a link: its target, from the archive's root.
    is_executable: bool = False


def is_archive(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


def unpack(archive: Path, folder: Path, label: str) -> None:
    """`label` is how the user named the archive."""
    max_bytes = max(ALWAYS_ALLOWED_BYTES, MAX_RATIO * archive.stat().st_size)
    try:
        if tarfile.is_tarfile(archive):
            with tarfile.open(archive) as tar:
                _write(_tar_members(tar), folder, max_bytes)
        else:
            with zipfile.ZipFile(archive) as zipped:
                _write(_zip_members(zipped), folder, max_bytes)
    except (tarfile.TarError, zipfile.BadZipFile, EOFError, zlib.error, lzma.LZMAError) as error:
        raise ConfigError(f"{label}: this is not a whole zip or tar archive: {error}") from error
    except (ValueError, OSError, RuntimeError) as error:
        raise ConfigError(f"{label}: cannot be unpacked: {error}") from error


def _tar_members(tar: tarfile.TarFile) -> Iterator[_Member]:
    for member in tar:
        if member.isfile():
            reader = partial(tar.extractfile, member)
            yield _Member(member.name, member.size, reader, is_executable=bool(member.mode & 0o100))
        elif member.issym() or member.islnk():
            base = posixpath.dirname(member.name) if member.issym() else ""
            yield _Member(member.name, 0, link=posixpath.normpath(posixpath.join(base, member.linkname)))
        elif member.isdir():
            yield _Member(member.name, 0)
        else:
            raise ValueError(f"{member.name!r} is a device or a pipe")


def _zip_members(zipped: zipfile.ZipFile) -> Iterator[_Member]:
    for member in zipped.infolist():
        name = member.filename.replace("\\", "/")  # As some Windows programs write it.
        reader = None if name.endswith("/") else partial(zipped.open, member)  # Reads at most the stated size.
        yield _Member(name, member.file_size, reader, is_executable=bool(member.external_attr >> 16 & stat.S_IXUSR))


def _write(members: Iterable[_Member], folder: Path, max_bytes: int) -> None:
    """No symbolic link is ever made, so a path that looks inside the folder is inside it."""
    links, num_bytes = [], 0
    for number, member in enumerate(members):
        num_bytes += member.size
        if number >= MAX_MEMBERS or num_bytes > max_bytes:
            raise ValueError(f"it holds more than the limit of {MAX_MEMBERS} files or {max_bytes >> 20} MiB")
        path = _inside(folder, member.name)
        (path.parent if member.open or member.link else path).mkdir(parents=True, exist_ok=True)
        if member.link:
            links.append((path, _inside(folder, member.link)))
        elif member.open:
            with member.open() as source, path.open("wb") as target:
                shutil.copyfileobj(source, target)
            path.chmod(0o755 if member.is_executable else 0o644)
    for path, target_file in links:
        if not target_file.is_file():
            raise ValueError(f"the link {str(path.relative_to(folder))!r} does not lead to a file in the archive")
        path.hardlink_to(target_file)


def _inside(folder: Path, name: str) -> Path:
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts:
        raise ValueError(f"{name!r} lies outside the archive's folder")
    return folder / path
