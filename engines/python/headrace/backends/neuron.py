"""Runs a model on AWS Inferentia or Trainium, through the continuous batching of transformers-neuronx."""

import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers_neuronx as neuronx
from transformers import AutoConfig
from transformers_neuronx.config import ContinuousBatchingConfig

from headrace.backends import sizing
from headrace.checkpoints.pretrained_tokenizer import load_tokenizer
from headrace.contracts.plan import LoadPlan
from headrace.contracts.runner import Capabilities, Chunk, Logits, Runner
from headrace.contracts.settings import Settings
from headrace.contracts.tokenizer import Tokenizer
from headrace.storage.cache_files import cache_dir
from headrace.storage.cached_folder import cached_folder
from headrace.storage.stamps import stamp

log = logging.getLogger(__name__)

_AMP = {"auto": "bf16", "fp32": "f32", "fp16": "f16", "bf16": "bf16", "int8": "f16"}


def load(plan: LoadPlan, settings: Settings) -> Runner:
    config = AutoConfig.from_pretrained(plan.weights, trust_remote_code=settings["option.trust_remote_code"])
    capabilities = sizing.fixed_capabilities(config, settings)
    tokenizer = load_tokenizer(plan.weights, config, settings)
    degree = settings["option.tensor_parallel_degree"] or "1"
    if not degree.isdecimal():
        raise settings.error("option.tensor_parallel_degree", "name the number of NeuronCores")
    os.environ.setdefault("NEURON_RT_NUM_CORES", degree)  # Otherwise the first worker would claim every core.
    options = {"batch_size": capabilities.max_sequences, "n_positions": capabilities.max_model_len}
    options |= {"tp_degree": int(degree), "amp": _AMP[settings["option.dtype"]]}  # type: ignore[dict-item]
    batching = ContinuousBatchingConfig(batch_size_for_shared_caches=capabilities.max_sequences)
    neuron_config = neuronx.NeuronConfig(continuous_batching=batching)
    model = neuronx.NeuronAutoModelForCausalLM.from_pretrained(plan.weights, neuron_config=neuron_config, **options)
    _compile(model, (stamp(Path(plan.weights, "config.json")), options, neuronx.__version__))
    capabilities = replace(capabilities, chunks_prefill=False, mixes_prefill_with_decode=False, scores_prompts=False)
    return NeuronRunner(model, tokenizer, config.vocab_size, capabilities)


def _compile(model: Any, key: object) -> None:
    """The compiled graphs hold no weights, so only the shapes are in their key."""
    is_fresh = False

    def compile_into(folder: Path) -> None:
        nonlocal is_fresh
        log.info("Compiling for Neuron, which takes minutes. The result is cached")
        model.to_neuron()
        model.save(str(folder))
        is_fresh = True

    folder = cached_folder(cache_dir("neuron"), key, compile_into)
    if not is_fresh:
        model.load(str(folder))
        model.to_neuron()


class NeuronRunner:
    def __init__(self, model: Any, tokenizer: Tokenizer, vocab_size: int, capabilities: Capabilities) -> None:
        self.tokenizer = tokenizer
        self.vocab_size = vocab_size
        self.capabilities = capabilities
        self._model = model
        self._latest = [(0, 0)] * capabilities.max_sequences  # Each slot's last token and its position.

    def run(self, batch: Sequence[Chunk]) -> Iterator[Logits]:
        """transformers-neuronx feeds token 0 at position 0 to a slot that a decode omits, corrupting its cache.

        So every slot takes part, and an idle slot repeats its last token. A one-token prompt counts as a decode.
        """
        prompts = {
            chunk.block_ids[0]: self._forward([chunk.token_ids], [range(chunk.end)], chunk.block_ids)
            for chunk in batch
            if len(chunk.token_ids) > 1
        }
        if batch[0].start:  # A decode has every live sequence. The library's work grows with the largest position.
            self._latest = [(0, 0)] * len(self._latest)
        for chunk in batch:
            self._latest[chunk.block_ids[0]] = chunk.token_ids[-1], chunk.end - 1
        if len(prompts) < len(batch):
            decoded = self._forward(
                [[a] for a, _ in self._latest], [[b] for _, b in self._latest], range(len(self._latest))
            )
        for slot in (chunk.block_ids[0] for chunk in batch):
            yield prompts[slot] if slot in prompts else decoded[slot : slot + 1]

    @torch.inference_mode()
    def _forward(self, token_ids: Any, positions: Any, slots: Any) -> Logits:
        logits: Logits = self._model(*map(torch.tensor, (token_ids, positions, slots))).float().numpy()
        return logits[:, : self.vocab_size]
