"""Shows a model to adapters as a base, and fuses their changes as the layers fuse their projections."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from headrace.backends.native.weights import WeightReader
from headrace.checkpoints.lora_changes import Base, Changes, Dense, Floats, LowRank, find_changes
from headrace.checkpoints.safetensors import canonical_name
from headrace.contracts.adapter import Tuning
from headrace.contracts.errors import ConfigError
from headrace.kernels.quantized import as_floats
from headrace.layers.model import Model
from headrace.layers.weights import Linear
from headrace.storage.stamps import model_files, stamp

_VISION = re.compile(r"\b(vision_tower|multi_modal_projector|visual)\b")


class Fused(NamedTuple):
    """This tensor-parallel rank's slices. Each list has an entry for each of the matmul's projections."""

    a: Floats  # The projections' As, stacked.
    bs: list[Floats]  # Each is zero except against its own projection's A.
    scales: list[Floats]
    shifts: list[Floats]

    @property
    def is_plain(self) -> bool:
        return all((scales == 1).all() for scales in self.scales) and not any(shift.any() for shift in self.shifts)


def adapter_base(model: Model, reader: WeightReader, files: Path) -> Base:
    linears = {
        part.name: (linear, part)
        for linear in (*model.lora_targets, model.embedding, model.lm_head)
        for part in linear.parts
    }
    stamps = {file: stamp(file) for file in model_files(files)}

    def read(name: str) -> Dense:
        if not all(file.exists() and stamp(file) == old for file, old in stamps.items()):
            raise ConfigError("it needs the model's weights, whose files changed after it loaded: reload the model")
        weight, bias = reader.whole(*linears[name])
        return Dense(as_floats(weight), bias)

    shapes = {name: (part.num_stored_rows, linear.num_inputs) for name, (linear, part) in linears.items()}
    embedding, head = (linear.parts[0].name for linear in (model.embedding, model.lm_head))
    return Base(shapes, embedding, head, model.ties_embeddings, read)


def changes_to(base: Base, tuning: Tuning) -> Changes:
    """A vision tower's tensors are left out, since no text passes through it."""
    of_text = {canonical_name(f"{name}.")[:-1]: each for name, each in tuning.items() if not _VISION.search(name)}
    return find_changes(of_text or tuning, base)


def fuse(model: Model, changes: dict[str, LowRank]) -> dict[Linear, Fused]:
    adapted = (linear for linear in model.lora_targets if any(part.name in changes for part in linear.parts))
    return {linear: _fuse(linear, changes) for linear in adapted}


def _fuse(linear: Linear, changes: dict[str, LowRank]) -> Fused:
    adapted = {part.name: changes[part.name] for part in linear.parts if part.name in changes}
    fused = Fused(np.concatenate([change.a for change in adapted.values()])[:, linear.column_index], [], [], [])
    for part in linear.parts:
        own, zeros = adapted.get(part.name), np.zeros(part.num_rows, np.float32)
        bs = (each.b[part.index] if each is own else np.outer(zeros, each.b[0]) for each in adapted.values())
        fused.bs.append(np.hstack([*bs]))
        fused.scales.append(own.scales[part.index] if own else zeros + 1)
        fused.shifts.append(own.shift[part.index] if own and linear.adds_bias else zeros)
    return fused
