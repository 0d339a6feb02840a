"""Gives a model's weights by name, from safetensors in any quantisation, or from a GGUF file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from headrace.checkpoints.awq_gptq import read_int4
from headrace.checkpoints.experts import read_stacked, read_stacked_bias
from headrace.checkpoints.gguf.weights import GgufWeights, QuantizedTable
from headrace.checkpoints.quantization import int4_layout
from headrace.checkpoints.safetensors import Checkpoint, canonical_name
from headrace.checkpoints.scaled import is_scaled, read_scaled
from headrace.kernels.quantized import Weight


class StoredWeights(Protocol):
    """Tensors are mapped on demand. One whose shape is not as given raises ConfigError."""

    quantization: Mapping[str, Any]  # The config's `quantization_config`.
    num_bytes: int

    def __contains__(self, name: str) -> bool: ...

    def float_type(self, name: str) -> np.dtype[Any]:
        """The model's float type, given the name of a linear layer that is not quantised."""

    def is_quantized(self, name: str) -> bool:
        """Whether that linear layer takes time to unpack."""

    def floats(self, name: str, *shape: int) -> NDArray[Any]: ...

    def table(self, name: str, num_rows: int, width: int) -> NDArray[Any] | QuantizedTable: ...

    def matrix(
        self, name: str, num_outputs: int, num_inputs: int, expert: int = 0, num_experts: int = 0
    ) -> tuple[Weight, NDArray[Any] | None]:
        """A linear layer's weight and bias. With experts, `name` has "{}" for the number."""


def open_weights(path: Path, config: Any) -> StoredWeights:
    return GgufWeights(path, config) if path.is_file() else _Safetensors(path, config)


class _Safetensors:
    def __init__(self, folder: Path, config: Any) -> None:
        self.quantization: Mapping[str, Any] = getattr(config, "quantization_config", None) or {}
        self.num_bytes = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
        self._checkpoint = Checkpoint(folder, rename=canonical_name)

    def __contains__(self, name: str) -> bool:
        return name in self._checkpoint or f"{name}_packed" in self._checkpoint

    def float_type(self, name: str) -> np.dtype[Any]:
        return self.floats(f"{name}.weight", *(self._checkpoint.shape(f"{name}.weight") or ())).dtype

    def is_quantized(self, name: str) -> bool:
        return f"{name.format(0)}.qweight" in self._checkpoint or is_scaled(
            self._checkpoint, f"{name.format(0)}.weight"
        )

    def floats(self, name: str, *shape: int) -> NDArray[Any]:
        return self._checkpoint.read(name, *shape)

    table = floats

    def matrix(
        self, name: str, num_outputs: int, num_inputs: int, expert: int = 0, num_experts: int = 0
    ) -> tuple[Weight, NDArray[Any] | None]:
        checkpoint, own, weight, bias = self._checkpoint, name.format(expert), None, None
        if num_experts:
            weight = read_stacked(checkpoint, name, expert, (num_experts, num_outputs, num_inputs), self._read)
            bias = read_stacked_bias(checkpoint, name, expert, (num_experts, num_outputs))
        if weight is None and f"{own}.qweight" in checkpoint and int4_layout(self.quantization):
            weight = read_int4(checkpoint, own, num_outputs, num_inputs, self.quantization)
        weight = self._read(f"{own}.weight", (num_outputs, num_inputs)) if weight is None else weight
        return weight, checkpoint.read(f"{own}.bias", num_outputs) if f"{own}.bias" in checkpoint else bias

    def _read(self, name: str, shape: tuple[int, ...], expert: int = 0) -> Weight:
        """A matrix, or that expert's out of a stack of them."""
        if is_scaled(self._checkpoint, name):
            return read_scaled(self._checkpoint, name, shape, self.quantization, expert)
        return self._checkpoint.read(name, *shape)[expert if len(shape) == 3 else ...]
