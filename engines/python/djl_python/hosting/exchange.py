"""One request to a handler, from its Submit to its End."""

import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from http import HTTPStatus
from typing import Any

from djl_python.hosting.handler import Handler, as_output
from djl_python.hosting.requests import input_of
from djl_python.inputs import Input
from djl_python.outputs import Output, as_bytes, read_envelope
from djl_python.pair_list import PairList
from headrace.contracts.errors import InvalidRequestError
from headrace.contracts.stopwatch import Phase
from headrace.dialects import kserve
from headrace.dialects.call import Framing
from headrace.dialects.djl.ndlist import read_ndlist, write_ndlist
from headrace.worker.protocol.frames import FromWorker, Submit
from headrace.worker.protocol.reply import WORKER_LOST, Reply

Frames = list[FromWorker]

_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_CONTROLS = re.compile(r"[\x00-\x1f\x7f]")
_FRONTENDS_HEADERS = ("content-length", "transfer-encoding", "connection")


class Exchange:
    """After the End, every method returns no frames."""

    def __init__(self, submit: Submit, handler: Handler) -> None:
        self.request_id = submit.request_id
        self.has_ended = False
        self._submit = submit
        self._handler = handler
        self._reply = Reply(submit.request_id)
        self._tensors: kserve.Inference | None = None

    def read(self) -> Input | Frames:
        """The handler's argument, or the frames that refuse the request."""
        handler, call = self._handler, self._submit.call(self._handler.context.name)
        try:
            inputs = input_of(call)
            if call.route == kserve.ROUTE:
                self._tensors = kserve.Inference(call, handler.context.version)
                inputs.content = PairList(["data"], [bytearray(write_ndlist(self._tensors.inputs))])
                inputs.properties |= {"Content-Type": "tensor/ndlist", "content-type": "tensor/ndlist"}
            inputs.function_name = self._function_name(inputs.get_property("handler"))
        except Exception as error:  # Form parsers raise many types of exception.
            return self.refuse(400, "BadRequestException", f"The request cannot be read: {error}")
        ours = {**handler.shared, "handler": inputs.function_name}
        inputs.properties = {key: value for key, value in inputs.properties.items() if key.lower() not in ours} | ours
        inputs._submits = [self._submit]
        self._reply.stopwatch.enter(Phase.DECODE)
        return inputs

    def refuse(self, status: int, kind: str, message: str) -> Frames:
        body = (
            {"error": message}
            if self._submit.route == kserve.ROUTE
            else {"code": status, "type": kind, "message": message}
        )
        return self._whole(status, Framing.JSON.headers, Framing.JSON.frame(body))

    def answer(self, output: Output, body: Any = None) -> Frames:
        """Ends the request with `body`, or else the output's `data` or first entry."""
        try:
            status, reason, headers = head_of(output)
            data = bytes(as_bytes(body_of(output) if body is None else body))
            if self._reply.is_open:  # Once a stream is open, only an error reaches this method.
                line = Framing.LINES.frame({"code": status, "error": error_text(data, reason)})
                return self._reply.fail_stream(status, line) + self.end()
            if self._tensors and status >= 300:
                return self.refuse(status, "", error_text(data, reason))
            if self._tensors:
                status, (headers, data) = 200, self._tensors.answer(read_ndlist(data))
        except InvalidRequestError as error:
            return self.refuse(400, "", str(error))
        except Exception as error:  # The Output is the handler's, and may hold anything.
            return self.answer(as_output(error))
        return self._whole(status, headers, b"" if status in (204, 304) else data, reason)

    def write(self, output: Output, data: bytes) -> Frames:
        """Streams `data`. The output's status and headers go with the first bytes, or when the engine accepts."""
        head, output._head = output._head, None
        if head and not self.has_ended and not self._tensors and (head.is_stream or self._reply.is_open):
            if not head.is_stream:
                return self._reply.refuse(head.status, data, head.abort)
            status, reason, headers = head_of(output)
            return self._reply.open_stream(status, headers, head.abort, reason, head.keep_alive) + self._reply.write(
                data
            )
        if self.has_ended or not data:
            return []
        if self._reply.is_open:
            return self._reply.write(data)
        if self._tensors:
            raise ValueError("The handler streams, and this route takes one list of tensors.")
        status, reason, headers = head_of(output)
        lost = Framing.LINES.frame({"code": 424, "error": WORKER_LOST})
        return self._reply.open_stream(status, headers, lost, reason) + self._reply.write(data)

    def close(self, output: Output) -> Frames:
        """Ends a stream, which may have been empty."""
        return self.end() if self._reply.is_open else self.answer(output, b"")

    def unwrap(self, output: Output, fields: Mapping[str, str]) -> Frames:
        """Passes on one envelope of an async or rolling handler."""
        status, data = int(fields.get("code") or (424 if fields.get("error") else 200)), fields.get("data", "")
        if fields.get("error"):
            failure = Output(status).add_property("content-type", "application/json")
            return self.answer(failure, Framing.JSON.frame({"code": status, "error": fields["error"]}))
        output.code = status
        if fields.get("last", "").lower() != "true":
            return self.write(output, data.encode())
        return self.write(output, data.encode()) + self.end() if self._reply.is_open else self.answer(output, data)

    def end(self) -> Frames:
        frames, self.has_ended = [] if self.has_ended else self._reply.end(), True
        self._reply.is_open = False
        return frames

    def _whole(self, status: int, headers: Mapping[str, str], body: bytes, reason: str = "") -> Frames:
        return [] if self.has_ended else self._reply.whole(status, headers, body, reason) + self.end()

    def _function_name(self, wanted: str | None) -> str:
        if wanted in (None, self._handler.name):
            return self._handler.name
        if os.environ.get("ALLOW_REQUEST_HANDLER_OVERRIDE", "").lower() != "true":
            raise ValueError("A request may name its `handler` only if ALLOW_REQUEST_HANDLER_OVERRIDE is true.")
        if not callable(getattr(self._handler.module, str(wanted), None)):
            raise ValueError(f"The entry point has no function {wanted!r}.")
        return str(wanted)


def body_of(output: Output) -> Any:
    content = output.content
    return b"" if content.is_empty() else content.value_at(content.keys.index("data") if "data" in content.keys else 0)


def envelope_of(output: Output) -> dict[str, str] | None:
    return None if output.stream_content is not None else read_envelope(as_bytes(body_of(output)))


def head_of(output: Output) -> tuple[int, str, dict[str, str]]:
    """The status, reason and headers. A handler may put a client's text in them, so control characters are removed."""
    status = int(output.code)
    if not 200 <= status <= 599:
        raise ValueError(f"The Output's code must be from 200 to 599, not {status}.")
    headers = {}
    for name, value in output.properties.items():
        if not _HEADER_NAME.fullmatch(name):
            raise ValueError(f"The Output's property {name!r} cannot be the name of a header.")
        if name.lower() not in _FRONTENDS_HEADERS:
            headers[name] = _CONTROLS.sub(" ", str(value)).strip().encode(errors="replace").decode("latin-1")
    is_stale = output.message == HTTPStatus.OK.phrase  # The default, whatever the code has become.
    return status, "" if is_stale else re.sub(r"[^ -~]", " ", str(output.message)[:200]), headers


def error_text(body: bytes, reason: str) -> str:
    with suppress(ValueError, TypeError, KeyError):
        return str(json.loads(body)["error"])
    return body.decode(errors="replace") or reason
