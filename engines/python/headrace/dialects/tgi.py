"""Text Generation Inference's own schema."""

from dataclasses import replace
from typing import Annotated, Any

from msgspec import Meta, Struct, field

from headrace.contracts.errors import HeadraceError, InvalidRequestError
from headrace.contracts.events import Finish
from headrace.contracts.request import Sampling
from headrace.contracts.settings import Settings
from headrace.dialects.call import Answer, Framing, HttpCall, Times
from headrace.dialects.parameters import UNSUPPORTED, NumTopLogprobs, Parameters, Positive, Samples, listed
from headrace.dialects.parsing import read_fields, refuse_unsupported
from headrace.text.detokenizer import Token
from headrace.text.transcript import Choice, Piece, Transcript

_ENOUGH_TOKENS = 1024  # A `max_new_tokens` that does not fit is refused only if this many tokens do not fit either.


class _Parameters(Parameters):
    do_sample: bool = False
    max_new_tokens: Positive | None = None
    seed: Annotated[int, Meta(ge=0)] | None = None
    return_full_text: bool | None = None
    details: bool = False
    decoder_input_details: bool = False
    top_n_tokens: NumTopLogprobs = 0
    best_of: Samples = 1
    adapter_id: str = ""


class Body(Struct):
    inputs: str
    parameters: _Parameters = field(default_factory=lambda: _Parameters(do_sample=True))
    stream: bool = False


def read_body(call: HttpCall) -> Body:
    """The parameters are read first, so that null means absent there too, and errors name them."""
    given = call.fields.get("parameters")
    if not isinstance(given, dict):
        return read_fields(call.fields, Body)
    refuse_unsupported(given, UNSUPPORTED)
    body = read_fields({**call.fields, "parameters": None}, Body)
    body.parameters = read_fields(given, _Parameters)
    return body


class TgiAnswer(Answer):
    def __init__(self, call: HttpCall, settings: Settings) -> None:
        body = read_body(call)
        self._fields = fields = body.parameters
        self._backend = settings["option.engine"]
        self._is_listed = not call.route.startswith("/generate")
        self._has_details = fields.details or fields.decoder_input_details
        streams = body.stream or call.asks_to_stream if self._is_listed else call.route == "/generate_stream"
        self.framing = Framing.EVENTS if streams else Framing.JSON
        given = Sampling(**fields.given_sampling())
        filters = given.top_k or min(given.top_p, given.typical_p) < 1 or given.min_p > 0
        if not (fields.do_sample or filters or given.temperature != 1):
            fields.temperature = 0.0
        request = fields.text_request(
            [body.inputs],
            prompt_field="inputs",
            max_tokens_field="max_new_tokens",
            max_tokens=fields.max_new_tokens,
            enough_tokens=_ENOUGH_TOKENS,
            num_samples=fields.best_of,
            num_top_logprobs=fields.top_n_tokens if streams or self._has_details or fields.best_of > 1 else None,
            scores_prompt=fields.decoder_input_details,
            scores_as_sampled=True,
        )
        sampling = replace(request.sampling, frequency_penalty=0.0, share_penalty=fields.frequency_penalty)
        self.request = replace(request, sampling=sampling, keeps_stop=True, has_markdown_images=True)
        self._check(settings, streams)

    def headers(self, transcript: Transcript, times: Times) -> dict[str, str]:
        values: dict[str, object] = {
            "compute-type": self._backend,
            "compute-characters": len(transcript.choices[0].prompt.text),
        }
        if self.framing is Framing.JSON:
            total, count = times.validation + times.queue + times.inference, len(_ranked(transcript)[0].pieces)
            seconds = {"total-time": total, "validation-time": times.validation, "queue-time": times.queue}
            seconds |= {"inference-time": times.inference, "time-per-token": times.inference / count}
            values |= {name: int(1000 * duration) for name, duration in seconds.items()}
            values |= {
                "compute-time": f"{total:.6f}",
                "prompt-tokens": transcript.num_prompt_tokens,
                "generated-tokens": count,
            }
        return self.framing.headers | {f"x-{name}": str(value) for name, value in values.items()}

    def progress(self, choice: Choice, transcript: Transcript) -> bytes:
        if not choice.pieces:
            return b""
        piece = choice.pieces[-1]
        event: dict[str, Any] = {
            "index": len(choice.pieces),
            "token": _piece(piece),
            "generated_text": None,
            "details": None,
        }
        if piece.token.top_logprobs:
            event["top_tokens"] = _top_tokens(piece)
        if choice.finish:
            event["generated_text"] = self._text(choice)
            if self._has_details:
                event["details"] = _summary(choice, transcript) | {"input_length": transcript.num_prompt_tokens}
        return self.framing.frame(event)

    def ending(self, transcript: Transcript) -> bytes:
        if self.framing is not Framing.JSON:
            return b""
        best, *others = _ranked(transcript)
        answer: dict[str, Any] = {"generated_text": self._text(best)}
        if self._has_details:
            losers = [{"generated_text": self._text(other), **self._details(other, transcript)} for other in others]
            answer["details"] = self._details(best, transcript) | ({"best_of_sequences": losers} if losers else {})
        return self.framing.frame([answer] if self._is_listed else answer)

    def _check(self, settings: Settings, streams: bool) -> None:
        fields = self._fields
        counts = {"best_of": fields.best_of, "stop": len(listed(fields.stop)), "top_n_tokens": fields.top_n_tokens}
        for (name, count), key in zip(counts.items(), ("best_of", "stop_sequences", "top_n_tokens"), strict=True):
            if (limit := settings[f"option.max_{key}"]) is not None and count > limit:
                raise InvalidRequestError(f"`{name}` is limited to {limit}. It was {count}.", name)
        if fields.best_of > 1 and (streams or fields.seed is not None or fields.temperature == 0):
            raise InvalidRequestError("`best_of` above 1 needs sampling, with no `seed` and no stream.", "best_of")
        if streams and fields.decoder_input_details:
            raise InvalidRequestError("`decoder_input_details` cannot be streamed.", "decoder_input_details")

    def _text(self, choice: Choice) -> str:
        asked = self._fields.return_full_text
        echoes = self._is_listed and choice.continues_prompt if asked is None else asked
        return (choice.prompt.text if echoes else "") + choice.text

    def _details(self, choice: Choice, transcript: Transcript) -> dict[str, Any]:
        prompt = choice.prompt.pieces if self._fields.decoder_input_details else []
        prefill = [{name: value for name, value in _piece(piece).items() if name != "special"} for piece in prompt]
        details = _summary(choice, transcript) | {
            "prefill": prefill,
            "tokens": [_piece(piece) for piece in choice.pieces],
        }
        return details | ({"top_tokens": list(map(_top_tokens, choice.pieces))} if self._fields.top_n_tokens else {})


def describe_error(error: HeadraceError) -> tuple[int, dict[str, Any]]:
    if not isinstance(error, InvalidRequestError):
        return 424, {"error": f"Request failed during generation: {error}", "error_type": "generation"}
    if kind := {"messages": "template_error", "tools": "tool_error", "tool_choice": "tool_error"}.get(
        error.field or ""
    ):
        return 422, {"error": str(error), "error_type": kind}
    return 422, {"error": f"Input validation error: {error}", "error_type": "validation"}


def reported_seed(choice: Choice, transcript: Transcript) -> int | None:
    return None if transcript.request.sampling.is_greedy else transcript.request.seed_of(choice.index)


def _ranked(transcript: Transcript) -> list[Choice]:
    return sorted(transcript.choices, key=lambda choice: -choice.mean_logprob)


def _summary(choice: Choice, transcript: Transcript) -> dict[str, Any]:
    finish = Finish.LENGTH if len(choice.pieces) == transcript.request.max_tokens[0] else choice.finish
    return {"finish_reason": finish, "generated_tokens": len(choice.pieces), "seed": reported_seed(choice, transcript)}


def _token(token: Token) -> dict[str, Any]:
    text = token.raw.decode(errors="replace")
    return {"id": token.id, "text": text, "logprob": token.logprob, "special": token.is_special}


def _piece(piece: Piece) -> dict[str, Any]:
    return _token(piece.token) | ({} if piece.token.is_special else {"text": piece.text})


def _top_tokens(piece: Piece) -> list[dict[str, Any]]:
    return [_token(token) for token in piece.token.top_logprobs]
