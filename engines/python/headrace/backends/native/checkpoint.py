"""Reads a model's safetensors files, one tensor at a time."""

import json
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  Teaches NumPy bfloat16.
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from headrace.contracts.errors import ConfigError


class Checkpoint:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        index = directory / "model.safetensors.index.json"
        shards = set(json.loads(index.read_bytes())["weight_map"].values()) if index.exists() else {"model.safetensors"}
        self._files: dict[str, Path] = {}
        for file in (directory / shard for shard in shards):
            with self._open(file) as tensors:
                self._files |= dict.fromkeys(tensors.keys(), file)

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def read(self, name: str, *shape: int) -> NDArray[Any]:
        """The kernels trust their sizes, so a tensor must have the shape that the configuration implies."""
        if name not in self._files:
            raise ConfigError(f"{self._directory}: the weights lack {name}")
        # Opened for each tensor, so that the pages read do not stay mapped.
        with self._open(self._files[name]) as tensors:
            tensor: NDArray[Any] = tensors.get_tensor(name)
        if tensor.shape != shape or tensor.dtype.name not in ("float32", "float16", "bfloat16"):
            found = f"{tensor.dtype.name} {list(tensor.shape)}"
            raise ConfigError(f"{self._files[name]}: {name} is {found}, but config.json implies floats {list(shape)}")
        return tensor

    @staticmethod
    def _open(file: Path) -> Any:
        try:
            return safe_open(file, framework="numpy")
        except SafetensorError as error:
            raise ConfigError(f"{file}: the file is damaged or incomplete: {error}") from error
