"""Decodes the strings that a pipeline would take for an image's or a sound's URL or path."""

import base64
from collections.abc import Iterator
from typing import Any

from PIL.Image import Image

from headrace.contracts.errors import InvalidRequestError
from headrace.dialects.djl.payloads import read_image

MAX_PIXELS = 1 << 26  # In one request. A blank image of any size takes only a few bytes of a body.

_TEXT_KEYS = {"question", "text", "candidate_labels", "word_boxes", "role", "type", "content", "prompt"}
_INPUT_PARAMETERS = {"image", "images", "image_url", "audio", "video", "videos", "url", "path", "inputs", "text"}


def with_media_decoded(items: list[Any], parameters: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """A string must be an image in base64. Paths are never opened, so a refusal reveals no file's existence."""
    further_inputs = {name: value for name, value in parameters.items() if name in _INPUT_PARAMETERS}
    items, parameters = _decoded(items, is_media=True), parameters | _decoded(further_inputs, is_media=True)
    if sum(leaf.width * leaf.height for leaf in leaves([items, parameters]) if isinstance(leaf, Image)) > MAX_PIXELS:
        raise InvalidRequestError(f"The request's images have more than the limit of {MAX_PIXELS} pixels.", "inputs")
    return items, parameters


def leaves(value: Any) -> Iterator[Any]:
    """Yields the scalar values in nested lists and objects."""
    if isinstance(value, dict | list):
        for member in value.values() if isinstance(value, dict) else value:
            yield from leaves(member)
    else:
        yield value


def _decoded(value: Any, is_media: bool) -> Any:
    if isinstance(value, dict):
        return {key: _decoded(member, key not in _TEXT_KEYS) for key, member in value.items()}
    if isinstance(value, list):
        return [_decoded(member, is_media) for member in value]
    return _image(value) if is_media and isinstance(value, str) else value


def _image(text: str) -> Any:
    try:
        return read_image(base64.b64decode(text.partition(",")[2] if text.startswith("data:") else text))
    except (ValueError, OSError):
        message = "Send the image or sound itself as the body, or an image in base64, and not a URL or a path."
        raise InvalidRequestError(message, "inputs") from None
