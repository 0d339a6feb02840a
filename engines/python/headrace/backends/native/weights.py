"""Reads the weights that a model's layers declare."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.checkpoints.gguf.weights import QuantizedTable
from headrace.checkpoints.stored_weights import StoredWeights
from headrace.kernels.bfloat16 import to_float32
from headrace.kernels.quantized import Quantized, Weight, as_floats
from headrace.layers.model import Model
from headrace.layers.weights import Linear, Part, Role, Table, Vector


class Projection(NamedTuple):
    weight: Weight  # As stored.
    bias: NDArray[np.float32]  # Zeros if the model has none.


class WeightReader:
    """Maps tensors on demand and keeps none, so that a loader holds only the tensors that it is working on."""

    def __init__(self, stored: StoredWeights, model: Model) -> None:
        self.stored = stored
        self._model = model

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        """The dtype in which the checkpoint stores its float weights."""
        linear = self._embedding if self.stored.quantization else self._model.lora_targets[0]
        return self.stored.float_type(linear.parts[0].name)

    def is_tied(self, linear: Linear) -> bool:
        """As in `transformers`, a stored LM head that differs from the embedding is used, whatever the config says."""
        if not linear.tied_to or not self._is_stored(linear):
            return linear.tied_to is not None
        own, other = (self.projections(matrix)[0].weight for matrix in (linear, linear.tied_to))
        return not (isinstance(own, Quantized) or isinstance(other, Quantized)) and all(map(np.array_equal, own, other))

    def projections(self, linear: Linear, expert: int = 0) -> list[Projection]:
        """This rank's slice of each part."""
        linear = self._embedding if linear.role is Role.EMBEDDING else linear
        sizes = {part.name: part.num_stored_rows for part in linear.parts}
        stored = {name: self._projection(name, expert, size, linear) for name, size in sizes.items()}
        slices = ((stored[part.name], part.index) for part in linear.parts)
        columns = linear.column_index
        own = [Projection(whole.weight[rows, columns], whole.bias[rows] * linear.adds_bias) for whole, rows in slices]
        return [_by_head(own[0].weight, linear)] if linear.num_heads else own

    def whole(self, linear: Linear, part: Part) -> Projection:
        """One part, with every rank's rows and columns."""
        if linear.role is Role.EMBEDDING or self.is_tied(linear):
            (part,) = self._embedding.parts
        return self._projection(part.name, 0, part.num_stored_rows, linear)

    def table(self, table: Table) -> NDArray[Any] | QuantizedTable:
        """Mapped, as stored."""
        return self.stored.table(table.name, table.num_rows, table.num_slices * table.slice_size)

    def vectors(self, vector: Vector) -> list[NDArray[np.float32]]:
        """This rank's slice of each part."""
        stored = (self._floats(part.name, part.num_stored_rows, *vector.row_shape)[part.index] for part in vector.parts)
        return [(values + np.float32(vector.offset)) * np.float32(vector.scale) for values in stored]

    @property
    def _embedding(self) -> Linear:
        """A checkpoint with tied embeddings may hold only the LM head."""
        model = self._model
        is_in_head = model.ties_embeddings and not self._is_stored(model.embedding) and self._is_stored(model.lm_head)
        return model.lm_head if is_in_head else model.embedding

    def _is_stored(self, linear: Linear) -> bool:
        return f"{linear.parts[0].name}.weight" in self.stored

    def _projection(self, name: str, expert: int, num_outputs: int, linear: Linear) -> Projection:
        weight, bias = self.stored.matrix(name, num_outputs, linear.num_inputs, expert, linear.num_experts)
        return Projection(weight, np.zeros(num_outputs, np.float32) if bias is None else to_float32(bias))

    def _floats(self, name: str, *shape: int) -> NDArray[np.float32]:
        return to_float32(self.stored.floats(name, *shape)).copy()  # A view would keep the file mapped.


def _by_head(weight: Weight, linear: Linear) -> Projection:
    """The blocks of a block-diagonal matrix, one below the other."""
    blocks = (as_floats(weight).astype(np.float16) if isinstance(weight, Quantized) else weight).reshape(
        linear.num_heads, -1, linear.num_inputs
    )
    stacked = np.concatenate(blocks.transpose(0, 2, 1) if linear.is_transposed else blocks)
    stacked = np.insert(stacked, list(linear.zero_columns), 0, axis=1)
    return Projection(stacked, np.zeros(len(stacked), np.float32))
