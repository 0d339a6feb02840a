"""OpenAI's Responses API."""

import itertools
from collections.abc import Iterator
from typing import Any

import msgspec

from headrace.contracts.errors import InvalidRequestError
from headrace.contracts.events import Finish
from headrace.contracts.settings import Settings
from headrace.dialects.call import Answer, Framing, HttpCall, named_event
from headrace.dialects.openai.answer import logprob_entries
from headrace.dialects.openai.responses_request import Fields, Item
from headrace.dialects.openai.responses_tools import functions_of
from headrace.dialects.parameters import UNSUPPORTED
from headrace.dialects.parsing import quote, read_fields, refuse_unsupported
from headrace.dialects.tools import parse_arguments, segment_id
from headrace.text.tool_calls.segments import Kind, Segment
from headrace.text.transcript import Choice, Piece, Transcript

_UNSUPPORTED = {
    **UNSUPPORTED,
    **dict.fromkeys(("conversation", "prompt"), ()),
    "background": (False,),
}
_ECHOED = {
    **dict.fromkeys(("instructions", "max_output_tokens", "reasoning", "previous_response_id")),
    **{"parallel_tool_calls": True, "tool_choice": "auto", "tools": []},
    **{"text": {"format": {"type": "text"}}, "metadata": {}},
}
_STREAMS = {Kind.REASONING: "reasoning_text", Kind.CONTENT: "output_text", Kind.TOOL_CALL: "function_call_arguments"}


class ResponsesAnswer(Answer):
    def __init__(self, call: HttpCall, settings: Settings) -> None:
        refuse_unsupported(call.fields, _UNSUPPORTED)
        fields = read_fields(call.fields, Fields)
        scores = fields.top_logprobs or "message.output_text.logprobs" in fields.include
        if fields.previous_response_id and not call.history:
            message = f"`previous_response_id` {quote(fields.previous_response_id)} is unknown, or no longer kept."
            raise InvalidRequestError(message, "previous_response_id")
        earlier = msgspec.json.decode(call.history, type=list[Item]) if call.history else []
        self._call, self._items, self._stores = call, earlier + fields.items, fields.store
        functions = list(functions_of(fields.tools))
        self._functions = {function.definition.name: function for function in functions}
        self._numbers = itertools.count()
        self.framing = Framing.EVENTS if fields.stream or call.asks_to_stream else Framing.JSON
        self.request = fields.text_request(
            [fields.chat(self._items, [function.definition for function in functions])],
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
            segment, kind = delta.segment, delta.segment.kind
            if delta.opens:
                events += self._close(choice.segments[segment.number - 1], choice) if segment.number else ()
                events += self._open(segment)
            elif not self._is_custom(segment):  # Its text is sent whole, once it has been read from the arguments.
                scores = {"logprobs": self._logprobs(choice.pieces[-1:], segment)} if kind is Kind.CONTENT else {}
                events += [self._event(f"{_STREAMS[kind]}.delta", **self._place(segment), delta=delta.text, **scores)]
        return b"".join(events)

    def ending(self, transcript: Transcript) -> bytes:
        (choice,), response = transcript.choices, self._response(transcript)
        if self.framing is Framing.JSON:
            return self.framing.frame(response)
        closing = list(self._close(choice.segments[-1], choice)) if choice.segments else []
        return b"".join([*closing, self._event(response["status"], response=response)])

    def history(self, transcript: Transcript) -> bytes:
        if not self._stores:
            return b""
        (choice,) = transcript.choices
        output = msgspec.convert([self._item(segment, choice) for segment in choice.segments], list[Item])
        return msgspec.json.encode(self._items + output)

    def error_event(self, body: dict[str, Any]) -> bytes:
        """Gives the error both flat, as the schema has it, and nested, which makes OpenAI's client raise."""
        return named_event("error", **{key: body["error"][key] for key in ("code", "message", "param")}, **body)

    def _event(self, name: str, /, **fields: Any) -> bytes:
        return named_event(f"response.{name}", sequence_number=next(self._numbers), **fields)

    def _open(self, segment: Segment) -> Iterator[bytes]:
        yield self._event("output_item.added", output_index=segment.number, item=self._item(segment, None))
        if segment.kind is not Kind.TOOL_CALL:
            yield self._event("content_part.added", **self._place(segment), part=self._content(segment, None))

    def _close(self, segment: Segment, choice: Choice) -> Iterator[bytes]:
        name, place = f"{_STREAMS[segment.kind]}.done", self._place(segment)
        if self._is_custom(segment):
            yield self._event("custom_tool_call_input.delta", **place, delta=_custom_input(segment))
            yield self._event("custom_tool_call_input.done", **place, input=_custom_input(segment))
        elif segment.kind is Kind.TOOL_CALL:
            yield self._event(name, **place, name=self._functions[segment.name].names["name"], arguments=segment.text)
        else:
            content = self._content(segment, choice)
            yield self._event(name, **place, **{key: content[key] for key in ("text", "logprobs") if key in content})
            yield self._event("content_part.done", **place, part=content)
        yield self._event("output_item.done", output_index=segment.number, item=self._item(segment, choice))

    def _is_custom(self, segment: Segment) -> bool:
        return segment.kind is Kind.TOOL_CALL and self._functions[segment.name].is_custom

    def _place(self, segment: Segment) -> dict[str, Any]:
        within = {} if segment.kind is Kind.TOOL_CALL else {"content_index": 0}
        return {"item_id": self._id(segment), "output_index": segment.number, **within}

    def _id(self, segment: Segment) -> str:
        prefix = {Kind.REASONING: "rs_", Kind.CONTENT: "msg_", Kind.TOOL_CALL: "fc_"}[segment.kind]
        return segment_id(prefix, self._call.answer_id, segment.number)

    def _item(self, segment: Segment, choice: Choice | None) -> dict[str, Any]:
        """An output item. With `choice` None, the item as it is when it opens: empty and in progress."""
        status = "completed" if choice else "in_progress"
        if choice and choice.finish and segment is choice.segments[-1]:
            status = _status(choice)
        head, content = {"id": self._id(segment), "status": status}, [self._content(segment, choice)] if choice else []
        if segment.kind is Kind.TOOL_CALL:
            head["call_id"] = segment_id("call_", self._call.answer_id, segment.number)
            head |= self._functions[segment.name].names
            if self._is_custom(segment):
                return {"type": "custom_tool_call", **head, "input": _custom_input(segment) if choice else ""}
            return {"type": "function_call", **head, "arguments": segment.text if choice else ""}
        if segment.kind is Kind.REASONING:
            return {"type": "reasoning", **head, "summary": [], "content": content}
        return {"type": "message", **head, "role": "assistant", "content": content}

    def _content(self, segment: Segment, choice: Choice | None) -> dict[str, Any]:
        content = {"type": _STREAMS[segment.kind], "text": segment.text if choice else ""}
        if segment.kind is not Kind.CONTENT:
            return content
        return {**content, "annotations": [], "logprobs": self._logprobs(choice.pieces if choice else [], segment)}

    def _logprobs(self, pieces: list[Piece], segment: Segment) -> list[dict[str, Any]]:
        if (count := self.request.num_top_logprobs) is None:
            return []
        own = [piece for piece in pieces if any(delta.segment is segment for delta in piece.deltas)]
        return logprob_entries(own, count)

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
            "store": self._stores,
            "status": status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "output": [self._item(segment, choice) for segment in choice.segments],
            "usage": _usage(transcript) if choice.finish else None,
        }


def _custom_input(segment: Segment) -> str:
    """Empty if the call was cut short."""
    return str((parse_arguments(segment.text) or {}).get("input", ""))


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
