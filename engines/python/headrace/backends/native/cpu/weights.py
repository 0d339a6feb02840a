"""Packs a model's weights, and its adapters', as the CPU kernels read them."""

from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.backends.native.lora import fuse_factors
from headrace.backends.native.weights import WeightReader
from headrace.contracts.adapter import Factors
from headrace.contracts.errors import ConfigError
from headrace.kernels.bfloat16 import BFLOAT16
from headrace.kernels.cpu.formats import BF16, FP32, INT4, INT8, WeightFormat
from headrace.kernels.cpu.kv_cache import pad_heads
from headrace.kernels.cpu.linear import interleave
from headrace.kernels.cpu.lora import MAX_RANK, PackedAdapter
from headrace.kernels.cpu.matrix import Matrix, compressed, pack, stack
from headrace.kernels.cpu.table import PackedTable, pack_table
from headrace.kernels.int4 import as_floats, in_order, join_outputs, pad_inputs
from headrace.layers.model import Model
from headrace.layers.weights import Linear, Role, Table, Vector

_MAX_PACKERS = 4  # Each packing thread holds one unpacked matrix in memory.


class PackedWeights:
    def __init__(self, model: Model, packed: list[Any]) -> None:
        """`packed` is what `pack_weights` gave."""
        self._packed = dict(zip(model.weights, packed, strict=True))
        self._packed[model.lm_head] = self._packed[model.lm_head] or self._packed[model.embedding]
        self._model = model

    def matrix(self, linear: Linear) -> Matrix:
        matrix: Matrix = self._packed[linear]
        return matrix

    def vector(self, vector: Vector | None) -> Any:
        """The vector's parts, concatenated, with their heads padded. None for None."""
        return vector and self._packed[vector]

    def table(self, table: Table) -> PackedTable:
        packed: PackedTable = self._packed[table]
        return packed

    @property
    def block_matrices(self) -> list[Matrix]:
        return [self.matrix(linear) for linear in self._model.linears if linear.role is Role.BLOCK]

    @property
    def input_format(self) -> WeightFormat:
        """The activation format of every LoRA target."""
        return self.block_matrices[0].form.wide

    @property
    def num_bytes(self) -> int:
        """Without the tables, of which only the rows in use need be in memory."""
        return sum(matrix.squares.nbytes for matrix in set(map(self.matrix, self._model.linears)))

    def pack_adapter(self, factors: Factors) -> PackedAdapter:
        fused = fuse_factors(self._model, factors)
        if (rank := max(len(a) for a, _ in factors.values())) > MAX_RANK:
            raise ConfigError(f"its rank is {rank}, and the native backend takes at most {MAX_RANK}")
        pairs: Mapping[Linear, Any] = {
            linear: (in_order(pad_heads(linear.input_head_size, a, 1), self.matrix(linear).order), _join(linear, *bs))
            for linear, (a, bs) in fused.items()
        }
        return PackedAdapter(self.input_format, [*map(pairs.get, self._model.lora_targets)])


def pack_weights(model: Model, reader: WeightReader, form: WeightFormat, num_threads: int) -> Iterator[Any]:
    """Yields packed weights one by one, so that each can be saved and freed. `form` applies to float weights."""
    num_packers, pending = min(num_threads, _MAX_PACKERS), deque[Future[Any]]()
    with ThreadPoolExecutor(num_packers) as packers:
        for weight in model.weights:
            pending.append(packers.submit(_pack, weight, reader, form))
            if len(pending) > 2 * num_packers:  # A slow disk holds the packers back.
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def format_for(role: Role, form: WeightFormat, is_quantized: bool) -> WeightFormat:
    """The format for float weights. In an int4 checkpoint they become int8, to share the int8 activations."""
    if role is Role.ROUTER:
        return FP32
    if form == INT4 and role is not Role.BLOCK:  # The LM head's errors would go straight into the logits.
        return INT8
    return INT8 if is_quantized and not form.is_integer and role in (Role.BLOCK, Role.GATE) else form


def _pack(weight: Linear | Vector | Table, reader: WeightReader, form: WeightFormat) -> Any:
    if isinstance(weight, Table):
        return pack_table(partial(reader.table, weight), quantizes=form.is_integer)
    if isinstance(weight, Vector):
        return _join(weight, *reader.vectors(weight))
    if reader.is_tied(weight):
        return None
    form = format_for(weight.role, form, reader.is_int4)
    matrix = stack([_pack_matrix(weight, reader, form, expert) for expert in range(weight.num_experts or 1)])
    matrix = replace(matrix, num_heads=weight.num_heads or 1)
    return compressed(matrix) if weight.role in (Role.BLOCK, Role.LM_HEAD) else matrix


def _pack_matrix(linear: Linear, reader: WeightReader, form: WeightFormat, expert: int) -> Matrix:
    weights, biases = zip(*reader.projections(linear, expert), strict=True)
    joined = join_outputs(partial(_join, linear), *weights)
    if linear.role is Role.ROUTER:  # BF16 is as exact as FP32 for what is stored so, and half as much to read.
        is_bfloat16 = isinstance(joined, np.ndarray) and joined.dtype == BFLOAT16
        joined, form = (joined, BF16) if is_bfloat16 else (as_floats(joined), form)
    return pack(form, pad_inputs(partial(pad_heads, linear.input_head_size), joined), _join(linear, *biases))


def _join(weight: Linear | Vector, *arrays: NDArray[Any]) -> NDArray[Any]:
    """Joins the rows of a fused weight's parts: interleaved for gate and up, otherwise concatenated."""
    if isinstance(weight, Linear) and weight.is_gated:
        return interleave(*arrays)
    padded = [pad_heads(part.head_size, array) for part, array in zip(weight.parts, arrays, strict=True)]
    return np.concatenate(padded) if padded[1:] else padded[0]
