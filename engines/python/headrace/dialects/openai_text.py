"""OpenAI's text completions."""

from typing import Any

from headrace.contracts.errors import InvalidRequestError
from headrace.contracts.settings import Settings
from headrace.dialects.call import Call, Framing
from headrace.dialects.openai import Envelope, Fields, finish_reason, token_label
from headrace.dialects.parameters import UNSUPPORTED, Alternatives
from headrace.dialects.parsing import read_fields, refuse_misplaced, refuse_unsupported
from headrace.text.decoder import Token
from headrace.text.request import Prompt
from headrace.text.transcript import Choice, Piece, Transcript


class _Fields(Fields, kw_only=True):
    prompt: str | list[str | int | list[int]]
    logprobs: Alternatives | None = None
    echo: bool = False


class TextAnswer:
    def __init__(self, call: Call, settings: Settings) -> None:
        body = call.fields
        refuse_unsupported(body, {**UNSUPPORTED, "suffix": ("",)})
        refuse_misplaced(body, ["messages"], "send it to /v1/chat/completions")
        # Clients that share code with chat send `logprobs: false`.
        self._fields = fields = read_fields(
            body | {"logprobs": None} if body.get("logprobs") is False else body, _Fields
        )
        self._envelope = Envelope(call, fields, settings, "cmpl-", ("text_completion", "text_completion"))
        self.framing = self._envelope.framing
        self.request = fields.text_request(
            read_prompts(fields.prompt, "prompt"),
            prompt_field="prompt",
            **fields.length_limit(),
            default_max_tokens=16,
            num_samples=self._envelope.num_samples,
            num_alternatives=(fields.logprobs or 0) if self._envelope.ranks_samples else fields.logprobs,
            scores_prompt=fields.echo and fields.logprobs is not None,
        )

    def progress(self, choice: Choice, transcript: Transcript) -> bytes:
        echoes = self._fields.echo and not choice.pieces
        if not (echoes or choice.pieces or choice.finish):
            return b""
        return self._envelope.chunk(self._choice(choice.index, choice, echoes, choice.pieces[-1:]))

    def ending(self, transcript: Transcript) -> bytes:
        if self.framing is not Framing.JSON:
            return self._envelope.end_of_stream(transcript)
        shown = enumerate(self._envelope.shown(transcript))
        return self._envelope.whole(
            transcript, [self._choice(i, each, self._fields.echo, each.pieces) for i, each in shown]
        )

    def _choice(self, index: int, choice: Choice, echoes: bool, pieces: list[Piece]) -> dict[str, Any]:
        text = (choice.prompt.text if echoes else "") + "".join(piece.text for piece in pieces)
        logprobs = None
        if self._fields.logprobs is not None:
            prompt = choice.prompt.pieces if echoes else []
            shift = len(choice.prompt.text) if self._fields.echo else 0
            tokens = [piece.token for piece in (*prompt, *pieces)]
            logprobs = {
                "tokens": [token_label(token) for token in tokens],
                "token_logprobs": [token.logprob for token in tokens],
                "top_logprobs": [_top_logprobs(token) for token in tokens],
                "text_offset": [piece.offset for piece in prompt] + [shift + piece.offset for piece in pieces],
            }
        return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": finish_reason(choice)}


def read_prompts(given: str | list[Any], field: str) -> list[Prompt]:
    if isinstance(given, str) or all(isinstance(each, int) for each in given):
        return [given]
    if any(isinstance(each, int) for each in given):
        raise InvalidRequestError(f"`{field}` mixes token ids with whole prompts.", field)
    return given


def _top_logprobs(token: Token) -> dict[str, float | None] | None:
    if token.logprob is None:  # A prompt's first token.
        return None
    best: dict[str, float | None] = {}
    for each in (*token.alternatives, token):
        best.setdefault(token_label(each), each.logprob)
    return best
