"""Calls a handler with no server: `python -m djl_python.test_model`, or `TestHandler` in a test."""

import argparse
import asyncio
import inspect
import json
import logging
import mimetypes
import os
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from djl_python.hosting.modules import import_entry
from djl_python.hosting.properties import properties_of
from djl_python.hosting.streams import chunks_of
from djl_python.inputs import Input, join_batch
from djl_python.np_util import from_nd_list, to_nd_list
from djl_python.outputs import Output, as_bytes, read_envelope
from headrace.contracts.properties import read_properties
from headrace.contracts.settings import Settings
from headrace.launch.variables import option_variables


class TestHandler:
    __test__ = False  # For pytest, which would collect it by its name.

    def __init__(self, entry_point: str | ModuleType, model_dir: str | None = None, handler: str = "handle") -> None:
        folder = Path(model_dir or ".").absolute()
        file = folder / "serving.properties"
        settings = Settings([*option_variables(), *(read_properties(file) if file.exists() else [])])
        self.serving_properties = properties_of(settings)
        self.serving_properties |= {"model_dir": str(folder), "device_id": "-1"}
        if isinstance(entry_point, str):
            entry_point = import_entry(folder / entry_point if entry_point.endswith(".py") else entry_point, folder)
        self._function, self._name = getattr(entry_point, handler), handler

    def inference(self, inputs: Input) -> Any:
        """The file's settings are among the properties, because there has been no warm-up call."""
        inputs.function_name = self._name
        inputs.properties = self.serving_properties | inputs.properties
        result = self._function(inputs)
        return asyncio.run(result) if inspect.iscoroutine(result) else result

    def inference_batch(
        self, inputs: list[Any], properties: list[dict[str, str]] | None = None, serving_properties: Any = None
    ) -> Any:
        return self.inference(create_concurrent_batch_request(inputs, properties, serving_properties))

    def inference_rolling_batch(
        self, inputs: list[Any], properties: list[dict[str, str]] | None = None, serving_properties: Any = None
    ) -> dict[int, str]:
        """Each request's whole text, by its index in `inputs`."""
        texts = dict.fromkeys(range(len(inputs)), "")
        live, request = list(texts), create_concurrent_batch_request(inputs, properties, serving_properties)
        while live:
            values = self.inference(request).content.values
            parts = [read_envelope(value) or {"data": value.decode(), "last": "true"} for value in values]
            for number, part in zip(live, parts, strict=True):
                texts[number] += part.get("data", "")
            live = [number for number, part in zip(live, parts, strict=True) if part["last"].lower() != "true"]
            request = join_batch([_request(b"", "application/json") for _ in live or [0]], serving_properties or {})
        return texts


def create_request(input_files: Iterable[str], parameters: Iterable[str] | None = None) -> Input:
    """Each input is `[key=]file-or-text`, and each parameter `name=value`."""
    request = Input()
    for given in input_files:
        key, equals, rest = given.partition("=")
        name, text = (key, rest) if equals and key.isidentifier() else ("data", given)
        is_file = os.path.isfile(text)  # noqa: PTH113  It never raises.
        request.content.add(name, as_bytes(Path(text).read_bytes() if is_file else text))
        tensor_type = {".ndlist": "tensor/ndlist", ".npz": "tensor/npz"}.get(text[text.rfind(".") :])
        if is_file and (kind := tensor_type or mimetypes.guess_type(text)[0]):
            request.properties["content-type"] = kind
    request.properties |= {name: value for name, _, value in (pair.partition("=") for pair in parameters or ())}
    return request


def create_json_request(json_data: Any, key: str | None = None) -> Input:
    return _request(json.dumps(json_data), "application/json", key)


def create_text_request(text: str, key: str | None = None) -> Input:
    return _request(text, "text/plain", key)


def create_numpy_request(arrays: Any, key: str | None = None) -> Input:
    return _request(to_nd_list(arrays), "tensor/ndlist", key)


def create_npz_request(arrays: Any, key: str | None = None) -> Input:
    return _request(Output().add_as_npz(arrays).content.value_at(0), "tensor/npz", key)


def create_concurrent_batch_request(
    inputs: Sequence[Any], properties: Sequence[dict[str, str]] | None = None, serving_properties: Any = None
) -> Input:
    items = [create_json_request(body) for body in inputs]
    for item, own in zip(items, properties or (), strict=False):
        item.properties |= own
    return join_batch(items, serving_properties or {})


def extract_output_as_input(outputs: Output) -> Input:
    answer = Input()
    answer.properties, answer.content = outputs.properties, outputs.content
    return answer


def extract_output_as_bytes(outputs: Output, key: str | None = None) -> bytearray:
    if outputs.stream_content is not None:
        return bytearray().join(chunks_of(outputs))
    return bytearray(extract_output_as_input(outputs).get_as_bytes(key) or b"")


def extract_output_as_string(outputs: Output, key: str | None = None) -> str:
    return extract_output_as_bytes(outputs, key).decode()


def extract_output_as_numpy(outputs: Output, key: str | None = None) -> list[Any]:
    return from_nd_list(extract_output_as_bytes(outputs, key))


extract_output_as_npz = extract_output_as_numpy
decode_encoded_output_binary = read_envelope


def _request(value: Any, content_type: str, key: str | None = None) -> Input:
    request = Input()
    request.properties |= {"content-type": content_type, "device_id": "-1"}
    request.content.add(key or "data", as_bytes(value))
    return request


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m djl_python.test_model", description="Calls a handler once.")
    parser.add_argument("--model-dir", default=".")
    parser.add_argument("--entry-point", default="model.py")
    parser.add_argument("--handler", default="handle")
    parser.add_argument("--input", nargs="+", action="extend", default=[], metavar="[KEY=]FILE_OR_TEXT")
    parser.add_argument("--parameters", nargs="+", action="extend", default=[], metavar="NAME=VALUE")
    arguments = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    request, folder = create_request(arguments.input, arguments.parameters), Path(arguments.model_dir).absolute()
    os.chdir(folder)
    output = TestHandler(arguments.entry_point, str(folder), arguments.handler).inference(request)
    if output is not None:
        body = extract_output_as_bytes(output)
        print((read_envelope(body) or {}).get("data", body.decode(errors="backslashreplace")))
        sys.exit(output.code >= 300)


if __name__ == "__main__":
    main()
