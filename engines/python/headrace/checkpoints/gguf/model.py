"""What planning needs to know of a GGUF file, from its header alone."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from headrace.checkpoints.gguf.blocks import FLOAT_TYPES, PACKED_BITS, PLACED_BITS, UNPACKERS
from headrace.checkpoints.gguf.configs import Config, UnsupportedError, config_of
from headrace.checkpoints.gguf.header import Header, Tensor, read_header
from headrace.checkpoints.gguf.names import is_read
from headrace.checkpoints.gguf.vocabulary import unsupported_tokenizer
from headrace.contracts.errors import ConfigError

_MAX_GROWTH = 2  # People choose such a file because a wider one does not fit.
_SAMPLING = {
    "temp": "temperature",
    "penalty_repeat": "repetition_penalty",
    **{k: k for k in ("top_k", "top_p", "min_p")},
}


def read_gguf_config(file: Path) -> Config:
    """Raises UnsupportedError if the native backend does not run the file."""
    header = read_header(file)
    try:
        config = config_of(header)
    except KeyError as error:
        raise UnsupportedError(f"a GGUF file without {error.args[0]}") from error
    except (TypeError, ValueError, IndexError, ZeroDivisionError) as error:
        raise ConfigError(f"{file}: its metadata is unusable: {error}") from error
    kinds = {tensor.kind for tensor in header.tensors.values()} - {*FLOAT_TYPES, *UNPACKERS}
    obstacles = [
        unsupported_tokenizer(header.metadata),
        *(f"the GGUF type {kind}" for kind in sorted({*kinds, *map(str, header.unknown_types)})),
        *(
            f"the GGUF tensor {name[:80]!r}"
            for name in header.tensors
            if not is_read(name, config["num_hidden_layers"])
        ),
        *("weights that were rotated before quantising" for key in header.metadata if "hadamard" in key),
    ]
    if packed_bytes(header) > _MAX_GROWTH * sum(tensor.num_bytes for tensor in header.tensors.values()):
        obstacles.append("a file that is mostly of 1- and 2-bit types, which it would hold at over twice the size")
    if obstacle := next(filter(None, obstacles), None):
        raise UnsupportedError(obstacle)
    return config


def packed_bytes(header: Header, on_gpu: bool = False) -> int:
    """About what the weights take in memory. A GPU holds the embeddings as floats."""
    return sum(
        _bytes(tensor, PACKED_BITS if not on_gpu else dict.fromkeys(UNPACKERS, 16) if "embd" in name else PLACED_BITS)
        for name, tensor in header.tensors.items()
    )


def _bytes(tensor: Tensor, bits: Mapping[str, float]) -> int:
    """As stored, unless `bits` has the tensor's type."""
    if tensor.kind in bits:
        return int(math.prod(tensor.shape) * bits[tensor.kind] / 8)
    return tensor.num_bytes


def read_sampling(file: Path) -> dict[str, Any]:
    """The recommended sampling values, under generation_config.json's names."""
    metadata = read_header(file).metadata
    stored = {name: metadata.get(f"general.sampling.{key}") for key, name in _SAMPLING.items()}
    return {name: round(value, 6) for name, value in stored.items() if isinstance(value, int | float)}
