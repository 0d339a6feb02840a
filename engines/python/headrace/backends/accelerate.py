"""The transformers backend, spread over GPUs, memory and disk."""

import json
import logging
import os
import shutil
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import psutil
from accelerate.utils import convert_file_size_to_int, get_max_memory

from headrace.backends.transformers.loader import runner_around
from headrace.backends.transformers.pretrained import load_pretrained
from headrace.contracts.plan import LoadPlan
from headrace.contracts.runner import Runner
from headrace.contracts.settings import Settings
from headrace.storage.cache_files import cache_dir

log = logging.getLogger(__name__)

_WEIGHTS_SHARE = 0.75  # Of each device's free memory. The KV cache and the activations need the rest.


def load(plan: LoadPlan, settings: Settings) -> Runner:
    def spread(kind: Any) -> Any:
        folder = _own_folder(Path(settings["option.offload_folder"] or cache_dir("offload")))
        placement = {"device_map": _device_map(settings), "max_memory": _max_memory(plan, settings)}
        model = load_pretrained(kind, plan.weights, settings, plan.share, **placement, offload_folder=str(folder))
        places = Counter(map(str, getattr(model, "hf_device_map", {"": model.device}).values()))
        log.info("Modules by place: %s", ", ".join(f"{count} on {place}" for place, count in places.items()))
        return model

    return runner_around(spread, plan, settings)


def _own_folder(root: Path) -> Path:
    """This process's offload folder. Loading rewrites its files, so it cannot be shared. Stale ones are removed."""
    for folder in root.glob("headrace-[0-9]*"):
        if not psutil.pid_exists(int(folder.name.removeprefix("headrace-"))):
            shutil.rmtree(folder, ignore_errors=True)
    (own := root / f"headrace-{os.getpid()}").mkdir(parents=True, exist_ok=True)
    return Path(tempfile.mkdtemp(dir=own))


def _device_map(settings: Settings) -> Any:
    text = settings["option.device_map"] or "auto"
    return _read_pairs("option.device_map", settings) if "{" in text else text.lower()


def _max_memory(plan: LoadPlan, settings: Settings) -> dict[Any, int]:
    free = {**get_max_memory(), "cpu": plan.share.memory_bytes}  # Accelerate ignores cgroup limits.
    limits = {place: int(_WEIGHTS_SHARE * num_bytes) for place, num_bytes in free.items()}
    try:
        for place, size in _read_pairs("option.max_memory", settings).items():
            limits[int(place) if place.isdecimal() else place.lower()] = convert_file_size_to_int(size)
    except (ValueError, TypeError, AttributeError) as error:
        raise settings.error("option.max_memory", "expected sizes such as cpu:8GiB, 0:20GiB") from error
    return {place: size for place, size in limits.items() if place in free}


def _read_pairs(key: str, settings: Settings) -> dict[str, Any]:
    """JSON, or `a:1, b:2`."""
    text = settings[key] or "{}"
    try:
        if text.startswith("{"):
            return dict(json.loads(text))
        return {place.strip(): size.strip() for place, size in (pair.split(":") for pair in text.split(","))}
    except ValueError as error:
        raise settings.error(key, "expected a JSON object, or place:size pairs separated by commas") from error
