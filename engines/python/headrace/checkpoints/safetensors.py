"""Maps a model's safetensors files, one tensor at a time."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from headrace.contracts.errors import ConfigError
from headrace.kernels.bfloat16 import BFLOAT16

_DTYPES: dict[str, np.dtype[Any]] = {"F32": np.dtype(np.float32), "F16": np.dtype(np.float16), "BF16": BFLOAT16}
_MIXTRAL_NAMES = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}
_BASE_MODEL = re.compile(r"^(bert\.|roberta\.|(?=(embed\w+|layers|\w*norm|encoder|pooler|per_layer\w+)\.))")
_EMBEDDING = re.compile(r"model\.embeddings\.((word|tok)_embeddings\.|(?=weight|$))")


def canonical_name(name: str) -> str:
    """Maps a tensor's name to that in a plain language model, whatever wraps the model, or if nothing does."""
    name = name.replace("language_model.", "").replace("text_model.", "").replace("block_sparse_moe", "mlp")
    name = _EMBEDDING.sub("model.embed_tokens.", _BASE_MODEL.sub("model.", name.replace("backbone.", "model.")))
    name = name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")
    return re.sub(r"(?<=\d\.)w[123](?=\.)", lambda match: _MIXTRAL_NAMES[match[0]], name)


class Checkpoint:
    """`safetensors` only validates the files here: it reads bfloat16 through imports that add seconds to the start."""

    def __init__(self, directory: Path, stem: str = "model", rename: Callable[[str], str] = str) -> None:
        self._directory = directory
        index = directory / f"{stem}.safetensors.index.json"
        shards = (
            set(json.loads(index.read_bytes())["weight_map"].values()) if index.exists() else {f"{stem}.safetensors"}
        )
        self._tensors: dict[str, tuple[Path, int, Any]] = {}
        for file in (directory / shard for shard in shards):
            try:
                with safe_open(file, framework="numpy"), file.open("rb") as stream:
                    header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
                    self._tensors |= {rename(name): (file, stream.tell(), entry) for name, entry in header.items()}
            except SafetensorError as error:
                raise ConfigError(f"{file}: the file is damaged or incomplete: {error}") from error

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def shape(self, name: str) -> tuple[int, ...] | None:
        return tuple(self._tensors[name][2]["shape"]) if name in self else None

    def dtype(self, name: str) -> str | None:
        return str(self._tensors[name][2]["dtype"]) if name in self else None

    def has_nonzero(self, name: str) -> bool:
        file, data_start, entry = self._tensors[name]
        start, end = entry["data_offsets"]
        return bool(np.fromfile(file, np.uint8, end - start, offset=data_start + start).any())

    def shapes(self) -> dict[str, list[int]]:
        return {name: entry["shape"] for name, (_, _, entry) in self._tensors.items() if name != "__metadata__"}

    def read(self, name: str, *shape: int) -> NDArray[Any]:
        """The kernels trust their sizes, so a tensor must have the shape that the config implies."""
        return self._map(name, shape, _DTYPES, "floats")

    def read_integers(self, name: str, *shape: int) -> NDArray[np.int32]:
        return self._map(name, shape, {"I32": np.dtype(np.int32)}, "I32")

    def read_bytes(self, name: str, dtype: str, *shape: int) -> NDArray[np.uint8]:
        """A tensor of a one-byte type, such as F8_E4M3, as its bits."""
        return self._map(name, shape, {dtype: np.dtype(np.uint8)}, dtype)

    def _map(self, name: str, shape: tuple[int, ...], dtypes: dict[str, np.dtype[Any]], kind: str) -> NDArray[Any]:
        if name not in self._tensors:
            raise ConfigError(f"{self._directory}: the weights lack {name}")
        file, data_start, entry = self._tensors[name]
        if entry["shape"] != list(shape) or entry["dtype"] not in dtypes:
            found = f"{entry['dtype']} {entry['shape']}"
            raise ConfigError(f"{file}: {name} is {found}, but config.json implies {kind} {list(shape)}")
        return np.asarray(np.memmap(file, dtypes[entry["dtype"]], "r", data_start + entry["data_offsets"][0], shape))
