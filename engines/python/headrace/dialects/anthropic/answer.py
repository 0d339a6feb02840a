"""Writes answers in the schema of Anthropic's Messages API."""

from dataclasses import replace
from typing import Any

from headrace.contracts.errors import HeadraceError, InvalidRequestError
from headrace.contracts.events import Finish
from headrace.contracts.settings import Settings
from headrace.dialects.anthropic.request import AnthropicConversation, AnthropicFields
from headrace.dialects.call import Answer, Framing, HttpCall, named_event
from headrace.dialects.parameters import UNSUPPORTED, listed
from headrace.dialects.parsing import read_fields, refuse_unsupported
from headrace.dialects.tools import parse_arguments, segment_id
from headrace.text.tool_calls.segments import Kind, Segment
from headrace.text.transcript import Choice, Transcript

_DELTAS = {
    Kind.REASONING: ("thinking_delta", "thinking"),
    Kind.CONTENT: ("text_delta", "text"),
    Kind.TOOL_CALL: ("input_json_delta", "partial_json"),
}


class AnthropicAnswer(Answer):
    keep_alive = named_event("ping")

    def __init__(self, call: HttpCall, settings: Settings) -> None:
        refuse_unsupported(call.fields, {**UNSUPPORTED, "mcp_servers": ([],), "container": ()})
        conversation = read_fields(call.fields, AnthropicConversation)
        fields = read_fields(call.fields, AnthropicFields)
        fields.stop = [*listed(fields.stop), *listed(fields.stop_sequences)]
        if conversation.thinking.budget_tokens is not None:
            fields.thinking_token_budget = conversation.thinking.budget_tokens
        wanted = conversation.output_config.format or fields.output_format
        self._call = call
        self.framing = Framing.EVENTS if fields.stream or call.asks_to_stream else Framing.JSON
        self.request = fields.text_request(
            [conversation.chat()],
            prompt_field="messages",
            max_tokens_field="max_tokens",
            max_tokens=fields.max_tokens,
            enough_tokens=1,  # Agents ask for more than a small context holds.
            constraint=wanted.constraint("output_config") if wanted else None,
        )

    def progress(self, choice: Choice, transcript: Transcript) -> bytes:
        if not choice.pieces:
            return named_event("message_start", message=self._message(transcript, []))
        events = []
        for delta in choice.pieces[-1].deltas:
            index, (kind, key) = delta.segment.number, _DELTAS[delta.segment.kind]
            if delta.opens:
                events += [named_event("content_block_stop", index=index - 1)] if index else []
                block = self._block(delta.segment, "")
                events += [named_event("content_block_start", index=index, content_block=block)]
            else:
                events += [named_event("content_block_delta", index=index, delta={"type": kind, key: delta.text})]
        return b"".join(events)

    def ending(self, transcript: Transcript) -> bytes:
        (choice,) = transcript.choices
        segments = choice.segments or [Segment(0, Kind.CONTENT)]  # Clients assume a first block.
        if self.framing is Framing.JSON:
            shown = (replace(item, kind=Kind.CONTENT) if _is_malformed(item, choice) else item for item in segments)
            return self.framing.frame(self._message(transcript, [self._block(item, item.text) for item in shown]))
        empty = named_event("content_block_start", index=0, content_block=self._block(segments[0], ""))
        events = [
            b"" if choice.segments else empty,
            named_event("content_block_stop", index=len(segments) - 1),
            named_event("message_delta", delta=self._outcome(choice), usage=_usage(transcript)),
            named_event("message_stop"),
        ]
        return b"".join(events)

    def error_event(self, body: dict[str, Any]) -> bytes:
        return named_event("error", error=body["error"])

    def _message(self, transcript: Transcript, content: list[dict[str, Any]]) -> dict[str, Any]:
        head = {
            "id": f"msg_{self._call.answer_id}",
            "type": "message",
            "role": "assistant",
            "model": self._call.model_name,
        }
        return {**head, "content": content, **self._outcome(transcript.choices[0]), "usage": _usage(transcript)}

    def _outcome(self, choice: Choice) -> dict[str, Any]:
        end = "end_turn" if all(_is_malformed(segment, choice) for segment in choice.tool_calls) else "tool_use"
        length = "max_tokens" if len(choice.pieces) == self.request.max_tokens else "model_context_window_exceeded"
        reason = {None: None, Finish.LENGTH: length, Finish.STOP_STRING: "stop_sequence", Finish.END_TOKEN: end}
        stop = choice.stop_reason if choice.finish is Finish.STOP_STRING else None
        return {"stop_reason": reason[choice.finish], "stop_sequence": stop}

    def _block(self, segment: Segment, text: str) -> dict[str, Any]:
        if segment.kind is Kind.TOOL_CALL:
            call_id = segment_id("toolu_", self._call.answer_id, segment.number)
            return {"type": "tool_use", "id": call_id, "name": segment.name, "input": parse_arguments(text) or {}}
        if segment.kind is Kind.REASONING:
            return {"type": "thinking", "thinking": text, "signature": ""}
        return {"type": "text", "text": text}


def describe_error(error: HeadraceError) -> tuple[int, dict[str, Any]]:
    status, kind = (400, "invalid_request_error") if isinstance(error, InvalidRequestError) else (500, "api_error")
    return status, {"type": "error", "error": {"type": kind, "message": str(error)}}


def _is_malformed(segment: Segment, choice: Choice) -> bool:
    """A tool call with unparsable arguments would get an empty `input`, and the client would run the tool with it."""
    is_complete = segment.kind is Kind.TOOL_CALL and choice.finish is Finish.END_TOKEN
    return is_complete and parse_arguments(segment.text) is None


def _usage(transcript: Transcript) -> dict[str, int]:
    return {
        "input_tokens": transcript.num_prompt_tokens - transcript.num_cached_tokens,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": transcript.num_cached_tokens,
        "output_tokens": transcript.num_generated_tokens,
    }
