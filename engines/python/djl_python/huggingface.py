"""Headrace's built-in services, for a model.py that wraps or subclasses them."""

import inspect
import itertools
import json
import os
import secrets
import sys
import time
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import msgspec

from djl_python.hosting.formatters import find_formatters
from djl_python.hosting.properties import settings_of
from djl_python.hosting.rendered_chats import CHAT_FORMS, RenderedChats, chat_body
from djl_python.inputs import Input
from djl_python.outputs import Output
from djl_python.pair_list import PairList
from headrace.dialects.djl.older_forms import asks_for_rolling_batch
from headrace.planning.machine import share_out
from headrace.sources.weights import find_weights
from headrace.worker.protocol.frames import AdapterAction, BodyPart, ChangeAdapter, End, FromWorker, Head, Submit
from headrace.worker.services.adapters import TAKES_NO_ADAPTERS
from headrace.worker.services.built_in import load_model
from headrace.worker.services.formatting import unformatted
from headrace.worker.services.job import Job
from headrace.worker.services.jobs import Jobs


class HuggingFaceService:
    def __init__(self) -> None:
        self.initialized = False
        self.tokenizer: Any = None
        self._model: Any = None
        self._is_passive = False
        self._request_ids = itertools.count(1)
        self._unread: dict[int, list[Head | BodyPart | End]] = {}

    def initialize(self, properties: Mapping[str, Any]) -> None:
        given = properties.get("output_formatter") if callable(properties.get("output_formatter")) else None
        properties = {name: value for name, value in properties.items() if not callable(value)}
        self._model_dir, self._settings = Path(properties.get("model_dir", ".")), settings_of(properties)
        if os.environ.get("WORLD_SIZE", "1") != "1":  # If the handler has several ranks, only rank 0 runs the service.
            self._settings = self._settings.with_value("engine", "Python")
            self.initialized = self._is_passive = os.environ["RANK"] != "0"
            if self._is_passive:
                return
        device_id, share = int(properties.get("device_id", -1)), share_out(self._settings)
        degree = str(properties.get("tensor_parallel_degree", ""))  # If set, the worker sees only its own GPUs.
        device = "cpu" if device_id < 0 else {"": f"cuda:{device_id}", "1": "cuda:0"}.get(degree, "auto")
        self._share = replace(
            share, device=device, num_threads=int(os.environ.get("OMP_NUM_THREADS", share.num_threads))
        )
        formatter = find_formatters(sys.modules.get("model"), self._settings, given_output=given) or unformatted
        chats = RenderedChats(formatter, self._settings, lambda: hasattr(self, "parse_input"))
        self._loaded = load_model(self._model_dir, self._model_dir.name, self._settings, self._share, chats)
        self.tokenizer = self._loaded.tokenizer
        self.input_format_configs = SimpleNamespace(
            is_rolling_batch=asks_for_rolling_batch(self._settings), tokenizer=self.tokenizer, output_formatter=None
        )
        self.initialized = True

    @property
    def model(self) -> Any:
        """The `transformers` model. For text generation this is a second copy, loaded on first access."""
        if self._model is None and self.initialized and not self._is_passive:
            self._model = self._load_pretrained()
        return self._model

    @model.setter
    def model(self, model: Any) -> None:
        if model is not None:
            raise NotImplementedError(
                "The service cannot run a model that it is given. Call that one from the handler."
            )

    def _load_pretrained(self) -> Any:
        if not isinstance(self._loaded, Jobs):
            return self._loaded.task.model
        from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM

        from headrace.backends.transformers.pretrained import load_pretrained

        kind = AutoModelForSeq2SeqLM if self._loaded.capabilities.decoder_prompt else AutoModelForCausalLM
        return load_pretrained(kind, str(find_weights(self._model_dir, self._settings)), self._settings, self._share)

    def inference(self, inputs: Input) -> Output:
        if self._is_passive:
            return Output()
        submits = [self._submit(item) for item in inputs.get_batches()]
        self._unread |= {submit.request_id: [] for submit in submits}
        if not isinstance(self._loaded, Jobs):
            self._deliver(self._loaded.answer(submits))
            return self._gather(submits)
        parsed = [self._loaded.parse(submit) for submit in submits]
        self._deliver(self._loaded.start(parsed))
        if len(parsed) > 1 or not isinstance(parsed[0], Job):
            return self._gather(submits)
        if parsed[0].is_whole and not (asks_for_rolling_batch(self._settings) or self._settings["option.async_mode"]):
            return self._gather(submits)
        output = _Pending() if parsed[0].is_whole else Output()
        body = self._read(submits[0].request_id, output)
        next(body)  # From here on, closing the generator cancels the request.
        return output.add_stream_content(body, None)

    def register_adapter(self, inputs: Input) -> Output:
        return self._change_adapter("REGISTER", inputs)

    def update_adapter(self, inputs: Input) -> Output:
        return self._change_adapter("UPDATE", inputs)

    def unregister_adapter(self, inputs: Input) -> Output:
        return self._change_adapter("UNREGISTER", inputs)

    def _change_adapter(self, action: AdapterAction, inputs: Input) -> Output:
        if self._is_passive:
            return Output()
        change = ChangeAdapter(action, inputs.properties["name"], inputs.properties.get("src", ""), {})
        answer = self._loaded.change_adapter(change) if isinstance(self._loaded, Jobs) else TAKES_NO_ADAPTERS
        return Output(answer.status).add(answer.message, "data")

    def _submit(self, item: Input) -> Submit:
        headers = {name: value for name, value in item.properties.items() if isinstance(value, str)}
        body = bytes(item.get_as_bytes() or b"")
        if hasattr(self, "parse_input"):
            body, headers = self._parse_by_hand(item), {"content-type": "application/json"}
        fresh = Submit(0, "/invocations", "", {}, b"", 0, uuid.uuid4().hex, time.time_ns() // 10**6)
        origin = item._submits[0] if item._submits else fresh
        seed = secrets.randbits(63)  # A handler may ask for several samples of one request.
        return msgspec.structs.replace(
            origin, request_id=next(self._request_ids), headers=headers, body=body, seed=seed
        )

    def _parse_by_hand(self, item: Input) -> bytes:
        """Before DJL had formatters, users replaced its `parse_input`, which took one argument and later three."""
        parse = self.parse_input  # type: ignore[attr-defined]
        texts, _, parameters, errors, *_ = parse(
            *[item, self.tokenizer, None][: len(inspect.signature(parse).parameters)]
        )
        if errors:
            raise ValueError(errors[0])
        if parameters[0].get("output_formatter") in CHAT_FORMS and len(texts) == 1 and isinstance(texts[0], str):
            return json.dumps(chat_body(texts[0], parameters[0])).encode()
        return json.dumps({"inputs": texts[0] if len(texts) == 1 else texts, "parameters": parameters[0]}).encode()

    def _gather(self, submits: list[Submit]) -> Output:
        output = Output()
        for number, submit in enumerate(submits):
            own = Output() if len(submits) > 1 else output
            output.add(b"".join(self._read(submit.request_id, own)), "data", number if len(submits) > 1 else None)
            if len(submits) > 1:
                output._batch_codes[number] = own.code
                output.properties |= {f"batch_{number}_{name}": value for name, value in own.properties.items()}
        return output

    def _read(self, request_id: int, output: Output) -> Iterator[bytes]:
        """Yields one request's body. Steps the engine, for all requests, whenever this request has no unread frame."""
        frames = self._unread[request_id]
        try:
            yield b""
            while True:
                if not frames:
                    assert isinstance(self._loaded, Jobs)
                    self._deliver(self._loaded.step())
                frame = frames.pop(0) if frames else None
                if isinstance(frame, End):
                    return
                if isinstance(frame, Head):
                    output.set_code(frame.status).properties.update(frame.headers)
                    output._head = frame
                else:
                    yield frame.data if frame else b""
        finally:
            del self._unread[request_id]
            if isinstance(self._loaded, Jobs):
                self._loaded.cancel(request_id)

    def _deliver(self, frames: list[FromWorker]) -> None:
        for frame in frames:
            assert isinstance(frame, Head | BodyPart | End)
            self._unread[frame.request_id].append(frame)


class _Pending(Output):
    """A non-streamed answer that is generated in the batch after the handler returns, unless it reads `content`."""

    @property
    def content(self) -> PairList:
        if self.stream_content:
            self._content.add("data", bytearray().join(self.stream_content))
            self.stream_content = None
        return self._content

    @content.setter
    def content(self, content: PairList) -> None:
        self._content, self.stream_content = content, None


_service = HuggingFaceService()
register_adapter = _service.register_adapter
update_adapter = _service.update_adapter
unregister_adapter = _service.unregister_adapter


def handle(inputs: Input) -> Output | None:
    if not _service.initialized:
        _service.initialize(inputs.get_properties())
    return None if inputs.is_empty() else _service.inference(inputs)
