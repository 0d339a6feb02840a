"""Loads a model into the transformers backend."""

import logging
from dataclasses import replace
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM

from headrace.backends import sizing
from headrace.backends.pretrained_tokenizer import load_tokenizer
from headrace.backends.transformers.cohort_runner import CohortRunner
from headrace.backends.transformers.paged_attention import BLOCK_SIZE
from headrace.backends.transformers.paged_runner import PagedRunner, measure_token_bytes
from headrace.backends.transformers.pretrained import load_pretrained
from headrace.backends.transformers.slot_runner import SlotRunner
from headrace.contracts.errors import ConfigError
from headrace.contracts.plan import LoadPlan, Share
from headrace.contracts.runner import Runner
from headrace.contracts.settings import Settings

log = logging.getLogger(__name__)

_GPU_CACHE_SHARE = 0.7  # Of what the weights leave. Activations need the rest.


def load(plan: LoadPlan, settings: Settings) -> Runner:
    config = AutoConfig.from_pretrained(plan.weights_dir, trust_remote_code=settings["option.trust_remote_code"])
    if not _generates(config):
        raise ConfigError(f"{plan.weights_dir}: {config.architectures or config.model_type} does not generate text")
    text_config = config if config.is_encoder_decoder else config.get_text_config()
    max_model_len = sizing.context_length(text_config, settings)
    tokenizer = load_tokenizer(plan.weights_dir, text_config, settings)
    kind = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
    model = load_pretrained(kind, plan.weights_dir, settings, plan.share)
    if config.is_encoder_decoder:
        num_slots = max(settings["option.max_rolling_batch_size"], settings["batch_size"])
        vocab_size = config.get_text_config(decoder=True).vocab_size
        return CohortRunner(model, tokenizer, vocab_size, max_model_len, num_slots, model.device)
    # A float32 model's cache is half precision too, unless float32 was asked for.
    halves = model.dtype == torch.float32 and settings["option.dtype"] != "fp32"
    cache_dtype = torch.float16 if halves else model.dtype
    token_bytes = measure_token_bytes(model, cache_dtype)
    if token_bytes is None:
        log.info("This model keeps its own cache, so its requests take turns within each step")
        return SlotRunner(model, tokenizer, max_model_len, settings)
    weight_bytes = model.get_memory_footprint()
    share = plan.share if plan.share.device == "cpu" else _gpu_share(model, plan.share)
    capabilities = sizing.paged_capabilities(share, settings, max_model_len, BLOCK_SIZE, token_bytes, weight_bytes)
    return PagedRunner(model, tokenizer, capabilities, cache_dtype)


def _generates(config: Any) -> bool:
    """AutoModelForCausalLM would also load an encoder or a classifier, under a head of random weights."""
    suffixes = ("CausalLM", "LMHeadModel", "ConditionalGeneration", "BloomModel", "MTModel", "EncoderDecoderModel")
    return not config.architectures or config.architectures[0].endswith(suffixes)


def _gpu_share(model: Any, share: Share) -> Share:
    """Each layer's cache lies beside its weights, so the fullest GPU sets the limit."""
    gpus = {each.device for each in model.parameters() if each.device.type == "cuda"}
    free_bytes = min(torch.cuda.mem_get_info(each)[0] for each in gpus) * len(gpus)
    return replace(share, memory_bytes=free_bytes + model.get_memory_footprint(), cache_share=_GPU_CACHE_SHARE)
