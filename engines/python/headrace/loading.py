"""Loads a model that generates text, for the worker and for `headrace.LLM`."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from headrace.backends import load_runner
from headrace.contracts.plan import LoadPlan, Share
from headrace.contracts.runner import Runner
from headrace.contracts.settings import Settings
from headrace.engine.engine import Engine
from headrace.engine.speculation.draft_model import DraftModel
from headrace.planning.backend import takes_images
from headrace.planning.draft import DRAFT_KEY, plan_draft
from headrace.planning.planner import ResolvedModel, plan_load
from headrace.planning.prefix_folder import open_prefix_files, prefix_folder
from headrace.storage.identity import check_unchanged, model_identity
from headrace.text.generator import Generator

log = logging.getLogger(__name__)


def load_generator(
    model: ResolvedModel, share: Share, load: Callable[[LoadPlan, Settings], Runner] = load_runner
) -> tuple[Generator, bytes]:
    """Also returns the identity of the model's files. Raises ConfigError if they change during the load."""
    identity = model_identity(model.weights)
    plan = plan_load(model, share)
    settings, vision = model.settings, None
    is_native = plan.load.backend == "native"  # The plan may differ from `model.backend`, on several GPUs.
    folder = prefix_folder(settings, share) if is_native else None
    if takes_images(plan.load.backend, model.weights, settings):
        from headrace.vision.vision import Vision  # Other models need no Pillow.

        vision = Vision(plan.load, settings)
    draft, own_plan = _load_draft(model, plan.load) if model.draft_weights and is_native else (None, plan.load)
    runner = load(own_plan, settings)
    if draft:
        _check_vocabularies(draft.runner, runner, settings)
    files = open_prefix_files(folder, runner, identity, plan.load, settings) if folder else None
    generator = Generator(runner, settings, plan.sampling_defaults or {}, vision, partial(Engine, runner, draft, files))
    check_unchanged(model.weights, identity)
    return generator, identity


def _load_draft(model: ResolvedModel, large: LoadPlan) -> tuple[DraftModel, LoadPlan]:
    """It loads first, since a GPU's cache takes all that is left. Also returns the large model's plan for the rest."""
    assert model.draft_weights
    draft = plan_draft(model.draft_weights, large, model.settings, model.notes)
    log.info("Loading the draft model %s", model.draft_weights)
    granted = large.share.granted_bytes and max(1, large.share.granted_bytes - draft.num_bytes)
    share = replace(large.share, memory_bytes=large.share.memory_bytes - draft.num_bytes, granted_bytes=granted)
    runner = load_runner(draft.load, draft.settings)
    log.info("The draft model has loaded; now the model itself")
    return DraftModel(runner, draft.cost), replace(large, share=share)


def _check_vocabularies(draft: Runner, large: Runner, settings: Settings) -> None:
    """One may have a few more special tokens."""
    ids = range(0, min(draft.tokenizer.num_ids, large.tokenizer.num_ids), 7)
    if sum(draft.tokenizer.token_bytes(n, None) != large.tokenizer.token_bytes(n, None) for n in ids) > len(ids) / 20:
        raise settings.error(DRAFT_KEY, "its vocabulary is not this model's")
