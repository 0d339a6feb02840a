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
from headrace.backends.native.cpu.weights import PackedWeights, pack_weights
from headrace.backends.native.weights import WeightReader
from headrace.checkpoints.safetensors import Checkpoint
from headrace.contracts.plan import LoadPlan
from headrace.contracts.settings import Settings
from headrace.contracts.tokenizer import Tokenizer
from headrace.kernels.bfloat16 import BFLOAT16
from headrace.kernels.cpu import formats
from headrace.kernels.cpu.isa import ISA, TARGET
from headrace.kernels.cpu.jit import kernels_key
from headrace.kernels.cpu.kv_cache import BLOCK_SIZE
from headrace.kernels.cpu.program import Threads
from headrace.layers.cache import footprint_of
from headrace.layers.model import Model
from headrace.models import build_model
from headrace.storage.cache_files import source_digest
from headrace.storage.identity import check_unchanged, model_identity

log = logging.getLogger(__name__)


def load_on_cpu(
    config: Any, checkpoint: Checkpoint, tokenizer: Tokenizer, plan: LoadPlan, settings: Settings
) -> CpuRunner:
    model, share = build_model(config), plan.share
    max_model_len = sizing.context_length(config.get_text_config(), settings)
    reader = WeightReader(checkpoint, model, getattr(config, "quantization_config", None))
    weights = _packed_weights(model, reader, plan, settings)
    cache_format = formats.FP32 if settings["option.dtype"] == "fp32" else formats.FP16
    footprint = footprint_of(model.caches.values(), cache_format.square_bytes // formats.SQUARE, formats.GROUP)
    sizes = sizing.paged_capabilities(share, settings, max_model_len, BLOCK_SIZE, footprint, weights.num_bytes)
    sizes = replace(sizes, max_draft_tokens=settings["option.speculate"], num_idle_threads=share.num_threads)
    log.info("Speculation drafts up to %d tokens", sizes.max_draft_tokens)
    return CpuRunner(model, weights, tokenizer, sizes, cache_format, Threads(share.num_threads, share.cores))


def _packed_weights(model: Model, reader: WeightReader, plan: LoadPlan, settings: Settings) -> PackedWeights:
    folder = Path(plan.weights)
    identity = model_identity(folder)
    form = formats.FORMATS[plan.quantize] if plan.quantize else _weight_format(reader.dtype, settings)

    def pack() -> Iterator[Any]:
        log.info("Packing the weights for the %s kernels, and compiling those that are not yet cached", ISA.name)
        yield from pack_weights(model, reader, form, plan.share.num_threads)
        check_unchanged(folder, identity)

    name = folder.resolve(), form.name, TARGET
    made_by = kernels_key(), *(source_digest(Path(package.__path__[0])) for package in (native, checkpoints))
    version = identity, model.weights, reader.quantization, made_by
    square_bytes = (formats.INT4 if reader.is_int4 else form).square_bytes
    # The files' size bounds it for a checkpoint that is mostly MXFP4, which `form` does not show.
    stored_bytes = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
    num_bytes = min(model.num_weights * square_bytes // formats.SQUARE, 2 * stored_bytes)
    packed = mapped(name, version, num_bytes, pack) if settings["option.cache_weights"] else [*pack()]
    weights = PackedWeights(model, packed)
    names = [matrix.form.name for matrix in weights.block_matrices]
    pruned = f", with {names.count('pruned')} of {len(names)} matrices pruned" if "pruned" in names else ""
    precisions = " and ".join(sorted({name.replace("pruned", "int8") for name in names}))
    log.info("The weights take %d MiB, as %s%s", weights.num_bytes >> 20, precisions, pruned)
    if model.tables:
        log.info("That leaves out the per-layer embeddings, of which only the rows in use need be in memory")
    return weights


def _weight_format(stored: np.dtype[Any], settings: Settings) -> formats.WeightFormat:
    """Keeps the stored precision unless bf16 is asked for: upcasting would take memory and change no result."""
    dtype = settings["option.dtype"]
    form = formats.BF16 if stored == BFLOAT16 else formats.FP16 if stored == np.float16 else formats.FP32
    form = formats.BF16 if form is formats.FP32 and dtype == "bf16" else form
    if dtype not in ("auto", "fp32", form.name):
        log.info(
            "option.dtype=%s: the weights stay in %s, as stored, and the KV cache is half precision", dtype, form.name
        )
    return formats.BF16_DOT if form is formats.BF16 and ISA.has_bfloat16_dot and dtype != "fp32" else form
