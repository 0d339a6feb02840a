"""Parses an output with the `response_template` that a checkpoint ships, through `transformers`."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from headrace.text.tool_calls.probing import definition_of
from headrace.text.tool_calls.segments import Kind, Segments
from headrace.text.tool_calls.syntax import OutputSyntax

_KINDS = {"content": Kind.CONTENT, **dict.fromkeys(("reasoning_content", "reasoning", "thinking"), Kind.REASONING)}


class ShippedParser:
    """A tool call is emitted whole, when it ends. One that is malformed, or names no offered tool, is content."""

    def __init__(self, syntax: OutputSyntax, segments: Segments) -> None:
        from transformers.utils.chat_parsing import ResponseParser

        self.is_reasoning = self.is_calling = self.is_done = False
        self._tools, self._segments = syntax.tools, segments
        self._call_text = ""
        self._is_fresh = True  # No text of the open region has been emitted.
        self._space = ""  # Held back, in case the region ends here.
        definitions = [definition_of(tool) for tool in syntax.tools.offered]
        self._parser: Any = ResponseParser(dict(syntax.response_template or {}), syntax.prompt, tools=[*definitions])
        for event in self._parser.initial_events:
            self._track(event)

    def push(self, text: str, *, is_last: bool = False) -> None:
        if not self._parser:
            self._segments.add(Kind.CONTENT, text)
            return
        try:
            self._handle(self._parser.feed(text))
            self._handle(self._parser.finalize()[1] if is_last else ())
        except (ValueError, KeyError, TypeError, RecursionError):
            self._parser, self.is_reasoning, self.is_calling = None, False, False
            self._segments.add(Kind.CONTENT, self._call_text)

    def _handle(self, events: Iterable[Mapping[str, Any]]) -> None:
        for event in events:
            self._track(event)
            if self.is_done:
                return
            if event["type"] == "region_chunk" and (kind := _KINDS.get(event["field"])):
                self._add(kind, event["text"])
            elif event["type"] == "region_chunk":
                self._call_text += event["text"]
            elif event["type"] == "region_close" and event["field"] == "tool_calls":
                for call in event["value"] if isinstance(event["value"], list) else [event["value"]]:
                    self._add_call(call["function"]["name"], call["function"].get("arguments") or {})

    def _track(self, event: Mapping[str, Any]) -> None:
        self.is_reasoning = event["type"] != "region_close" and _KINDS.get(event["field"]) is Kind.REASONING
        self.is_calling = event["type"] != "region_close" and event["field"] == "tool_calls"
        if event["type"] == "region_open":
            self._is_fresh, self._space, self._call_text = True, "", ""

    def _add(self, kind: Kind, text: str) -> None:
        text = text.lstrip() if self._is_fresh else self._space + text
        self._segments.add(kind, kept := text.rstrip())
        self._is_fresh, self._space = self._is_fresh and not kept, text[len(kept) :]

    def _add_call(self, name: str, arguments: Any) -> None:
        if self.is_done:
            return
        if all(tool.name != name for tool in self._tools.offered):
            self._segments.add(Kind.CONTENT, self._call_text)
            return
        text = json.dumps(arguments, ensure_ascii=False).encode().decode()  # Fails on a lone surrogate.
        self._segments.open(Kind.TOOL_CALL, name)
        self._segments.add(Kind.TOOL_CALL, text)
        self.is_done = not self._tools.allows_parallel
