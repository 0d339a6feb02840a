"""Loads the backend that a plan names. Each one turns a batch of tokens into logits, and keeps the keys and values."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import TYPE_CHECKING

from headrace.backends.catalog import BACKENDS
from headrace.contracts.errors import GPU_ADVICE, ConfigError, NoMemoryError
from headrace.contracts.plan import LoadPlan
from headrace.contracts.settings import Settings

if TYPE_CHECKING:  # It would bring NumPy into the preparation step.
    from headrace.contracts.runner import Runner

# Before any Hugging Face library is imported: no usage reports, and no kernels fetched behind the user's back.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("USE_HUB_KERNELS", "0")


def load_runner(plan: LoadPlan, settings: Settings) -> "Runner":
    with blaming(plan.weights):
        runner: Runner = import_module(f"{__name__}.{BACKENDS[plan.backend].module}").load(plan, settings)
    return runner


@contextmanager
def blaming(weights_dir: str) -> Iterator[None]:
    """Turns the libraries' ways of reporting files that they cannot use, or a full GPU, into one plain message."""
    try:
        yield
    except (OSError, ValueError, ImportError) as error:
        raise ConfigError(f"{weights_dir}: {' '.join(str(error).split())}") from error
    except RuntimeError as error:
        if "out of memory" not in str(error):
            raise
        advice = f"{GPU_ADVICE} If the KV cache took too much, lower option.gpu_memory_utilization."
        raise NoMemoryError(f"The GPU ran out of memory while {weights_dir} loaded. {advice}") from error
