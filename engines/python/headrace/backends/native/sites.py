"""Joins an adapter's factors as the native backend joins the projections: into four products for each layer."""

from typing import Any, NamedTuple

import numpy as np

from headrace.backends.lora import check_shapes
from headrace.backends.native.architecture import Architecture
from headrace.contracts.adapter import Factors

_Shapes = dict[str, tuple[int, int]]


class Site(NamedTuple):
    a: Any  # The projections' As, stacked.
    bs: list[Any]  # One for each projection, and zero outside its own A's rows.


def join_factors(shape: Architecture, factors: Factors) -> list[Site | None]:
    """For each layer: queries with keys and values; the attention's output; gate with up; down."""
    hidden, inner = shape.hidden_size, shape.intermediate_size
    queries, keys = shape.num_query_heads * shape.head_size, shape.num_kv_heads * shape.head_size
    products: list[_Shapes] = [
        {"self_attn.q_proj": (queries, hidden), "self_attn.k_proj": (keys, hidden), "self_attn.v_proj": (keys, hidden)},
        {"self_attn.o_proj": (hidden, queries)},
        {"mlp.gate_proj": (inner, hidden), "mlp.up_proj": (inner, hidden)},
        {"mlp.down_proj": (hidden, inner)},
    ]
    sites = [
        {f"model.layers.{number}.{name}": size for name, size in shapes.items()}
        for number in range(len(shape.windows))
        for shapes in products
    ]
    check_shapes(factors, {name: size for shapes in sites for name, size in shapes.items()})
    return [_join(factors, shapes) for shapes in sites]


def _join(factors: Factors, shapes: _Shapes) -> Site | None:
    stacked = [factors[name][0] for name in shapes if name in factors]
    if not stacked:
        return None
    parts, first = [], 0
    for name, (num_outputs, _) in shapes.items():
        parts.append(np.zeros((num_outputs, sum(map(len, stacked))), np.float32))
        if name in factors:
            a, b = factors[name]
            parts[-1][:, first : first + len(a)] = b
            first += len(a)
    return Site(np.concatenate(stacked), parts)
