"""Builds the native backend's runner for a GPU."""

import logging
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from headrace.backends import sizing
from headrace.backends.gpu_memory import gpu_capabilities
from headrace.backends.native.gpu.placed import PlacedModel
from headrace.backends.native.gpu.runner import GpuRunner
from headrace.backends.native.gpu.weights import Placer
from headrace.backends.native.lora import adapter_base
from headrace.backends.native.support import has_int8_cache
from headrace.backends.native.weights import WeightReader
from headrace.checkpoints.stored_weights import StoredWeights
from headrace.contracts.cache import PoolSize
from headrace.contracts.plan import LoadPlan
from headrace.contracts.runner import Chunk
from headrace.contracts.settings import Settings
from headrace.contracts.tokenizer import Tokenizer
from headrace.kernels.bfloat16 import BFLOAT16
from headrace.kernels.gpu.step import BLOCK_SIZE
from headrace.layers.model import Model
from headrace.layers.rank import Rank

log = logging.getLogger(__name__)

_DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def load_on_gpu(
    model: Model, max_model_len: int, stored: StoredWeights, tokenizer: Tokenizer, plan: LoadPlan, settings: Settings
) -> GpuRunner:
    share = plan.share
    if share.num_ranks > model.max_world_size:
        raise settings.error("option.tensor_parallel_degree", f"the model has only {model.max_world_size} heads")
    if share.num_ranks > 1:
        model = model.on_rank(Rank(torch.distributed.get_rank(), share.num_ranks))
    reader = WeightReader(stored, model)
    device = torch.device(share.device.replace("auto", "cuda:0"))
    dtype = _dtype(reader.dtype, device, settings)
    log.info("Placing the weights on %s as %s", device, plan.quantize or dtype)
    placed = PlacedModel(
        model,
        reader,
        Placer(device, dtype, plan.quantize),
        adapter_base(model, reader, Path(plan.weights)),
        has_int8_cache(model, settings),
    )

    def trial(batch: Sequence[Chunk], num_blocks: int) -> None:
        sizes = sizing.slot_capabilities(settings, max_model_len)
        sizes = replace(sizes, num_blocks=num_blocks, window_blocks=PoolSize(num_blocks), states=PoolSize(1))
        deque(GpuRunner(placed, tokenizer, sizes).run(batch), maxlen=0)

    if model.is_causal:
        sizes = gpu_capabilities(trial, share, settings, max_model_len, model.vocab_size, {device: placed.footprint})
    else:
        sizes = sizing.one_step_capabilities(share, settings, max_model_len, BLOCK_SIZE, placed.footprint.window)
    # With recurrent layers a step with drafts leaves its CUDA graph, which costs more than n-grams usually gain.
    is_asked = "option.speculate" in settings.entries or settings["option.speculative_draft_model"]
    speculates = model.has_lm_head and (is_asked or not placed.footprint.state_bytes)
    sizes = replace(
        sizes, logits_device=str(device), max_draft_tokens=settings["option.speculate"] if speculates else 0
    )
    runner = GpuRunner(placed, tokenizer, sizes)
    if model.has_lm_head and not settings["option.enforce_eager"]:
        runner.use_graphs()
    return runner


def _dtype(stored: np.dtype[Any], device: torch.device, settings: Settings) -> torch.dtype:
    own = "bf16" if stored == BFLOAT16 else "fp16" if stored == np.float16 else "fp32"
    dtype = _DTYPES.get(settings["option.dtype"], _DTYPES[own])
    if dtype == torch.bfloat16 and device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0):
        log.info("This GPU has no bfloat16, so the model runs in float16")
        return torch.float16
    return dtype
