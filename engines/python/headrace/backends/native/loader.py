"""Loads a model into the native backend. The paths for a CPU and for a GPU import nothing of each other."""

from pathlib import Path

from headrace.checkpoints.config import load_config
from headrace.checkpoints.pretrained_tokenizer import load_tokenizer
from headrace.checkpoints.stored_weights import open_weights
from headrace.contracts.plan import LoadPlan
from headrace.contracts.runner import Runner
from headrace.contracts.settings import Settings
from headrace.kernels.gpu import uses_triton


def load(plan: LoadPlan, settings: Settings) -> Runner:
    config = load_config(plan.weights, settings.with_value("option.trust_remote_code", "false"))
    tokenizer = load_tokenizer(plan.weights, config, settings)
    stored = open_weights(Path(plan.weights), config)
    if uses_triton(plan.share.device):
        from headrace.backends.native.gpu.loader import load_on_gpu

        return load_on_gpu(config, stored, tokenizer, plan, settings)
    from headrace.backends.native.cpu.loader import load_on_cpu

    return load_on_cpu(config, stored, tokenizer, plan, settings)
