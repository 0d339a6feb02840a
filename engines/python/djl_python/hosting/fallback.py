"""Puts a model.py's `handle` before the built-in service, as LMI's async entry points do."""

import inspect
from functools import partial
from types import ModuleType
from typing import Any

from djl_python.huggingface import HuggingFaceService
from djl_python.inputs import Input

_ADAPTER_FUNCTIONS = ("register_adapter", "update_adapter", "unregister_adapter")


def with_fallback(user_module: ModuleType) -> ModuleType:
    """An entry point that calls the user's handler, and the engine only if that returns None.

    So the model is loaded at the warm-up call, or else at the first request that the handler does not answer.
    """
    service, properties = HuggingFaceService(), dict[str, Any]()

    def loaded() -> HuggingFaceService:
        if not service.initialized:
            service.initialize({**properties, "async_mode": "true"})
        return service

    async def handle(inputs: Input) -> Any:
        properties.update(() if properties else inputs.get_properties())
        if (result := await _call(user_module, "handle", inputs)) is not None:
            return result
        engine = loaded()
        return None if inputs.is_empty() else engine.inference(inputs)

    async def change_adapters(name: str, inputs: Input) -> Any:
        result = await _call(user_module, name, inputs)
        return getattr(loaded(), name)(inputs) if result is None else result

    entry = ModuleType(user_module.__name__)
    vars(entry).update({name: partial(change_adapters, name) for name in _ADAPTER_FUNCTIONS}, handle=handle)
    return entry


async def _call(module: ModuleType, name: str, inputs: Input) -> Any:
    result = getattr(module, name)(inputs) if hasattr(module, name) else None
    return await result if inspect.isawaitable(result) else result
