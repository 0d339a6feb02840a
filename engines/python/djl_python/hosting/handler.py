"""A user's function, with the properties that it is called with."""

import logging
from collections.abc import Callable
from types import ModuleType
from typing import Any

from djl_python.hosting.older_libraries import advice_for
from djl_python.hosting.properties import properties_of
from djl_python.inputs import Input
from djl_python.outputs import Output
from headrace.contracts.errors import ConfigError, NoMemoryError, is_out_of_memory
from headrace.worker.context import WorkerContext

log = logging.getLogger("headrace.handler")


class Handler:
    def __init__(self, context: WorkerContext, module: ModuleType) -> None:
        self.module = module
        self.context = context
        self.call: Callable[[Input], Any] = self._call
        self.name: str = context.settings["option.handler"]
        self._configuration = {"engine": "Python", **properties_of(context.settings)}
        device_id = {"cpu": "-1", "auto": "0"}.get(context.share.device) or context.share.device.removeprefix("cuda:")
        self.shared: dict[str, Any] = {"model_dir": str(context.model_dir or ""), "device_id": device_id}
        if context.settings["option.tensor_parallel_degree"] == "max":
            self._configuration["tensor_parallel_degree"] = str(len(context.device.ids) or 1)
        if context.ranks:
            self.shared["tensor_parallel_degree"] = context.ranks.count

    @property
    def function(self) -> Any:
        return getattr(self.module, self.name)

    def warm_up_input(self) -> Input:
        inputs = Input()
        inputs.function_name, inputs.properties = self.name, self._configuration | self.shared
        return inputs

    def _call(self, inputs: Input) -> Any:
        """What the function returns, or the exception that it raises."""
        try:
            return getattr(self.module, inputs.function_name or self.name)(inputs)
        except Exception as error:
            return error

    @staticmethod
    def check_warm_up(result: Any) -> None:
        if isinstance(result, Exception):
            raise result
        if isinstance(result, Output) and result.code >= 300:
            body = " ".join(b"".join(result.content.values).decode(errors="replace").split())
            kind = NoMemoryError if result.code == 507 else ConfigError
            raise kind(f"The handler's warm-up call gave {result.code} {result.message}. {body}".strip())


def as_output(result: Any) -> Output:
    """Converts whatever a handler returned or raised into an Output."""
    if isinstance(result, Output):
        return result
    if result is None:
        return Output(204, "No Content")
    if not isinstance(result, Exception):
        return Output().error(f"The handler must return an Output or None, not {type(result).__name__}.")
    log.error("The handler failed", exc_info=result)
    message = ". ".join(filter(None, [str(result) or type(result).__name__, advice_for(result)]))
    return Output().error(message, 507 if is_out_of_memory(result) else 424)


def finalize(output: Output) -> None:
    try:
        output.execute_finalize()
    except Exception:
        log.exception("The handler's finalize function failed")
