"""Quantises weights to int8 or int4, with a scale for each GROUP inputs of each output."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.kernels.cpu.emit import LANES
from headrace.kernels.cpu.formats.base import GROUP, SHIFTER
from headrace.kernels.cpu.jit import helper, kernel
from headrace.kernels.cpu.vectors import filled, if_at_least, load, maximum, minimum, multiply_add, store
from headrace.kernels.quantized import INT4, INT8, SPANS, Quantized

_INT8_ZERO = INT8.zero


def to_int8(weights: NDArray[np.float32]) -> Quantized:
    """Symmetric absmax quantisation."""
    peaks = np.empty((len(weights), weights.shape[1] // GROUP), np.uint32)
    _find_peaks(weights.view(np.uint32).reshape(-1), peaks.reshape(-1))
    exact = peaks.view(np.float32) / np.float32(127)
    scales = exact.astype(np.float16)
    scales.view(np.uint16)[:] += scales < exact  # Rounds the scale up, so that the absmax still fits.
    values = np.empty(weights.shape, np.uint8)
    _round(weights.reshape(-1), scales.astype(np.float32).reshape(-1), values.reshape(-1))
    return Quantized.in_groups(INT8, values, scales)


def to_int4(weights: NDArray[np.float32]) -> Quantized:
    """Tries each scale that SPANS gives, and keeps the one with the least squared error for each group."""
    columns = np.ascontiguousarray(weights.T)  # Each lane of a vector then works on an independent group.
    scales, zeros = np.empty((2, len(columns) // GROUP, len(weights)), np.float32)
    _search(columns, scales, zeros)
    values = np.ascontiguousarray(columns.astype(np.uint8).T)
    return Quantized.in_groups(INT4, values, scales.T.astype(np.float16), zeros=zeros.T.astype(np.uint8))


@kernel
def _find_peaks(bits: Any, peaks: Any) -> None:
    for group in range(len(peaks)):
        first, peak = np.uint64(group * GROUP), np.uint32(0)
        for i in range(GROUP):
            peak = max(peak, np.uint32(bits[first + np.uint64(i)] & 0x7FFFFFFF))
        peaks[group] = peak


@kernel
def _round(weights: Any, scales: Any, values: Any) -> None:
    for group in range(len(scales)):
        first, inverse = np.uint64(group * GROUP), np.float32(1) / max(scales[group], np.float32(1e-30))
        for i in range(GROUP):
            values[first + np.uint64(i)] = np.int32(np.rint(weights[first + np.uint64(i)] * inverse)) + _INT8_ZERO


@helper
def _level(value: Any, inverse: Any, zero: Any) -> Any:
    return minimum(15.0, maximum(0.0, multiply_add(value, inverse, zero) + SHIFTER - SHIFTER))


@kernel
def _search(columns: Any, scales: Any, zeros: Any) -> None:
    """Overwrites `columns` with the quantised values, 0 to 15."""
    width = columns.shape[1]
    for group in range(len(scales)):
        for first in range(0, width, LANES):
            own = columns.ctypes.data + (group * GROUP * width + first) * 4
            low, high = filled(0.0), filled(1e-20)
            for i in range(GROUP):
                low, high = minimum(low, load(own, i * width)), maximum(high, load(own, i * width))
            best, scale, zero = filled(-1.0), filled(0.0), filled(0.0)
            for span in SPANS:
                inverse = span / (high - low)
                centred = _level((low + high) * -0.5, inverse, 7.5)
                shared, energy = filled(0.0), filled(1e-20)
                for i in range(GROUP):
                    steps = _level(load(own, i * width), inverse, centred) - centred
                    shared = multiply_add(steps, load(own, i * width), shared)
                    energy = multiply_add(steps, steps, energy)
                explained = shared * shared / energy
                scale = if_at_least(best, explained, scale, shared / energy)
                zero, best = if_at_least(best, explained, zero, centred), maximum(best, explained)
            store(scales.ctypes.data, group * width + first, scale)
            store(zeros.ctypes.data, group * width + first, zero)
            inverse = 1.0 / maximum(1e-30, scale)
            for i in range(GROUP):
                store(own, i * width, _level(load(own, i * width), inverse, zero))
