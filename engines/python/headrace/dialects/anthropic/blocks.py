"""Finds the text in Anthropic's content blocks."""

import json
import re
from typing import Any

from headrace.dialects.messages import without_media

# Claude Code puts this first. Its nonce changes in every request, which would defeat the prefix cache.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:[^\n]*\n*")
_MEDIA = ("image", "container_upload")
_WITH_TEXT = re.compile(r"document|search_result|compaction|tool_\w+|\w+_tool_(use|result|listing)|fallback")
_NOT_FOR_THE_MODEL = re.compile(r"type|media_type|cache_control|citations|caller|signature|(\w+_)?id|encrypted_\w+")
_UNLABELLED = ("text", "content", "data", "source")


def system_text(system: str | list[dict[str, Any]]) -> str:
    return _BILLING_HEADER.sub("", text_of(system))


def text_of(content: str | list[dict[str, Any]], is_tool_result: bool = False) -> str:
    if isinstance(content, str):
        return content
    texts = []
    for block in content:
        kind = str(block.get("type"))
        is_known = kind == "text" or _WITH_TEXT.fullmatch(kind) or (is_tool_result and kind not in _MEDIA)
        # A server tool's result is in the history for good, just as a client tool's is.
        is_result = is_tool_result or kind.endswith("_tool_result")
        texts.append(_within(block, is_result) if is_known else without_media(kind, "messages", is_tool_result))
    return "\n".join(texts)


def _within(value: Any, is_tool_result: bool) -> str:
    """Blocks nest in many shapes, so every field that is not opaque is shown, under its name."""
    if isinstance(value, list):
        return "\n".join(_within(member, is_tool_result) for member in value)
    if not isinstance(value, dict):
        return str(value)
    kind, source = value.get("type"), value.get("source")
    if kind in _MEDIA or (isinstance(source, dict) and source.get("type") not in ("text", "content")):
        return without_media(str(kind), "messages", is_tool_result)
    lines = []
    for key, member in value.items():
        if member is not None and not _NOT_FOR_THE_MODEL.fullmatch(key):
            text = json.dumps(member, ensure_ascii=False) if key == "input" else _within(member, is_tool_result)
            lines.append(text if key in _UNLABELLED else f"{key}: {text}")
    return "\n".join(lines)
