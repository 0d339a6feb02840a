"""Reads the weights that a model's layers declare."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.checkpoints.awq_gptq import read_int4
from headrace.checkpoints.experts import read_stacked, read_stacked_bias
from headrace.checkpoints.fp8 import is_fp8, read_fp8
from headrace.checkpoints.quantization import int4_layout
from headrace.checkpoints.safetensors import Checkpoint
from headrace.kernels.bfloat16 import BFLOAT16, to_bfloat16, to_float32
from headrace.kernels.int4 import Int4, Weight, as_floats
from headrace.layers.model import Model
from headrace.layers.weights import Linear, Role, Table, Vector


class Projection(NamedTuple):
    weight: Weight  # As stored.
    bias: NDArray[np.float32]  # Zeros if the model has none.


class WeightReader:
    """Maps tensors on demand and keeps none, so that a loader holds only the tensors that it is working on."""

    def __init__(self, checkpoint: Checkpoint, model: Model, quantization: Mapping[str, Any] | None) -> None:
        self.quantization = quantization or {}  # The config's `quantization_config`.
        self.is_int4 = bool(int4_layout(self.quantization))  # AWQ or GPTQ.
        self._checkpoint = checkpoint
        self._model = model

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        """The dtype in which the checkpoint stores its float weights."""
        linear = self._model.embedding if self.quantization else self._model.lora_targets[0]
        return np.asarray(self.projections(linear)[0].weight).dtype

    def is_tied(self, linear: Linear) -> bool:
        """As in `transformers`, a stored LM head that differs from the embedding is used, whatever the config says."""
        if not linear.tied_to or not self._is_stored(linear):
            return linear.tied_to is not None
        own, other = (np.asarray(self.projections(matrix)[0].weight) for matrix in (linear, linear.tied_to))
        return all(map(np.array_equal, own, other))

    def is_quantized(self, linear: Linear) -> bool:
        """Whether it is stored as AWQ, GPTQ or FP8, which take time to unpack."""
        name = linear.parts[0].name.format(0)
        return f"{name}.qweight" in self._checkpoint or is_fp8(self._checkpoint, f"{name}.weight")

    def projections(self, linear: Linear, expert: int = 0) -> list[Projection]:
        """This rank's slice of each part."""
        if linear.role is Role.EMBEDDING and self._model.ties_embeddings and not self._is_stored(linear):
            linear = self._model.lm_head if self._is_stored(self._model.lm_head) else linear
        sizes = {part.name: part.num_stored_rows for part in linear.parts}
        stored = {name: self._projection(name, expert, size, linear) for name, size in sizes.items()}
        has_bias = not (linear.columns and linear.columns.start)  # A row-parallel bias is added on the first rank only.
        slices = ((stored[part.name], part.index) for part in linear.parts)
        columns = linear.column_index
        own = [Projection(whole.weight[rows, columns], whole.bias[rows] * has_bias) for whole, rows in slices]
        return [_by_head(own[0].weight, linear)] if linear.num_heads else own

    def table(self, table: Table) -> NDArray[Any]:
        """Mapped, as stored."""
        return self._checkpoint.read(table.name, table.num_rows, table.num_slices * table.slice_size)

    def vectors(self, vector: Vector) -> list[NDArray[np.float32]]:
        """This rank's slice of each part."""
        stored = (self._floats(part.name, part.num_stored_rows, *vector.row_shape)[part.index] for part in vector.parts)
        return [(values + np.float32(vector.offset)) * np.float32(vector.scale) for values in stored]

    def _is_stored(self, linear: Linear) -> bool:
        return f"{linear.parts[0].name}.weight" in self._checkpoint

    def _projection(self, template: str, expert: int, num_outputs: int, linear: Linear) -> Projection:
        checkpoint, name, weight, bias = self._checkpoint, template.format(expert), None, None
        if linear.num_experts:
            shape = linear.num_experts, num_outputs, linear.num_inputs
            weight = read_stacked(checkpoint, template, expert, shape, self._read_floats)
            bias = read_stacked_bias(checkpoint, template, expert, (linear.num_experts, num_outputs))
        if f"{name}.bias" in checkpoint:
            bias = checkpoint.read(f"{name}.bias", num_outputs)
        weight = self._weight(name, num_outputs, linear.num_inputs) if weight is None else weight
        return Projection(weight, np.zeros(num_outputs, np.float32) if bias is None else to_float32(bias))

    def _weight(self, name: str, num_outputs: int, num_inputs: int) -> Weight:
        checkpoint = self._checkpoint
        if self.is_int4 and f"{name}.qweight" in checkpoint:
            return read_int4(checkpoint, name, num_outputs, num_inputs, self.quantization)
        return self._read_floats(f"{name}.weight", (num_outputs, num_inputs))

    def _read_floats(self, name: str, shape: tuple[int, ...], expert: int = 0) -> NDArray[Any]:
        """A matrix, or that expert's out of a stack of them."""
        if not is_fp8(self._checkpoint, name):
            return self._checkpoint.read(name, *shape)[expert if len(shape) == 3 else ...]
        floats = read_fp8(self._checkpoint, name, shape, self.quantization, expert)
        return to_bfloat16(floats) if self.dtype == BFLOAT16 else floats.astype(self.dtype)

    def _floats(self, name: str, *shape: int) -> NDArray[np.float32]:
        return to_float32(self._checkpoint.read(name, *shape)).copy()  # A view would keep the file mapped.


def _by_head(weight: Weight, linear: Linear) -> Projection:
    """The blocks of a block-diagonal matrix, one below the other."""
    blocks = (as_floats(weight) if isinstance(weight, Int4) else weight).reshape(
        linear.num_heads, -1, linear.num_inputs
    )
    stacked = np.concatenate(blocks.transpose(0, 2, 1) if linear.is_transposed else blocks)
    stacked = np.insert(stacked, list(linear.zero_columns), 0, axis=1)
    return Projection(stacked, np.zeros(len(stacked), np.float32))
