"""Answers in OpenAI's chat form when a handler's `parse_input` has already applied the chat template."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from headrace.contracts.settings import Settings
from headrace.dialects.call import Answer, HttpCall
from headrace.dialects.openai.chat import ChatAnswer
from headrace.text.tool_calls.segments import Delta
from headrace.text.transcript import Choice
from headrace.worker.services.formatting import Formatter, Formatting

CHAT_FORMS = ("json_chat", "jsonlines_chat")  # As the parameter `output_formatter`.
_PROMPT = "rendered_prompt"
_OPENAI_ONLY = ("logprobs", "top_logprobs")  # Among LMI's parameters they would be refused.


def chat_body(prompt: str, parameters: dict[str, Any]) -> dict[str, Any]:
    """The empty message only selects the dialect."""
    own = {name: value for name, value in parameters.items() if name in _OPENAI_ONLY}
    rest = {name: value for name, value in parameters.items() if name not in (*own, "output_formatter")}
    streams = parameters["output_formatter"] == "jsonlines_chat"
    return {"messages": [{"role": "user", "content": ""}], _PROMPT: prompt, "stream": streams, "parameters": rest} | own


@dataclass(frozen=True)
class RenderedChats:
    """Wraps the model's formatter, or an adapter's."""

    inner: Formatter
    settings: Settings
    writes_bodies: Callable[[], bool]  # If the client writes them, it must not be able to skip the template.

    def __call__(self, call: HttpCall, tokenizer: Any) -> Formatting:
        formatting = self.inner(call, tokenizer)
        prompt = call.fields.get(_PROMPT) if self.writes_bodies() else None
        return formatting if prompt is None else _Rendered(formatting, prompt, self.settings)


class _Rendered(Formatting):
    def __init__(self, inner: Formatting, prompt: str, settings: Settings) -> None:
        super().__init__(inner.call)
        self._inner = inner
        self._prompt = prompt
        self._settings = settings

    def answer(self, answer: Answer) -> Answer:
        plain = _PlainChatAnswer(self.call, self._settings)
        # The template has written the special tokens.
        plain.request = replace(plain.request, prompts=[self._prompt], adds_special_tokens=False)
        return self._inner.answer(plain)


class _PlainChatAnswer(ChatAnswer):
    """What continues a text is not parsed for reasoning or tool calls: all of it is content."""

    def _message(self, choice: Choice) -> dict[str, Any]:
        return {"role": "assistant", "content": choice.text}

    def _delta(self, choice: Choice, deltas: tuple[Delta, ...]) -> dict[str, Any]:
        return {"content": choice.pieces[-1].text}
