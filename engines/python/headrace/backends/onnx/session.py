"""Opens an ONNX file on a worker's share of the machine."""

from pathlib import Path
from typing import Any

import numpy as np

from headrace.backends.catalog import BACKENDS
from headrace.contracts.errors import ConfigError
from headrace.contracts.plan import Share

_DTYPES = {"float": "float32", "double": "float64", "string": "object"}


def open_session(file: Path, share: Share) -> Any:
    if not (backend := BACKENDS["onnxruntime"]).is_installed:
        raise ConfigError(f"{file}: an ONNX file needs a library: {backend.install}")
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = share.num_threads, 4  # Errors come as exceptions.
    if share.cores[1:]:  # For each thread but the caller, counted from 1.
        options.add_session_config_entry(
            "session.intra_op_thread_affinities", ";".join(str(n + 1) for n in share.cores[1:])
        )
    wanted = ["CUDAExecutionProvider"] if share.device != "cpu" else []
    providers = [provider for provider in wanted if provider in onnxruntime.get_available_providers()]
    try:
        return onnxruntime.InferenceSession(str(file), options, [*providers, "CPUExecutionProvider"])
    except Exception as error:  # The library's errors have no common base.
        raise ConfigError(f"{file}: ONNX Runtime cannot load it: {error}") from error


def dtype_of(argument: Any) -> np.dtype[Any]:
    """The NumPy dtype of a session's input."""
    name = argument.type.removeprefix("tensor(").removesuffix(")")
    return np.dtype(_DTYPES.get(name, name))
