"""Loads an encoder or a classifier into `transformers`."""

import sys
from typing import Any

import torch
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification

from headrace.backends.padded import PaddedEncoder
from headrace.backends.sizing import whole_text_capabilities
from headrace.backends.transformers.pretrained import load_pretrained
from headrace.contracts.plan import EncoderPlan
from headrace.contracts.runner import EncoderRunner
from headrace.contracts.settings import Settings


def load(plan: EncoderPlan, settings: Settings) -> EncoderRunner:
    model = load_model(plan, settings)
    config = model.config.get_text_config()

    @torch.inference_mode()
    def forward(given: dict[str, Any]) -> Any:
        inputs = {name: torch.from_numpy(array).to(model.device) for name, array in given.items()}
        if plan.scored_ids:
            logits = model(**inputs, logits_to_keep=inputs["attention_mask"].sum(1) - 1).logits
            return logits[:, :, [*plan.scored_ids]].diagonal().T.float().cpu().numpy()
        return model(**inputs)[0].float().cpu().numpy()

    # A classifier finds a text's last token by the config's padding id.
    can_pad = not plan.classifies or getattr(config, "pad_token_id", None) == plan.pad_id
    pad_id = 0 if plan.scored_ids else plan.pad_id if can_pad else None
    sizes = whole_text_capabilities(plan.load.share, settings, min(plan.max_tokens, _num_positions(model)))
    return PaddedEncoder(forward, sizes, getattr(config, "vocab_size", sys.maxsize), pad_id)


def load_model(plan: EncoderPlan, settings: Settings) -> Any:
    classifier = AutoModelForCausalLM if plan.scored_ids else AutoModelForSequenceClassification
    model = load_pretrained(classifier if plan.classifies else AutoModel, plan.load.weights, settings, plan.load.share)
    return model.get_encoder() if model.config.is_encoder_decoder and not plan.classifies else model


def _num_positions(model: Any) -> int:
    """RoBERTa's kind reserves the first rows of its table, so its config overstates them."""
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    is_offset = isinstance(table, torch.nn.Embedding) and table.padding_idx is not None
    return int(table.num_embeddings - table.padding_idx - 1) if is_offset else sys.maxsize  # type: ignore[union-attr]
