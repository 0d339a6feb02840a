"""Goes through the server's own decisions about a model, short of fetching or loading its weights."""

import logging
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import chdir, contextmanager
from dataclasses import dataclass, field, replace
from logging.handlers import BufferingHandler
from pathlib import Path

from headrace.backends.catalog import other_python
from headrace.backends.sizing import paged_capabilities
from headrace.checkpoints.files import find_onnx, wants_onnx
from headrace.checkpoints.pretrained_tokenizer import configured_template
from headrace.checkpoints.sentence_transformers import read_recipe
from headrace.contracts.errors import ConfigError
from headrace.contracts.plan import LoadPlan, ModelPlan, PoolPlan, Share
from headrace.contracts.settings import Setting, Settings
from headrace.planning.backend import choose_backend
from headrace.planning.estimate import estimate
from headrace.planning.machine import share_out
from headrace.planning.memory import check_memory
from headrace.planning.prepare import plan_model
from headrace.planning.sampling_defaults import read_sampling_defaults
from headrace.planning.task import EMBEDDING, QUESTIONS, RANKING, TENSORS, check_pipeline_task, generates
from headrace.sources.entry_point import Entry, find_entry, with_entry_fetched
from headrace.sources.hub import outline
from headrace.sources.model_dir import open_model

_ELSEWHERE = ("option.worker_address", "option.ray_address")
_AMONG_THE_FACTS = ("Backend ", "The KV cache ")
_MAX_RECORDS = 10_000


@dataclass(slots=True)
class Findings:
    """As far as it got."""

    settings: Settings = field(default_factory=Settings)
    facts: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)


def examine(source: str, defaults: Sequence[Setting], overrides: Sequence[Setting]) -> Findings:
    findings = Findings()
    with _noting(findings), tempfile.TemporaryDirectory() as scratch:
        model_dir, settings = open_model(source, defaults, overrides)
        findings.settings = settings
        for key in (each for each in _ELSEWHERE if settings[each]):
            findings.notes.append(f"With {key} it runs elsewhere. This report is for running it here.")
            settings = settings.with_value(key, "")
        settings = with_entry_fetched(settings)
        entry = find_entry(model_dir, settings)
        if entry:
            _check_syntax(entry)
        if entry and entry.handles:
            findings.facts["Backend"] = f"the handler in {entry.target}, which loads what it likes"
            findings.facts["Workers"] = _workers(*plan_model(model_dir, settings, 1, installs=False))
        elif errors := [*map(str, settings.errors())]:
            findings.errors += errors
            findings.warnings += settings.warnings()
        else:
            _examine_built_in(findings, model_dir, _outlined(model_dir, settings, Path(scratch)))
    return findings


def _outlined(model_dir: Path | None, settings: Settings, scratch: Path) -> Settings:
    model_id = (settings["option.model_id"] or "").removeprefix("hf:")
    if ((model_dir or Path.cwd()) / Path(model_id).expanduser()).exists():
        return settings
    return settings.with_value("option.model_id", str(outline(model_id, settings, scratch)))


def _examine_built_in(findings: Findings, model_dir: Path | None, given: Settings) -> None:
    model, pool = plan_model(model_dir, given, 1, installs=False)
    settings, facts, gpus = Settings(model.settings, are_tidy=True), findings.facts, pool.devices[0].ids
    does_generate = generates(settings["option.task"])
    share = replace(share_out(settings, pool.max_workers), device="cuda:0" if gpus else "cpu")
    plan = _plan_generation(model_dir, settings, share) if does_generate else _plan_task(settings, share)
    facts["Backend"] = ", ".join(filter(None, [plan.backend, plan.quantize]))
    facts |= {"Task": settings["option.task"], "Workers": _workers(model, pool)}
    if does_generate and not other_python(settings):
        defaults = read_sampling_defaults(Path(plan.weights), settings)
        listed = ", ".join(f"{name}={'off' if value is None else value}" for name, value in defaults.items())
        facts["Sampling defaults"] = listed or "none of its own"
    needs = estimate(plan, settings, does_generate)
    facts["Weights"] = f"about {_size(needs.weight_bytes)}"
    if needs.footprint and needs.max_model_len:
        context = needs.footprint.sequence_bytes(needs.max_model_len)
        token_bytes = needs.footprint.full_token_bytes or needs.footprint.window_token_bytes
        facts["KV cache"] = f"{_size(token_bytes)} a token, {_size(context)} for a context of {needs.max_model_len:,}"
        if needs.footprint.state_bytes:
            facts["Recurrent state"] = f"{_size(needs.footprint.state_bytes)} for each sequence or snapshot"
        facts["Memory needed"] = f"about {_size(needs.weight_bytes + context)} for the weights and one full context"
    if gpus:
        return  # What a GPU has free shows only once CUDA has started.
    facts["Memory free"] = f"{_size(share.memory_bytes)} for each worker"
    check_memory(model_dir, settings, ())
    if plan.backend == "accelerate":
        return  # It offloads what does not fit.
    if needs.weight_bytes > share.memory_bytes:
        raise ConfigError(
            "The weights do not fit in a worker's share of the free memory. See option.quantize and maxWorkers."
        )
    if needs.footprint and needs.max_model_len:
        paged_capabilities(share, settings, needs.max_model_len, 1, needs.footprint, needs.weight_bytes)


def _plan_generation(model_dir: Path | None, settings: Settings, share: Share) -> LoadPlan:
    with chdir(model_dir or "."):  # As a worker does.
        configured_template(settings)
    if other_python(settings):  # Its libraries are not in this one.
        return LoadPlan(settings["option.model_id"], settings["option.engine"], None, share)
    return choose_backend(Path(settings["option.model_id"]), settings, share)


def _plan_task(settings: Settings, share: Share) -> LoadPlan:
    weights, task = settings["option.model_id"], settings["option.task"]
    if task not in (EMBEDDING, RANKING, TENSORS, QUESTIONS):
        check_pipeline_task(task, settings)
    if task == EMBEDDING:
        read_recipe(Path(weights))
    is_onnx = wants_onnx(Path(weights), settings) and find_onnx(Path(weights), settings)
    return LoadPlan(weights, "onnxruntime" if is_onnx else "transformers", None, share)


def _check_syntax(entry: Entry) -> None:
    try:
        if isinstance(entry.target, Path):
            compile(entry.target.read_bytes(), entry.target, "exec")
    except (SyntaxError, ValueError) as error:
        raise ConfigError(f"{entry.target}: {error}") from error


def _workers(model: ModelPlan, pool: PoolPlan) -> str:
    count = str(pool.min_workers) + (f" to {pool.max_workers}" if pool.max_workers > pool.min_workers else "")
    places = [f"GPU {','.join(map(str, each.ids))}" if each.ids else "the CPU" for each in pool.devices]
    ranks = f", as {model.num_ranks} ranks" if model.num_ranks else ""
    return f"{count} on {'each of ' if places[1:] else ''}{'; '.join(places)}{ranks}"


def _size(num_bytes: int) -> str:
    unit, name = next(each for each in [(1 << 30, "GiB"), (1 << 20, "MiB"), (0, "KiB")] if num_bytes >= each[0])
    return f"{num_bytes / (unit or 1 << 10):,.1f} {name}"


@contextmanager
def _noting(findings: Findings) -> Iterator[None]:
    """What a worker would log, or fail with, goes into the findings."""
    logger, handler = logging.getLogger("headrace"), BufferingHandler(_MAX_RECORDS)
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    except ConfigError as error:
        findings.errors.append(str(error))
    finally:
        logger.removeHandler(handler)
    for record in handler.buffer:
        if record.levelno >= logging.WARNING:
            findings.warnings.append(record.getMessage())
        elif not record.getMessage().startswith(_AMONG_THE_FACTS):
            findings.notes.append(record.getMessage())
