"""Loads a model into the transformers backend."""

import logging
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import torch

from headrace.backends import sizing
from headrace.backends.gpu_memory import gpu_capabilities, least_of_ranks
from headrace.backends.transformers.cohort_runner import CohortRunner
from headrace.backends.transformers.layers import input_device
from headrace.backends.transformers.model_class import check_quantization, generating_class
from headrace.backends.transformers.paged_runner import PagedRunner, measure_token_bytes
from headrace.backends.transformers.pretrained import load_pretrained
from headrace.backends.transformers.slot_runner import SlotRunner
from headrace.checkpoints.config import load_config
from headrace.checkpoints.pretrained_tokenizer import load_tokenizer
from headrace.contracts.cache import Footprint
from headrace.contracts.plan import LoadPlan, Share
from headrace.contracts.runner import Chunk, Runner
from headrace.contracts.settings import Settings
from headrace.contracts.tokenizer import Tokenizer
from headrace.kernels.gpu import uses_triton
from headrace.kernels.gpu.step import BLOCK_SIZE

log = logging.getLogger(__name__)


def load(plan: LoadPlan, settings: Settings) -> Runner:
    placement = _sharding(plan, settings) if plan.share.num_ranks > 1 else {}
    return runner_around(
        lambda kind: load_pretrained(kind, plan.weights, settings, plan.share, **placement), plan, settings
    )


def runner_around(load_model: Callable[[Any], Any], plan: LoadPlan, settings: Settings) -> Runner:
    """`load_model` takes one of the library's Auto classes."""
    config = load_config(plan.weights, settings)
    kind = generating_class(config)
    check_quantization(config, plan.share.device)
    text_config = config if config.is_encoder_decoder else config.get_text_config()
    max_model_len = sizing.context_length(text_config, settings)
    tokenizer = load_tokenizer(plan.weights, text_config, settings)
    model = load_model(kind)
    if config.is_encoder_decoder:
        num_slots = max(settings["option.max_rolling_batch_size"], settings["batch_size"])
        vocab_size = config.get_text_config(decoder=True).vocab_size
        return CohortRunner(model, tokenizer, vocab_size, max_model_len, num_slots, input_device(model))
    # A float32 model's cache is half precision too, unless float32 was asked for.
    halves = model.dtype == torch.float32 and settings["option.dtype"] != "fp32"
    cache_dtype = torch.float16 if halves else model.dtype
    token_bytes = measure_token_bytes(model, cache_dtype)
    if token_bytes is None:
        log.info("This model keeps its own cache, so its requests take turns within each step")
        return SlotRunner(model, tokenizer, max_model_len, settings)
    return _paged_runner(model, tokenizer, cache_dtype, token_bytes, max_model_len, plan.share, settings)


def _paged_runner(
    model: Any,
    tokenizer: Tokenizer,
    cache_dtype: torch.dtype,
    token_bytes: Counter[torch.device],
    max_model_len: int,
    share: Share,
    settings: Settings,
) -> Runner:
    def trial(batch: Sequence[Chunk], num_blocks: int) -> None:
        passing = replace(
            sizing.slot_capabilities(settings, max_model_len), num_blocks=num_blocks, logits_device=str(device)
        )
        deque(PagedRunner(model, tokenizer, passing, cache_dtype).run(batch), maxlen=0)

    held = [getattr(tensor, "_local_tensor", tensor) for tensor in chain(model.parameters(), model.buffers())]
    device, vocab_size = torch.device(input_device(model)), model.config.get_text_config().vocab_size
    if is_on_gpu := any(place.type == "cuda" for place in token_bytes):  # Each layer's cache lies beside its weights.
        footprints = {place: Footprint(num_bytes) for place, num_bytes in token_bytes.items()}
        capabilities = gpu_capabilities(trial, share, settings, max_model_len, vocab_size, footprints)
    else:  # All tensor-parallel ranks take the smallest size, so that their caches match.
        sizes = [share.memory_bytes, -token_bytes.total(), -sum(tensor.nbytes for tensor in held if not tensor.is_meta)]
        memory_bytes, most_bytes, weight_bytes = map(abs, least_of_ranks(sizes, share.num_ranks, device))
        share = replace(share, memory_bytes=memory_bytes)
        capabilities = sizing.paged_capabilities(
            share, settings, max_model_len, BLOCK_SIZE, Footprint(most_bytes), weight_bytes
        )
    logits_device = str(device) if uses_triton(device.type) else None
    runner = PagedRunner(model, tokenizer, replace(capabilities, logits_device=logits_device), cache_dtype)
    if is_on_gpu:  # The first step allocates the KV cache, and running out of memory should fail the load.
        deque(runner.run([Chunk([0], 0, [0], 1)]), maxlen=0)
    return runner


def _sharding(plan: LoadPlan, settings: Settings) -> dict[str, Any]:
    from transformers.distributed import DistributedConfig

    config = load_config(plan.weights, settings)
    config, key = config.get_text_config(), "option.tensor_parallel_degree"
    if not config.base_model_tp_plan:
        raise settings.error(key, f"transformers has no tensor-parallel plan for {config.model_type}")
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    if heads % plan.share.num_ranks:  # The library would load the model, and fail in its first step.
        raise settings.error(key, f"that does not divide the model's {heads} KV heads; DeepSpeed can split unevenly")
    return {"distributed_config": DistributedConfig(tp_size=plan.share.num_ranks), "device_map": None}
