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


def pack_adapter(model: CpuModel, factors: Factors) -> PackedAdapter:
    sites, pad = join_factors(model.architecture, factors), model.heads.pad
    if (rank := max(len(a) for a, _ in factors.values())) > MAX_RANK:
        raise ConfigError(f"its rank is {rank}, and the native backend takes at most {MAX_RANK}")
    layouts: list[tuple[Callable[..., Any], Callable[..., Any]]] = [  # Of each product's inputs, and of its outputs.
        (np.asarray, lambda *parts: pad(np.concatenate(parts))),
        (lambda a: pad(a, axis=1), np.asarray),
        (np.asarray, interleave),
        (np.asarray, np.asarray),
    ]
    pairs = zip(sites, cycle(layouts))
    return PackedAdapter(
        model.form, [site and (inputs(site.a), outputs(*site.bs)) for site, (inputs, outputs) in pairs]
    )
