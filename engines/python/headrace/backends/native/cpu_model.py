"""A model's weights, packed for the CPU kernels."""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from headrace.backends.native.architecture import Architecture
from headrace.backends.native.weights import Gains, Layer, Projection, Weights
from headrace.kernels.cpu.formats import FP32, INT4, INT8, Format
from headrace.kernels.cpu.kv_cache import Heads
from headrace.kernels.cpu.linear import interleave
from headrace.kernels.cpu.matrix import Matrix, compressed, pack, stack
from headrace.kernels.int4 import join_outputs, pad_inputs

_MAX_PACKERS = 4  # Each holds a layer as it is stored.


class PackedLayer(NamedTuple):
    gains: Gains
    router: Matrix | None
    qkv: Matrix
    output: Matrix
    gate_up: Matrix  # With a router, these two are stacks of the experts.
    down: Matrix

    @property
    def products(self) -> tuple[Matrix, ...]:
        """By Place."""
        return self.qkv, self.output, self.gate_up, self.down


@dataclass(frozen=True, slots=True)
class CpuModel:
    architecture: Architecture
    embedding: Matrix
    head: Matrix
    final_gain: Any
    layers: Sequence[PackedLayer]

    @classmethod
    def of(cls, architecture: Architecture, parts: Sequence[Any]) -> "CpuModel":
        """From what `pack_parts` gave."""
        embedding, head, final_gain, *layers = parts
        return cls(architecture, embedding, head or embedding, final_gain, layers)

    @property
    def heads(self) -> Heads:
        return _heads_of(self.architecture)

    @property
    def form(self) -> Format:
        """That of the inputs of all the layers' products."""
        return self.layers[0].qkv.form.wide

    @property
    def num_bytes(self) -> int:
        matrices = {each for layer in self.layers for each in layer.products}
        return sum(each.squares.nbytes for each in {*matrices, self.embedding, self.head})


def pack_parts(architecture: Architecture, weights: Weights, form: Format, num_threads: int) -> Iterator[Any]:
    """One at a time, so that each can be stored and dropped. `form` is for the weights that are floats."""
    outer = INT8 if form == INT4 else form  # The head's errors go straight into the logits.
    inner = INT8 if weights.quantization and not form.is_integer else form  # All layers take one kind of input.
    yield pack(outer, weights.embedding())
    yield None if (head := weights.head()) is None else compressed(pack(outer, head))
    del head
    yield weights.final_gain()
    heads, numbers = _heads_of(architecture), range(len(architecture.windows))
    with ThreadPoolExecutor(num_packers := min(num_threads, _MAX_PACKERS)) as packers:
        for turn in np.array_split(numbers, math.ceil(len(numbers) / num_packers)):  # A slow disk holds them back.
            yield from packers.map(lambda number: _pack_layer(weights.layer(number), heads, inner), turn)


def _heads_of(architecture: Architecture) -> Heads:
    return Heads(architecture.num_query_heads, architecture.num_kv_heads, architecture.head_size)


def _pack_layer(layer: Layer, heads: Heads, form: Format) -> PackedLayer:
    def joined(arrange: Any, *parts: Projection) -> Matrix:
        weights, biases = zip(*parts, strict=True)
        return pack(form, join_outputs(arrange, *weights), arrange(*biases))

    qkv = joined(heads.join, *layer.qkv)
    output = pack(form, pad_inputs(heads.pad, layer.output.weight), layer.output.bias)
    pairs = [(joined(interleave, gate, up), pack(form, *down)) for gate, up, down in layer.feed_forwards]
    products = (qkv, output, *(stack(each) for each in zip(*pairs, strict=True)))
    gains = layer.gains
    gains = gains if gains.heads is None else gains._replace(heads=heads.pad(gains.heads.reshape(-1)))
    return PackedLayer(gains, None if layer.router is None else pack(FP32, layer.router), *map(compressed, products))
