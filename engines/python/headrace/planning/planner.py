"""Plans a model's load, for the worker, `headrace.LLM` and `headrace check` alike.

`resolve_model` comes first, because the devices and the tensor parallelism depend on the task and the backend.
`plan_load` follows once a worker has its share of the machine, and runs in that worker's Python.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from headrace.backends.catalog import BACKENDS
from headrace.contracts.plan import LoadPlan, Share
from headrace.contracts.settings import Settings
from headrace.contracts.tasks import ENCODER_TASKS, TENSORS
from headrace.planning.backend import fit_backend, name_backend
from headrace.planning.draft import DRAFT_KEY, find_draft
from headrace.planning.encoder import fit_encoder, name_encoder_backend
from headrace.planning.notes import Notes
from headrace.planning.sampling_defaults import read_sampling_defaults
from headrace.planning.task import choose_task, generates
from headrace.sources.weights import find_weights


@dataclass(frozen=True, slots=True)
class ResolvedModel:
    """What the files and the settings decide, on any device."""

    weights: Path  # A folder, or a GGUF file.
    task: str
    backend: str
    settings: Settings  # With `option.task` set, which tokenizers and dialects read.
    notes: Notes
    draft_weights: Path | None = None

    @property
    def generates(self) -> bool:
        return generates(self.task)

    def pinned_settings(self) -> Settings:
        """The form that crosses to the workers in a frame. Resolving these settings can only confirm this model."""
        settings = self.settings.with_value("option.model_id", str(self.weights))
        settings = settings.with_value(DRAFT_KEY, str(self.draft_weights)) if self.draft_weights else settings
        return settings.with_value("option.engine", self.backend) if self.generates else settings


@dataclass(frozen=True, slots=True)
class Plan:
    task: str
    load: LoadPlan  # Weights, backend and quantisation.
    sampling_defaults: dict[str, Any] | None  # None if the model does not generate.
    notes: Notes


def resolve_model(model_dir: Path | None, settings: Settings, notes: Notes) -> ResolvedModel:
    """Downloads the weights if they are on the Hub."""
    settings.check()
    weights = find_weights(model_dir, settings)
    task = choose_task(weights, settings)
    if generates(task):
        backend = name_backend(weights, settings, notes)
    elif task in ENCODER_TASKS:
        backend = name_encoder_backend(task, weights, settings, notes)
    else:
        backend = "onnxruntime" if task == TENSORS else "transformers"
    draft = find_draft(model_dir, settings) if generates(task) and backend == "native" else None
    return ResolvedModel(weights, task, backend, settings.with_value("option.task", task), notes, draft)


def check_installed(model: ResolvedModel) -> None:
    if not (backend := BACKENDS[model.backend]).is_installed:
        raise model.settings.error("option.engine", f"the {model.backend} backend needs a library: {backend.install}")


def plan_load(model: ResolvedModel, share: Share) -> Plan:
    check_installed(model)
    if model.task in ENCODER_TASKS:
        load = fit_encoder(model.backend, model.task, model.weights, model.settings, share, model.notes)
        return Plan(model.task, load, None, model.notes)
    if not model.generates:
        return bare_plan(model, share)
    load = fit_backend(model.backend, model.weights, model.settings, share, model.notes)
    return Plan(model.task, load, read_sampling_defaults(model.weights, model.settings), model.notes)


def bare_plan(model: ResolvedModel, share: Share) -> Plan:
    """Has no quantisation or sampling defaults, so it needs none of the backend's libraries."""
    return Plan(model.task, LoadPlan(str(model.weights), model.backend, None, share), None, model.notes)
