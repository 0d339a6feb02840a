"""OpenAI's text completions."""

from typing import Any

from headrace.contracts.errors import InvalidRequestError
from headrace.contracts.settings import Settings
from headrace.dialects.call import Answer, Framing, HttpCall
from headrace.dialects.openai import answer as openai
from headrace.dialects.openai.answer import Envelope, token_label
from headrace.dialects.parameters import UNSUPPORTED, NumTopLogprobs
from headrace.dialects.parsing import read_fields, refuse_misplaced, refuse_unsupported
from headrace.text.detokenizer import Token
from headrace.text.request import Infill, Prompt
from headrace.text.transcript import Choice, Piece, Transcript


class Fields(openai.Fields, kw_only=True):
    prompt: str | list[str | int | list[int]]
    logprobs: NumTopLogprobs | None = None
    echo: bool = False
    suffix: str = ""


class TextAnswer(Answer):
    def __init__(self, call: HttpCall, settings: Settings) -> None:
        body = call.fields
        refuse_unsupported(body, UNSUPPORTED)
        refuse_misplaced(body, ["parameters"], "use top-level fields, such as `max_tokens`")
        refuse_misplaced(body, ["messages"], "send it to /v1/chat/completions")
        # Clients that share code with chat send `logprobs: false`.
        self._fields = fields = read_fields(
            body | {"logprobs": None} if body.get("logprobs") is False else body, Fields
        )
        self._envelope = Envelope(call, fields, settings, "cmpl-", ("text_completion", "text_completion"))
        self.framing = self._envelope.framing
        prompts = read_prompts(fields.prompt, "prompt")
        if len(prompts) > (limit := settings["option.max_client_batch_size"] or len(prompts)):
            raise InvalidRequestError(f"`prompt` has {len(prompts)} prompts; the limit is {limit}.", "prompt")
        if fields.suffix and (fields.echo or not all(isinstance(prompt, str) for prompt in prompts)):
            raise InvalidRequestError("`suffix` needs a `prompt` of text, and no `echo`.", "suffix")
        self.request = fields.text_request(
            [Infill(str(prompt), fields.suffix, "suffix") for prompt in prompts] if fields.suffix else prompts,
            prompt_field="prompt",
            **fields.length_limit(),
            default_max_tokens=16,
            **self._envelope.scoring(fields.logprobs, fields.echo),
        )

    def progress(self, choice: Choice, transcript: Transcript) -> bytes:
        echoes = self._fields.echo and not choice.pieces
        about = {} if choice.pieces else self._envelope.about_prompt(choice)
        if not (echoes or about or choice.pieces or choice.finish):
            return b""
        return self._envelope.chunk(self._choice(choice.index, choice, echoes, choice.pieces[-1:]) | about, transcript)

    def ending(self, transcript: Transcript) -> bytes:
        if self.framing is not Framing.JSON:
            return self._envelope.end_of_stream(transcript)
        shown = enumerate(self._envelope.shown(transcript))
        return self._envelope.whole(
            transcript,
            [
                self._choice(i, choice, self._fields.echo, choice.pieces) | self._envelope.about_prompt(choice)
                for i, choice in shown
            ],
        )

    def _choice(self, index: int, choice: Choice, echoes: bool, pieces: list[Piece]) -> dict[str, Any]:
        text = (choice.prompt.text if echoes else "") + "".join(piece.text for piece in pieces)
        logprobs, as_ids = None, self._fields.return_tokens_as_token_ids
        if self._fields.logprobs is not None:
            prompt = choice.prompt.pieces if echoes else []
            shift = len(choice.prompt.text) if self._fields.echo else 0
            tokens = [piece.token for piece in (*prompt, *pieces)]
            logprobs = {
                "tokens": [token_label(token, as_ids) for token in tokens],
                "token_logprobs": [token.logprob for token in tokens],
                "top_logprobs": [_top_logprobs(token, self._fields.logprobs, as_ids) for token in tokens],
                "text_offset": [piece.offset for piece in prompt] + [shift + piece.offset for piece in pieces],
            }
        return {"index": index, "text": text, "logprobs": logprobs, **self._envelope.outcome(choice, pieces)}


def read_prompts(given: str | list[Any], field: str) -> list[Prompt]:
    if isinstance(given, str) or all(isinstance(item, int) for item in given):
        return [given]
    if any(isinstance(item, int) for item in given):
        raise InvalidRequestError(f"`{field}` mixes token ids with whole prompts.", field)
    return given


def _top_logprobs(token: Token, count: int, as_ids: bool) -> dict[str, float | None] | None:
    if token.logprob is None:  # A prompt's first token.
        return None
    best: dict[str, float | None] = {}
    for candidate in (*token.top_logprobs[:count], token):
        best.setdefault(token_label(candidate, as_ids), candidate.logprob)
    return best
