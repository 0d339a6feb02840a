"""OpenAI's chat completions."""

from typing import Any

from headrace.contracts.errors import InvalidRequestError
from headrace.contracts.settings import Settings
from headrace.dialects.call import Call, Framing
from headrace.dialects.messages import read_chat
from headrace.dialects.openai import Envelope, Fields, finish_reason, token_label
from headrace.dialects.parameters import UNSUPPORTED, Alternatives
from headrace.dialects.parsing import read_fields, refuse_unsupported
from headrace.text.decoder import Token
from headrace.text.transcript import Choice, Piece, Transcript

_UNSUPPORTED = {
    **UNSUPPORTED,
    **dict.fromkeys(("tools", "functions"), ([],)),
    **dict.fromkeys(("tool_choice", "function_call"), ("none", "auto")),
    **dict.fromkeys(("audio", "web_search_options", "chat_template"), ()),
    "modalities": (["text"],),
    "echo": (False,),
}


class _Fields(Fields):
    logprobs: bool = False
    top_logprobs: Alternatives = 0


class ChatAnswer:
    def __init__(self, call: Call, settings: Settings) -> None:
        body = call.fields
        refuse_unsupported(body, _UNSUPPORTED)
        self._fields = fields = read_fields(body, _Fields)
        if fields.top_logprobs and not fields.logprobs:
            raise InvalidRequestError("`top_logprobs` needs `logprobs: true`.", "top_logprobs")
        self._envelope = Envelope(call, fields, settings, "chatcmpl-", ("chat.completion", "chat.completion.chunk"))
        self.framing = self._envelope.framing
        self.request = fields.text_request(
            [read_chat(body)],
            prompt_field="messages",
            **fields.length_limit(),
            num_samples=self._envelope.num_samples,
            num_alternatives=fields.top_logprobs if fields.logprobs or self._envelope.ranks_samples else None,
        )

    def progress(self, choice: Choice, transcript: Transcript) -> bytes:
        delta = {"content": choice.pieces[-1].text} if choice.pieces else {"role": "assistant", "content": ""}
        return self._envelope.chunk(
            {"index": choice.index, "delta": delta, **self._outcome(choice, choice.pieces[-1:])}
        )

    def ending(self, transcript: Transcript) -> bytes:
        if self.framing is not Framing.JSON:
            return self._envelope.end_of_stream(transcript)
        choices = [
            {"index": index, "message": {"role": "assistant", "content": each.text}, **self._outcome(each, each.pieces)}
            for index, each in enumerate(self._envelope.shown(transcript))
        ]
        return self._envelope.whole(transcript, choices)

    def _outcome(self, choice: Choice, pieces: list[Piece]) -> dict[str, Any]:
        logprobs = None
        if self._fields.logprobs and pieces:
            tokens = (piece.token for piece in pieces)
            logprobs = {"content": [{**_entry(t), "top_logprobs": list(map(_entry, t.alternatives))} for t in tokens]}
        return {"logprobs": logprobs, "finish_reason": finish_reason(choice)}


def _entry(token: Token) -> dict[str, Any]:
    return {"token": token_label(token), "logprob": token.logprob, "bytes": list(token.raw)}
