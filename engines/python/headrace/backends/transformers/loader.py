"""Loads a model into the transformers backend."""

import logging
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM

from headrace.backends import sizing
from headrace.backends.pretrained_tokenizer import PretrainedTokenizer
from headrace.backends.transformers.paged_attention import BLOCK_SIZE
from headrace.backends.transformers.paged_runner import PagedRunner, measure_token_bytes
from headrace.backends.transformers.slot_runner import SlotRunner
from headrace.contracts.errors import ConfigError
from headrace.contracts.plan import LoadPlan
from headrace.contracts.runner import Runner
from headrace.contracts.settings import Settings

log = logging.getLogger(__name__)


def load(plan: LoadPlan, settings: Settings) -> Runner:
    torch.set_num_threads(plan.num_threads)
    trusted = settings["option.trust_remote_code"]
    config = AutoConfig.from_pretrained(plan.weights_dir, trust_remote_code=trusted)
    if config.is_encoder_decoder or not _is_causal(config):
        raise ConfigError(
            f"{plan.weights_dir}: {config.architectures or config.model_type} is not a causal language model"
        )
    max_model_len = sizing.context_length(config.get_text_config(), settings)
    tokenizer = PretrainedTokenizer(plan.weights_dir, config.get_text_config(), trusted)
    model = _load_model(plan, settings)
    # A float32 model's cache is half precision too, unless float32 was asked for.
    halves = model.dtype == torch.float32 and settings["option.dtype"] != "fp32"
    cache_dtype = torch.float16 if halves else model.dtype
    token_bytes = measure_token_bytes(model, cache_dtype)
    if token_bytes is None:
        log.info("This model keeps its own cache, so its requests take turns within each step")
        return SlotRunner(model, tokenizer, max_model_len, settings)
    weight_bytes = model.get_memory_footprint()
    capabilities = sizing.paged_capabilities(plan, settings, max_model_len, BLOCK_SIZE, token_bytes, weight_bytes)
    return PagedRunner(model, tokenizer, capabilities, cache_dtype)


def _is_causal(config: Any) -> bool:
    """AutoModelForCausalLM would also load an encoder or a classifier, under a head of random weights."""
    suffixes = ("CausalLM", "LMHeadModel", "ConditionalGeneration", "BloomModel")
    return not config.architectures or config.architectures[0].endswith(suffixes)


def _load_model(plan: LoadPlan, settings: Settings) -> Any:
    if settings["option.dtype"] == "fp16":
        log.info("option.dtype=fp16: on a CPU the weights stay as stored, and the KV cache is half precision")
    dtype = {"fp32": torch.float32, "bf16": torch.bfloat16}.get(settings["option.dtype"], "auto")
    try:
        model = AutoModelForCausalLM.from_pretrained(
            plan.weights_dir, dtype=dtype, trust_remote_code=settings["option.trust_remote_code"]
        )
    except SafetensorError as error:
        raise ConfigError(f"{plan.weights_dir}: a weights file is damaged or incomplete: {error}") from error
    return model.eval()
