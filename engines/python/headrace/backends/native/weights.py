"""Reads the weights that a model's layers declare."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.checkpoints.awq_gptq import read_int4
from headrace.checkpoints.safetensors import Checkpoint
from headrace.kernels.bfloat16 import to_float32
from headrace.kernels.int4 import Weight
from headrace.layers.model import Model
from headrace.layers.weights import Linear, Role, Vector

_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj")


class Projection(NamedTuple):
    weight: Weight  # As stored.
    bias: NDArray[np.float32]  # Zeros if the model has none.


class WeightReader:
    """Maps tensors on demand and keeps none, so that a loader holds only the tensors that it is working on."""

    def __init__(self, checkpoint: Checkpoint, model: Model, quantization: Mapping[str, Any] | None) -> None:
        self.quantization = quantization  # The config's `quantization_config`.
        self._checkpoint = checkpoint
        self._model = model

    @property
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

    def projections(self, linear: Linear, expert: int = 0) -> list[Projection]:
        """This rank's slice of each part."""
        if linear.role is Role.EMBEDDING and self._model.ties_embeddings and not self._is_stored(linear):
            linear = self._model.lm_head if self._is_stored(self._model.lm_head) else linear
        sizes = {part.name: part.num_stored_rows for part in linear.parts}
        stored = {name: self._projection(name.format(expert), size, linear) for name, size in sizes.items()}
        has_bias = not (linear.columns and linear.columns.start)  # A row-parallel bias is added on the first rank only.
        slices = ((stored[part.name], part.index) for part in linear.parts)
        columns = linear.column_index
        return [Projection(whole.weight[rows, columns], whole.bias[rows] * has_bias) for whole, rows in slices]

    def vectors(self, vector: Vector) -> list[NDArray[np.float32]]:
        """This rank's slice of each part."""
        stored = (self._floats(part.name, part.num_stored_rows, *vector.row_shape)[part.index] for part in vector.parts)
        return [(values + np.float32(vector.offset)) * np.float32(vector.scale) for values in stored]

    def _is_stored(self, linear: Linear) -> bool:
        return f"{linear.parts[0].name}.weight" in self._checkpoint

    def _projection(self, name: str, num_outputs: int, linear: Linear) -> Projection:
        has_bias = f"{name}.bias" in self._checkpoint
        bias = self._floats(f"{name}.bias", num_outputs) if has_bias else np.zeros(num_outputs, np.float32)
        return Projection(self._weight(name, num_outputs, linear.num_inputs, linear.num_experts), bias)

    def _weight(self, name: str, num_outputs: int, num_inputs: int, num_experts: int) -> Weight:
        checkpoint = self._checkpoint
        if self.quantization and f"{name}.qweight" in checkpoint:
            return read_int4(checkpoint, name, num_outputs, num_inputs, self.quantization)
        if not (match := _EXPERT.fullmatch(name)) or f"{match[1]}.down_proj" not in checkpoint:
            return checkpoint.read(f"{name}.weight", num_outputs, num_inputs)
        prefix, expert, kind = match[1], int(match[2]), match[3]  # All of the experts are stacked in two tensors.
        if kind == "down":
            return np.asarray(checkpoint.read(f"{prefix}.down_proj", num_experts, num_outputs, num_inputs)[expert])
        gate_up = checkpoint.read(f"{prefix}.gate_up_proj", num_experts, 2 * num_outputs, num_inputs)[expert]
        return np.split(gate_up, 2)[kind == "up"]

    def _floats(self, name: str, *shape: int) -> NDArray[np.float32]:
        return to_float32(self._checkpoint.read(name, *shape)).copy()  # A view would keep the file mapped.
