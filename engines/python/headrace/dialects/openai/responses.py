"""OpenAI's Responses API, with no stored state."""

import itertools
from collections.abc import Iterator
from typing import Any

from headrace.contracts.events import Finish
from headrace.contracts.settings import Settings
from headrace.dialects.call import Answer, Framing, HttpCall, named_event
from headrace.dialects.openai.answer import logprob_entries
from headrace.dialects.openai.responses_request import Fields
from headrace.dialects.parameters import UNSUPPORTED
from headrace.dialects.parsing import read_fields, refuse_unsupported
from headrace.dialects.tools import part_id
from headrace.text.tool_calls.parser import Kind, Part
from headrace.text.transcript import Choice, Piece, Transcript

_UNSUPPORTED = {
    **UNSUPPORTED,
    **dict.fromkeys(("previous_response_id", "conversation", "prompt"), ()),
    "background": (False,),
}
_ECHOED = {
    **dict.fromkeys(("instructions", "max_output_tokens", "reasoning")),
    **{"parallel_tool_calls": True, "tool_choice": "auto", "tools": []},
    **{"text": {"format": {"type": "text"}}, "metadata": {}},
}
_STREAMS = {Kind.REASONING: "reasoning_text", Kind.CONTENT: "output_text", Kind.CALL: "function_call_arguments"}


class ResponsesAnswer(Answer):
    def __init__(self, call: HttpCall, settings: Settings) -> None:
        refuse_unsupported(call.fields, _UNSUPPORTED)
        fields = read_fields(call.fields, Fields)
        scores = fields.top_logprobs or "message.output_text.logprobs" in fields.include
        self._call = call
        self._numbers = itertools.count()
        self.framing = Framing.EVENTS if fields.stream or call.asks_to_stream else Framing.JSON
        self.request = fields.text_request(
            [fields.chat()],
            prompt_field="input",
            max_tokens_field="max_output_tokens",
            max_tokens=fields.max_output_tokens,
            num_top_logprobs=fields.top_logprobs if scores else None,
            constraint=fields.text.format.constraint("text") if fields.text.format else None,
        )

    def progress(self, choice: Choice, transcript: Transcript) -> bytes:
        if not choice.pieces:
            return b"".join(
                self._event(name, response=self._response(transcript)) for name in ("created", "in_progress")
            )
        events: list[bytes] = []
        for delta in choice.pieces[-1].deltas:
            part = delta.part
            if delta.opens:
                events += self._close(choice.parts[part.number - 1], choice) if part.number else ()
                events += self._open(part)
            else:
                scores = {"logprobs": self._logprobs(choice.pieces[-1:], part)} if part.kind is Kind.CONTENT else {}
                events += [self._event(f"{_STREAMS[part.kind]}.delta", **self._place(part), delta=delta.text, **scores)]
        return b"".join(events)

    def ending(self, transcript: Transcript) -> bytes:
        (choice,), response = transcript.choices, self._response(transcript)
        if self.framing is Framing.JSON:
            return self.framing.frame(response)
        closing = list(self._close(choice.parts[-1], choice)) if choice.parts else []
        return b"".join([*closing, self._event(response["status"], response=response)])

    def error_event(self, body: dict[str, Any]) -> bytes:
        """Flat, as the schema has it, and nested, which makes the client raise."""
        return named_event("error", **{key: body["error"][key] for key in ("code", "message", "param")}, **body)

    def _event(self, name: str, /, **fields: Any) -> bytes:
        return named_event(f"response.{name}", sequence_number=next(self._numbers), **fields)

    def _open(self, part: Part) -> Iterator[bytes]:
        yield self._event("output_item.added", output_index=part.number, item=self._item(part, None))
        if part.kind is not Kind.CALL:
            yield self._event("content_part.added", **self._place(part), part=self._content(part, None))

    def _close(self, part: Part, choice: Choice) -> Iterator[bytes]:
        name, place = f"{_STREAMS[part.kind]}.done", self._place(part)
        if part.kind is Kind.CALL:
            yield self._event(name, **place, name=part.name, arguments=part.text)
        else:
            content = self._content(part, choice)
            yield self._event(name, **place, **{key: content[key] for key in ("text", "logprobs") if key in content})
            yield self._event("content_part.done", **place, part=content)
        yield self._event("output_item.done", output_index=part.number, item=self._item(part, choice))

    def _place(self, part: Part) -> dict[str, Any]:
        within = {} if part.kind is Kind.CALL else {"content_index": 0}
        return {"item_id": self._id(part), "output_index": part.number, **within}

    def _id(self, part: Part) -> str:
        prefix = {Kind.REASONING: "rs_", Kind.CONTENT: "msg_", Kind.CALL: "fc_"}[part.kind]
        return part_id(prefix, self._call.answer_id, part.number)

    def _item(self, part: Part, choice: Choice | None) -> dict[str, Any]:
        """Without its choice, as it is when it opens."""
        status = (
            "in_progress"
            if not choice
            else _status(choice)
            if choice.finish and part is choice.parts[-1]
            else "completed"
        )
        head, content = {"id": self._id(part), "status": status}, [self._content(part, choice)] if choice else []
        if part.kind is Kind.CALL:
            call_id, arguments = part_id("call_", self._call.answer_id, part.number), part.text if choice else ""
            return {"type": "function_call", **head, "call_id": call_id, "name": part.name, "arguments": arguments}
        if part.kind is Kind.REASONING:
            return {"type": "reasoning", **head, "summary": [], "content": content}
        return {"type": "message", **head, "role": "assistant", "content": content}

    def _content(self, part: Part, choice: Choice | None) -> dict[str, Any]:
        content = {"type": _STREAMS[part.kind], "text": part.text if choice else ""}
        if part.kind is not Kind.CONTENT:
            return content
        return {**content, "annotations": [], "logprobs": self._logprobs(choice.pieces if choice else [], part)}

    def _logprobs(self, pieces: list[Piece], part: Part) -> list[dict[str, Any]]:
        if (count := self.request.num_top_logprobs) is None:
            return []
        return logprob_entries([each for each in pieces if any(delta.part is part for delta in each.deltas)], count)

    def _response(self, transcript: Transcript) -> dict[str, Any]:
        (choice,), call = transcript.choices, self._call
        status = _status(choice)
        return {
            **{
                "id": f"resp_{call.answer_id}",
                "object": "response",
                "created_at": call.created,
                "model": call.model_name,
            },
            **{
                name: default if call.fields.get(name) is None else call.fields[name]
                for name, default in _ECHOED.items()
            },
            "temperature": transcript.request.sampling.temperature,
            "top_p": transcript.request.sampling.top_p,
            "store": False,
            "status": status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "output": [self._item(each, choice) for each in choice.parts],
            "usage": _usage(transcript) if choice.finish else None,
        }


def _status(choice: Choice) -> str:
    return {None: "in_progress", Finish.LENGTH: "incomplete"}.get(choice.finish, "completed")


def _usage(transcript: Transcript) -> dict[str, Any]:
    return {
        "input_tokens": transcript.num_prompt_tokens,
        "input_tokens_details": {"cached_tokens": transcript.num_cached_tokens, "cache_write_tokens": 0},
        "output_tokens": transcript.num_generated_tokens,
        "output_tokens_details": {"reasoning_tokens": transcript.num_reasoning_tokens},
        "total_tokens": transcript.num_prompt_tokens + transcript.num_generated_tokens,
    }
