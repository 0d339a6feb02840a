"""Builds the native backend's runner for the CPU."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from headrace import checkpoints
from headrace.backends import native, sizing
from headrace.backends.native.cpu.runner import CpuRunner
from headrace.backends.native.cpu.store import mapped
from headrace.backends.native.cpu.weights import PackedWeights, Precision, pack_weights
from headrace.backends.native.lora import adapter_base
from headrace.backends.native.support import has_int8_cache
from headrace.backends.native.weights import WeightReader
from headrace.checkpoints.stored_weights import StoredWeights
from headrace.contracts.plan import LoadPlan
from headrace.contracts.settings import Settings
from headrace.contracts.tokenizer import Tokenizer
from headrace.kernels.cpu import formats
from headrace.kernels.cpu.isa import ISA, TARGET
from headrace.kernels.cpu.jit import kernels_key
from headrace.kernels.cpu.kv_cache import BLOCK_SIZE
from headrace.kernels.cpu.program import Threads
from headrace.layers.cache import footprint_of
from headrace.layers.model import Model
from headrace.layers.weights import Role
from headrace.storage.cache_files import source_digest
from headrace.storage.identity import check_unchanged, model_identity

log = logging.getLogger(__name__)


def load_on_cpu(
    model: Model, max_model_len: int, stored: StoredWeights, tokenizer: Tokenizer, plan: LoadPlan, settings: Settings
) -> CpuRunner:
    share, reader = plan.share, WeightReader(stored, model)
    weights = _packed_weights(model, reader, plan, settings)
    is_exact = settings["option.dtype"] == "fp32" or (not model.has_lm_head and reader.dtype == np.float32)
    cache_format: formats.WeightFormat = formats.FP32 if is_exact or not model.is_causal else formats.FP16
    cache_format = formats.INT8 if has_int8_cache(model, settings) else cache_format
    footprint = footprint_of(model.caches.values(), cache_format.square_bytes / formats.SQUARE, formats.GROUP)
    if model.is_causal:
        sizes = sizing.paged_capabilities(share, settings, max_model_len, BLOCK_SIZE, footprint, weights.num_bytes)
    else:
        sizes = sizing.one_step_capabilities(share, settings, max_model_len, BLOCK_SIZE, footprint.window)
    if model.has_lm_head:
        sizes = replace(sizes, max_draft_tokens=settings["option.speculate"], num_idle_threads=share.num_threads)
    if sizes.max_draft_tokens:
        log.info("Speculation drafts up to %d tokens", sizes.max_draft_tokens)
    base = adapter_base(model, reader, Path(plan.weights))
    return CpuRunner(model, weights, base, tokenizer, sizes, cache_format, Threads(share.num_threads, share.cores))


def _packed_weights(model: Model, reader: WeightReader, plan: LoadPlan, settings: Settings) -> PackedWeights:
    folder = Path(plan.weights)
    identity = model_identity(folder)
    precision = Precision(plan.quantize, settings["option.dtype"])
    form = precision.format_for(Role.BLOCK, reader.dtype)
    if precision.dtype not in ("auto", "fp32", form.name.removesuffix("_dot")) and not plan.quantize:
        log.info("option.dtype=%s: the weights stay as stored, and the KV cache is half precision", precision.dtype)

    def pack() -> Iterator[Any]:
        log.info("Packing the weights for the %s kernels, and compiling those that are not yet cached", ISA.name)
        yield from pack_weights(model, reader, precision, plan.share.num_threads)
        check_unchanged(folder, identity)

    name = folder.resolve(), form.name, precision.dtype == "bf16", model.has_lm_head, TARGET
    made_by = kernels_key(), *(source_digest(Path(package.__path__[0])) for package in (native, checkpoints))
    version = identity, model.weights, reader.stored.quantization, made_by
    # The files' size bounds it for a quantised checkpoint, which `form` does not show.
    num_bytes = min(model.num_weights * form.square_bytes // formats.SQUARE, reader.stored.num_bytes * 5 // 4)
    packed = mapped(name, version, num_bytes, pack) if settings["option.cache_weights"] else [*pack()]
    weights = PackedWeights(model, packed)
    names = [matrix.form.name for matrix in weights.block_matrices]
    pruned = f", with {names.count('pruned')} of {len(names)} matrices pruned" if "pruned" in names else ""
    precisions = " and ".join(sorted({name.replace("pruned", "int8") for name in names}))
    log.info("The weights take %d MiB, as %s%s", weights.num_bytes >> 20, precisions, pruned)
    if model.tables:
        log.info("That leaves out the per-layer embeddings, of which only the rows in use need be in memory")
    return weights
