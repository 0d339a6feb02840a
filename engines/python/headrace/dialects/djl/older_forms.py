"""DJL's response formats without rolling batch: a pipeline's list, or a line of `outputs` for each step."""

import json
from typing import Any

from headrace.contracts.errors import InvalidRequestError
from headrace.contracts.settings import Settings
from headrace.dialects.call import Answer, Framing, HttpCall
from headrace.dialects.djl.lmi import LmiAnswer
from headrace.dialects.djl.lmi_request import Defaults, LmiRequest
from headrace.text.request import TextRequest
from headrace.text.transcript import Choice, Transcript

OUTPUTS = "outputs"  # As `option.output_formatter`: what LMI 0.23 sent under rolling batch.
STEP_DEFAULTS = Defaults(max_tokens=50, sampling_names=("temperature", "top_p", "top_k", "typical_p"))
GENERATE_DEFAULTS = Defaults(max_tokens=50, sampling_names=())

_OLD_ENGINES = ("deepspeed", "fastertransformer")
_OLD_ENTRY_POINTS = [f"djl_python.{name}" for name in (*_OLD_ENGINES, "huggingface", "transformers-neuronx")]
_TEXT_KEYS = {
    "text2text-generation": "generated_text",
    "summarization": "summary_text",
    "translation": "translation_text",
}


def answer_in_expected_format(call: HttpCall, settings: Settings) -> Answer:
    """A model's settings show which of DJL's response formats its clients were written for."""
    if settings["option.output_formatter"] == OUTPUTS:
        return _StepLines(call, settings, LmiAnswer.DEFAULTS)
    if asks_for_rolling_batch(settings) or settings["option.async_mode"] or settings["option.tgi_compat"] != "false":
        return LmiAnswer(call, settings)
    if settings["option.enable_streaming"] != "false":
        is_generate = settings["option.enable_streaming"] == "huggingface"
        return _StepLines(call, settings, GENERATE_DEFAULTS if is_generate else STEP_DEFAULTS, echoes=is_generate)
    if _text_key(settings):
        return _TextToText(call, settings)
    model_id = settings.entries.get("option.model_id")
    is_old = settings["engine"] in _OLD_ENGINES or settings["option.entryPoint"] in _OLD_ENTRY_POINTS
    is_old |= model_id is not None and model_id.key.lower() == "option.s3url"
    if is_old or settings["option.rolling_batch"] or settings["batch_size"] > 1:
        return _PipelineList(call, settings)
    return LmiAnswer(call, settings)


def asks_for_rolling_batch(settings: Settings) -> bool:
    return settings["option.rolling_batch"] not in (None, "disable")


def step_request(body: dict[str, Any], defaults: Defaults, stops: list[str]) -> TextRequest:
    """A request whose answer is a list of texts for each step."""
    text = LmiRequest(body, defaults, stops).text
    if text.num_samples > 1:
        raise InvalidRequestError("A stream has one answer for each of `inputs`: `n` and `best_of` must be 1.", "n")
    return text


def outputs_line(item: Any) -> bytes:
    return json.dumps({"outputs": item}).encode() + b"\n"


class _PipelineList(LmiAnswer):
    """Answers with a `transformers` pipeline's list. A request to stream one answer gets the rolling-batch format."""

    DEFAULTS = Defaults(max_tokens=30, sampling_names=())
    STREAMS_ONLY_ONE = True  # DJL's pipelines ignore `stream`.

    def __init__(self, call: HttpCall, settings: Settings) -> None:
        super().__init__(call, settings)
        self._key = _text_key(settings) or "generated_text"

    def ending(self, transcript: Transcript) -> bytes:
        if self.framing is not Framing.JSON:
            return b""
        rows = [[self._item(choice, transcript) for choice in self._shown(group)] for group in transcript.by_prompt()]
        is_nested = isinstance(self._inputs, list) and self._fields.n > 1
        return self.framing.frame(rows if is_nested else [item for row in rows for item in row])

    def _shown(self, samples: list[Choice]) -> list[Choice]:
        return sorted(samples, key=lambda choice: -choice.mean_logprob)[: self._fields.n]

    def _item(self, choice: Choice, transcript: Transcript) -> dict[str, Any]:
        echoes = choice.continues_prompt if self._fields.return_full_text is None else self._fields.return_full_text
        item: dict[str, Any] = {self._key: (choice.prompt.text if echoes else "") + choice.text}
        return item | {"details": self._details(choice, transcript)} if self._fields.details else item


class _TextToText(_PipelineList):
    DEFAULTS = Defaults(max_tokens=256, sampling_names=())  # Seq2seq models stop by themselves.


class _StepLines(Answer):
    framing = Framing.LINES

    def __init__(self, call: HttpCall, settings: Settings, defaults: Defaults, echoes: bool = False) -> None:
        self._echoes = echoes
        self.request = step_request(call.fields, defaults, settings["option.stop_sequence"] or [])

    def progress(self, choice: Choice, transcript: Transcript) -> bytes:
        is_first = self._echoes and choice.index == 0 and not choice.pieces
        prompts = [self.request.prompts] if is_first else []
        return b"".join(map(outputs_line, [*prompts, *transcript.completed_steps(choice)]))

    def ending(self, transcript: Transcript) -> bytes:
        return b""


def _text_key(settings: Settings) -> str | None:
    return _TEXT_KEYS.get((settings["option.task"] or "").partition("_")[0])  # As in translation_en_to_de.
