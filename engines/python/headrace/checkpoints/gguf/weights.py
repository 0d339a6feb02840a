"""Gives a GGUF file's weights by their names in `transformers`, and undoes the converter's rearrangements."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.checkpoints.gguf.blocks import FLOAT_TYPES, dequantize, unpack
from headrace.checkpoints.gguf.header import Tensor, read_header
from headrace.checkpoints.gguf.names import stored_name
from headrace.contracts.errors import ConfigError
from headrace.kernels.quantized import Weight, as_floats, concatenated

_WITH_INTERLEAVED_ROPE = ("llama", "mistral3", "smollm3", "granite", "granitehybrid", "nemotron_h", "nemotron_h_moe")
_WITH_ONE_ADDED_TO_NORMS = ("gemma2", "gemma3", "qwen35", "qwen35moe", "qwen3next")
_WITH_TILED_VALUE_HEADS = ("qwen35", "qwen35moe")
_OTHER_NAMES = {"post_attention_norm": "ffn_norm", "_shexp": "", "ffn_gate_up.": "ffn_up."}  # If the first is absent.
_HALVES = {  # Two weights that a file may hold as one: the name of that, and whether this is its first part.
    **{"attn_qkv.": ("attn_qkv_gate.", True), "attn_gate.": ("attn_qkv_gate.", False)},
    **{"ssm_beta.": ("ssm_beta_alpha.", True), "ssm_alpha.": ("ssm_beta_alpha.", False)},
    **{"ffn_gate_exps.": ("ffn_gate_up_exps.", True), "ffn_up_exps.": ("ffn_gate_up_exps.", False)},
}


@dataclass(frozen=True, slots=True, eq=False)
class QuantizedTable:
    """An embedding that is only looked up, so it stays in the file's blocks."""

    kind: str
    blocks: NDArray[np.uint8]

    def rows(self, indices: NDArray[Any]) -> NDArray[np.float32]:
        return dequantize(self.kind, self.blocks[indices])


class GgufWeights:
    """Implements `StoredWeights`."""

    quantization: Mapping[str, Any] = {}

    def __init__(self, file: Path, config: Any) -> None:
        header = read_header(file)
        self._file, self._config, self._tensors = file, config, header.tensors
        self._architecture = header.metadata["general.architecture"]
        self.num_bytes = sum(tensor.num_bytes for tensor in self._tensors.values())

    def __contains__(self, name: str) -> bool:
        return self._stored_name(name) in self._tensors

    def float_type(self, name: str) -> np.dtype[Any]:
        """The largest matrix's in a block. bfloat16 if that is quantised, and for Gemma, which overflows float16."""
        in_blocks = (tensor for stored, tensor in self._tensors.items() if stored.startswith("blk."))
        kind = max(
            in_blocks, key=lambda tensor: math.prod(tensor.shape), default=self._tensor("token_embd.weight")
        ).kind
        overflows = kind == "F16" and self._architecture.startswith("gemma")
        return FLOAT_TYPES[kind if kind in FLOAT_TYPES and not overflows else "BF16"]

    def is_quantized(self, name: str) -> bool:
        tensor = self._tensors.get(self._stored_name(f"{name}.weight"))
        return not (tensor and tensor.kind in FLOAT_TYPES)

    def floats(self, name: str, *shape: int) -> NDArray[Any]:
        stored = self._stored_name(name)
        values = as_floats(self._whole(stored, math.prod(shape))).reshape(shape)
        if stored.endswith("ssm_a"):
            values = np.log(-values)
        is_norm = stored.endswith("norm.weight") and not stored.endswith("ssm_norm.weight")
        values -= is_norm and self._architecture in _WITH_ONE_ADDED_TO_NORMS
        return np.asarray(values[self._row_order(stored, len(values))])

    def table(self, name: str, num_rows: int, width: int) -> NDArray[Any] | QuantizedTable:
        stored = self._stored_name(name)
        tensor = self._checked(stored, max(num_rows, self._tensor(stored).shape[0]), width)
        rows = tensor.map()[:num_rows]  # The converter cuts only the main embedding down to the tokenizer's size.
        return rows.view(FLOAT_TYPES[tensor.kind]) if tensor.kind in FLOAT_TYPES else QuantizedTable(tensor.kind, rows)

    def matrix(
        self, name: str, num_outputs: int, num_inputs: int, expert: int = 0, num_experts: int = 0
    ) -> tuple[Weight, NDArray[Any] | None]:
        stored, stack = self._stored_name(f"{name}.weight"), (num_experts,) * bool(num_experts)
        if stored.endswith("kv_b_proj.weight"):
            return self._latent_blocks(stored.partition("self_attn")[0], num_inputs), None
        if "ffn_gate_up" in stored and stored not in self._tensors:
            return self._gate_and_up(name, num_outputs, num_inputs, expert, num_experts)
        order, bias = self._row_order(stored, num_outputs), None
        if (bias_name := stored.removesuffix("weight") + "bias") in self._tensors:
            bias = as_floats(self._whole(bias_name, max(1, num_experts) * num_outputs)).reshape(-1, num_outputs)[expert]
        tensor, rows = self._rows(stored, stack, num_outputs, num_inputs, expert)
        weight = unpack(tensor.kind, rows[order])
        if stored.endswith("ssm_out.weight") and self._architecture in _WITH_TILED_VALUE_HEADS:
            weight = weight[:, self._untiled(0, num_inputs)]
        return weight, None if bias is None else bias[order]

    def _stored_name(self, name: str) -> str:
        stored = stored_name(name)
        others = (stored.replace(old, new) for old, new in _OTHER_NAMES.items() if old in stored)
        is_split = "ffn_gate_up" in stored and stored.replace("gate_up", "gate") in self._tensors
        return stored if stored in self._tensors or is_split else next(others, stored)

    def _rows(
        self, stored: str, stack: tuple[int, ...], num_outputs: int, num_inputs: int, expert: int
    ) -> tuple[Tensor, NDArray[np.uint8]]:
        layer, own = ".".join(stored.split(".")[:2]) + ".", stored.split(".", 2)[-1].removesuffix("weight")
        index: Any = slice(None)
        if stored not in self._tensors and own in _HALVES:
            joined, is_first = _HALVES[own]
            stored, index = f"{layer}{joined}weight", slice(num_outputs) if is_first else slice(-num_outputs, None)
            if stored not in self._tensors and own.startswith("ssm"):  # Qwen3-Next: both, for each key head.
                by_head = np.arange(2 * num_outputs).reshape(self._config.linear_num_key_heads, 2, -1)
                stored, index = f"{layer}ssm_ba.weight", by_head[:, int(not is_first)].ravel()
            num_outputs = max(2 * num_outputs * own.startswith(("ssm", "ffn")), num_outputs)
            num_outputs = self._tensor(stored).shape[0] if own.startswith("attn") else num_outputs
        tensor = self._checked(stored, *stack, num_outputs, num_inputs)
        return tensor, tensor.map().reshape(-1, num_outputs, tensor.row_bytes)[expert][index]

    def _gate_and_up(self, name: str, num_outputs: int, *more: int) -> tuple[Weight, NDArray[Any] | None]:
        """gpt-oss alternates their rows, and Granite has one after the other."""
        prefix = name.rpartition(".")[0]
        weights, biases = zip(
            *(self.matrix(f"{prefix}.{part}_proj", num_outputs // 2, *more) for part in ("gate", "up")), strict=True
        )
        order: Any = np.arange(num_outputs).reshape(2, -1).T.ravel() if self._architecture == "gpt-oss" else slice(None)
        return concatenated(*weights)[order, :], None if biases[0] is None else np.concatenate(biases)[order]

    def _latent_blocks(self, layer: str, latent_size: int) -> Weight:
        """The file has each head's key block transposed, so the two cannot be joined while quantised."""
        config = self._config
        shapes = {"k": (latent_size, config.qk_nope_head_dim), "v": (config.v_head_dim, latent_size)}
        tensors = (self._checked(f"{layer}attn_{k}_b.weight", config.num_attention_heads, *shapes[k]) for k in shapes)
        keys, values = (dequantize(tensor.kind, tensor.map()) for tensor in tensors)
        floats = np.concatenate([keys.transpose(0, 2, 1), values], 1).reshape(-1, latent_size)
        return floats if self._tensor(f"{layer}attn_k_b.weight").kind == "F32" else floats.astype(np.float16)

    def _row_order(self, stored: str, count: int) -> Any:
        """Where each of the original rows is stored."""
        own, config = stored.split(".")[2] if stored.startswith("blk.") else "", self._config
        if own in ("attn_q", "attn_k") and self._architecture in _WITH_INTERLEAVED_ROPE:
            return np.arange(count).reshape(-1, config.head_dim // 2, 2).transpose(0, 2, 1).ravel()
        if self._architecture in _WITH_TILED_VALUE_HEADS:
            if own in ("attn_qkv", "ssm_conv1d"):
                return self._untiled(2 * config.linear_num_key_heads * config.linear_key_head_dim, count)
            if own in ("attn_gate", "ssm_alpha", "ssm_beta", "ssm_a", "ssm_dt"):
                return self._untiled(0, count)
        return slice(None)

    def _untiled(self, first: int, end: int) -> NDArray[Any]:
        """From `first` on, the file has every key head's first value head, then every one's second, and so on."""
        num_keys, num_values = self._config.linear_num_key_heads, self._config.linear_num_value_heads
        tiled = np.arange(first, end).reshape(num_values // num_keys, num_keys, -1)
        return np.concatenate([np.arange(first), tiled.transpose(1, 0, 2).ravel()])

    def _whole(self, stored: str, size: int) -> Weight:
        tensor = self._tensor(stored)
        self._checked(stored, *(tensor.shape if math.prod(tensor.shape) == size else (size,)))
        return unpack(tensor.kind, tensor.map().reshape(-1, tensor.row_bytes))

    def _checked(self, stored: str, *shape: int) -> Tensor:
        """The kernels trust their sizes. The converter drops dimensions of 1."""
        tensor = self._tensor(stored)
        if [size for size in tensor.shape if size != 1] != [size for size in shape if size != 1]:
            raise ConfigError(f"{self._file}: {stored} is {list(tensor.shape)}, but the metadata implies {list(shape)}")
        return tensor

    def _tensor(self, stored: str) -> Tensor:
        if stored not in self._tensors:
            raise ConfigError(f"{self._file}: the weights lack {stored}")
        return self._tensors[stored]
