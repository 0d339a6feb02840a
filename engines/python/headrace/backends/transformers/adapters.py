"""Applies each chunk's adapter to its own rows, through hooks on the model's linear layers."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from headrace.checkpoints.lora import check_shapes
from headrace.contracts.adapter import Factors
from headrace.contracts.runner import Chunk, adapter_spans

_Packed = dict[str, tuple[Tensor, Tensor]]


class Adapted:
    """A base class that makes a Runner around a `transformers` model Adaptable."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._hooked: set[str] = set()
        self._spans: list[tuple[_Packed, slice]] = []

    def pack_adapter(self, factors: Factors) -> _Packed:
        check_shapes(factors, linear_shapes(self._model))
        for name in factors.keys() - self._hooked:
            self._model.get_submodule(name).register_forward_hook(partial(self._add, name))
            self._hooked.add(name)
        return {name: (torch.from_numpy(a).T, torch.from_numpy(b).T) for name, (a, b) in factors.items()}

    @contextmanager
    def _adapting(self, batch: Sequence[Chunk]) -> Iterator[None]:
        """For a forward pass over chunks laid end to end. The adapter of a lone chunk applies to every row."""
        self._spans = [(packed, rows if batch[1:] else slice(None)) for packed, rows in adapter_spans(batch)]
        try:
            yield
        finally:
            self._spans.clear()

    def _add(self, name: str, layer: Any, arguments: tuple[Tensor, ...], output: Tensor) -> None:
        inputs = arguments[0].to(output.device)
        for packed, rows in self._spans:
            if name in packed:
                a, b = packed[name] = packed[name][0].to(inputs.device), packed[name][1].to(inputs.device)
                output[..., rows, :] += inputs[..., rows, :].float() @ a @ b


def linear_shapes(model: Any) -> dict[str, tuple[int, ...]]:
    """The (outputs, inputs) of each linear layer that sees every row, which excludes the LM head and the experts."""
    head, shapes = model.get_output_embeddings(), {}
    for name, layer in model.named_modules():
        for sizes in (("out_features", "in_features"), ("nf", "nx")):  # The second is GPT-2's Conv1D.
            if hasattr(layer, sizes[1]) and layer is not head and ".experts." not in name:
                shapes[name] = tuple(getattr(layer, size) for size in sizes)
    return shapes
