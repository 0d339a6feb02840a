"""Estimates what a model's workers need of the main memory, which the frontend divides among all models."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from headrace.backends.catalog import BACKENDS
from headrace.contracts.errors import ConfigError
from headrace.contracts.plan import Device, MemoryPlan, least_cache_bytes
from headrace.contracts.settings import Settings
from headrace.planning.backend import choose_quantization
from headrace.planning.estimate import estimate
from headrace.planning.machine import available_memory_bytes, share_out
from headrace.planning.memory import PROCESS_BYTES, required_memory_mb
from headrace.planning.notes import Notes
from headrace.planning.planner import ResolvedModel, bare_plan

_HANDLER_BYTES = 32 << 20  # What it loads is known only once it has.


def plan_memory(model_dir: Path | None, model: ResolvedModel | None, settings: Settings, device: Device) -> MemoryPlan:
    settings = settings.on("cpu")
    budget = available_memory_bytes() - (settings["reserved_memory_mb"] << 20)
    if device.ids:
        return MemoryPlan(budget, PROCESS_BYTES)
    if model is None or settings["required_memory_mb"]:
        return MemoryPlan(budget, max(_HANDLER_BYTES, required_memory_mb(model_dir, settings) << 20))
    weight_bytes = _weight_bytes(model)
    return MemoryPlan(budget, PROCESS_BYTES + weight_bytes, least_cache_bytes(weight_bytes) if model.generates else 0)


def _weight_bytes(model: ResolvedModel) -> int:
    """0 for Accelerate, which offloads what does not fit, and for faulty files, which the worker will report."""
    quiet = Notes(is_logged=False)
    load = bare_plan(model, share_out(model.settings, notes=quiet)).load
    with suppress(ConfigError):
        if model.backend == "accelerate":
            return 0
        if BACKENDS[model.backend].quantizes:
            load = replace(load, quantize=choose_quantization(model.backend, model.weights, model.settings, quiet))
        return estimate(load, model.settings, has_cache=False).weight_bytes
    return 0
