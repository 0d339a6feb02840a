"""Finds out what a chat template renders by itself, by giving it a small tool loop."""

from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from headrace.contracts.errors import InvalidRequestError
from headrace.contracts.tokenizer import Message, Tokenizer
from headrace.text.request import ToolDefinition

_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


@dataclass(frozen=True, slots=True)
class Shown:
    """What a template renders by itself. The rest is written into the messages' content."""

    tools: bool = False
    calls: bool = False
    results: bool = False
    reasoning_key: str | None = None


def definition_of(tool: ToolDefinition) -> dict[str, Any]:
    parameters = tool.parameters or {"type": "object", "properties": {}}
    described = {"name": tool.name, "description": tool.description, "parameters": parameters}
    return {"type": "function", "function": described}


@lru_cache(maxsize=4)
def probe(tokenizer: Tokenizer) -> Shown:
    def rendered(*messages: Message) -> str:
        variables = {"tools": [definition_of(ToolDefinition("f", "Listed9"))], "add_generation_prompt": True}
        with suppress(InvalidRequestError):
            return tokenizer.render_chat(messages, {**variables, "enable_thinking": True})
        return ""

    call = {"id": "abcdefghi", "type": "function", "function": {"name": "f", "arguments": {"a": "Called9"}}}
    question: Message = {"role": "user", "content": "?"}
    asked: Message = {"role": "assistant", "content": "", "tool_calls": [call]}
    result: Message = {"role": "tool", "content": "Answered9", "tool_call_id": call["id"], "name": "f"}
    keys = (key for key in _REASONING_KEYS if "Thought9" in rendered(question, {**asked, key: "Thought9"}, result))
    loop, shows_tools = rendered(question, asked, result), "Listed9" in rendered(question)
    shows_calls = "Called9" in loop and "Answered9" in loop
    # A template that knows nothing of tools may still print any role's name, which its model has never seen.
    return Shown(shows_tools, shows_calls, "Answered9" in loop and (shows_tools or shows_calls), next(keys, None))
