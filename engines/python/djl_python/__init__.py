"""DJL Serving's API for a model.py. docs/handlers.md lists what is public."""

from djl_python.inputs import Input
from djl_python.outputs import Output
from djl_python.pair_list import PairList

__all__ = ["Input", "Output", "PairList"]


def __getattr__(name: str) -> object:
    if name in ("Session", "SessionManager", "session_manager"):
        raise ImportError(f"Headrace has no djl_python.{name}: sticky sessions are not supported")
    raise AttributeError(f"module 'djl_python' has no attribute {name!r}")
