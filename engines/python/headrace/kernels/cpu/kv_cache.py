"""The paged KV cache, packed as weight panels so that attention can use the matmul microkernel.

A layer is [kv head][block][keys, values]. A block holds BLOCK_SIZE tokens. Its keys are one panel, [dimension][token],
and its values are a panel for each GROUP dimensions, [token][dimension]. Latent attention stores no values: its keys
are transposed into that form as they are read. For int8, see int8_cache.py.
"""

from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic
from numpy.typing import NDArray

from headrace.kernels.cpu import emit
from headrace.kernels.cpu.emit import FLOATS, I32, LANES, Builder, Value
from headrace.kernels.cpu.formats import FORMATS, FP16, GROUP, SQUARE, WeightFormat
from headrace.kernels.cpu.isa import ISA
from headrace.kernels.cpu.memory import allocate, round_up
from headrace.kernels.cpu.vectors import VECTOR

BLOCK_SIZE = GROUP


def pad_heads(head_size: int | None, array: NDArray[Any], axis: int = 0) -> NDArray[Any]:
    """Zero-pads both RoPE halves of each head to whole vectors. `axis` runs over heads of `head_size`."""
    if not head_size or head_size % GROUP == 0:
        return array
    moved = np.moveaxis(array, axis, -1)
    halves = moved.reshape(*moved.shape[:-1], -1, head_size // 2)
    padded = np.pad(halves, [(0, 0)] * moved.ndim + [(0, -head_size % GROUP // 2)])
    return np.moveaxis(padded.reshape(*moved.shape[:-1], -1), -1, axis)


class KvCache:
    """One layer's KV cache."""

    def __init__(
        self, form: WeightFormat, num_heads: int, num_kv_heads: int, head_size: int, num_blocks: int, has_values: bool
    ) -> None:
        self.form, self.num_heads, self.num_kv_heads = form, num_heads, num_kv_heads
        self.head_size, self.padded_head_size = head_size, round_up(head_size, GROUP)
        self._key_bytes = self.padded_head_size // GROUP * form.square_bytes
        self.blocks = allocate((num_kv_heads, num_blocks, (1 + has_values) * self._key_bytes), np.uint8)

    def arguments(self) -> dict[str, Any]:
        sizes = *self.blocks.strides[:2], self._key_bytes, self.num_heads, self.num_kv_heads, self.padded_head_size
        return dict(zip(CACHE_FIELDS, (self.blocks, *sizes, self.form.is_integer), strict=True))


CACHE_FIELDS = (
    "cache",
    "head_bytes",
    "block_bytes",
    "key_bytes",
    "num_query_heads",
    "num_kv_heads",
    "head_size",
    "is_int8",
)


@intrinsic
def transpose_tile(_: Any, source: Any, target: Any) -> Any:
    """Transposes LANES by LANES floats, whose rows are GROUP floats apart on both sides."""

    def generate(context: Any, b: Builder, _: Any, arguments: Any) -> Value:
        rows = [emit.load(b, FLOATS, arguments[0], row * GROUP * 4) for row in range(LANES)]
        distance = 1
        while distance < LANES:  # Each round swaps one bit of the row's number with that bit of the lane's.
            kept = [LANES + lane - distance if lane & distance else lane for lane in range(LANES)]
            for low in (row for row in range(LANES) if not row & distance):
                x, y = rows[low], rows[low + distance]
                rows[low] = emit.pick(b, x, kept, y)
                rows[low + distance] = emit.pick(b, x, (lane + distance for lane in kept), y)
            distance *= 2
        for row, values in enumerate(rows):
            emit.store(b, values, arguments[1], row * GROUP * 4)
        return context.get_dummy_value()

    return types.none(types.int64, types.int64), generate


@intrinsic(prefer_literal=True)
def put_cached(_: Any, name: Any, address: Any, index: Any, stride: Any, values: Any) -> Any:
    """Stores a vector from element `index` on, a constant `stride` elements apart.

    Only finite values are stored: attention multiplies stale entries by zero, which must give zero.
    """
    form, step = FORMATS[name.literal_value], stride.literal_value
    size = form.square_bytes // SQUARE
    limit = float(np.finfo(np.float16 if form is FP16 else np.float32).max)

    def generate(context: Any, b: Builder, _: Any, arguments: Any) -> Value:
        _, address, index, _, values = arguments
        values = emit.smaller(b, emit.larger(b, values, emit.constant(FLOATS, -limit)), emit.constant(FLOATS, limit))
        values = ISA.narrow_half(b, values) if form is FP16 else values
        first = emit.offset(b, address, index, size)
        if step == 1:
            emit.store(b, values, first)
        else:
            for lane in range(LANES):
                emit.store(b, b.extract_element(values, I32(lane)), first, lane * step * size)
        return context.get_dummy_value()

    return types.none(name, types.int64, types.int64, stride, VECTOR), generate
