"""Reads the metadata and the tensor table of a GGUF file, and of the other files of its split.

`gguf.GGUFReader` takes seconds over a large vocabulary, and believes any count that a damaged file gives.
"""

import math
import mmap
import re
import struct
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.contracts.errors import ConfigError
from headrace.storage.stamps import Stamp, stamp

MAX_HEADER_BYTES = 128 << 20
MAX_ENTRIES = 1 << 16  # Of metadata, and of tensors.
MAX_STRINGS = 1 << 21  # In all arrays together.

_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")
_MAX_DIMENSIONS = 4


class Tensor(NamedTuple):
    kind: str  # Such as Q4_K.
    shape: tuple[int, ...]  # As NumPy has it: a row is the last dimension.
    file: Path
    offset: int
    row_bytes: int

    @property
    def num_bytes(self) -> int:
        return math.prod(self.shape[:-1]) * self.row_bytes

    def map(self) -> NDArray[np.uint8]:
        """The bytes of each row."""
        return np.asarray(np.memmap(self.file, np.uint8, "r", self.offset, (*self.shape[:-1], self.row_bytes)))


@dataclass(frozen=True, slots=True, eq=False)
class Header:
    metadata: dict[str, Any]
    tensors: dict[str, Tensor]
    unknown_types: set[int]  # Their tensors are left out.


def read_header(file: Path) -> Header:
    first = _read_file(stamp(file))
    if (count := first.metadata.get("split.count", 1)) in (0, 1):
        return first
    if not (isinstance(count, int) and (name := re.fullmatch(rf"(.*)-00001-of-{count:05d}(\.gguf)", file.name, re.I))):
        raise ConfigError(f"{file}: it is one of {count} files; name the one that ends in -00001-of-NNNNN.gguf")
    tensors, unknown = dict(first.tensors), set(first.unknown_types)
    for number in range(2, count + 1):
        if not (other := file.with_name(f"{name[1]}-{number:05d}-of-{count:05d}{name[2]}")).is_file():
            raise ConfigError(f"{file}: its part {other.name} is missing")
        part = _read_file(stamp(other))
        tensors, unknown = tensors | part.tensors, unknown | part.unknown_types
    return Header(first.metadata, tensors, unknown)


@lru_cache(maxsize=16)
def _read_file(version: Stamp) -> Header:
    file = Path(version.path)
    with file.open("rb") as stream:
        if stream.read(4) != b"GGUF":
            raise ConfigError(f"{file}: it is not a GGUF file")
        with mmap.mmap(stream.fileno(), min(version.size, MAX_HEADER_BYTES), access=mmap.ACCESS_READ) as data:
            try:
                return _Parser(data).header(file, version.size)
            except (struct.error, OverflowError) as error:
                raise ConfigError(f"{file}: the file is damaged or incomplete: its header has no end") from error
            except ValueError as error:
                raise ConfigError(f"{file}: the file is damaged or incomplete: {error}") from error


class _Parser:
    def __init__(self, data: mmap.mmap) -> None:
        self._data, self._place, self._num_strings = data, 4, 0

    def header(self, file: Path, size: int) -> Header:
        from gguf.constants import GGML_QUANT_SIZES

        version, num_tensors, num_values = self._numbers("IQQ")
        if version not in (2, 3) or max(num_tensors, num_values) > MAX_ENTRIES:
            raise ValueError(f"it claims version {version}, {num_tensors} tensors and {num_values} metadata values")
        metadata = {self._string(): self._value(*self._numbers("I")) for _ in range(num_values)}
        entries: list[Any] = [(self._string(), self._shape(), *self._numbers("IQ")) for _ in range(num_tensors)]
        if not isinstance(alignment := metadata.get("general.alignment", 32), int) or alignment < 1:
            raise ValueError("its alignment is no positive number")
        start, header = self._place + -self._place % alignment, Header(metadata, {}, set())
        kinds = {int(kind): (kind.name, *sizes) for kind, sizes in GGML_QUANT_SIZES.items()}
        for name, shape, number, offset in entries:
            if number not in kinds:
                header.unknown_types.add(number)
                continue
            kind, block_size, block_bytes = kinds[number]
            row_bytes = shape[-1] // block_size * block_bytes
            if 0 in shape or shape[-1] % block_size or start + offset + math.prod(shape[:-1]) * row_bytes > size:
                raise ValueError(f"the tensor {name[:80]!r} does not fit in it")
            header.tensors[name] = Tensor(kind, shape, file, start + offset, row_bytes)
        return header

    def _shape(self) -> tuple[int, ...]:
        if not 0 < (count := self._numbers("I")[0]) <= _MAX_DIMENSIONS:
            raise ValueError(f"a tensor has {count} dimensions")
        return self._numbers(f"{count}Q")[::-1]

    def _value(self, kind: int) -> Any:
        if kind in _NUMBERS:
            return self._numbers(_NUMBERS[kind])[0]
        if kind == _STRING:
            return self._string()
        kind, count = self._numbers("IQ") if kind == _ARRAY else (kind, 0)
        self._num_strings += count * (kind == _STRING)
        if kind not in (*_NUMBERS, _STRING) or max(count, self._num_strings) > MAX_STRINGS:
            raise ValueError(f"its metadata has {count} values of type {kind}")
        return self._strings(count) if kind == _STRING else list(self._numbers(f"{count}{_NUMBERS[kind]}"))

    def _numbers(self, codes: str) -> tuple[Any, ...]:
        values = struct.unpack_from(f"<{codes}", self._data, self._place)
        self._place += struct.calcsize(f"<{codes}")
        return values

    def _string(self) -> str:
        return self._strings(1)[0]

    def _strings(self, count: int) -> list[str]:
        data, end, texts = self._data, self._place, []
        for _ in range(count):
            start, end = end + 8, end + 8 + _LENGTH.unpack_from(data, end)[0]
            if end > len(data):
                raise struct.error
            texts.append(data[start:end].decode(errors="replace"))
        self._place = end
        return texts
