"""Applies a model.py's formatters, under whichever of DJL's contracts each was written for."""

import inspect
import json
import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from djl_python.hosting.formatted_answers import ResponseAnswer, TokenAnswer, format_response
from djl_python.hosting.modules import import_apart
from djl_python.hosting.properties import properties_of
from djl_python.hosting.rendered_chats import RenderedChats
from djl_python.hosting.requests import input_of
from djl_python.inputs import Input
from djl_python.request_io import TextGenerationOutput, TextInput
from headrace.contracts.errors import ConfigError, GenerationError, HeadraceError, InvalidRequestError
from headrace.contracts.extras import reveal_optional_libraries
from headrace.contracts.settings import Settings
from headrace.dialects.body_limits import FOR_HANDLERS
from headrace.dialects.call import Answer, HttpCall
from headrace.dialects.djl.older_forms import asks_for_rolling_batch
from headrace.dialects.djl.payloads import read_payload
from headrace.worker.services.formatting import Formatter, Formatting

log = logging.getLogger("headrace.handler")


def find_formatters(
    module: object, settings: Settings, base: Formatter | None = None, given_output: Any = None
) -> Formatter | None:
    """`base` supplies the one that the module lacks. A `given_output` formatter wins over the module's."""
    members = vars(module) if module else {}
    input_formatter, output_formatter = (
        next((member for member in members.values() if inspect.getattr_static(member, mark, False) is True), None)
        for mark in ("is_input_formatter", "is_output_formatter")
    )
    # Older DJL finds it by name.
    output_formatter = given_output or output_formatter or members.get("custom_output_formatter")
    if not (input_formatter or output_formatter):
        return None
    if isinstance(base, _Formatters):
        input_formatter = input_formatter or base.input_formatter
        output_formatter = output_formatter or base.output_formatter
    return _Formatters(input_formatter, output_formatter, settings, is_given=given_output is not None)


def load_adapters_formatters(file: Path, base: Formatter, settings: Settings) -> Formatter:
    if isinstance(base, RenderedChats):
        return replace(base, inner=load_adapters_formatters(file, base.inner, settings))
    reveal_optional_libraries()
    if formatter := find_formatters(import_apart(file), settings, base):
        return formatter
    raise ConfigError(f"{file}: no function is marked as an input or output formatter")


class _Formatters:
    def __init__(self, input_formatter: Any, output_formatter: Any, settings: Settings, is_given: bool) -> None:
        self.input_formatter = input_formatter
        self.output_formatter = output_formatter
        self.configs = type("Configs", (), properties_of(settings))()
        self.is_rolling = asks_for_rolling_batch(settings)
        parameters = list(inspect.signature(output_formatter).parameters.values()) if output_formatter else []
        self.num_arguments = sum(parameter.kind is parameter.POSITIONAL_OR_KEYWORD for parameter in parameters)
        first = str(parameters[0]) if parameters else ""  # The first parameter's name and annotation.
        names_its_type = any(name in first for name in ("request_output", "RequestOutput", "TextGenerationOutput"))
        self.takes_tokens = is_given or names_its_type or self.num_arguments >= 5
        self._gives_index = True
        self._lock = threading.Lock()  # Requests are parsed on several threads, but DJL's formatters expect one.

    def __call__(self, call: HttpCall, tokenizer: Any) -> Formatting:
        return _UsersFormatting(call, tokenizer, self)

    def format_input(self, request: Input, extras: dict[str, Any]) -> Any:
        accepted = inspect.signature(self.input_formatter).parameters
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in accepted.values())
        unbound = [None] if next(iter(accepted), "") == "self" else []  # DJL's examples kept it from `parse_input`.
        with self._lock:
            return self.input_formatter(
                *unbound, request, **{name: value for name, value in extras.items() if takes_all or name in accepted}
            )

    def format_output(self, *arguments: Any) -> Any:
        with _blamed_on("output", GenerationError):
            first = arguments[0]
            return (
                self._call_for_token(first)
                if isinstance(first, TextGenerationOutput)
                else self.output_formatter(*arguments)
            )

    def _call_for_token(self, output: TextGenerationOutput) -> Any:
        """Older formatters unpack `get_next_token` without the index. Only their first ValueError reveals that."""
        sequence = output.sequences[0]
        num_read, sequence._gives_index = sequence._num_read, self._gives_index
        try:
            return self.output_formatter(output)
        except ValueError as error:
            if not self._gives_index or "too many values to unpack (expected 3" not in str(error):
                raise
        self._gives_index, sequence._num_read = False, num_read
        return self._call_for_token(output)


class _Request(dict[str, Any], Input):
    """An input formatter takes an Input under one contract, and the decoded body under the other. This is both."""


class _UsersFormatting(Formatting):
    def __init__(self, call: HttpCall, tokenizer: Any, formatters: _Formatters) -> None:
        self._formatters = formatters
        self._tokenizer = tokenizer
        self._given: TextInput | None = None
        super().__init__(self._reshape(call) if formatters.input_formatter else call)

    def answer(self, answer: Answer) -> Answer:
        formatters = self._formatters
        if not formatters.output_formatter:
            return answer
        if not formatters.takes_tokens:
            return ResponseAnswer(answer, self.call, formatters.format_output)
        fields = self.call.fields
        parameters = (
            (fields.get("parameters") or {}) | {"stream": bool(fields.get("stream"))} if "inputs" in fields else fields
        )
        given = self._given or TextInput(parameters=parameters)
        given.request_id, given.tokenizer = self.call.header("requestid"), self._tokenizer
        return TokenAnswer(answer, given, formatters.format_output, formatters.num_arguments)

    def value(self, value: Any) -> Any:
        return format_response(self._formatters.format_output, value) if self._formatters.output_formatter else value

    def _reshape(self, call: HttpCall) -> HttpCall:
        request, formatters = _Request(), self._formatters
        with _blamed_on("input", InvalidRequestError):
            vars(request).update(vars(input_of(call)))
            with suppress(InvalidRequestError, ValueError, TypeError):  # The formatter may read the bytes its own way.
                request.update(read_payload(call.body, call.header("content-type"), FOR_HANDLERS))
            extras = {
                "tokenizer": self._tokenizer,
                "configs": formatters.configs,
                "is_rolling_batch": formatters.is_rolling,
            }
            extras |= {"model_config": None, "rolling_batch": None, "adapter_registry": {}}
            body = formatters.format_input(request, extras)
            if isinstance(body, TextInput):
                self._given = body
                body = {"inputs": body.input_text, "parameters": body.parameters, "adapters": body.adapters}
            if not isinstance(body, dict):
                raise TypeError(f"it must return a dict or a TextInput, not {type(body).__name__}")
            headers = {name: value for name, value in call.headers.items() if name.lower() != "content-type"}
            return replace(call, headers=headers, body=json.dumps(body).encode())


@contextmanager
def _blamed_on(side: str, kind: type[HeadraceError]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        log.exception("The %s formatter failed", side)
        raise kind(f"The {side} formatter failed: {type(error).__name__}: {error}") from error
