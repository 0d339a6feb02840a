"""A model's weights, packed for the CPU kernels."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.backends.native.architecture import Architecture
from headrace.backends.native.weights import Layer, Weights
from headrace.kernels.cpu.formats import Format
from headrace.kernels.cpu.kv_cache import Heads
from headrace.kernels.cpu.linear import interleave
from headrace.kernels.cpu.matrix import Matrix

_MAX_PACKERS = 4  # Each holds a layer as it is stored.


@dataclass(frozen=True, slots=True)
class PackedLayer:
    attention_gain: NDArray[Any]
    qkv: Matrix
    head_gains: NDArray[np.float32] | None
    output: Matrix
    feed_forward_gain: NDArray[Any]
    gate_up: Matrix
    down: Matrix


class CpuModel:
    def __init__(self, architecture: Architecture, weights: Weights, form: Format, num_threads: int) -> None:
        self.architecture = architecture
        self.form = form
        self.heads = Heads(architecture.num_query_heads, architecture.num_kv_heads, architecture.head_size)
        self.embedding = Matrix(form, weights.embedding())
        self.head = self.embedding if (own := weights.head()) is None else Matrix(form, own)
        self.final_gain = weights.final_gain()
        with ThreadPoolExecutor(min(num_threads, _MAX_PACKERS)) as packers:
            self.layers = list(packers.map(lambda n: self._pack(weights.layer(n)), range(len(architecture.windows))))

    @property
    def num_bytes(self) -> int:
        matrices = {each for layer in self.layers for each in (layer.qkv, layer.output, layer.gate_up, layer.down)}
        return sum(each.squares.nbytes for each in {*matrices, self.embedding, self.head})

    def _pack(self, layer: Layer) -> PackedLayer:
        pad, qkv, gate, up = self.heads.pad, (layer.query, layer.key, layer.value), layer.gate, layer.up
        return PackedLayer(
            attention_gain=layer.attention_gain,
            qkv=Matrix(
                self.form,
                pad(np.concatenate([each.weight for each in qkv])),
                pad(np.concatenate([each.bias for each in qkv])),
            ),
            head_gains=None if layer.head_gains is None else pad(layer.head_gains.reshape(-1)),
            output=Matrix(self.form, pad(layer.output.weight, axis=1), layer.output.bias),
            feed_forward_gain=layer.feed_forward_gain,
            gate_up=Matrix(self.form, interleave(gate.weight, up.weight), interleave(gate.bias, up.bias)),
            down=Matrix(self.form, layer.down.weight, layer.down.bias),
        )
