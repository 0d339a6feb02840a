"""Turns a text's hidden states into its vector: sentence-transformers' pooling, dense and normalising modules."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.checkpoints.sentence_transformers import TOKEN_STATES, VECTOR, Module, Recipe
from headrace.dialects.openai.embeddings import unit_length

Floats = NDArray[np.float32]
_Layer = Callable[[Floats], Floats]

# A pooling takes hidden states [tokens, size], and each token's position in the text, from 1.
_POOLINGS: dict[str, Callable[[Floats, Floats], Any]] = {
    "cls": lambda states, _: states[0],
    "max": lambda states, _: states.max(0),
    "mean": lambda states, _: states.mean(0),
    "mean_sqrt_len_tokens": lambda states, _: states.sum(0) / len(states) ** 0.5,
    "weightedmean": lambda states, positions: (positions[:, None] * states).sum(0) / positions.sum(),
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
        named = [name for module in modules if module.kind == "Pooling" for name in module.config["pooling_mode"]]
        self.wants_all_states = ([pooling] if pooling else named) != ["lasttoken"]

    def __call__(self, states: Floats, num_prompt_tokens: int) -> Floats:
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

    def _pool(self, states: Floats, names: list[str], num_skipped: int) -> Floats:
        first, positions = min(num_skipped, len(states) - 1), np.arange(1, len(states) + 1, dtype=np.float32)
        names = [self._pooling] if self._pooling else names
        return np.concatenate([_POOLINGS[name](states[first:], positions[first:]) for name in names])


def _input_and_output(module: Module) -> tuple[str, str]:
    source = module.config.get("module_input_name") or VECTOR
    return source, module.config.get("module_output_name") or source


def _layer(module: Module) -> _Layer | None:
    """None for a pooling module."""
    if module.kind == "Dense":
        from headrace.tasks.dense_module import load_dense  # Most models have none, and so need no PyTorch.

        return load_dense(module)
    return unit_length if module.kind == "Normalize" else None
