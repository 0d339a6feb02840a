"""What OpenAI's text and chat completions have in common."""

from typing import Annotated, Any

from msgspec import Meta, Struct, field

from headrace.contracts.errors import ContextLengthError, HeadraceError, InvalidRequestError
from headrace.contracts.events import Finish
from headrace.contracts.settings import Settings
from headrace.dialects.call import Call, Framing
from headrace.dialects.parameters import Count, Parameters, Samples
from headrace.dialects.parsing import refuse_misplaced
from headrace.text.decoder import Token
from headrace.text.transcript import Choice, Transcript

_FINISH_REASONS = {None: None, Finish.LENGTH: "length", Finish.END_TOKEN: "stop", Finish.STOP_STRING: "stop"}


class _StreamOptions(Struct):
    include_usage: bool | None = None


class Fields(Parameters):
    temperature: Annotated[float, Meta(ge=0, le=2)] = 1.0
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    n: Samples = 1
    best_of: Samples | None = None
    stream: bool = False
    stream_options: _StreamOptions = field(default_factory=_StreamOptions)

    def length_limit(self) -> dict[str, Any]:
        """As fields of a TextRequest."""
        name = "max_tokens" if self.max_completion_tokens is None else "max_completion_tokens"
        return {"max_tokens_field": name, "max_tokens": getattr(self, name)}


class Envelope:
    """The objects around an answer's choices."""

    def __init__(self, call: Call, fields: Fields, settings: Settings, id_prefix: str, kinds: tuple[str, str]) -> None:
        """`kinds` are the `object` of a whole answer and of a chunk."""
        refuse_misplaced(call.fields, ["parameters", "max_new_tokens"], "use top-level fields, such as `max_tokens`")
        self.framing = _framing(call, settings) if fields.stream or call.asks_to_stream else Framing.JSON
        self.num_samples = fields.best_of or fields.n
        self.ranks_samples = self.num_samples > fields.n
        if self.num_samples < fields.n or (self.ranks_samples and self.framing is not Framing.JSON):
            raise InvalidRequestError("`best_of` must be at least `n`, and equal to it in a stream.", "best_of")
        self._num_shown = fields.n
        self._includes_usage = fields.stream_options.include_usage
        kind = kinds[self.framing is not Framing.JSON]
        self._head = {
            "id": id_prefix + call.answer_id,
            "object": kind,
            "created": call.created,
            "model": call.model_name,
        }

    def chunk(self, choice: dict[str, Any]) -> bytes:
        return self.framing.frame(
            {**self._head, "choices": [choice], **({"usage": None} if self._includes_usage else {})}
        )

    def end_of_stream(self, transcript: Transcript) -> bytes:
        usage = self.whole(transcript, []) if self._includes_usage else b""
        return usage + (b"data: [DONE]\n\n" if self.framing is Framing.EVENTS else b"")

    def whole(self, transcript: Transcript, choices: list[dict[str, Any]]) -> bytes:
        prompt, completion = transcript.num_prompt_tokens, transcript.num_generated_tokens
        usage = {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
        return self.framing.frame({**self._head, "choices": choices, "usage": usage})

    def shown(self, transcript: Transcript) -> list[Choice]:
        if not self.ranks_samples:
            return transcript.choices
        ranked = (sorted(samples, key=lambda each: -each.mean_logprob) for samples in transcript.by_prompt())
        return [choice for samples in ranked for choice in samples[: self._num_shown]]


def describe_error(error: HeadraceError) -> tuple[int, dict[str, Any]]:
    if not isinstance(error, InvalidRequestError):
        return 500, {"error": {"message": str(error), "type": "server_error", "param": None, "code": None}}
    code = "context_length_exceeded" if isinstance(error, ContextLengthError) else None
    return 400, {"error": {"message": str(error), "type": "invalid_request_error", "param": error.field, "code": code}}


def finish_reason(choice: Choice) -> str | None:
    return _FINISH_REASONS[choice.finish]


def token_label(token: Token) -> str:
    try:
        return token.raw.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token.raw)


def _framing(call: Call, settings: Settings) -> Framing:
    """Outside /v1 a stream is JSON lines, as DJL's clients expect, unless the client or the model says otherwise."""
    configured = settings["option.output_formatter"] == "sse" or settings["option.tgi_compat"]
    accepted = Framing.EVENTS.value in call.header("accept").lower()
    return Framing.EVENTS if call.route.startswith("/v1/") or configured or accepted else Framing.LINES
