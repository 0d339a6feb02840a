"""Finds, without loading the weights, the faults that would stop a generating model's load."""

from pathlib import Path
from typing import Any

from headrace.backends.native.weights import WeightReader
from headrace.checkpoints.config import load_config
from headrace.checkpoints.files import read_config
from headrace.checkpoints.pretrained_tokenizer import load_tokenizer
from headrace.checkpoints.stored_weights import StoredWeights, open_weights
from headrace.contracts.errors import ConfigError
from headrace.contracts.plan import LoadPlan
from headrace.contracts.settings import Settings
from headrace.layers.weights import Linear, Table
from headrace.models import build_model
from headrace.planning.estimate import ON_TRANSFORMERS


def check_loadable(plan: LoadPlan, settings: Settings, has_contents: bool) -> None:
    """Without `has_contents`, only the config files can be read. A model's own code is never run."""
    stored = read_config(Path(plan.weights))
    has_code = settings["option.trust_remote_code"] and "auto_map" in stored
    if has_code or plan.backend not in ("native", *ON_TRANSFORMERS):
        return
    config = load_config(plan.weights, settings)
    if plan.backend in ON_TRANSFORMERS:
        from headrace.backends.transformers.model_class import check_quantization, generating_class

        generating_class(config)
        check_quantization(config, plan.share.device)
    if not has_contents:
        return
    if plan.backend == "native":
        _check_tensors(config, open_weights(Path(plan.weights), config))
    try:
        load_tokenizer(plan.weights, config, settings.with_value("option.trust_remote_code", "false"))
    except (ValueError, OSError) as error:
        raise ConfigError(str(error).splitlines()[0]) from error


def _check_tensors(config: Any, stored: StoredWeights) -> None:
    """The names and shapes in the files' headers. Of experts it takes the last.

    A quantised matrix takes time to unpack, so only the first of each shape is.
    """
    model = build_model(config)
    reader = WeightReader(stored, model)
    unpacked = set()
    for weight in model.weights:
        if isinstance(weight, Table):
            reader.table(weight)
        elif not isinstance(weight, Linear):
            reader.vectors(weight)
        elif not weight.tied_to:
            shape = weight.num_inputs, *(part.num_stored_rows for part in weight.parts)
            if not (stored.is_quantized(weight.parts[0].name) and shape in unpacked):
                reader.projections(weight, max(0, weight.num_experts - 1))
            unpacked.add(shape)
