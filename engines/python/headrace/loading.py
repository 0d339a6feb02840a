"""Loads a model that generates text, for the worker and for `headrace.LLM`."""

from collections.abc import Callable

from headrace.backends import load_runner
from headrace.contracts.plan import LoadPlan, Share
from headrace.contracts.runner import Runner
from headrace.contracts.settings import Settings
from headrace.planning.backend import takes_images
from headrace.planning.planner import ResolvedModel, plan_load
from headrace.storage.identity import check_unchanged, model_identity
from headrace.text.generator import Generator


def load_generator(
    model: ResolvedModel, share: Share, load: Callable[[LoadPlan, Settings], Runner] = load_runner
) -> tuple[Generator, bytes]:
    """Also returns the identity of the model's files. Raises ConfigError if they change during the load."""
    identity = model_identity(model.weights)
    plan = plan_load(model, share)
    settings, vision = model.settings, None
    if takes_images(plan.load.backend, model.weights, settings):
        from headrace.vision.vision import Vision  # Other models need no Pillow.

        vision = Vision(plan.load, settings)
    generator = Generator(load(plan.load, settings), settings, plan.sampling_defaults or {}, vision)
    check_unchanged(model.weights, identity)
    return generator, identity
