"""Loads a model into the native backend. The paths for a CPU and for a GPU import nothing of each other."""

from importlib import import_module
from pathlib import Path

from headrace.backends.checkpoint import Checkpoint, text_name
from headrace.backends.configuration import load_config
from headrace.backends.pretrained_tokenizer import load_tokenizer
from headrace.contracts.plan import LoadPlan
from headrace.contracts.runner import Runner
from headrace.contracts.settings import Settings
from headrace.kernels.gpu import uses_triton


def load(plan: LoadPlan, settings: Settings) -> Runner:
    config = load_config(plan.weights, settings.with_value("option.trust_remote_code", "false"))
    tokenizer = load_tokenizer(plan.weights, config, settings)
    path = import_module(f"{__package__}.{'gpu' if uses_triton(plan.share.device) else 'cpu'}_loader")
    runner: Runner = path.build(config, Checkpoint(Path(plan.weights), rename=text_name), tokenizer, plan, settings)
    return runner
