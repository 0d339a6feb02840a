"""Builds the native backend's runner for the CPU."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from headrace.backends import sizing
from headrace.backends.checkpoint import Checkpoint
from headrace.backends.native.architecture import Architecture, describe
from headrace.backends.native.cpu_model import CpuModel, pack_parts
from headrace.backends.native.cpu_operations import Operations
from headrace.backends.native.cpu_runner import CpuRunner
from headrace.backends.native.rope import rotations_of
from headrace.backends.native.store import mapped
from headrace.backends.native.weights import Weights
from headrace.contracts.caches import source_digest
from headrace.contracts.identity import check_unchanged, model_identity
from headrace.contracts.plan import LoadPlan
from headrace.contracts.settings import Settings
from headrace.contracts.tokenizer import Tokenizer
from headrace.kernels.bfloat16 import BFLOAT16
from headrace.kernels.cpu import formats
from headrace.kernels.cpu.isa import ISA, TARGET
from headrace.kernels.cpu.jit import kernels_key
from headrace.kernels.cpu.kv_cache import BLOCK_SIZE
from headrace.kernels.cpu.program import Threads

log = logging.getLogger(__name__)


def build(config: Any, checkpoint: Checkpoint, tokenizer: Tokenizer, plan: LoadPlan, settings: Settings) -> CpuRunner:
    text, share = config.get_text_config(), plan.share
    shape, max_model_len = describe(text), sizing.context_length(text, settings)
    model = _model(shape, checkpoint, getattr(config, "quantization_config", None), plan, settings)
    cache_format = formats.FP32 if settings["option.dtype"] == "fp32" else formats.FP16
    head_bytes = model.heads.padded_size * cache_format.square_bytes // formats.SQUARE
    token_bytes = 2 * len(model.layers) * shape.num_kv_heads * head_bytes
    capabilities = sizing.paged_capabilities(share, settings, max_model_len, BLOCK_SIZE, token_bytes, model.num_bytes)
    capabilities = replace(
        capabilities, max_draft_tokens=settings["option.speculate"], num_idle_threads=share.num_threads
    )
    log.info("Up to %d tokens are guessed ahead", capabilities.max_draft_tokens)
    rotations = rotations_of(shape, text, capabilities.max_model_len)
    operations = Operations(model, capabilities, cache_format, rotations, share.num_threads)
    return CpuRunner(model, tokenizer, capabilities, operations, Threads(share.num_threads, share.cores))


def _model(
    shape: Architecture, checkpoint: Checkpoint, quantization: Any, plan: LoadPlan, settings: Settings
) -> CpuModel:
    weights, folder = Weights(checkpoint, shape, quantization), Path(plan.weights)
    identity = model_identity(folder)
    form = formats.FORMATS[plan.quantize] if plan.quantize else _weight_format(weights.dtype, settings)

    def pack() -> Iterator[Any]:
        log.info("Packing the weights for the %s kernels, and compiling those that are not yet cached", ISA.name)
        yield from pack_parts(shape, weights, form, plan.share.num_threads)
        check_unchanged(folder, identity)

    name = folder.resolve(), form.name, TARGET
    made_by = kernels_key(), source_digest(Path(__file__).parent)
    version = identity, replace(shape, ropes=()), quantization, made_by
    num_bytes = shape.num_weights * (formats.INT4 if quantization else form).square_bytes // formats.SQUARE
    parts = mapped(name, version, num_bytes, pack) if settings["option.cache_weights"] else [*pack()]
    model = CpuModel.of(shape, parts)
    names = [each.form.name for layer in model.layers for each in layer.products]
    pruned = f", with {names.count('pruned')} of {len(names)} matrices pruned" if "pruned" in names else ""
    precisions = " and ".join(sorted({each.replace("pruned", "int8") for each in names}))
    log.info("The weights take %d MiB, as %s%s", model.num_bytes >> 20, precisions, pruned)
    return model


def _weight_format(stored: np.dtype[Any], settings: Settings) -> formats.Format:
    """Widening the weights would take memory and change no result."""
    dtype = settings["option.dtype"]
    form = formats.BF16 if stored == BFLOAT16 else formats.FP16 if stored == np.float16 else formats.FP32
    form = formats.BF16 if form is formats.FP32 and dtype == "bf16" else form
    if dtype not in ("auto", "fp32", form.name):
        log.info(
            "option.dtype=%s: the weights stay in %s, as stored, and the KV cache is half precision", dtype, form.name
        )
    return formats.BF16_DOT if form is formats.BF16 and ISA.has_bfloat16_dot and dtype != "fp32" else form
