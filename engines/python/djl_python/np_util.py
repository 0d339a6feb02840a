"""Arrays to and from DJL's NDList."""

from typing import Any

from djl_python.outputs import as_arrays
from headrace.dialects.djl.ndlist import read_ndlist, write_ndlist


def to_nd_list(np_list: Any) -> bytearray:
    return bytearray(write_ndlist(as_arrays(np_list)))


def from_nd_list(encoded: bytes | bytearray) -> list[Any]:
    return read_ndlist(encoded)
