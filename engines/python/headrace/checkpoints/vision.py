"""Reads what a model's files and settings say about images, without loading anything."""

import json
import re
from pathlib import Path
from typing import Any

from headrace.checkpoints.files import read_config
from headrace.contracts.settings import Settings

_LIMIT, _OPTIONS = "option.limit_mm_per_prompt", "option.mm_processor_kwargs"
_USUAL_IMAGES = 100
_GEMMA4_IMAGE_TOKENS = 280


def has_vision_tower(weights: Path) -> bool:
    config = read_config(weights) if weights.is_dir() else {}
    return bool(config.get("vision_config")) and not config.get("is_encoder_decoder")


def max_images(settings: Settings) -> int:
    """In one request. LMI writes `image=4`, and vLLM `{"image": 4}`."""
    given = settings[_LIMIT] or ""
    found = re.search(r"""(?i)^(\d{1,9})$|\bimage["']?\s*[=:]\s*(?:{\s*"count"\s*:\s*)?(\d{1,9})\b""", given)
    if not found and given and not re.fullmatch(r"(?is)(?!.*image).*(video|audio).*|{}", given):
        raise settings.error(_LIMIT, "expected a count of images, such as image=4")
    return int(found[1] or found[2]) if found else _USUAL_IMAGES


def processor_options(settings: Settings) -> dict[str, Any]:
    try:
        return dict(**json.loads(settings[_OPTIONS] or "{}"))
    except (ValueError, TypeError):
        raise settings.error(_OPTIONS, 'expected a JSON object, such as {"do_image_splitting": false}') from None


def longest_bidirectional_span(weights: Path, settings: Settings) -> int:
    """Gemma's image tokens see each other, so a step has to hold them all. 0 for other families."""
    config = read_config(weights) if has_vision_tower(weights) else {}
    if config.get("model_type") == "gemma3":
        return int(config.get("mm_tokens_per_image", 256))
    if (config.get("text_config") or {}).get("use_bidirectional_attention") != "vision":
        return 0
    stored = read_config(weights, "processor_config.json").get("image_processor") or {}
    return int((stored | processor_options(settings)).get("max_soft_tokens", _GEMMA4_IMAGE_TOKENS))
