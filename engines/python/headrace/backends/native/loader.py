"""Loads a model into the native backend. The paths for a CPU and for a GPU import nothing of each other."""

from pathlib import Path

from headrace.backends.sizing import context_length
from headrace.checkpoints.config import load_config
from headrace.checkpoints.pretrained_tokenizer import load_tokenizer
from headrace.checkpoints.stored_weights import StoredWeights, open_weights
from headrace.contracts.plan import LoadPlan
from headrace.contracts.runner import Runner
from headrace.contracts.settings import Settings
from headrace.contracts.tokenizer import Tokenizer
from headrace.kernels.gpu import uses_triton
from headrace.layers.model import Model
from headrace.models import build_model


def load(plan: LoadPlan, settings: Settings) -> Runner:
    config = load_config(plan.weights, settings.with_value("option.trust_remote_code", "false"))
    tokenizer = load_tokenizer(plan.weights, config, settings)
    stored, length = open_weights(Path(plan.weights), config), context_length(config.get_text_config(), settings)
    return load_on_device(build_model(config), length, stored, tokenizer, plan, settings)


def load_on_device(
    model: Model, max_model_len: int, stored: StoredWeights, tokenizer: Tokenizer, plan: LoadPlan, settings: Settings
) -> Runner:
    if uses_triton(plan.share.device):
        from headrace.backends.native.gpu.loader import load_on_gpu

        return load_on_gpu(model, max_model_len, stored, tokenizer, plan, settings)
    from headrace.backends.native.cpu.loader import load_on_cpu

    return load_on_cpu(model, max_model_len, stored, tokenizer, plan, settings)
