"""Turns a text's hidden states into its vector: sentence-transformers' pooling, dense and normalising modules."""

from collections.abc import Callable
from functools import partial

import torch
from safetensors.torch import load_file
from torch import Tensor

from headrace.checkpoints.sentence_transformers import TOKEN_STATES, VECTOR, Module, Recipe

_Layer = Callable[[Tensor], Tensor]

# A pooling takes hidden states [tokens, size], and each token's position in the text, from 1.
_POOLINGS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cls": lambda states, _: states[0],
    "max": lambda states, _: states.amax(0),
    "mean": lambda states, _: states.mean(0),
    "mean_sqrt_len_tokens": lambda states, _: states.sum(0) / len(states) ** 0.5,
    "weightedmean": lambda states, positions: positions @ states / positions.sum(),
    "lasttoken": lambda states, _: states[-1],
}


class EmbeddingHead:
    """Whether the vector has unit length in the end is a setting, so a last Normalize is left out."""

    def __init__(self, recipe: Recipe, pooling: str | None) -> None:
        """`pooling` overrides the recipe's pooling mode."""
        modules = [*recipe.modules]
        if modules and modules[-1].kind == "Normalize" and _input_and_output(modules[-1]) == (VECTOR, VECTOR):
            modules.pop()
        self._modules = [(module, _layer(module)) for module in modules]
        self._pooling = pooling
        self._num_dimensions = recipe.num_dimensions

    def __call__(self, states: Tensor, num_prompt_tokens: int) -> Tensor:
        features = {TOKEN_STATES: states}
        for module, layer in self._modules:
            if layer:
                source, target = _input_and_output(module)
                features[target] = layer(features[source])
            else:
                skipped = 0 if module.config.get("include_prompt", True) else num_prompt_tokens
                features[VECTOR] = self._pool(features[TOKEN_STATES], module.config["pooling_mode"], skipped)
        vector = features[VECTOR] if VECTOR in features else self._pool(features[TOKEN_STATES], ["mean"], 0)
        return vector[: self._num_dimensions]

    def _pool(self, states: Tensor, names: list[str], num_skipped: int) -> Tensor:
        first, positions = min(num_skipped, len(states) - 1), torch.arange(1.0, len(states) + 1)
        names = [self._pooling] if self._pooling else names
        return torch.cat([_POOLINGS[name](states[first:], positions[first:]) for name in names])


def _input_and_output(module: Module) -> tuple[str, str]:
    source = module.config.get("module_input_name") or VECTOR
    return source, module.config.get("module_output_name") or source


def _layer(module: Module) -> _Layer | None:
    """None for a pooling module."""
    if module.kind == "Normalize":
        return partial(torch.nn.functional.normalize, dim=-1)
    return _dense(module) if module.kind == "Dense" else None


def _dense(module: Module) -> _Layer:
    safe, pickled = module.folder / "model.safetensors", module.folder / "pytorch_model.bin"
    stored = load_file(safe) if safe.exists() else torch.load(pickled, "cpu", weights_only=True)
    weights = {name: tensor.float().clone() for name, tensor in stored.items()}
    activation = getattr(torch.nn, module.config["activation_function"].rpartition(".")[2])()
    activation.load_state_dict(
        {name.partition(".")[2]: tensor for name, tensor in weights.items() if name.startswith("activation_function.")}
    )

    def layer(inputs: Tensor) -> Tensor:
        outputs: Tensor = activation(inputs @ weights["linear.weight"].T + weights.get("linear.bias", 0))
        if not module.config.get("use_residual"):
            return outputs
        return outputs + (inputs @ weights["residual.weight"].T if "residual.weight" in weights else inputs)

    return layer
