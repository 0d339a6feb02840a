"""Puts a model.py's `handle` before the built-in service, as LMI's async entry points do."""

import inspect
from types import ModuleType
from typing import Any

from djl_python.huggingface import HuggingFaceService
from djl_python.inputs import Input
from headrace.worker.frames import ADAPTER_CALLS


def with_fallback(users: ModuleType) -> ModuleType:
    """An entry point that calls the user's handler, and the engine only if that returns None.

    So the model is loaded at the warm-up call, or else at the first request that the handler leaves to it.
    """
    service, properties = HuggingFaceService(), dict[str, Any]()

    def loaded() -> HuggingFaceService:
        if not service.initialized:
            service.initialize({**properties, "async_mode": "true"})
        return service

    async def handle(inputs: Input) -> Any:
        properties.update(() if properties else inputs.get_properties())
        result = users.handle(inputs) if hasattr(users, "handle") else None
        if (result := await result if inspect.isawaitable(result) else result) is not None:
            return result
        engine = loaded()
        return None if inputs.is_empty() else engine.inference(inputs)

    entry = ModuleType(users.__name__)
    vars(entry).update({name: lambda inputs, name=name: getattr(loaded(), name)(inputs) for name in ADAPTER_CALLS})
    vars(entry).update(handle=handle)
    return entry
