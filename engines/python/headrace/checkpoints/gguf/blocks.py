"""Unpacks GGUF's block types into integers and scales, without changing a weight's value."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.kernels.bfloat16 import BFLOAT16
from headrace.kernels.quantized import INT8, MXFP4, NVFP4, SUPERBLOCK, Quantized, Scheme, Weight, fp4_scales

Bytes = NDArray[np.uint8]

FLOAT_TYPES: dict[str, np.dtype[Any]] = {"F32": np.dtype(np.float32), "F16": np.dtype(np.float16), "BF16": BFLOAT16}

_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_Q4_0, _Q5_0 = Scheme("q4_0", 4, zero=8), Scheme("q5_0", 5, zero=16)
_Q4_1, _Q5_1 = Scheme("q4_1", 4, has_minimums=True), Scheme("q5_1", 5, has_minimums=True)
_Q2_K = Scheme("q2_k", 4, run=16, scales="nested", has_minimums=True)
_Q3_K = Scheme("q3_k", 4, zero=4, run=16, scales="nested")
_Q4_K = Scheme("q4_k", 4, scales="nested", has_minimums=True)
_Q5_K = Scheme("q5_k", 5, scales="nested", has_minimums=True)
_Q6_K = Scheme("q6_k", 6, zero=32, run=16, scales="nested")
_IQ4_NL, _IQ4_XS = Scheme("iq4_nl", 4, table=_IQ4_LEVELS), Scheme("iq4_xs", 4, table=_IQ4_LEVELS, scales="nested")


def unpack(kind: str, rows: Bytes) -> Weight:
    """`rows` is [row, byte]."""
    return rows.view(FLOAT_TYPES[kind]) if kind in FLOAT_TYPES else UNPACKERS[kind](rows)


def dequantize(kind: str, rows: Bytes) -> NDArray[np.float32]:
    import gguf

    return np.asarray(gguf.dequantize(rows, gguf.GGMLQuantizationType[kind]), np.float32)


def _fields(rows: Bytes, *sizes: int) -> list[Bytes]:
    """Splits each block into fields of those sizes in bytes. A field is [row, block, byte]."""
    return np.split(rows.reshape(len(rows), -1, sum(sizes)), np.cumsum(sizes[:-1]), axis=2)


def _bits(field: Bytes, count: int, width: int) -> Bytes:
    """Numbers of `count` bits, as [row, number]. Of each `width` bytes, all the lowest bits come first."""
    spans = np.ascontiguousarray(field).reshape(len(field), -1, 1, width)
    return np.asarray(spans >> np.arange(0, 8, count, dtype=np.uint8)[:, None] & 2**count - 1).reshape(len(field), -1)


def _halves(field: Bytes) -> NDArray[np.float16]:
    return np.ascontiguousarray(field).view(np.float16)[:, :, 0]


def _nested(scheme: Scheme, values: NDArray[Any], scales: NDArray[Any], *factors: Bytes, **more: Any) -> Quantized:
    expanded = (_halves(field).repeat(SUPERBLOCK // scheme.run, 1) for field in factors)
    more |= dict(zip(("scale_factors", "minimum_factors"), expanded, strict=False))
    return Quantized.in_groups(scheme, values, scales.reshape(len(values), -1).view(np.int8), **more)


def _q8_0(rows: Bytes) -> Quantized:
    scales, values = _fields(rows, 2, 32)
    return Quantized.in_groups(INT8, (values ^ 128).reshape(len(rows), -1), _halves(scales))


def _plain(scheme: Scheme, rows: Bytes) -> Quantized:
    scales, lowest, high, low = _fields(rows, 2, 2 * scheme.has_minimums, 4 * (scheme.bits - 4), 16)
    values = _bits(low, 4, 16) | _bits(high, 1, 1) << 4 if scheme.bits == 5 else _bits(low, 4, 16)
    minimums = -_halves(lowest) if scheme.has_minimums else None
    return Quantized.in_groups(scheme, values, _halves(scales), minimums=minimums)


def _mxfp4(rows: Bytes) -> Quantized:
    exponents, values = _fields(rows, 1, 16)
    return Quantized.in_groups(MXFP4, _bits(values, 4, 16), fp4_scales(exponents[:, :, 0]))


def _q2_k(rows: Bytes) -> Quantized:
    pairs, values, *factors = _fields(rows, 16, 64, 2, 2)
    minimums = (pairs >> 4).reshape(len(rows), -1).view(np.int8)
    return _nested(_Q2_K, _bits(values, 2, 32), pairs & 15, *factors, minimums=minimums)


def _q3_k(rows: Bytes) -> Quantized:
    high, low, low_scales, high_scales, factors = _fields(rows, 32, 64, 8, 4, 2)
    scales = (_bits(low_scales, 4, 8) | _bits(high_scales, 2, 4) << 4) - np.uint8(32)
    return _nested(_Q3_K, _bits(low, 2, 32) | _bits(high, 1, 32) << 2, scales, factors)


def _q4_or_q5_k(scheme: Scheme, rows: Bytes) -> Quantized:
    """Of eight 6-bit scales, and as many minimums, four fill their bytes. The others are spread over what is left."""
    *factors, first_scales, first_minimums, rest, high, low = _fields(rows, 2, 2, 4, 4, 4, 32 * (scheme.bits - 4), 128)
    scales, minimums = (
        np.concatenate([first & 63, nibbles | first >> 6 << 4], 2).reshape(len(rows), -1)
        for first, nibbles in ((first_scales, rest & 15), (first_minimums, rest >> 4))
    )
    values = _bits(low, 4, 32) | _bits(high, 1, 32) << 4 if scheme.bits == 5 else _bits(low, 4, 32)
    return _nested(scheme, values, scales, *factors, minimums=minimums.view(np.int8))


def _q6_k(rows: Bytes) -> Quantized:
    low, high, scales, factors = _fields(rows, 128, 64, 16, 2)
    return _nested(_Q6_K, _bits(low, 4, 64) | _bits(high, 2, 32) << 4, np.ascontiguousarray(scales), factors)


def _iq4_xs(rows: Bytes) -> Quantized:
    factors, high_scales, low_scales, values = _fields(rows, 2, 2, 4, 128)
    scales = (_bits(low_scales, 4, 1) | _bits(high_scales, 2, 1) << 4) - np.uint8(32)
    return _nested(_IQ4_XS, _bits(values, 4, 16), scales, factors)


def _from_floats(kind: str, scheme: Scheme, rows: Bytes) -> Quantized:
    """For the types with a codebook. Each run is dequantised, and given the scale that puts it on the table again."""
    runs, levels = dequantize(kind, rows).reshape(len(rows), -1, scheme.run), scheme.levels
    peaks, sizes = np.abs(runs).max(2), np.unique(np.abs(levels))
    indices = np.zeros(256, np.uint8)
    indices[levels.astype(np.int8).view(np.uint8)[::-1]] = np.arange(len(levels))[::-1]
    values, scales, is_open = np.zeros(runs.shape, np.uint8), np.zeros_like(peaks), peaks > 0
    for peak_level in sizes[sizes > 0][::-1]:
        scale = peaks[is_open] / peak_level
        steps = runs[is_open] / scale[:, None]
        found = indices[np.rint(steps).astype(np.int8).view(np.uint8)]
        fits = (np.abs(levels[found] - steps) < 1e-3).all(1)
        places = tuple(index[fits] for index in np.nonzero(is_open))
        values[places], scales[places], is_open[places] = found[fits], scale[fits], False
    return Quantized.in_groups(scheme, values.reshape(len(rows), -1), scales)


def _codebook(name: str, sizes: tuple[int, ...], run: Any = 32) -> Scheme:
    table = tuple(sorted({sign * size for size in sizes for sign in (1, -1)}))
    return Scheme(name, 4, table=table, run=run, scales="float32")


_CODEBOOKS = {
    **dict.fromkeys(("IQ1_S", "IQ1_M"), _codebook("iq1", (1, 7, 9), run=16)),
    **dict.fromkeys(("IQ2_XXS", "IQ2_XS", "IQ2_S"), _codebook("iq2", (8, 25, 43), run=16)),
    "IQ3_XXS": _codebook("iq3_xxs", (4, 12, 20, 28, 36, 44, 52, 62)),
    "IQ3_S": _codebook("iq3_s", tuple(range(1, 16, 2))),
    "NVFP4": NVFP4,
}
UNPACKERS: dict[str, Callable[[Bytes], Quantized]] = {
    **{scheme.name.upper(): partial(_plain, scheme) for scheme in (_Q4_0, _Q4_1, _Q5_0, _Q5_1, _IQ4_NL)},
    **{scheme.name.upper(): partial(_q4_or_q5_k, scheme) for scheme in (_Q4_K, _Q5_K)},
    **{"Q8_0": _q8_0, "Q2_K": _q2_k, "Q3_K": _q3_k, "Q6_K": _q6_k, "IQ4_XS": _iq4_xs, "MXFP4": _mxfp4},
    **{kind: partial(_from_floats, kind, scheme) for kind, scheme in _CODEBOOKS.items()},
}
PACKED_BITS = {"Q2_K": 5.2, "Q3_K": 4.6, "IQ3_XXS": 5, "IQ3_S": 5} | {
    k: 6 for k, s in _CODEBOOKS.items() if s.run == 16
}
"""For each weight, in the types that the CPU's kernels hold wider than the file does."""

PLACED_BITS = dict.fromkeys(UNPACKERS, 10) | {"Q4_0": 4.75, "Q4_1": 5, "Q4_K": 6, "Q8_0": 8.5, "MXFP4": 4.5}
"""The most for each weight on a GPU."""
