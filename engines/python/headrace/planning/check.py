"""Runs the server's planner on a model for `headrace check`, without fetching or loading the weights."""

import tempfile
from collections.abc import Sequence
from contextlib import chdir
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from headrace.backends.catalog import other_python
from headrace.backends.sizing import paged_capabilities
from headrace.checkpoints.vision import max_images, processor_options
from headrace.contracts import extras
from headrace.contracts.errors import ConfigError
from headrace.contracts.plan import ModelPlan, PoolPlan, Share
from headrace.contracts.settings import Setting, Settings
from headrace.contracts.tasks import ENCODER_TASKS, QUESTIONS, TENSORS
from headrace.planning.backend import takes_images
from headrace.planning.draft import DRAFT_KEY, find_draft_with, plan_draft
from headrace.planning.estimate import estimate
from headrace.planning.machine import share_out
from headrace.planning.memory import check_memory
from headrace.planning.notes import Notes
from headrace.planning.planner import Plan, ResolvedModel, bare_plan, plan_load
from headrace.planning.prefix_folder import prefix_folder
from headrace.planning.prepare import plan_workers
from headrace.planning.task import check_pipeline_task
from headrace.sources.entry_point import Entry, find_entry, with_entry_fetched
from headrace.sources.hub import outline
from headrace.sources.model_dir import open_model

_ELSEWHERE = ("option.worker_address", "option.ray_address")


@dataclass(slots=True)
class Findings:
    """What was found, up to the first error that stops the planning."""

    settings: Settings = field(default_factory=Settings)
    facts: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    outlines: dict[str, str] = field(default_factory=dict)  # The Hub id that each temporary folder stands for.


def examine(source: str, defaults: Sequence[Setting], overrides: Sequence[Setting]) -> Findings:
    findings = Findings()
    notes = Notes(findings.notes, findings.warnings, is_logged=False)
    try:
        model_dir, findings.settings = open_model(source, defaults, overrides)
        _examine_model(findings, model_dir, findings.settings, notes)
    except ConfigError as error:
        findings.errors.append(str(error))
    for messages in (findings.errors, findings.warnings):  # They name what the user wrote, not its outline.
        for path, name in findings.outlines.items():
            messages[:] = [message.replace(path, name) for message in messages]
    return findings


def _examine_model(findings: Findings, model_dir: Path | None, settings: Settings, notes: Notes) -> None:
    for key in (key for key in _ELSEWHERE if settings[key]):
        notes.info(f"With {key} the model runs elsewhere. This report is for running it here.")
        settings = settings.with_value(key, "")
    settings = with_entry_fetched(settings)
    if entry := find_entry(model_dir, settings):
        _check_syntax(entry)
    if entry and entry.handles:
        findings.facts["Backend"] = f"the handler in {entry.target}, which loads what it likes"
        findings.facts["Workers"] = _workers(*plan_workers(model_dir, settings, 1, notes, installs=False)[:2])
    elif errors := [*map(str, settings.errors())]:
        findings.errors += errors
        findings.warnings += settings.warnings()
    else:
        with tempfile.TemporaryDirectory() as scratch:
            given = _outlined(model_dir, settings, Path(scratch))
            has_contents, has_draft_contents = given is settings, False
            if settings[DRAFT_KEY]:
                outlined = partial(_outlined, model_dir, scratch=Path(tempfile.mkdtemp(dir=scratch)))
                draft = find_draft_with(outlined, settings)
                given = given.with_value(DRAFT_KEY, draft["option.model_id"])
                findings.outlines[given[DRAFT_KEY]] = settings[DRAFT_KEY]
                has_draft_contents = given[DRAFT_KEY] == settings[DRAFT_KEY]
            _examine_built_in(findings.facts, model_dir, given, notes, has_contents, has_draft_contents)


def _outlined(model_dir: Path | None, settings: Settings, scratch: Path) -> Settings:
    model_id = (settings["option.model_id"] or "").removeprefix("hf:")
    if ((model_dir or Path.cwd()) / Path(model_id).expanduser()).exists():
        return settings
    return settings.with_value("option.model_id", str(outline(model_id, settings, scratch)))


def _examine_built_in(
    facts: dict[str, str],
    model_dir: Path | None,
    given: Settings,
    notes: Notes,
    has_contents: bool,
    has_draft_contents: bool,
) -> None:
    workers, pool, model = plan_workers(model_dir, given, 1, notes, installs=False)
    assert model
    settings, gpus = model.pinned_settings(), pool.devices[0].ids
    if model.generates and model.backend == "native" and not (gpus or settings["option.trust_remote_code"]):
        extras.hide_optional_libraries()
    share = replace(share_out(settings, pool.max_workers, notes=notes), device="cuda:0" if gpus else "cpu")
    plan = _checked_plan(model_dir, model, share)
    facts["Backend"] = ", ".join(filter(None, [plan.load.backend, plan.load.quantize]))
    facts |= {"Task": plan.task, "Workers": _workers(workers, pool)}
    if model.generates and takes_images(plan.load.backend, model.weights, settings):
        processor_options(settings)
        facts["Images"] = f"up to {max_images(settings)} in a request"
        if not extras.has_pytorch():
            facts["Images"] = f"none: that {extras.needs('torch')}"
    if (defaults := plan.sampling_defaults) is not None:
        listed = ", ".join(f"{name}={'off' if value is None else value}" for name, value in defaults.items())
        facts["Sampling defaults"] = listed or "none of its own"
    needs = estimate(plan.load, settings, has_cache=model.generates)
    draft = model.draft_weights and plan_draft(model.draft_weights, plan.load, settings, notes)
    if model.generates and not other_python(settings):
        from headrace.planning.loadable import check_loadable  # Late, so that `transformers` finds no PyTorch.

        check_loadable(plan.load, settings, has_contents)
        if draft:
            find_draft_with(lambda _: check_loadable(draft.load, draft.settings, has_draft_contents), settings)
    facts["Weights"] = f"about {_size(needs.weight_bytes)}"
    if draft:
        facts["Draft model"] = f"about {_size(draft.num_bytes)}, with its cache"
        needs = replace(needs, weight_bytes=needs.weight_bytes + draft.num_bytes)
    if needs.footprint and needs.max_model_len:
        context = needs.footprint.sequence_bytes(needs.max_model_len)
        token_bytes = needs.footprint.full_token_bytes or needs.footprint.window_token_bytes
        facts["KV cache"] = f"{_size(token_bytes)} a token, {_size(context)} for a context of {needs.max_model_len:,}"
        if needs.footprint.state_bytes:
            facts["Recurrent state"] = f"{_size(needs.footprint.state_bytes)} for each sequence or snapshot"
        facts["Memory needed"] = f"about {_size(needs.weight_bytes + context)} for the weights and one full context"
    if gpus:
        return  # A GPU's free memory is known only once CUDA has started.
    facts["Memory free"] = f"{_size(share.memory_bytes)} for each worker"
    check_memory(model_dir, settings, ())
    if plan.load.backend == "accelerate":
        return  # Accelerate offloads the weights that do not fit.
    if needs.weight_bytes > share.memory_bytes:
        raise ConfigError(
            "The weights do not fit in a worker's share of the free memory. See option.quantize and maxWorkers."
        )
    if needs.footprint and needs.max_model_len:
        fitted = paged_capabilities(share, settings, needs.max_model_len, 1, needs.footprint, needs.weight_bytes)
        if (length := fitted.max_model_len) < needs.max_model_len:
            plan.notes.warn(f"The context is {length} tokens, not {needs.max_model_len}: the KV cache holds no more")


def _checked_plan(model_dir: Path | None, model: ResolvedModel, share: Share) -> Plan:
    """Also raises the errors that a worker would find only as it loads."""
    if model.generates:
        from headrace.checkpoints.pretrained_tokenizer import configured_template  # Late, as `check_loadable`.

        with chdir(model_dir or "."):  # As a worker does.
            configured_template(model.settings)
            if model.backend == "native":
                prefix_folder(model.settings, share)
    elif model.task not in (*ENCODER_TASKS, TENSORS, QUESTIONS):
        check_pipeline_task(model.task, model.settings)
    # With option.pythonExecutable, the backend's libraries are in that Python and not in this one.
    return bare_plan(model, share) if other_python(model.settings) else plan_load(model, share)


def _check_syntax(entry: Entry) -> None:
    try:
        if isinstance(entry.target, Path):
            compile(entry.target.read_bytes(), entry.target, "exec")
    except (SyntaxError, ValueError) as error:
        raise ConfigError(f"{entry.target}: {error}") from error


def _workers(model: ModelPlan, pool: PoolPlan) -> str:
    count = str(pool.min_workers) + (f" to {pool.max_workers}" if pool.max_workers > pool.min_workers else "")
    places = [f"GPU {','.join(map(str, device.ids))}" if device.ids else "the CPU" for device in pool.devices]
    ranks = f", as {model.num_ranks} ranks" if model.num_ranks else ""
    return f"{count} on {'each of ' if places[1:] else ''}{'; '.join(places)}{ranks}"


def _size(num_bytes: int) -> str:
    unit, name = next(pair for pair in [(1 << 30, "GiB"), (1 << 20, "MiB"), (0, "KiB")] if num_bytes >= pair[0])
    return f"{num_bytes / (unit or 1 << 10):,.1f} {name}"
