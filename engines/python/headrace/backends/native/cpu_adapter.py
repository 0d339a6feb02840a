"""Lays an adapter's factors out as CpuModel lays out the weights."""

from collections.abc import Callable
from itertools import cycle
from typing import Any

import numpy as np

from headrace.backends.native.cpu_model import CpuModel
from headrace.backends.native.sites import join_factors
from headrace.contracts.adapter import Factors
from headrace.contracts.errors import ConfigError
from headrace.kernels.cpu.linear import interleave
from headrace.kernels.cpu.lora import MAX_RANK, PackedAdapter
from headrace.kernels.int4 import in_order


def pack_adapter(model: CpuModel, factors: Factors) -> PackedAdapter:
    sites, heads = join_factors(model.architecture, factors), model.heads
    if (rank := max(len(a) for a, _ in factors.values())) > MAX_RANK:
        raise ConfigError(f"its rank is {rank}, and the native backend takes at most {MAX_RANK}")
    layouts: list[tuple[Callable[..., Any], Callable[..., Any]]] = [  # Of each product's inputs, and of its outputs.
        (np.asarray, heads.join),
        (lambda a: heads.pad(a, axis=1), np.asarray),
        (np.asarray, interleave),
        (np.asarray, np.asarray),
    ]
    orders = (each.order for layer in model.layers for each in layer.products)
    pairs = zip(sites, cycle(layouts), orders)
    return PackedAdapter(
        model.form,
        [site and (in_order(inputs(site.a), order), outputs(*site.bs)) for site, (inputs, outputs), order in pairs],
    )
