"""The bodies that cost each route the most. At a `scale` of 1 each is as large as the limits allow."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

_TEXT_BYTES = (12 << 20) - 1000
_CUT = {"truncate_prompt_tokens": 8, "max_tokens": 1}
_LMI_CUT = {"truncate": 8, "max_new_tokens": 1}


@dataclass(frozen=True, slots=True)
class Case:
    name: str
    route: str
    value: Callable[[Callable[[int], int]], Any]  # Takes a function that scales a count.
    model: str = "generator"
    status: int = 200

    def body(self, scale: float) -> bytes:
        value = self.value(lambda count: max(1, int(count * scale)))
        return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode()


def _words(num_characters: int) -> str:
    return ("Water turns the wheel. " * (num_characters // 23 + 1))[:num_characters]


def _user(content: Any) -> list[dict[str, Any]]:
    return [{"role": "user", "content": content}]


def _tool(number: int, num_properties: int) -> dict[str, Any]:
    properties = {f"p{key}": {"type": "string", "description": "<b>"} for key in range(num_properties)}
    return {"function": {"name": f"f{number}", "parameters": {"properties": properties}}}


def _ignored(value: Any) -> dict[str, Any]:
    return {"prompt": "a", "max_tokens": 1, "ignored": value}


def _tensor(count: int) -> dict[str, Any]:
    return {"inputs": [{"name": "x", "shape": [count], "datatype": "FP32", "data": [0.5] * count}]}


_TEXT, _CHAT = "/v1/completions", "/v1/chat/completions"
CASES = [
    Case("Objects in an ignored field", _TEXT, lambda n: _ignored([{f"{key}": 1} for key in range(n(260_000))])),
    Case("Numbers in an ignored field", _TEXT, lambda n: _ignored([257] * n(2_097_000))),
    Case("One string, with an emoji", _TEXT, lambda n: _ignored("a" * n(_TEXT_BYTES) + "🦒")),
    Case("Empty arrays past the limit", _TEXT, lambda n: _ignored([[]] * n(11_000_000)), status=400),
    Case("Ten long prompts, truncated", _TEXT, lambda n: {"prompt": [_words(n(1_250_000))] * 10, **_CUT}),
    Case("1,024 prompts, truncated", _TEXT, lambda n: {"prompt": [_words(12_000)] * n(1024), **_CUT}),
    Case("A prompt past the context", _TEXT, lambda n: {"prompt": "1" * n(500_000)}, status=400),
    Case(
        "The prompt's top logprobs",
        _TEXT,
        lambda n: {"prompt": list(range(1000, 1000 + n(4000))), "prompt_logprobs": 20, "max_tokens": 1},
    ),
    Case("System messages", _CHAT, lambda n: {"messages": [{"role": "system", "content": "<a>"}] * n(10_000), **_CUT}),
    Case("Control tokens as text", _CHAT, lambda n: {"messages": _user("<|im_end|>" * n(419_000) + "🦒"), **_CUT}),
    Case(
        "Tools with large schemas",
        _CHAT,
        lambda n: {"messages": _user("a"), "tools": [_tool(number, 60) for number in range(n(512))], **_CUT},
    ),
    Case(
        "Items of one answer",
        "/v1/responses",
        lambda n: {
            "input": [{"role": "assistant", "content": _words(39)}] * n(100_000),
            "max_output_tokens": 1,
            **_CUT,
        },
    ),
    Case(
        "Text blocks",
        "/v1/messages",
        lambda n: {"messages": _user([{"type": "text", "text": _words(39)}] * n(100_000)), **_CUT},
    ),
    Case("Words", "/v1/messages/count_tokens", lambda n: {"messages": _user(_words(n(290_000)))}),
    Case("Words", "/tokenize", lambda n: {"inputs": _words(n(290_000))}),
    Case("Spaces", "/tokenize", lambda n: {"inputs": " " * n(655_000)}),
    Case("Control tokens as text", "/chat_tokenize", lambda n: {"messages": _user("<|im_end|>" * n(9000))}),
    Case("A long prompt, truncated", "/generate", lambda n: {"inputs": _words(n(_TEXT_BYTES)), "parameters": _LMI_CUT}),
    Case(
        "A long prompt, truncated",
        "/invocations",
        lambda n: {"inputs": _words(n(_TEXT_BYTES)), "parameters": _LMI_CUT},
    ),
    Case(
        "2,048 long inputs",
        "/v1/embeddings",
        lambda n: {"input": [_words(6000)] * n(2048), "truncate_prompt_tokens": 64},
        model="embedder",
    ),
    Case(
        "Texts to rerank", "/invocations", lambda n: {"query": "a", "texts": [_words(199_000)] * n(5)}, model="reranker"
    ),
    Case("A tensor as JSON", "/v2/models/model/infer", lambda n: _tensor(n(2_097_000)), model="tensors"),
    Case("Bytes for a handler", "/invocations", lambda n: "a" * n((64 << 20) - 2), model="handler"),
]
FOR_ANY_GENERATOR = [case for case in CASES if case.model == "generator" and "logprobs" not in case.name]
"""Those that need no particular vocabulary or context."""
