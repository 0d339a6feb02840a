"""The rolling-batch schema of DJL's Large Model Inference containers."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from headrace.contracts.errors import HeadraceError, InvalidRequestError
from headrace.contracts.settings import Settings
from headrace.dialects.call import Call, Framing
from headrace.dialects.parameters import UNSUPPORTED, Alternatives, Parameters, Samples, Stops
from headrace.dialects.parsing import read_fields, refuse_misplaced, refuse_unsupported
from headrace.text.decoder import Token
from headrace.text.transcript import Choice, Piece, Transcript

_FRAMINGS = {"json": Framing.JSON, "jsonlines": Framing.LINES, "sse": Framing.EVENTS}
_UNSUPPORTED = {
    **UNSUPPORTED,
    **dict.fromkeys(("truncate", "max_length"), ()),
    **dict.fromkeys(("bad_sequences", "bad_words_ids"), ([],)),
    **dict.fromkeys(("logprobs", "min_length"), (0,)),
    **dict.fromkeys(("adapters", "adapter_id"), ("", [])),
    "num_beams": (1,),
    "no_repeat_ngram_size": (0,),
    "watermark": (False,),
}
_SYNONYMS = {
    "max_tokens": "max_new_tokens",
    "min_new_tokens": "min_tokens",
    "ignore_eos_token": "ignore_eos",
    "num_return_sequences": "n",
}


class _Body(Struct):
    inputs: str | list[str]
    parameters: dict[str, Any] = {}
    stream: bool = False


class _Fields(Parameters):
    max_new_tokens: Annotated[int, Meta(ge=1)] | None = None
    do_sample: bool | None = None
    stop_sequences: Stops = []
    n: Samples = 1
    best_of: Samples = 1
    return_full_text: bool = False
    details: bool | None = None
    decoder_input_details: bool = False
    top_n_tokens: Alternatives = 0
    output_formatter: Annotated[str, Meta(pattern=r"^(json|jsonlines|sse)\Z")] | None = None
    stream: bool = False


_PARAMETER_NAMES = [name for name in (*_Fields.__struct_fields__, *_SYNONYMS) if name != "stream"]


class LmiAnswer:
    def __init__(self, call: Call, settings: Settings) -> None:
        body = call.fields
        given = read_fields(body, _Body)
        refuse_unsupported(body | given.parameters, _UNSUPPORTED)
        refuse_misplaced(body, _PARAMETER_NAMES, "put it inside `parameters`")
        self._fields = fields = _read_parameters(given.parameters)
        self._inputs = given.inputs
        self._is_tgi: bool = settings["option.tgi_compat"]
        asks_details = fields.decoder_input_details or fields.top_n_tokens or max(fields.n, fields.best_of) > 1
        self._has_details = bool(self._is_tgi or asks_details if fields.details is None else fields.details)
        streams = given.stream or fields.stream or call.asks_to_stream
        default = ("sse" if self._is_tgi else "jsonlines") if streams else "json"
        self.framing = _FRAMINGS[fields.output_formatter or settings["option.output_formatter"] or default]
        self.request = fields.text_request(
            [given.inputs] if isinstance(given.inputs, str) else given.inputs,
            prompt_field="inputs",
            max_tokens_field="max_new_tokens",
            max_tokens=fields.max_new_tokens,
            default_max_tokens=30,
            num_samples=max(fields.n, fields.best_of),
            num_alternatives=fields.top_n_tokens,
            scores_prompt=fields.decoder_input_details,
        )
        if self.framing is not Framing.JSON and len(self.request.prompts) * self.request.num_samples > 1:
            raise InvalidRequestError("A `stream` carries one answer: one of `inputs`, and `n` and `best_of` of 1.")

    def progress(self, choice: Choice) -> bytes:
        if not choice.pieces:
            return b""
        piece = choice.pieces[-1]
        line: dict[str, Any] = {"token": self._piece(piece)}
        if piece.token.alternatives:
            line["top_tokens"] = self._alternatives(piece)
        if choice.finish:
            line["generated_text"] = self._text(choice)
            if self._has_details:
                line["details"] = self._summary(choice)
        return self.framing.frame(line)

    def ending(self, transcript: Transcript) -> bytes:
        if self.framing is not Framing.JSON:
            return b""
        answers = [self._whole(samples) for samples in transcript.by_prompt()]
        return self.framing.frame(answers if self._is_tgi or isinstance(self._inputs, list) else answers[0])

    def _whole(self, samples: list[Choice]) -> dict[str, Any]:
        best, *others = sorted(samples, key=lambda each: -each.mean_logprob)
        if not self._has_details:
            return {"generated_text": self._text(best)}
        details = self._details(best)
        if others:
            details["best_of_sequences"] = [
                {"generated_text": self._text(each), **self._details(each)} for each in others
            ]
        return {"generated_text": self._text(best), "details": details}

    def _text(self, choice: Choice) -> str:
        return (choice.prompt.text if self._fields.return_full_text else "") + choice.text

    def _summary(self, choice: Choice) -> dict[str, Any]:
        summary: dict[str, Any] = {
            "finish_reason": choice.finish,
            "generated_tokens": len(choice.pieces),
            "inputs": choice.prompt.text,
        }
        if self._fields.decoder_input_details:
            summary["prefill"] = [self._token(piece.token) for piece in choice.prompt.pieces]
        return summary

    def _details(self, choice: Choice) -> dict[str, Any]:
        details = {**self._summary(choice), "tokens": [self._piece(piece) for piece in choice.pieces]}
        if self._fields.top_n_tokens:
            details["top_tokens"] = [self._alternatives(piece) for piece in choice.pieces]
        return details

    def _alternatives(self, piece: Piece) -> list[dict[str, Any]]:
        return [self._token(each) for each in piece.token.alternatives]

    def _piece(self, piece: Piece) -> dict[str, Any]:
        """A generated token's text is what it lets out, so that the texts join to `generated_text`."""
        return self._token(piece.token) | {"text": piece.text}

    def _token(self, token: Token) -> dict[str, Any]:
        shared = {"id": token.id, "text": token.raw.decode(errors="replace")}
        if self._is_tgi:
            return {**shared, "logprob": token.logprob, "special": token.is_special}
        return {**shared, "log_prob": token.logprob, **({"special_token": True} if token.is_special else {})}


def describe_error(error: HeadraceError) -> tuple[int, dict[str, Any]]:
    return 424, {"code": 424, "error": str(error)}


def _read_parameters(parameters: dict[str, Any]) -> _Fields:
    given = {_SYNONYMS.get(name, name): value for name, value in parameters.items() if value is not None}
    fields = read_fields(given, _Fields)
    if not ("temperature" in given if fields.do_sample is None else fields.do_sample):
        fields.temperature = 0.0
    fields.stop = [
        stop for each in (fields.stop, fields.stop_sequences) for stop in ([each] if isinstance(each, str) else each)
    ]
    return fields
