"""Works out what an adapter's tensors do to a base model, in the two forms that a runner applies."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.contracts.adapter import Tuning
from headrace.contracts.errors import ConfigError

Floats = NDArray[np.float32]

_REPLACING = ("weight", "shared_weight", "rows")


class Dense(NamedTuple):
    weight: Floats  # [outputs, inputs]. An embedding's is [tokens, hidden].
    bias: Floats  # Zeros if the layer has none.


class LowRank(NamedTuple):
    """A layer's outputs become (outputs + b @ a @ inputs) * scales + shift."""

    a: Floats
    b: Floats
    scales: Floats
    shift: Floats


@dataclass(frozen=True, slots=True)
class Base:
    """The model to adapt."""

    shapes: Mapping[str, tuple[int, ...]]  # The outputs and inputs of each layer that can be adapted.
    embedding: str | None  # These two are among the shapes.
    head: str | None
    is_tied: bool
    read: Callable[[str], Dense]  # May be slow. Plain LoRA in the blocks never calls it.


class Changes(NamedTuple):
    in_blocks: dict[str, LowRank]
    embedding: Dense | None  # Each replaces the base model's.
    head: Dense | None


def find_changes(tuning: Tuning, base: Base) -> Changes:
    for name, tensors in tuning.items():
        _check(name, tensors, base)
    in_blocks = {
        name: _low_rank(name, tensors, base)
        for name, tensors in tuning.items()
        if name not in (base.embedding, base.head)
    }
    embedding, head = (tuning.get(name or "", {}) for name in (base.embedding, base.head))
    if base.is_tied:
        shared = {
            role: each[role]
            for each in (head, embedding)
            for role in ("shared_weight", "rows", "row_ids")
            if role in each
        }
        embedding, head = {**shared, **embedding}, {**shared, **head}
    return Changes(in_blocks, _replaced(base.embedding, embedding, base), _replaced(base.head, head, base))


def _check(name: str, tensors: Mapping[str, Any], base: Base) -> None:
    if name not in base.shapes:
        raise ConfigError(
            f"it changes {name}, which this model lacks or cannot adapt: "
            "only linear layers outside experts, the embedding and the LM head can be"
        )
    if name not in (base.embedding, base.head) and tensors.keys() & _REPLACING:
        raise ConfigError(f"it replaces {name} whole, which only the embedding and the LM head can be")
    rows, columns = base.shapes[name]
    outputs, inputs = (columns, rows) if name == base.embedding else (rows, columns)  # An embedding's input is a token.
    rank = len(tensors.get("a", ()))
    expected = {"a": (rank, inputs), "b": (outputs, rank), "weight": (rows, columns), "shared_weight": (rows, columns)}
    expected |= {"rows": (len(tensors.get("row_ids", ())), columns)}
    for role, tensor in tensors.items():
        if role == "row_ids":
            if not all(0 <= number < rows for number in tensor):
                raise ConfigError(f"it trains tokens that are not among the model's {rows}")
        elif tensor.shape != (shape := expected.get(role, (outputs,))):
            has_more_tokens = role in _REPLACING and tensor.shape[1:] == (columns,)
            cause = "a resized vocabulary, so merge it" if has_more_tokens else "another model"
            raise ConfigError(f"it was made for {cause}: a tensor of {name} is {tensor.shape}, not {shape}")


def _low_rank(name: str, tensors: Mapping[str, Any], base: Base) -> LowRank:
    outputs, inputs = base.shapes[name]
    a, b = tensors.get("a", np.zeros((1, inputs), np.float32)), tensors.get("b", np.zeros((outputs, 1), np.float32))
    scales, shift = np.ones(outputs, np.float32), tensors.get("extra_bias", np.zeros(outputs, np.float32))
    if tensors.keys() & {"magnitude", "bias"}:
        weight, bias = base.read(name)
        scales = _dora_scales(tensors["magnitude"], weight + b @ a) if "magnitude" in tensors else scales
        shift = shift + tensors.get("bias", bias) - scales * bias  # The scales are not meant for the bias.
    return LowRank(a, b, scales, shift)


def _replaced(name: str | None, tensors: Mapping[str, Any], base: Base) -> Dense | None:
    """None if nothing changes, as when PEFT has saved a copy of the base model's own matrix."""
    if not (name and tensors):
        return None
    original = base.read(name)
    weight = np.array(tensors.get("weight", tensors.get("shared_weight", original.weight)))
    if "rows" in tensors:
        weight[tensors["row_ids"].astype(np.int64)] = tensors["rows"]
    as_linear = weight.T if name == base.embedding else weight  # A view.
    if "a" in tensors:
        as_linear += tensors["b"] @ tensors["a"]
    if "magnitude" in tensors:
        as_linear *= _dora_scales(tensors["magnitude"], as_linear)[:, None]
    changed = Dense(weight, tensors.get("bias", original.bias) + tensors.get("extra_bias", 0))
    return None if all(map(np.array_equal, changed, original)) else changed


def _dora_scales(magnitude: Floats, weight: Floats) -> Floats:
    lengths = np.linalg.norm(weight, axis=1)
    return np.asarray(magnitude / np.where(lengths, lengths, 1), np.float32)  # A row of zeros stays so.
