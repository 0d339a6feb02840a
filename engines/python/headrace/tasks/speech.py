"""Serves speech recognition: OpenAI's routes with Whisper, and the pipeline's JSON with any model."""

import base64
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from headrace.contracts.errors import InvalidRequestError
from headrace.contracts.plan import Share
from headrace.contracts.settings import Settings
from headrace.contracts.tasks import ROUTES, SPEECH
from headrace.contracts.turns import checkpoint
from headrace.dialects.body_limits import FOR_MEDIA
from headrace.dialects.call import HttpCall
from headrace.dialects.djl.payloads import FORM
from headrace.dialects.openai.transcription import read_form, write_answer
from headrace.dialects.parsing import looks_like_json, media_type
from headrace.tasks.audio import decode_audio
from headrace.tasks.batching import Encoded, Work, read_inputs
from headrace.tasks.pipeline import SERVER_ONLY_PARAMETERS, Pipeline
from headrace.tasks.whisper import Whisper

_MAX_PIPELINE_SECONDS = 1800  # A pipeline holds the whole recording's spectrogram.


class Speech(Pipeline):
    """An item is a function that transcribes one recording, unless it is the pipeline's own kind of input."""

    def __init__(self, weights_dir: str, settings: Settings, share: Share) -> None:
        super().__init__(weights_dir, settings, share)
        extractor, self._whisper = self._pipeline.feature_extractor, None
        self._rate: int = extractor.sampling_rate
        if hasattr(self.model.generation_config if self.model.can_generate() else None, "no_timestamps_token_id"):
            self._whisper = Whisper(self.model, self.tokenizer, extractor)
            self.model.get_encoder().register_forward_pre_hook(lambda *_: checkpoint())

    def read(self, call: HttpCall) -> Work:
        kind = media_type(call.header("content-type"))
        if call.route in ROUTES[SPEECH] or kind == "multipart/form-data":
            return self._read_form(call)
        if kind in ("", FORM) and not looks_like_json(call.body):  # What clients send a file as, unless told.
            call = replace(call, headers={"content-type": "audio/*"})
        inputs, parameters = read_inputs(call, SPEECH, FOR_MEDIA)
        if not isinstance(inputs, str | bytes):
            return self._work(inputs, parameters)
        self._check_parameters(parameters)
        data = _from_base64(inputs) if isinstance(inputs, str) else inputs
        return Work([partial(self._run_pipeline, data, parameters)], lambda results: results[0])

    def run(self, items: list[Any], parameters: dict[str, Any]) -> list[Any]:
        return [item() if callable(item) else Pipeline.run(self, [item], parameters)[0] for item in items]

    def _read_form(self, call: HttpCall) -> Work:
        if not (whisper := self._whisper):
            raise InvalidRequestError("This route takes Whisper. Send the recording itself to /invocations.", "model")
        form, task = read_form(call), "translate" if call.route.endswith("/translations") else "transcribe"
        options = whisper.options(form.language, task == "translate", form.prompt, form.temperature)
        return Work(
            [lambda: whisper.transcribe(decode_audio(form.file, self._rate, "file"), options)],
            lambda results: Encoded(*write_answer(form, results[0], task)),
        )

    def _run_pipeline(self, data: bytes, parameters: dict[str, Any]) -> Any:
        if self._whisper and not parameters:
            options = self._whisper.options(None, False, "", 0)
            return {"text": self._whisper.transcribe(decode_audio(data, self._rate, "inputs"), options).text}
        samples = [np.zeros(0, np.float32), *decode_audio(data, self._rate, "inputs", _MAX_PIPELINE_SECONDS)]
        own = {name: value for name, value in parameters.items() if name not in SERVER_ONLY_PARAMETERS}
        return self._pipeline(np.concatenate(samples), **own)


def _from_base64(text: str) -> bytes:
    try:
        return base64.b64decode(text.partition(",")[2] if text.startswith("data:") else text, validate=True)
    except ValueError:
        raise InvalidRequestError(
            "Send the recording as the body, or in base64, and not a URL or a path.", "inputs"
        ) from None
