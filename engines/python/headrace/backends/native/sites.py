"""Joins an adapter's factors as the native backend joins the projections: into four products for each layer."""

import re
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from headrace.backends.checkpoint import text_name
from headrace.backends.lora import check_shapes
from headrace.backends.native.architecture import Architecture
from headrace.contracts.adapter import Factors

_SEEING = re.compile(r"\b(vision_tower|multi_modal_projector)\b")


class Place(IntEnum):
    """A layer's products."""

    QKV = 0
    OUTPUT = 1
    GATE_UP = 2
    DOWN = 3

    def site(self, layer: int) -> int:
        return len(Place) * layer + self


class Site(NamedTuple):
    a: Any  # The projections' As, stacked.
    bs: list[Any]  # One for each projection, and zero outside its own A's rows.


class _Product(NamedTuple):
    num_inputs: int
    projections: dict[str, int]  # With their outputs.
    fused_name: str | None = None


def join_factors(shape: Architecture, factors: Factors) -> list[Site | None]:
    """For each Place of each layer. Factors of a part that sees are left out, since no text passes through it."""
    hidden, inner = shape.hidden_size, shape.intermediate_size
    queries, keys = shape.num_query_heads * shape.head_size, shape.num_kv_heads * shape.head_size
    qkv = {"self_attn.q_proj": queries, "self_attn.k_proj": keys, "self_attn.v_proj": keys}
    products = [
        _Product(hidden, qkv, "self_attn.qkv_proj"),
        _Product(queries, {"self_attn.o_proj": hidden}),
        _Product(hidden, {"mlp.gate_proj": inner, "mlp.up_proj": inner}, "mlp.gate_up_proj"),
        _Product(inner, {"mlp.down_proj": hidden}),
    ]
    sites = [(_stored(shape, number, each), each) for number in range(len(shape.windows)) for each in products]
    factors = {text_name(name): pair for name, pair in factors.items() if not _SEEING.search(name)} or factors
    check_shapes(factors, {name: (size, each.num_inputs) for sizes, each in sites for name, size in sizes.items()})
    return [_join(factors, sizes, each) for sizes, each in sites]


def _stored(shape: Architecture, layer: int, product: _Product) -> dict[str, int]:
    """The outputs of the model's own linear layers. Experts are not such."""
    sizes = product.projections
    if shape.fuses_projections and product.fused_name:
        sizes = {product.fused_name: sum(sizes.values())}
    is_left_out = shape.experts_in(layer) and next(iter(sizes)).startswith("mlp")
    return {} if is_left_out else {f"model.layers.{layer}.{name}": size for name, size in sizes.items()}


def _join(factors: Factors, sizes: dict[str, int], product: _Product) -> Site | None:
    stacked = [factors[name][0] for name in sizes if name in factors]
    if not stacked:
        return None
    joined, row, column = np.zeros((sum(sizes.values()), sum(map(len, stacked))), np.float32), 0, 0
    for name, size in sizes.items():
        if name in factors:
            a, b = factors[name]
            joined[row : row + size, column : column + len(a)] = b
            column += len(a)
        row += size
    return Site(np.concatenate(stacked), np.split(joined, np.cumsum([*product.projections.values()])[:-1]))
