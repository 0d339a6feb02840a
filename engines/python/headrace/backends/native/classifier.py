"""Runs a classifier's head, which takes one row for each text, in NumPy."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.backends.native.weights import WeightReader
from headrace.kernels.quantized import as_floats
from headrace.layers.encoder import Classifier, Encoder
from headrace.layers.mlp import Activation
from headrace.layers.norm import LayerNorm
from headrace.layers.weights import Linear, Role

Step = Callable[[NDArray[np.float32]], Any]
_erf = np.vectorize(math.erf, otypes=[np.float32])


def classifier_of(encoder: Encoder, reader: WeightReader, scored_ids: tuple[int, ...]) -> Classifier:
    """With `scored_ids`, those rows of the LM head."""
    if not scored_ids:
        return encoder.classifier
    head = encoder.model.embedding if reader.is_tied(encoder.model.lm_head) else encoder.model.lm_head
    part = replace(head.parts[0], rows=tuple(range(token_id, token_id + 1) for token_id in scored_ids))
    return Classifier("last", (replace(head, parts=(part,), role=Role.LM_HEAD),))


def load_classifier(classifier: Classifier, reader: WeightReader) -> Step:
    """From the states that its pooling needs to a row of logits."""
    steps = [_load_step(step, reader) for step in classifier.steps]

    def classify(states: NDArray[np.float32]) -> Any:
        row = states.mean(0)
        for step in steps:
            row = step(row)
        return row[None]

    return classify


def _load_step(step: Linear | Activation | LayerNorm | str, reader: WeightReader) -> Step:
    if isinstance(step, Linear):
        ((stored, bias),) = reader.projections(step)
        weight = np.array(as_floats(stored), np.float32)
        return lambda row: np.einsum("oi,i->o", weight, row) + bias  # Not BLAS, whose threads would spin beside ours.
    if isinstance(step, LayerNorm):
        scale, *shift = (reader.vectors(vector)[0] for vector in step.weights)
        return lambda row: (row - row.mean()) / np.sqrt(row.var() + step.epsilon) * scale + sum(shift)
    if not isinstance(step, Activation):
        return np.tanh
    if step.is_exact_gelu:
        return lambda row: row * (1 + _erf(row / math.sqrt(2))) / 2
    return lambda row: row * (1 + np.tanh(row * (step.slope + step.cube * row * row) / 2)) / 2
