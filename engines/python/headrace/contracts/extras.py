"""The optional libraries, and the commands that install them."""

import os
import shlex
import sys
from importlib.util import find_spec

EXTRAS = {  # As in pyproject.toml.
    "chart": ("matplotlib",),
    "deepspeed": ("deepspeed>=0.20", "accelerate>=1", "av>=14", "torch>=2.11", "torchvision"),
    "gguf": ("llama-cpp-python>=0.3.38",),
    "onnx": ("onnxruntime>=1.23", "onnxscript"),
    "ray": ("ray>=2.50",),
    "s3": ("boto3",),
    "torch": ("accelerate>=1", "av>=14", "torch>=2.11", "torchvision"),
}
_SLOW_TO_IMPORT = ("torch", "scipy")
_OF_MODULE = {
    **dict.fromkeys(("accelerate", "av", "torch", "torchvision"), "torch"),
    **dict.fromkeys(("onnx", "onnxruntime", "onnxscript"), "onnx"),
    **dict.fromkeys(("boto3", "botocore"), "s3"),
    "deepspeed": "deepspeed",
    "llama_cpp": "gguf",
    "matplotlib": "chart",
    "ray": "ray",
}


def install_command(extra: str) -> str:
    """It names the libraries and not `headrace[extra]`, which no package index has."""
    return shlex.join([sys.executable, "-m", "pip", "install", *EXTRAS[extra]])


def needs(extra: str) -> str:
    """The end of a sentence, whose subject is what needs it."""
    return f"needs Headrace's `{extra}` extra. Install it with: {install_command(extra)}"


def has_pytorch() -> bool:
    """A native worker hides it in `sys.modules`."""
    return "torch" in sys.modules or find_spec("torch") is not None


def missing_extra(error: BaseException) -> str | None:
    """The extra whose absence explains the error. Without PyTorch, `transformers` raises errors of many kinds."""
    if isinstance(error, ModuleNotFoundError) and (extra := _OF_MODULE.get(error.name or "")):
        return None if error.name in sys.modules else extra
    if "torch" in str(error).lower() and not has_pytorch():
        return "torch"
    return missing_extra(error.__cause__) if error.__cause__ else None


def describe(error: BaseException) -> str:
    """For an error that is not Headrace's own."""
    if extra := missing_extra(error):
        return f"This {needs(extra)}"
    return f"{type(error).__name__}: {error}"


def hide_optional_libraries() -> None:
    """`transformers` imports PyTorch if it can, at a cost of seconds and 300 MB, and Numba imports SciPy."""
    if sys.modules.get("torch"):
        return
    for name in _SLOW_TO_IMPORT:
        if name not in sys.modules and find_spec(name):
            sys.modules[name] = None  # type: ignore[assignment]
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")


def reveal_optional_libraries() -> None:
    """For users' code that arrives after they were hidden."""
    for name in _SLOW_TO_IMPORT:
        if sys.modules.get(name, True) is None:
            del sys.modules[name]
