"""The rolling-batch schema of DJL's Large Model Inference containers."""

from typing import Any

from headrace.contracts.errors import HeadraceError, InvalidRequestError, NoMemoryError, UntranslatableError
from headrace.contracts.settings import Settings
from headrace.dialects.call import Answer, Framing, HttpCall
from headrace.dialects.djl.lmi_request import Defaults, LmiRequest
from headrace.dialects.tgi import reported_seed
from headrace.text.detokenizer import Token
from headrace.text.transcript import Choice, Piece, Transcript

FRAMINGS = {"json": Framing.JSON, "jsonlines": Framing.LINES, "sse": Framing.EVENTS}


class LmiAnswer(Answer):
    DEFAULTS = Defaults(max_tokens=30, sampling_names=("temperature",))
    STREAMS_ONLY_ONE = False  # If true, several answers come whole although `stream` is set, and are not refused.

    def __init__(self, call: HttpCall, settings: Settings) -> None:
        given = LmiRequest(call.fields, self.DEFAULTS, settings["option.stop_sequence"] or ())
        self.request = given.text
        self._fields = fields = given.parameters
        self._inputs = given.inputs
        self._is_tgi = settings["option.tgi_compat"] != "false"
        asks_details = fields.decoder_input_details or fields.top_n_tokens or max(fields.n, fields.best_of) > 1
        self._has_details = bool(self._is_tgi or asks_details if fields.details is None else fields.details)
        is_one = len(self.request.prompts) * self.request.num_samples == 1
        streams = (fields.stream or call.asks_to_stream) and (is_one or not self.STREAMS_ONLY_ONE)
        default = ("sse" if self._is_tgi else "jsonlines") if streams else "json"
        self.framing = FRAMINGS.get(fields.output_formatter or settings["option.output_formatter"], FRAMINGS[default])
        if self.framing is not Framing.JSON and not is_one:
            raise InvalidRequestError("A `stream` carries one answer: one of `inputs`, and `n` and `best_of` of 1.")

    def progress(self, choice: Choice, transcript: Transcript) -> bytes:
        if not choice.pieces:
            return b""
        piece = choice.pieces[-1]
        line: dict[str, Any] = {"token": self._piece(piece)}
        if self._is_tgi:
            line |= {"index": len(choice.pieces), "generated_text": None, "details": None}
        if piece.token.top_logprobs:
            line["top_tokens"] = self._top_tokens(piece)
        if choice.finish:
            line["generated_text"] = self._text(choice)
            if self._has_details:
                line["details"] = self._summary(choice, transcript)
        return self.framing.frame(line)

    def ending(self, transcript: Transcript) -> bytes:
        if self.framing is not Framing.JSON:
            return b""
        answers = [self._whole(samples, transcript) for samples in transcript.by_prompt()]
        return self.framing.frame(answers if self._is_tgi or isinstance(self._inputs, list) else answers[0])

    def _whole(self, samples: list[Choice], transcript: Transcript) -> dict[str, Any]:
        best, *others = sorted(samples, key=lambda choice: -choice.mean_logprob)
        if not self._has_details:
            return {"generated_text": self._text(best)}
        details = self._details(best, transcript)
        if others:
            details["best_of_sequences"] = [
                {"generated_text": self._text(other), **self._details(other, transcript)} for other in others
            ]
        return {"generated_text": self._text(best), "details": details}

    def _text(self, choice: Choice) -> str:
        return (choice.prompt.text if self._fields.return_full_text else "") + choice.text

    def _summary(self, choice: Choice, transcript: Transcript) -> dict[str, Any]:
        summary: dict[str, Any] = {
            "finish_reason": choice.finish,
            "generated_tokens": len(choice.pieces),
            "inputs": choice.prompt.text,
        }
        if self._is_tgi:
            summary |= {
                "seed": reported_seed(choice, transcript),
                "input_length": len(choice.prompt.token_ids),
                "prefill": [],
            }
        if self._fields.decoder_input_details:
            summary["prefill"] = [self._token(piece.token) for piece in choice.prompt.pieces]
        return summary

    def _details(self, choice: Choice, transcript: Transcript) -> dict[str, Any]:
        details = {**self._summary(choice, transcript), "tokens": [self._piece(piece) for piece in choice.pieces]}
        if self._fields.top_n_tokens:
            details["top_tokens"] = [self._top_tokens(piece) for piece in choice.pieces]
        return details

    def _top_tokens(self, piece: Piece) -> list[dict[str, Any]]:
        return [self._token(token) for token in piece.token.top_logprobs]

    def _piece(self, piece: Piece) -> dict[str, Any]:
        """A generated token shows the text that it releases, so that the tokens' texts join to `generated_text`."""
        return self._token(piece.token) | {"text": piece.text}

    def _token(self, token: Token) -> dict[str, Any]:
        shared = {"id": token.id, "text": token.raw.decode(errors="replace")}
        if self._is_tgi:
            return {**shared, "logprob": token.logprob, "special": token.is_special}
        return {**shared, "log_prob": token.logprob, **({"special_token": True} if token.is_special else {})}


def describe_error(error: HeadraceError) -> tuple[int, dict[str, Any]]:
    if isinstance(error, UntranslatableError):
        return 400, {"code": 400, "type": "TranslateException", "message": str(error)}
    status = 507 if isinstance(error, NoMemoryError) else 424
    return status, {"code": status, "error": str(error)}
