"""Lays an adapter's factors out as CpuModel lays out the weights."""

from collections.abc import Callable
from typing import Any

import numpy as np

from headrace.backends.lora import check_shapes
from headrace.backends.native.cpu_model import CpuModel
from headrace.contracts.adapter import Factors
from headrace.contracts.errors import ConfigError
from headrace.kernels.cpu.linear import interleave
from headrace.kernels.cpu.lora import MAX_RANK, PackedAdapter

_Shapes = dict[str, tuple[int, int]]


def pack_adapter(model: CpuModel, factors: Factors) -> PackedAdapter:
    shape, pad = model.architecture, model.heads.pad
    hidden, inner = shape.hidden_size, shape.intermediate_size
    queries, keys = shape.num_query_heads * shape.head_size, shape.num_kv_heads * shape.head_size
    qkv = {
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
    }
    # A layer's products in order: the projections that each joins, and what lays out their inputs and their outputs.
    products: list[tuple[_Shapes, Callable[..., Any], Callable[..., Any]]] = [
        (qkv, np.asarray, lambda *parts: pad(np.concatenate(parts))),
        ({"self_attn.o_proj": (hidden, queries)}, lambda a: pad(a, axis=1), np.asarray),
        ({"mlp.gate_proj": (inner, hidden), "mlp.up_proj": (inner, hidden)}, np.asarray, interleave),
        ({"mlp.down_proj": (hidden, inner)}, np.asarray, np.asarray),
    ]
    sites = [
        ({f"model.layers.{number}.{name}": size for name, size in shapes.items()}, lay_inputs, lay_outputs)
        for number in range(len(model.layers))
        for shapes, lay_inputs, lay_outputs in products
    ]
    check_shapes(factors, {name: size for shapes, _, _ in sites for name, size in shapes.items()})
    if (rank := max(len(a) for a, _ in factors.values())) > MAX_RANK:
        raise ConfigError(f"its rank is {rank}, and the native backend takes at most {MAX_RANK}")
    return PackedAdapter(model.form, [_join(factors, *site) for site in sites])


def _join(factors: Factors, shapes: _Shapes, lay_inputs: Any, lay_outputs: Any) -> tuple[Any, Any] | None:
    """The As are stacked, and each B is zero outside its own A's rows."""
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
    return lay_inputs(np.concatenate(stacked)), lay_outputs(*parts)
