"""Stands in for AWS's library: its signatures and its rules on shapes, around a real model on the CPU."""

import json
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from transformers_neuronx.config import NeuronConfig

__all__ = ["NeuronAutoModelForCausalLM", "NeuronConfig"]
__version__ = "0.13"


class NeuronAutoModelForCausalLM:
    @classmethod
    def from_pretrained(cls, path, *, batch_size, tp_degree, amp, n_positions, neuron_config):
        assert neuron_config.continuous_batching.batch_size_for_shared_caches == batch_size
        dtype = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}[amp]
        shapes = {"batch_size": batch_size, "tp_degree": tp_degree, "amp": amp, "n_positions": n_positions}
        return _Model(AutoModelForCausalLM.from_pretrained(path, dtype=dtype), shapes)


class _Model:
    """In place of keys and values, each slot keeps the token that was last written at each position."""

    def __init__(self, model, shapes):
        self._model, self._shapes, self._is_compiled, self._slots = model, shapes, False, None

    def load(self, directory):
        assert self._slots is None, "load comes before to_neuron"
        assert json.loads(Path(directory, "graphs").read_text()) == self._shapes, "compiled for other shapes"
        self._is_compiled = True

    def to_neuron(self):
        if not self._is_compiled:
            print("neuronx-cc", self._shapes)
        self._is_compiled = True
        self._slots = torch.zeros(self._shapes["batch_size"], self._shapes["n_positions"], dtype=torch.long)

    def save(self, directory):
        assert self._is_compiled
        Path(directory, "graphs").write_text(json.dumps(self._shapes))

    def __call__(self, input_ids, cache_ids, start_ids):
        assert input_ids.shape == cache_ids.shape == (len(set(start_ids.tolist())), input_ids.shape[1])
        if input_ids.shape[1] == 1:
            self._slots[[each for each in range(len(self._slots)) if each not in start_ids], 0] = 0
        else:
            assert (cache_ids == torch.arange(input_ids.shape[1])).all(), "a prompt is read whole"
        self._slots[start_ids[:, None], cache_ids] = input_ids
        rows = (self._slots[slot, : positions[-1] + 1] for slot, positions in zip(start_ids, cache_ids, strict=True))
        return torch.stack([self._model(row[None]).logits[0, -1] for row in rows])
