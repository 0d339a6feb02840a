"""Decodes the strings that a pipeline would take for an image's or a sound's URL or path."""

import base64
from typing import Any

from headrace.contracts.errors import InvalidRequestError
from headrace.dialects.payloads import read_image

# In `inputs` any other string is media. In `parameters` only those under the second set of keys are.
_TEXT_KEYS = {"question", "text", "candidate_labels", "word_boxes", "role", "type", "content", "prompt"}
_MEDIA_KEYS = {"image", "images", "image_url", "audio", "video", "videos", "url", "path", "inputs"}


def with_media_decoded(items: list[Any], parameters: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """A string must be an image in base64. The file system is never asked, so a refusal tells nothing about it."""
    return _decoded(items, is_media=True, in_inputs=True), _decoded(parameters, is_media=False, in_inputs=False)


def _decoded(value: Any, is_media: bool, in_inputs: bool) -> Any:
    if isinstance(value, dict):
        return {
            key: _decoded(member, key not in _TEXT_KEYS if in_inputs else key in _MEDIA_KEYS, in_inputs)
            for key, member in value.items()
        }
    if isinstance(value, list):
        return [_decoded(member, is_media, in_inputs) for member in value]
    return _image(value) if is_media and isinstance(value, str) else value


def _image(text: str) -> Any:
    try:
        return read_image(base64.b64decode(text.partition(",")[2] if text.startswith("data:") else text))
    except (ValueError, OSError):
        message = "Send the image or sound itself as the body, or an image in base64, and not a URL or a path."
        raise InvalidRequestError(message, "inputs") from None
