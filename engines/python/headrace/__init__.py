"""Headrace, a server for language models. The names in `__all__` are its whole Python API."""

from typing import TYPE_CHECKING

from headrace.contracts.errors import ConfigError, GenerationError, HeadraceError, InvalidRequestError

__all__ = [
    "LLM",
    "Completion",
    "ConfigError",
    "GenerationError",
    "HeadraceError",
    "InvalidRequestError",
    "ModelStatus",
    "Server",
    "WorkerStatus",
]

if TYPE_CHECKING:
    from headrace.llm import LLM, Completion
    from headrace.server import ModelStatus, Server, WorkerStatus
else:

    def __getattr__(name: str) -> object:
        """Imports a module only when it is asked for, so that the command and the worker start quickly."""
        if name not in __all__:
            raise AttributeError(f"module 'headrace' has no attribute {name!r}")
        if name in ("LLM", "Completion"):
            import headrace.llm as module
        else:
            import headrace.server as module
        return getattr(module, name)
