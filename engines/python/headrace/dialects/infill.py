"""llama.cpp's /infill, which editors call for fill-in-the-middle."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from headrace.contracts.events import Finish
from headrace.contracts.settings import Settings
from headrace.dialects.call import Answer, Framing, HttpCall
from headrace.dialects.parameters import UNSUPPORTED, Parameters
from headrace.dialects.parsing import read_fields, refuse_unsupported
from headrace.text.request import Infill
from headrace.text.transcript import Choice, Transcript

_STOP_TYPES = {Finish.END_TOKEN: "eos", Finish.LENGTH: "limit", Finish.STOP_STRING: "word"}


class _File(Struct):
    text: str
    filename: str = "tmp"


class Fields(Parameters, kw_only=True):
    input_prefix: str
    input_suffix: str
    input_extra: Annotated[list[_File], Meta(max_length=1024)] = []
    prompt: str = ""  # The current line so far, which follows `input_prefix`.
    n_predict: Annotated[int, Meta(ge=-1)] = -1  # -1 sets no limit, and 0 only warms the cache.
    stream: bool = False


class InfillAnswer(Answer):
    def __init__(self, call: HttpCall, settings: Settings) -> None:
        refuse_unsupported(call.fields, UNSUPPORTED)
        fields, self._model_name = read_fields(call.fields, Fields), call.model_name
        files = [(file.filename, file.text) for file in fields.input_extra]
        self.framing = Framing.EVENTS if fields.stream else Framing.JSON
        self.request = fields.text_request(
            [Infill(fields.input_prefix + fields.prompt, fields.input_suffix, "input_suffix", files)],
            prompt_field="input_prefix",
            max_tokens_field="n_predict",
            max_tokens=None if fields.n_predict < 0 else fields.n_predict,
            enough_tokens=1,
        )

    def progress(self, choice: Choice, transcript: Transcript) -> bytes:
        return b"".join(self.framing.frame({"content": piece.text, "stop": False}) for piece in choice.pieces[-1:])

    def ending(self, transcript: Transcript) -> bytes:
        (choice,) = transcript.choices
        outcome: dict[str, Any] = {
            "content": choice.text if self.framing is Framing.JSON else "",
            "stop": True,
            "model": self._model_name,
            "stop_type": _STOP_TYPES[choice.finish or Finish.LENGTH],
            "stopping_word": choice.stop_reason if choice.finish is Finish.STOP_STRING else "",
            "tokens_predicted": len(choice.pieces),
            "tokens_evaluated": transcript.num_prompt_tokens,
            "tokens_cached": transcript.num_cached_tokens,
            "truncated": False,
        }
        return self.framing.frame(outcome)
