"""NDList, DJL's binary format for a list of arrays."""

import io
import math
import struct
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

_MAGIC = "NDAR"
_VERSION = 3


def write_ndlist(arrays: Iterable[Any]) -> bytes:
    parts = [_write_array(np.asarray(array)) for array in arrays]
    return struct.pack(">i", len(parts)) + b"".join(parts)


def read_ndlist(data: bytes | bytearray, max_unpacked_bytes: float = math.inf) -> list[NDArray[Any]]:
    """Also reads NumPy's .npz. Raises ValueError for anything else."""
    if data.startswith(b"PK"):
        archive = np.load(io.BytesIO(data))
        if sum(member.file_size for member in archive.zip.infolist()) > max_unpacked_bytes:
            raise ValueError(f"The arrays unpack to more than the limit of {max_unpacked_bytes} bytes.")
        return list(archive.values())
    stream = io.BytesIO(data)
    try:
        return [_read_array(stream) for _ in range(_number(stream, "i"))]
    except (struct.error, TypeError) as error:
        raise ValueError(f"The data is not an NDList: {error}") from error


def _write_array(array: NDArray[Any]) -> bytes:
    if array.dtype.kind not in "biuf":
        raise ValueError(f"An NDList holds numbers, not {array.dtype}.")
    data, rank = array.astype(array.dtype.newbyteorder("<")).tobytes(), array.ndim
    name = "BOOLEAN" if array.dtype.kind == "b" else array.dtype.name.upper()
    head = _text(_MAGIC) + struct.pack(">i?", _VERSION, False) + _text("default") + _text(name)
    shape = struct.pack(f">i{rank}qi{rank}h", rank, *array.shape, rank, *[ord("?")] * rank)
    return head + shape + struct.pack(">ci", b"<", len(data)) + data


def _read_array(stream: io.BytesIO) -> NDArray[Any]:
    if _read_text(stream) != _MAGIC or (version := _number(stream, "i")) > _VERSION:
        raise ValueError("The data is not an NDList.")
    if version > 1 and _number(stream, "?"):
        _read_text(stream)  # The array's name.
    _read_text(stream)  # The sparse format.
    dtype = np.dtype(_read_text(stream).lower().replace("boolean", "bool"))
    shape = [_number(stream, "q") for _ in range(_number(stream, "i"))]
    stream.read(2 * _number(stream, "i"))  # The layout.
    is_big_endian = version < _VERSION or stream.read(1) == b">"
    data = stream.read(_number(stream, "i"))
    return np.frombuffer(data, dtype.newbyteorder(">" if is_big_endian else "<")).reshape(shape).astype(dtype)


def _text(text: str) -> bytes:
    return struct.pack(">h", len(text)) + text.encode()


def _read_text(stream: io.BytesIO) -> str:
    return stream.read(_number(stream, "H")).decode()


def _number(stream: io.BytesIO, code: str) -> int:
    return int(struct.unpack(">" + code, stream.read(struct.calcsize(">" + code)))[0])
