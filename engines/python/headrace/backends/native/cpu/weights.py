"""Packs a model's weights as the CPU kernels read them."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.backends.native.weights import WeightReader
from headrace.checkpoints.gguf.weights import QuantizedTable
from headrace.kernels.bfloat16 import BFLOAT16
from headrace.kernels.cpu.formats import BF16, BF16_DOT, FORMATS, FP16, FP32, GROUP, INT8, WeightFormat
from headrace.kernels.cpu.isa import ISA
from headrace.kernels.cpu.kv_cache import pad_heads
from headrace.kernels.cpu.linear import interleave
from headrace.kernels.cpu.matrix import Matrix, compressed, pack, stack
from headrace.kernels.cpu.table import PackedTable, pack_table
from headrace.kernels.quantized import Quantized, Weight, are_alike, as_floats, join_outputs, pad_inputs
from headrace.layers.model import Model
from headrace.layers.weights import Linear, Role, Table, Vector

_MAX_PACKERS = 4  # Each packing thread holds one unpacked matrix in memory.


@dataclass(frozen=True, slots=True)
class Precision:
    """The settings that decide a format for float weights."""

    quantize: str | None
    dtype: str

    def format_for(self, role: Role, stored: np.dtype[Any]) -> WeightFormat:
        """Keeps the stored precision unless less is asked for: upcasting would take memory and change no result."""
        if role is Role.ROUTER:  # BF16 is as exact as FP32 for what is stored so, and half as much to read.
            return BF16 if stored == BFLOAT16 else FP32
        if self.quantize:  # In the LM head, int4's errors would go straight into the logits.
            return FORMATS[self.quantize] if role is Role.BLOCK else INT8
        if stored == BFLOAT16 or (stored == np.float32 and self.dtype == "bf16"):
            return BF16_DOT if ISA.has_bfloat16_dot and self.dtype != "fp32" else BF16
        return FP16 if stored == np.float16 else FP32


class PackedWeights:
    def __init__(self, model: Model, packed: list[Any]) -> None:
        """`packed` is what `pack_weights` gave."""
        self._packed = dict(zip(model.weights, packed, strict=True))
        self._packed[model.lm_head] = self._packed.get(model.lm_head) or self._packed[model.embedding]
        self._model = model

    def matrices(self, linear: Linear) -> list[Matrix]:
        """One, or several whose outputs lie side by side, where the linear's parts are stored in different formats."""
        matrices: list[Matrix] = self._packed[linear]
        return matrices

    def matrix(self, linear: Linear) -> Matrix:
        return self.matrices(linear)[0]

    def vector(self, vector: Vector | None) -> Any:
        """The vector's parts, concatenated, with their heads padded. None for None."""
        return vector and self._packed[vector]

    def table(self, table: Table) -> PackedTable | QuantizedTable:
        packed: PackedTable | QuantizedTable = self._packed[table]
        return packed

    @property
    def block_matrices(self) -> list[Matrix]:
        return [m for linear in self._model.linears if linear.role is Role.BLOCK for m in self.matrices(linear)]

    @property
    def input_format(self) -> WeightFormat:
        """The activation format of every LoRA adapter."""
        return self.block_matrices[0].form.wide

    @property
    def num_bytes(self) -> int:
        """Without the tables, of which only the rows in use need be in memory."""
        return sum(matrix.squares.nbytes for matrix in {m for own in self._model.linears for m in self.matrices(own)})


def pack_weights(model: Model, reader: WeightReader, precision: Precision, num_threads: int) -> Iterator[Any]:
    """Yields packed weights one by one, so that each can be saved and freed."""
    num_packers, pending = min(num_threads, _MAX_PACKERS), deque[Future[Any]]()
    with ThreadPoolExecutor(num_packers) as packers:
        for weight in model.weights:
            pending.append(packers.submit(_pack, weight, reader, precision))
            if len(pending) > 2 * num_packers:  # A slow disk holds the packers back.
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _pack(weight: Linear | Vector | Table, reader: WeightReader, precision: Precision) -> Any:
    if isinstance(weight, Table):
        if isinstance(table := reader.table(weight), QuantizedTable):
            return table
        return pack_table(lambda: np.asarray(reader.table(weight)), quantizes=bool(precision.quantize))
    if isinstance(weight, Vector):
        return join_parts(weight, *reader.vectors(weight))
    if reader.is_tied(weight):
        return None
    by_expert = [_pack_linear(weight, reader, precision, expert) for expert in range(weight.num_experts or 1)]
    matrices = [replace(stack(own), num_heads=weight.num_heads or 1) for own in zip(*by_expert, strict=True)]
    return [*map(compressed, matrices)] if weight.role in (Role.BLOCK, Role.LM_HEAD) else matrices


def _pack_linear(linear: Linear, reader: WeightReader, precision: Precision, expert: int) -> list[Matrix]:
    projections, matrices = reader.projections(linear, expert), []
    for own in _fusable(linear, [projection.weight for projection in projections]):
        weights, biases = zip(*projections[own], strict=True)
        join = partial(join_parts, replace(linear, parts=linear.parts[own]))
        joined = pad_inputs(partial(pad_heads, linear.input_head_size), join_outputs(join, *weights))
        if isinstance(joined, Quantized) and (
            linear.role is Role.ROUTER or (joined.scheme.is_fp8 and precision.quantize)
        ):
            joined = as_floats(joined)
        form = precision.format_for(
            linear.role, np.dtype(np.float32) if isinstance(joined, Quantized) else joined.dtype
        )
        matrices.append(pack(form, joined, join(*biases)))
    return matrices


def _fusable(linear: Linear, weights: list[Weight]) -> list[slice]:
    """Cuts the parts where their formats differ, if a panel ends there. Other differences are settled by widening."""
    starts, num_rows = [0], 0
    for number, part in enumerate(linear.parts[:-1] if not (linear.is_gated or linear.num_experts) else ()):
        num_rows += len(pad_heads(part.head_size, np.empty(part.num_rows)))
        if num_rows % GROUP == 0 and not are_alike(weights[number], weights[number + 1]):
            starts.append(number + 1)
    return [slice(start, end) for start, end in zip(starts, [*starts[1:], None], strict=True)]


def join_parts(weight: Linear | Vector, *arrays: NDArray[Any]) -> NDArray[Any]:
    """Joins the rows of a fused weight's parts: interleaved for gate and up, otherwise concatenated."""
    if isinstance(weight, Linear) and weight.is_gated:
        return interleave(*arrays)
    padded = [pad_heads(part.head_size, array) for part, array in zip(weight.parts, arrays, strict=True)]
    return np.concatenate(padded) if padded[1:] else padded[0]
