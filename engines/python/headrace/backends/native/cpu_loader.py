"""Builds the native backend's runner for the CPU."""

import logging
from typing import Any

import numpy as np

from headrace.backends import sizing
from headrace.backends.checkpoint import Checkpoint
from headrace.backends.native.architecture import describe
from headrace.backends.native.cpu_model import CpuModel
from headrace.backends.native.cpu_runner import CpuRunner
from headrace.backends.native.rope import rotary_frequencies
from headrace.backends.native.weights import Weights
from headrace.contracts.plan import LoadPlan
from headrace.contracts.settings import Settings
from headrace.contracts.tokenizer import Tokenizer
from headrace.kernels.bfloat16 import BFLOAT16
from headrace.kernels.cpu import formats
from headrace.kernels.cpu.isa import ISA
from headrace.kernels.cpu.kv_cache import BLOCK_SIZE
from headrace.kernels.cpu.program import Threads

log = logging.getLogger(__name__)


def build(config: Any, checkpoint: Checkpoint, tokenizer: Tokenizer, plan: LoadPlan, settings: Settings) -> CpuRunner:
    max_model_len = sizing.context_length(config, settings)
    architecture = describe(config)
    weights = Weights(checkpoint, architecture)
    form = formats.INT8 if plan.quantizes else _weight_format(weights.layer(0).query.weight.dtype, settings)
    log.info("Packing the weights as %s for the %s kernels, which compile at first use", form.name, ISA.name)
    model = CpuModel(architecture, weights, form, plan.share.num_threads)
    cache_format = formats.FP32 if settings["option.dtype"] == "fp32" else formats.FP16
    token_bytes = 2 * len(model.layers) * model.heads.num_kv * model.heads.padded_size * cache_format.weight_bytes
    capabilities = sizing.paged_capabilities(
        plan.share, settings, max_model_len, BLOCK_SIZE, token_bytes, model.num_bytes
    )
    rotation = rotary_frequencies(config, architecture.head_size, capabilities.max_model_len)
    return CpuRunner(
        model, tokenizer, capabilities, cache_format, rotation, Threads(plan.share.num_threads, plan.share.cores)
    )


def _weight_format(stored: np.dtype[Any], settings: Settings) -> formats.Format:
    """Widening the weights would take memory and change no result."""
    dtype = settings["option.dtype"]
    form = formats.BF16 if stored == BFLOAT16 else formats.FP16 if stored == np.float16 else formats.FP32
    if dtype not in ("auto", "fp32", form.name):
        log.info(
            "option.dtype=%s: the weights stay in %s, as stored, and the KV cache is half precision", dtype, form.name
        )
    return formats.BF16_DOT if form is formats.BF16 and ISA.has_bfloat16_dot and dtype != "fp32" else form
