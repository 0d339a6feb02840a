"""What an encoder has around its blocks: learnt positions before them, and perhaps a classifier after them."""

from dataclasses import dataclass
from typing import Literal

from headrace.layers.mlp import Activation
from headrace.layers.model import Model
from headrace.layers.norm import LayerNorm
from headrace.layers.weights import Linear, Part, Vector


@dataclass(frozen=True, slots=True)
class Classifier:
    """Pools the hidden states into one row, and takes that through each step."""

    pooling: Literal["first", "mean", "last"]
    steps: tuple[Linear | Activation | LayerNorm | Literal["tanh"], ...]


@dataclass(frozen=True, slots=True)
class Encoder:
    """A model that gives hidden states. A decoder without its LM head is one too."""

    model: Model
    classifier: Classifier  # Its weights are read only for classification.
    position_table: Vector | None = None  # This and the type table are the model's addition to its embedding.
    type_table: Vector | None = None
    padding_id: int | None = None  # RoBERTa's positions start after this number, which is that of its padding tokens.


def dense(name: str, num_outputs: int, num_inputs: int) -> Linear:
    return Linear((Part.whole(name, num_outputs),), num_inputs)


def table(name: str, num_rows: int, size: int) -> Vector:
    return Vector((Part.whole(f"{name}.weight", num_rows),), row_shape=(size,))
