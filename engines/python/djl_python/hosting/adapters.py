"""Passes an adapter change to the handler's `register_adapter`, `update_adapter` or `unregister_adapter`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from djl_python.hosting.exchange import Frames, body_of, envelope_of, error_text, head_of
from djl_python.hosting.handler import Handler, as_output, finalize
from djl_python.inputs import Input
from djl_python.outputs import Output, as_bytes
from headrace.contracts.errors import ConfigError
from headrace.sources.secure_mode import check_adapter
from headrace.worker.protocol.frames import AdapterChanged, ChangeAdapter


def change_adapter(handler: Handler, change: ChangeAdapter) -> Iterator[Frames]:
    """For a synchronous handler."""
    yield from answer_adapter_result(call_adapter_function(handler, change))


def call_adapter_function(handler: Handler, change: ChangeAdapter) -> Any:
    """Returns the function's result, which an async function's caller must await."""
    inputs, name = Input(), f"{change.action.lower()}_adapter"
    if not hasattr(handler.module, name):
        return Output(424).add(f"The entry point has no function `{name}`.")
    try:
        if change.action != "UNREGISTER":
            check_adapter(Path(change.src).expanduser())
    except (ConfigError, RuntimeError) as error:  # `expanduser` raises the second for an unknown user.
        return Output(424).add(str(error))
    inputs.function_name = name
    inputs.properties = {**change.options, "name": change.name, "src": change.src, **handler.shared, "handler": name}
    return handler.call(inputs)


def answer_adapter_result(result: Any) -> Iterator[Frames]:
    """Yields the answer for the function's result, and then runs the Output's finalize function."""
    output = as_output(result)
    try:
        status, message = _outcome(output)
    except Exception as error:  # The Output is the handler's, and may hold anything.
        status, message = _outcome(as_output(error))
    yield [AdapterChanged(status, message.encode(errors="replace").decode())]
    finalize(output)


def _outcome(output: Output) -> tuple[int, str]:
    (status, reason, _), body = head_of(output), bytes(as_bytes(body_of(output)))
    if fields := envelope_of(output):
        if fields.get("error"):
            return int(fields.get("code") or 424), fields["error"]
        status, body = int(fields.get("code") or 200), fields.get("data", "").encode()
    return status, error_text(body, reason) if status >= 300 else "" if status == 204 else reason
