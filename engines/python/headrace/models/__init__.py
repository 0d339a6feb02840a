"""The model families that the native backend runs, one in each file. They name no device and no file format."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from headrace.layers.encoder import Classifier, Encoder, dense
from headrace.layers.model import Model
from headrace.models import (
    bert,
    deepseek,
    gemma,
    gemma4,
    gpt_oss,
    granite,
    lfm2,
    llama,
    mistral,
    modernbert,
    nemotron,
    phi3,
    qwen,
    qwen3_5,
    smollm3,
)

FAMILIES: dict[str, Callable[[Any], Model]] = {
    "llama": llama.build,
    **dict.fromkeys(("mistral", "ministral", "ministral3", "mixtral"), mistral.build),
    **dict.fromkeys(("qwen2", "qwen3", "qwen3_moe", "qwen3_vl_text", "qwen3_vl_moe_text"), qwen.build),
    **dict.fromkeys(("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"), qwen3_5.build),
    **dict.fromkeys(("gemma2", "gemma3_text"), gemma.build),
    **dict.fromkeys(("gemma4_text", "gemma4_unified_text"), gemma4.build),
    **dict.fromkeys(("granite", "granitemoehybrid"), granite.build),
    **dict.fromkeys(("lfm2", "lfm2_moe"), lfm2.build),
    **dict.fromkeys(("deepseek_v3", "glm4_moe_lite"), deepseek.build),
    "gpt_oss": gpt_oss.build,
    "nemotron_h": nemotron.build,
    "phi3": phi3.build,
    "smollm3": smollm3.build,
}
"""By the `model_type` of the text model, whose config each takes."""

WRAPPERS = {
    **{name: f"{name}_text" for name in ("gemma3", "gemma4", "gemma4_unified")},
    **{name: f"{name}_text" for name in ("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")},
    "mistral3": "mistral",
    **dict.fromkeys(("idefics3", "smolvlm"), "llama"),
}
"""The vision-language models that pass text straight to their text model, with its type if its config names none."""

ENCODERS: dict[str, Callable[[Any], Encoder]] = {
    **dict.fromkeys(("bert", "roberta", "xlm-roberta", "camembert"), bert.build),
    "modernbert": modernbert.build,
}


def build_model(config: Any) -> Model:
    """From a `transformers` config. Of a vision-language model it builds the text model."""
    text = config.get_text_config()
    model = FAMILIES[text.model_type](text)
    return qwen.with_deepstack(model, config.vision_config) if config.model_type in qwen.WITH_DEEPSTACK else model


def build_encoder(config: Any) -> Encoder:
    """A decoder is classified by its last token."""
    if config.model_type in ENCODERS:
        return ENCODERS[config.model_type](config)
    model = build_model(config)
    norm = replace(model.norm, is_kept=True, scale=1.0)  # Granite folds its logits' scale into this norm.
    classifier = Classifier("last", (dense("score", config.num_labels, norm.size),))
    return Encoder(replace(model, norm=norm, has_lm_head=False), classifier)
