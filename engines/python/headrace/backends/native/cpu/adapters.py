"""Packs an adapter for the CPU kernels."""

from typing import NamedTuple

import numpy as np

from headrace.backends.native.cpu.ops import CpuOps, Floats
from headrace.backends.native.cpu.weights import PackedWeights, join_parts
from headrace.backends.native.lora import Fused, fuse
from headrace.checkpoints.lora_changes import Changes, Dense
from headrace.contracts.errors import ConfigError
from headrace.kernels.bfloat16 import to_bfloat16
from headrace.kernels.cpu.formats import BF16, BF16_DOT, FP16
from headrace.kernels.cpu.kv_cache import pad_heads
from headrace.kernels.cpu.lora import MAX_RANK, PackedFactors, SiteFactors
from headrace.kernels.cpu.matrix import Matrix, pack
from headrace.kernels.cpu.program import Program, Threads
from headrace.kernels.quantized import in_order
from headrace.layers.model import Model
from headrace.layers.weights import Linear


class CpuAdapter(NamedTuple):
    factors: PackedFactors
    embedding: Matrix | None
    head: tuple[Program, Floats] | None  # Runs after the model's own head, on the same inputs. And its logits.


def pack_changes(changes: Changes, model: Model, weights: PackedWeights, ops: CpuOps, threads: Threads) -> CpuAdapter:
    if (rank := max((len(change.a) for change in changes.in_blocks.values()), default=0)) > MAX_RANK:
        raise ConfigError(f"its rank is {rank}, and the native backend takes at most {MAX_RANK}")
    sites = {linear: _laid_out(linear, fused, weights) for linear, fused in fuse(model, changes.in_blocks).items()}
    factors = PackedFactors(weights.input_format, [*map(sites.get, model.lora_targets)])
    embedding, head = changes.embedding and _packed_like(weights.matrix(model.embedding), changes.embedding, None), None
    if changes.head:
        own = weights.matrix(model.lm_head)
        operations, logits = ops.head(_packed_like(own, changes.head, own.order))
        head = Program(operations, threads), logits[:, : model.vocab_size]
    return CpuAdapter(factors, embedding, head)


def _laid_out(linear: Linear, fused: Fused, weights: PackedWeights) -> SiteFactors:
    a = in_order(pad_heads(linear.input_head_size, fused.a, 1), weights.matrix(linear).order)
    affine = None if fused.is_plain else np.stack([join_parts(linear, *each) for each in (fused.scales, fused.shifts)])
    return SiteFactors(a, join_parts(linear, *fused.bs), affine)


def _packed_like(own: Matrix, replacement: Dense, order: np.ndarray | None) -> Matrix:
    """In the model's own float format, or else in the widest that takes the same activations."""
    weight = in_order(replacement.weight, order)
    if own.form in (BF16, BF16_DOT):
        return pack(own.form, to_bfloat16(weight), replacement.bias)
    form, weight = (FP16, weight.astype(np.float16)) if own.form == FP16 else (own.form.wide, weight)
    return pack(form, weight, replacement.bias)
