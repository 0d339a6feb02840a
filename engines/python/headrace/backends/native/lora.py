"""Fuses an adapter's factors as the layers fuse their projections."""

import re
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.checkpoints.lora import check_shapes
from headrace.checkpoints.safetensors import canonical_name
from headrace.contracts.adapter import Factors
from headrace.layers.model import Model
from headrace.layers.weights import Linear

_VISION = re.compile(r"\b(vision_tower|multi_modal_projector|visual)\b")


class FusedFactors(NamedTuple):
    a: NDArray[np.float32]  # The As of the matmul's projections, stacked.
    bs: list[NDArray[np.float32]]  # A B for each projection, which is zero except against that projection's A.


def fuse_factors(model: Model, factors: Factors) -> dict[Linear, FusedFactors]:
    """This tensor-parallel rank's slices. A vision tower's factors are left out, since no text passes through it."""
    factors = {canonical_name(name): pair for name, pair in factors.items() if not _VISION.search(name)} or factors
    targets = model.lora_targets
    check_shapes(factors, {p.name: (p.num_stored_rows, linear.num_inputs) for linear in targets for p in linear.parts})
    return {linear: _fuse(linear, factors) for linear in targets if any(p.name in factors for p in linear.parts)}


def _fuse(linear: Linear, factors: Factors) -> FusedFactors:
    adapted = {part.name: factors[part.name] for part in linear.parts if part.name in factors}
    a = np.concatenate([a for a, _ in adapted.values()])
    bs = [
        np.hstack(
            [
                b[part.index] if name == part.name else np.zeros((part.num_rows, b.shape[1]), np.float32)
                for name, (_, b) in adapted.items()
            ]
        )
        for part in linear.parts
    ]
    return FusedFactors(a[:, linear.column_index], bs)
