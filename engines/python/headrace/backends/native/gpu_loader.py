"""Builds the native backend's runner for a GPU."""

import logging
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from headrace.backends import sizing
from headrace.backends.checkpoint import Checkpoint
from headrace.backends.gpu_memory import gpu_capabilities
from headrace.backends.native.architecture import describe
from headrace.backends.native.gpu_model import GpuModel
from headrace.backends.native.gpu_runner import GpuRunner
from headrace.backends.native.gpu_weights import Placer
from headrace.backends.native.rope import rotations_of
from headrace.backends.native.shard import shard_of
from headrace.backends.native.weights import Weights
from headrace.contracts.plan import LoadPlan
from headrace.contracts.runner import Chunk
from headrace.contracts.settings import Settings
from headrace.contracts.tokenizer import Tokenizer
from headrace.kernels.bfloat16 import BFLOAT16

log = logging.getLogger(__name__)

_DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def build(config: Any, checkpoint: Checkpoint, tokenizer: Tokenizer, plan: LoadPlan, settings: Settings) -> GpuRunner:
    text, share = config.get_text_config(), plan.share
    shape, max_model_len = describe(text), sizing.context_length(text, settings)
    if share.num_ranks > shape.num_query_heads:
        raise settings.error("option.tensor_parallel_degree", f"the model has only {shape.num_query_heads} heads")
    rank = torch.distributed.get_rank() if share.num_ranks > 1 else 0
    weights = Weights(
        checkpoint, shape, getattr(config, "quantization_config", None), shard_of(shape, rank, share.num_ranks)
    )
    device = torch.device(share.device.replace("auto", "cuda:0"))
    dtype = _dtype(weights.dtype, device, settings)
    log.info("Placing the weights on %s as %s", device, plan.quantize or dtype)
    model = GpuModel(shape, weights, Placer(device, dtype, plan.quantize))

    def trial(batch: Sequence[Chunk], num_blocks: int) -> None:
        passing = replace(sizing.slot_capabilities(settings, max_model_len), num_blocks=num_blocks)
        deque(GpuRunner(model, tokenizer, passing, rotations_of(shape, text, max_model_len)).run(batch), maxlen=0)

    sized = gpu_capabilities(trial, share, settings, max_model_len, shape.vocab_size, {device: model.token_bytes})
    rotations = rotations_of(shape, text, sized.max_model_len)
    runner = GpuRunner(model, tokenizer, replace(sized, logits_device=str(device)), rotations)
    if not settings["option.enforce_eager"]:
        runner.use_graphs()
    return runner


def _dtype(stored: np.dtype[Any], device: torch.device, settings: Settings) -> torch.dtype:
    own = "bf16" if stored == BFLOAT16 else "fp16" if stored == np.float16 else "fp32"
    dtype = _DTYPES.get(settings["option.dtype"], _DTYPES[own])
    if dtype == torch.bfloat16 and device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0):
        log.info("This GPU has no bfloat16, so the model runs in float16")
        return torch.float16
    return dtype
