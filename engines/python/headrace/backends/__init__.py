"""Loads the backend that a plan names. A backend turns a batch of tokens into logits, and keeps the KV cache."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from headrace.contracts.errors import GPU_ADVICE, ConfigError, NoMemoryError
from headrace.contracts.extras import has_pytorch, missing_extra, needs
from headrace.contracts.plan import EncoderPlan, LoadPlan
from headrace.contracts.settings import Settings

if TYPE_CHECKING:  # This import would bring NumPy into the preparation step.
    from headrace.contracts.runner import EncoderRunner, Runner

log = logging.getLogger(__name__)

# Before any Hugging Face library is imported: no usage reports, and no kernels fetched behind the user's back.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("USE_HUB_KERNELS", "0")
if not has_pytorch():  # `transformers` would say that no model can run.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")


def load_runner(plan: LoadPlan, settings: Settings) -> "Runner":
    """Imports only the backend that is asked for, so a native CPU worker never imports PyTorch."""
    log.info("Backend %s", plan.backend)
    from headrace.backends.sizing import with_room_for
    from headrace.checkpoints.vision import longest_bidirectional_span

    with blaming(plan.weights):
        settings = with_room_for(longest_bidirectional_span(Path(plan.weights), settings), settings, plan.share)
        match plan.backend:
            case "native":
                from headrace.backends.native.loader import load
            case "transformers":
                from headrace.backends.transformers.loader import load
            case "accelerate":
                from headrace.backends.accelerate import load
            case "deepspeed":
                from headrace.backends.deepspeed import load
            case "llama.cpp":
                from headrace.backends.llama_cpp.runner import load
            case "onnxruntime":
                from headrace.backends.onnx.loader import load
            case "xla":
                from headrace.backends.xla import load
            case "transformers-neuronx":
                from headrace.backends.neuron import load
            case _:
                raise AssertionError(f"The backend {plan.backend} has no loader")
        return load(plan, settings)


def load_encoder(plan: EncoderPlan, settings: Settings) -> "EncoderRunner":
    log.info("Backend %s", plan.load.backend)
    match plan.load.backend:
        case "native":
            from headrace.backends.native.encoder import load
        case "onnxruntime":
            from headrace.backends.onnx.encoder import load
        case _:
            from headrace.backends.transformers.encoder import load
    return load(plan, settings)


@contextmanager
def blaming(weights_dir: str) -> Iterator[None]:
    """Turns a library's error about unusable files, or a full GPU, into a plain ConfigError or NoMemoryError."""
    try:
        yield
    except (OSError, ValueError, ImportError) as error:
        if extra := missing_extra(error):
            raise ConfigError(f"{weights_dir}: this model {needs(extra)}") from error
        raise ConfigError(f"{weights_dir}: {' '.join(str(error).split())}") from error
    except RuntimeError as error:
        if "out of memory" not in str(error):
            raise
        advice = f"{GPU_ADVICE} If the KV cache took too much, lower option.gpu_memory_utilization."
        raise NoMemoryError(f"The GPU ran out of memory while {weights_dir} loaded. {advice}") from error
