"""The model families that the native backend runs, one in each file. They name no device and no file format."""

from collections.abc import Callable
from typing import Any

from headrace.layers.model import Model
from headrace.models import gemma, granite, llama, mistral, phi3, qwen, qwen3_5, smollm3

FAMILIES: dict[str, Callable[[Any], Model]] = {
    "llama": llama.build,
    **dict.fromkeys(("mistral", "mixtral"), mistral.build),
    **dict.fromkeys(("qwen2", "qwen3", "qwen3_moe"), qwen.build),
    **dict.fromkeys(("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text", "qwen3_next"), qwen3_5.build),
    **dict.fromkeys(("gemma2", "gemma3", "gemma3_text"), gemma.build),
    "phi3": phi3.build,
    "smollm3": smollm3.build,
    "granite": granite.build,
}
"""By `model_type`. Each takes the config of the text model."""


def build_model(config: Any) -> Model:
    """From a `transformers` config. Of a vision-language model it builds the text model."""
    text = config.get_text_config()
    text.tie_word_embeddings |= getattr(config, "tie_word_embeddings", False)
    return FAMILIES[config.model_type](text)
