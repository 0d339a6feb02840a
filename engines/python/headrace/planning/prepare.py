"""Plans a model's workers before they start, in a short-lived process that may download and install."""

import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from headrace.backends.catalog import BACKENDS, other_python
from headrace.contracts.plan import Device, ModelPlan, PoolPlan
from headrace.contracts.settings import Setting, Settings
from headrace.dialects.djl.lmi import FRAMINGS
from headrace.dialects.djl.older_forms import OUTPUTS
from headrace.planning.devices import choose_devices, count_gpus
from headrace.planning.info import chats, describe_model
from headrace.planning.machine import available_memory_bytes, check_address_space
from headrace.planning.needs import plan_memory
from headrace.planning.notes import Notes
from headrace.planning.parallel import backends_ranks, handlers_ranks
from headrace.planning.planner import ResolvedModel, check_installed, resolve_model
from headrace.planning.task import routes_of
from headrace.sources.adapters import find_adapters
from headrace.sources.entry_point import find_entry, unused_code, with_entry_fetched
from headrace.sources.interpreter import find_interpreter
from headrace.sources.model_dir import open_model
from headrace.sources.requirements import python_for

_FORMATS = (*FRAMINGS, OUTPUTS)


def prepare(
    source: str, defaults: Sequence[Setting], overrides: Sequence[Setting], num_models: int
) -> tuple[ModelPlan, PoolPlan]:
    model_dir, settings = open_model(source, defaults, overrides)
    return plan_workers(model_dir, settings, num_models, Notes())[:2]


def plan_workers(
    model_dir: Path | None, settings: Settings, num_models: int, notes: Notes, installs: bool = True
) -> tuple[ModelPlan, PoolPlan, ResolvedModel | None]:
    """The model is None if a handler loads it, or if it runs elsewhere."""
    given, settings = settings, with_entry_fetched(settings)
    entry = find_entry(model_dir, settings)
    if settings["option.worker_address"] or settings["option.ray_address"]:
        return *_plan_elsewhere(model_dir, given, num_models, find_adapters(model_dir, settings, entry)), None
    has_handler = entry is not None and entry.handles
    for warning in (*settings.warnings(has_handler=entry is not None), *unused_code(model_dir, settings, entry)):
        notes.warn(warning)
    if settings["option.output_formatter"] not in (None, *_FORMATS):
        fate = "ignored unless the handler reads it" if has_handler else "ignored"
        notes.warn(str(settings.error("option.output_formatter", f"{fate}; expected one of {', '.join(_FORMATS)}")))
    model = None if has_handler else resolve_model(model_dir, settings, notes)
    has_requirements = model_dir and (model_dir / "requirements.txt").exists()
    if model:
        check_address_space()
        if not (other_python(settings) or settings["option.env"] or has_requirements):  # Those may bring the library.
            check_installed(model)  # Now, since with minWorkers=0 a worker would find it only at a request.
    devices = choose_devices(settings, count_gpus(settings), prefers_all=bool(model and model.generates), notes=notes)
    if model:
        settings, num_ranks = model.pinned_settings(), backends_ranks(model, devices[0]) if model.generates else None
    else:
        num_ranks = handlers_ranks(settings, devices[0])
    interpreter, environment = find_interpreter(model_dir, settings, has_handler), _environment(settings)
    paths = [*interpreter.python_path, environment.get("PYTHONPATH"), os.environ.get("PYTHONPATH")]
    if not entry and has_requirements:
        paths += interpreter.package_folders  # Versions pinned for DJL would break the built-in services.
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    adapters = find_adapters(model_dir, settings, entry)
    if adapters and not has_handler and not BACKENDS.get(settings["option.engine"], BACKENDS["native"]).adapts:
        raise settings.error("option.engine", "that backend takes no adapters; use native or transformers")
    python = python_for(model_dir, interpreter) if installs else interpreter.python
    pool = _pool(settings.on(devices[0].kind), python, environment, devices, adapters, given["option.model_id"])
    pool = replace(pool, memory=plan_memory(model_dir, model, settings, devices[0]), chats=chats(model, entry))
    pool = replace(pool, routes=routes_of(model.task, model.weights)) if model else pool
    folder = str(model_dir) if model_dir else None
    plan = ModelPlan(folder, [*settings.entries.values()], available_memory_bytes(), num_models, num_ranks)
    return plan, pool, model


def _plan_elsewhere(
    model_dir: Path | None, settings: Settings, num_models: int, adapters: dict[str, str] | None
) -> tuple[ModelPlan, PoolPlan]:
    """Leaves machine-dependent decisions to the remote side, which prepares the model again."""
    if address := settings["option.worker_address"]:
        path = (model_dir or Path.cwd()) / Path(address.removeprefix("unix:")).expanduser()
        plan = ModelPlan(None, [], 0, num_models, None, str(path))
        settings = settings.with_value("minWorkers", "1").with_value("maxWorkers", "1")
    else:
        plan = ModelPlan(str(model_dir) if model_dir else None, [*settings.entries.values()], 0, num_models, None)
    pool = _pool(settings, sys.executable, {}, [Device()], adapters, settings["option.model_id"])
    return plan, replace(pool, chats=True)  # For all that is known here.


def _environment(settings: Settings) -> dict[str, str]:
    pairs = [pair.partition("=") for pair in (settings["option.env"] or "").split(",") if pair.strip()]
    if not all(equals and name.strip().isidentifier() and "\0" not in value for name, equals, value in pairs):
        raise settings.error("option.env", "expected NAME=value pairs, separated by commas")
    return {name.strip(): value.strip() for name, _, value in pairs}


def _pool(
    settings: Settings,
    python: str,
    environment: dict[str, str],
    devices: list[Device],
    adapters: dict[str, str] | None,
    named_id: str | None,
) -> PoolPlan:
    min_workers = settings["minWorkers"]
    max_workers = settings["maxWorkers"] or max(1, min_workers)
    if max_workers < min_workers:
        raise settings.error("maxWorkers", f"that is less than minWorkers, which is {min_workers}")
    return PoolPlan(
        python=python,
        environment=environment,
        devices=devices,
        min_workers=min_workers,
        max_workers=max_workers,
        queue_size=settings["job_queue_size"],
        max_requests=settings["max_concurrent_requests"],
        batch_size=settings["batch_size"],
        batch_delay_millis=settings["max_batch_delay"],
        idle_seconds=settings["max_idle_time"],
        predict_seconds=settings["option.predict_timeout"],
        load_seconds=settings["option.model_loading_timeout"],
        retry_threshold=settings["retry_threshold"],
        served_name=settings["option.served_model_name"],
        aliases=settings["option.model_aliases"] or [],
        adapters=adapters,
        routes=[],
        speaks_tgi=settings["option.tgi_compat"] == "full",
        info=describe_model(named_id, settings, devices[0]),
    )
