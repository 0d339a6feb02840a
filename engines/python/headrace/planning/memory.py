"""Refuses a load that would leave too little memory."""

import os
from collections.abc import Sequence
from pathlib import Path

from headrace.contracts.errors import NoMemoryError
from headrace.contracts.settings import Settings
from headrace.planning.machine import available_memory_bytes

PROCESS_BYTES = 256 << 20  # A built-in service's libraries, kernels and activations.

_FILE_OVERHEAD = 1.2


def check_memory(model_dir: Path | None, settings: Settings, gpus: Sequence[int]) -> None:
    """With no `gpus`, the model goes into main memory."""
    kind = "gpu" if gpus else "cpu"
    settings = settings.on(kind)
    required_mb = required_memory_mb(model_dir, settings)
    free_mb = (_free_gpu_bytes(gpus) if gpus else available_memory_bytes()) >> 20
    if free_mb - required_mb < (reserved_mb := settings["reserved_memory_mb"]):
        raise NoMemoryError(
            f"There is too little memory on the {kind.upper()}: {free_mb} MiB is free, "
            f"required_memory_mb is {required_mb} and reserved_memory_mb is {reserved_mb}."
        )


def is_multi_model_endpoint() -> bool:
    return os.environ.get("SAGEMAKER_MULTI_MODEL", "").strip().lower() == "true"


def required_memory_mb(model_dir: Path | None, settings: Settings) -> int:
    """SageMaker evicts another model when a load is refused, so there a rough estimate is better than none."""
    if (stated := settings["required_memory_mb"]) is not None:
        return int(stated)
    if not is_multi_model_endpoint() or model_dir is None:
        return 0
    folders = (model_dir, model_dir / (settings["option.model_id"] or ""))
    files = {file for folder in folders for file in folder.rglob("*") if file.is_file()}
    return int(_FILE_OVERHEAD * sum(file.stat().st_size for file in files)) >> 20


def _free_gpu_bytes(gpus: Sequence[int]) -> int:
    import torch

    return sum(torch.cuda.mem_get_info(gpu)[0] for gpu in gpus)
