"""OpenAI's chat completions."""

from typing import Any

from headrace.contracts.errors import InvalidRequestError
from headrace.contracts.events import Finish
from headrace.contracts.settings import Settings
from headrace.dialects.call import Answer, Framing, HttpCall
from headrace.dialects.djl.lmi_request import with_parameters_lifted
from headrace.dialects.messages import read_chat
from headrace.dialects.openai import answer as openai
from headrace.dialects.openai.answer import Envelope, logprob_entries
from headrace.dialects.parameters import UNSUPPORTED, NumTopLogprobs
from headrace.dialects.parsing import read_fields, refuse_misplaced, refuse_unsupported
from headrace.dialects.tools import segment_id
from headrace.text.tool_calls.segments import Delta, Kind, Segment
from headrace.text.transcript import Choice, Piece, Transcript

_UNSUPPORTED = {
    **UNSUPPORTED,
    **dict.fromkeys(("audio", "web_search_options", "chat_template"), ()),
    "modalities": (["text"],),
    "echo": (False,),
}
_REASONING_KEYS = ("reasoning", "reasoning_content")  # Clients differ in which key they read.


class Fields(openai.Fields):
    logprobs: bool = False
    top_logprobs: NumTopLogprobs = 0


class ChatAnswer(Answer):
    def __init__(self, call: HttpCall, settings: Settings) -> None:
        body = with_parameters_lifted(call.fields)
        refuse_misplaced(body, ["parameters"], "it must be an object")
        refuse_unsupported(body, _UNSUPPORTED)
        self._fields = fields = read_fields(body, Fields)
        if fields.top_logprobs and not fields.logprobs:
            raise InvalidRequestError("`top_logprobs` needs `logprobs: true`.", "top_logprobs")
        self._envelope = Envelope(call, fields, settings, "chatcmpl-", ("chat.completion", "chat.completion.chunk"))
        self._answer_id = call.answer_id
        self._calls_key = "function_call" if body.get("functions") and not body.get("tools") else "tool_calls"
        self.framing = self._envelope.framing
        chat = read_chat(body, is_tgi=settings["option.tgi_compat"] == "full")
        scoring = self._envelope.scoring(fields.top_logprobs if fields.logprobs else None)
        self.request = fields.text_request([chat], prompt_field="messages", **fields.length_limit(), **scoring)

    def progress(self, choice: Choice, transcript: Transcript) -> bytes:
        delta = self._delta(choice, choice.pieces[-1].deltas) if choice.pieces else {"role": "assistant", "content": ""}
        entry = {"index": choice.index, "delta": delta, **self._outcome(choice, choice.pieces[-1:])}
        return self._envelope.chunk(entry, transcript, **({} if choice.pieces else self._envelope.about_prompt(choice)))

    def ending(self, transcript: Transcript) -> bytes:
        if self.framing is not Framing.JSON:
            return self._envelope.end_of_stream(transcript)
        choices = [
            {"index": index, "message": self._message(choice), **self._outcome(choice, choice.pieces)}
            for index, choice in enumerate(self._envelope.shown(transcript))
        ]
        return self._envelope.whole(transcript, choices, **self._envelope.about_prompt(transcript.choices[0]))

    def _message(self, choice: Choice) -> dict[str, Any]:
        tool_calls = [self._call(choice, segment, segment.text) for segment in choice.tool_calls]
        content = choice.text_of(Kind.CONTENT) or (None if tool_calls else "")
        return {"role": "assistant", "content": content, **self._extras(choice.text_of(Kind.REASONING), tool_calls)}

    def _delta(self, choice: Choice, deltas: tuple[Delta, ...]) -> dict[str, Any]:
        texts = {kind: "".join(delta.text for delta in deltas if delta.segment.kind is kind) for kind in Kind}
        tool_calls = []
        for index, segment in enumerate(choice.tool_calls):
            if own := [delta for delta in deltas if delta.segment is segment]:
                text = "".join(delta.text for delta in own)
                call = self._call(choice, segment, text) if own[0].opens else {"function": {"arguments": text}}
                tool_calls.append({"index": index, **call})
        extras = self._extras(texts[Kind.REASONING], tool_calls)
        return {"content": texts[Kind.CONTENT], **extras} if texts[Kind.CONTENT] or not extras else extras

    def _extras(self, reasoning: str, tool_calls: list[dict[str, Any]]) -> dict[str, Any]:
        extras: dict[str, Any] = dict.fromkeys(_REASONING_KEYS, reasoning) if reasoning else {}
        if tool_calls:
            extras[self._calls_key] = tool_calls if self._calls_key == "tool_calls" else tool_calls[0]["function"]
        return extras

    def _call(self, choice: Choice, segment: Segment, arguments: str) -> dict[str, Any]:
        call_id = segment_id("call_", self._answer_id, choice.index, segment.number)
        return {"id": call_id, "type": "function", "function": {"name": segment.name, "arguments": arguments}}

    def _outcome(self, choice: Choice, pieces: list[Piece]) -> dict[str, Any]:
        fields, outcome = self._fields, self._envelope.outcome(choice, pieces)
        if choice.finish is Finish.END_TOKEN and choice.tool_calls:
            outcome["finish_reason"] = self._calls_key
        if not (fields.logprobs and pieces):
            return {"logprobs": None, **outcome}
        entries = logprob_entries(pieces, fields.top_logprobs, fields.return_tokens_as_token_ids)
        return {"logprobs": {"content": entries}, **outcome}
