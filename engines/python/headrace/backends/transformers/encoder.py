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
            return model(**inputs, logits_to_keep=1).logits[:, -1, [*plan.scored_ids]].float().cpu().numpy()
        return model(**inputs)[0].float().cpu().numpy()

    # A classifier finds a text's last token by the config's padding id.
    can_pad = not plan.classifies or (not plan.scored_ids and getattr(config, "pad_token_id", None) == plan.pad_id)
    sizes = whole_text_capabilities(plan.load.share, settings, plan.max_tokens)
    return PaddedEncoder(forward, sizes, getattr(config, "vocab_size", sys.maxsize), plan.pad_id if can_pad else None)


def load_model(plan: EncoderPlan, settings: Settings) -> Any:
    classifier = AutoModelForCausalLM if plan.scored_ids else AutoModelForSequenceClassification
    model = load_pretrained(classifier if plan.classifies else AutoModel, plan.load.weights, settings, plan.load.share)
    return model.get_encoder() if model.config.is_encoder_decoder and not plan.classifies else model
