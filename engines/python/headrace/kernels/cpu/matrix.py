"""Packs a weight matrix into the panels that the matrix product reads."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.kernels.bfloat16 import BFLOAT16, to_float32
from headrace.kernels.cpu.formats import BF16, BF16_DOT, FP16, FP32, GROUP, INT8, Format
from headrace.kernels.cpu.isa import ISA
from headrace.kernels.cpu.jit import kernel
from headrace.kernels.cpu.memory import allocate, round_up

_ELEMENTS: dict[Format, Any] = {FP32: np.float32, FP16: np.float16, BF16: BFLOAT16, BF16_DOT: BFLOAT16, INT8: np.uint8}
_SQUARE = GROUP * GROUP
_INT8_BIAS = ISA.int8_bias
_PANELS_AT_ONCE = 8  # Keeps the copies made while packing small enough for the CPU's cache.


class Matrix:
    """[outputs, inputs] weights with a bias, both padded with zeros to whole groups."""

    def __init__(self, form: Format, weights: NDArray[Any], bias: NDArray[Any] | None = None) -> None:
        self.form = form
        self.num_panels, self.num_groups = (round_up(size, GROUP) // GROUP for size in weights.shape)
        self.bias = np.zeros(self.num_panels * GROUP, np.float32)
        if bias is not None:
            self.bias[: len(bias)] = bias
        self.squares = allocate((self.num_panels, self.num_groups, form.square_bytes), np.uint8, huge_pages=True)
        values = self.squares[:, :, : _SQUARE * form.weight_bytes].view(_ELEMENTS[form])
        self._values = values.reshape(self.num_panels, self.num_groups, -1, GROUP, form.step_inputs)
        self._scales = self.squares[:, :, _SQUARE * form.weight_bytes :].view(np.uint16)
        for first in range(0, self.num_panels, _PANELS_AT_ONCE):
            self._pack(
                slice(first, first + _PANELS_AT_ONCE), weights[first * GROUP : (first + _PANELS_AT_ONCE) * GROUP]
            )

    def rows(self, indices: NDArray[np.int32]) -> NDArray[np.float32]:
        """Unpacks some outputs' weights. An embedding is read this way, so that a tied one needs no second copy."""
        panels, columns = np.divmod(indices, GROUP)
        values = self._values[panels, :, :, columns].reshape(len(indices), self.num_groups, GROUP)
        if self.form is INT8:
            scales = to_float32(self._scales[panels, :, columns])
            values = (values - np.uint8(_INT8_BIAS)).view(np.int8) * scales[:, :, None]
        return to_float32(values.reshape(len(indices), -1))

    def _pack(self, panels: slice, weights: NDArray[Any]) -> None:
        target = self._values[panels]
        if weights.dtype != target.dtype:
            if target.dtype == BFLOAT16:
                raise ValueError("the weights mix bfloat16 with another precision; set option.engine=transformers")
            weights = to_float32(weights)
        padded = np.zeros(
            (len(target) * GROUP, self.num_groups * GROUP), np.float32 if self.form is INT8 else target.dtype
        )
        padded[: weights.shape[0], : weights.shape[1]] = weights
        if self.form is INT8:
            whole, scales = np.empty(padded.shape, np.uint8), np.empty(padded.size // GROUP, np.uint16)
            _quantize(padded.reshape(-1), whole.reshape(-1), scales)
            self._scales[panels] = scales.reshape(len(target), GROUP, -1).transpose(0, 2, 1)
            padded = whole
        step = f"u{self.form.step_inputs * self.form.weight_bytes}"  # Moved as one word, which is much quicker.
        steps = padded.view(step).reshape(len(target), GROUP, self.num_groups, -1)
        target.view(step)[..., 0] = steps.transpose(0, 2, 3, 1)


@kernel
def _quantize(weights: Any, whole: Any, scales: Any) -> None:
    bits = weights.view(np.uint32)
    for group in range(len(scales)):
        first = np.uint64(group * GROUP)
        peak = np.uint32(0)
        for i in range(GROUP):
            peak = max(peak, np.uint32(bits[first + np.uint64(i)] & 0x7FFFFFFF))
        exact = np.float32(max(np.uint32(peak).view(np.float32), np.float32(1e-30)) / np.float32(127))
        scales[group] = (exact.view(np.uint32) + 0xFFFF) >> 16  # To bfloat16, upwards so that the peak still fits.
        inverse = np.float32(1) / np.uint32(scales[group] << 16).view(np.float32)
        for i in range(GROUP):
            whole[first + np.uint64(i)] = np.int32(np.rint(weights[first + np.uint64(i)] * inverse)) + _INT8_BIAS
