"""What OpenAI's text and chat completions have in common."""

from typing import Annotated, Any

from msgspec import Meta, Struct, field

from headrace.contracts.errors import ContextLengthError, HeadraceError, InvalidRequestError
from headrace.contracts.events import Finish
from headrace.contracts.settings import Settings
from headrace.dialects.call import Framing, HttpCall
from headrace.dialects.parameters import Count, NumTopLogprobs, Parameters, Samples
from headrace.dialects.parsing import refuse_misplaced
from headrace.text.detokenizer import Token
from headrace.text.transcript import Choice, Piece, Transcript

_FINISH_REASONS = {None: None, Finish.LENGTH: "length", Finish.END_TOKEN: "stop", Finish.STOP_STRING: "stop"}


class _StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Fields(Parameters):
    model: str = ""  # The frontend routes by it.
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    n: Samples = 1
    best_of: Samples | None = None
    stream: bool = False
    stream_options: _StreamOptions = field(default_factory=_StreamOptions)
    prompt_logprobs: NumTopLogprobs | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    request_id: Annotated[str, Meta(max_length=256)] = ""

    def length_limit(self) -> dict[str, Any]:
        """The output token limit, as fields of a TextRequest."""
        name = "max_tokens" if self.max_completion_tokens is None else "max_completion_tokens"
        return {"max_tokens_field": name, "max_tokens": getattr(self, name)}


class Envelope:
    """The objects around an answer's choices."""

    def __init__(
        self, call: HttpCall, fields: Fields, settings: Settings, id_prefix: str, kinds: tuple[str, str]
    ) -> None:
        """`kinds` are the `object` of a whole answer and of a chunk."""
        refuse_misplaced(call.fields, ["max_new_tokens"], "use top-level fields, such as `max_tokens`")
        self.framing = _framing(call, settings) if fields.stream or call.asks_to_stream else Framing.JSON
        self.num_samples = fields.best_of or fields.n
        self.ranks_samples = self.num_samples > fields.n
        if self.num_samples < fields.n or (self.ranks_samples and self.framing is not Framing.JSON):
            raise InvalidRequestError("`best_of` must be at least `n`, and equal to it in a stream.", "best_of")
        if fields.prompt_logprobs is not None and self.framing is not Framing.JSON:
            raise InvalidRequestError("`prompt_logprobs` cannot be streamed.", "prompt_logprobs")
        self._fields = fields
        self._includes_usage = fields.stream_options.include_usage
        kind = kinds[self.framing is not Framing.JSON]
        self._head = {
            "id": id_prefix + (fields.request_id or call.answer_id),
            "object": kind,
            "created": call.created,
            "model": call.model_name,
            "system_fingerprint": "headrace",
        }

    def scoring(self, num_top_logprobs: int | None, echoes: bool = False) -> dict[str, Any]:
        """The sample count and logprob options, as fields of a TextRequest. The arguments describe `logprobs`."""
        of_prompt = self._fields.prompt_logprobs
        counts = [n for n in (num_top_logprobs, of_prompt, 0 if self.ranks_samples else None) if n is not None]
        return {
            "num_samples": self.num_samples,
            "num_top_logprobs": max(counts, default=None),
            "scores_prompt": of_prompt is not None or (echoes and num_top_logprobs is not None),
        }

    def about_prompt(self, choice: Choice) -> dict[str, Any]:
        about: dict[str, Any] = {"prompt_token_ids": choice.prompt.token_ids} if self._fields.return_token_ids else {}
        if (count := self._fields.prompt_logprobs) is not None:
            about["prompt_logprobs"] = [None, *(_ranks(piece.token, count) for piece in choice.prompt.pieces[1:])]
        return about

    def outcome(self, choice: Choice, pieces: list[Piece]) -> dict[str, Any]:
        outcome: dict[str, Any] = {"finish_reason": finish_reason(choice)}
        outcome |= {"stop_reason": choice.stop_reason} if choice.finish else {}
        return outcome | ({"token_ids": [piece.token.id for piece in pieces]} if self._fields.return_token_ids else {})

    def chunk(self, choice: dict[str, Any], transcript: Transcript, **rest: Any) -> bytes:
        if self._includes_usage:
            rest["usage"] = usage(transcript) if self._fields.stream_options.continuous_usage_stats else None
        return self.framing.frame({**self._head, "choices": [choice], **rest})

    def end_of_stream(self, transcript: Transcript) -> bytes:
        last = self.whole(transcript, []) if self._includes_usage else b""
        return last + (b"data: [DONE]\n\n" if self.framing is Framing.EVENTS else b"")

    def whole(self, transcript: Transcript, choices: list[dict[str, Any]], **rest: Any) -> bytes:
        return self.framing.frame({**self._head, "choices": choices, "usage": usage(transcript), **rest})

    def shown(self, transcript: Transcript) -> list[Choice]:
        if not self.ranks_samples:
            return transcript.choices
        ranked = (sorted(samples, key=lambda choice: -choice.mean_logprob) for samples in transcript.by_prompt())
        return [choice for samples in ranked for choice in samples[: self._fields.n]]


def describe_error(error: HeadraceError) -> tuple[int, dict[str, Any]]:
    if not isinstance(error, InvalidRequestError):
        return 500, {"error": {"message": str(error), "type": "server_error", "param": None, "code": None}}
    code = "context_length_exceeded" if isinstance(error, ContextLengthError) else None
    return 400, {"error": {"message": str(error), "type": "invalid_request_error", "param": error.field, "code": code}}


def finish_reason(choice: Choice) -> str | None:
    return _FINISH_REASONS[choice.finish]


def usage(transcript: Transcript) -> dict[str, Any]:
    prompt, completion = transcript.num_prompt_tokens, transcript.num_generated_tokens
    counts: dict[str, Any] = {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
    }
    counts["prompt_tokens_details"] = {"cached_tokens": transcript.num_cached_tokens}
    if reasoning := transcript.num_reasoning_tokens:
        counts["completion_tokens_details"] = {"reasoning_tokens": reasoning}
    return counts


def logprob_entries(pieces: list[Piece], num_top_logprobs: int, as_ids: bool = False) -> list[dict[str, Any]]:
    def entry(token: Token) -> dict[str, Any]:
        return {"token": token_label(token, as_ids), "logprob": token.logprob, "bytes": list(token.raw)}

    tokens = (piece.token for piece in pieces)
    return [entry(token) | {"top_logprobs": [*map(entry, token.top_logprobs[:num_top_logprobs])]} for token in tokens]


def token_label(token: Token, as_id: bool = False) -> str:
    if as_id:
        return f"token_id:{token.id}"
    try:
        return token.raw.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token.raw)


def _ranks(token: Token, count: int) -> dict[str, Any]:
    ranked = [(token.rank, token), *enumerate(token.top_logprobs[:count], start=1)]
    return {str(top.id): {"logprob": top.logprob, "rank": n, "decoded_token": token_label(top)} for n, top in ranked}


def _framing(call: HttpCall, settings: Settings) -> Framing:
    """Outside /v1 a stream is JSON lines, as DJL's clients expect, unless the client or the model says otherwise."""
    configured = settings["option.output_formatter"] == "sse" or settings["option.tgi_compat"] != "false"
    accepted = Framing.EVENTS.value in call.header("accept").lower()
    return Framing.EVENTS if call.route.startswith("/v1/") or configured or accepted else Framing.LINES
