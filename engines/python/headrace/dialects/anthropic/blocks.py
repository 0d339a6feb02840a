"""Finds the text and the images in Anthropic's content blocks."""

import json
import re
from typing import Any

from headrace.dialects.media import Media, joined
from headrace.text.request import Image

# Claude Code puts this first. Its nonce changes in every request, which would defeat the prefix cache.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:[^\n]*\n*")
_MEDIA = ("image", "container_upload")
_WITH_TEXT = re.compile(r"document|search_result|compaction|tool_\w+|\w+_tool_(use|result|listing)|fallback")
_NOT_FOR_THE_MODEL = re.compile(r"type|media_type|cache_control|citations|caller|signature|(\w+_)?id|encrypted_\w+")
_UNLABELLED = ("text", "content", "data", "source")


def system_text(system: str | list[dict[str, Any]], media: Media) -> str:
    return _BILLING_HEADER.sub("", text_of(system, media))


def text_of(content: str | list[dict[str, Any]], media: Media, is_tool_result: bool = False) -> str:
    if isinstance(content, str):
        return content
    texts = []
    for block in content:
        kind = str(block.get("type"))
        is_known = kind in ("text", "image") or _WITH_TEXT.fullmatch(kind) or (is_tool_result and kind not in _MEDIA)
        # A server tool's result is in the history for good, just as a client tool's is.
        is_result = is_tool_result or kind.endswith("_tool_result")
        texts.append(_within(block, media, is_result) if is_known else media.unsupported(kind, is_tool_result))
    return joined(texts)


def _within(value: Any, media: Media, is_tool_result: bool) -> str:
    """Blocks nest in many shapes, so every field that is not opaque is shown, under its name."""
    if isinstance(value, list):
        return "\n".join(_within(member, media, is_tool_result) for member in value)
    if not isinstance(value, dict):
        return str(value)
    kind, source = value.get("type"), value.get("source")
    if kind == "image" and isinstance(source, dict) and (url := _url_of(source)):
        return media.mark(Image(url, is_tool_result=is_tool_result))
    if kind in _MEDIA or (isinstance(source, dict) and source.get("type") not in ("text", "content")):
        return media.unsupported(str(kind), is_tool_result)
    lines = []
    for key, member in value.items():
        if member is not None and not _NOT_FOR_THE_MODEL.fullmatch(key):
            text = json.dumps(member, ensure_ascii=False) if key == "input" else _within(member, media, is_tool_result)
            lines.append(text if key in _UNLABELLED else f"{key}: {text}")
    return "\n".join(lines)


def _url_of(source: dict[str, Any]) -> str | None:
    if not isinstance(given := source.get("data" if source.get("type") == "base64" else "url"), str):
        return None
    return f"data:;base64,{given}" if source.get("type") == "base64" else given
