"""Applies each chunk's adapter to its own rows, through hooks on the model's layers."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from headrace.checkpoints.lora_changes import Base, Dense, LowRank, find_changes
from headrace.contracts.adapter import Tuning
from headrace.contracts.errors import ConfigError
from headrace.contracts.runner import Chunk, adapter_spans, logit_spans

_Packed = dict[str, Callable[[Tensor, Tensor], Tensor]]
"""By layer: what gives its adapted outputs, from its inputs and its own outputs."""


class Adapted:
    """A base class that makes a Runner around a `transformers` model Adaptable."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._hooked: set[str] = set()
        self._batch: Sequence[Chunk] = ()

    def pack_adapter(self, tuning: Tuning) -> _Packed:
        base, layer = adapter_base(self._model), self._model.get_submodule
        in_blocks, embedding, head = find_changes(tuning, base)
        packed: _Packed = {name: _LowRank(change) for name, change in in_blocks.items()}
        for name, replacement in ((base.embedding, embedding), (base.head, head)):
            if name and replacement:
                packed[name] = partial(_run_instead, _with_weights(layer(name), replacement))
        for name in packed.keys() - self._hooked:
            layer(name).register_forward_hook(partial(self._adapt, name, name == base.embedding, name == base.head))
            self._hooked.add(name)
        return packed

    @contextmanager
    def _adapting(self, batch: Sequence[Chunk]) -> Iterator[None]:
        """For a forward pass over chunks laid end to end. The adapter of a lone chunk applies to every row."""
        self._batch = batch
        try:
            yield
        finally:
            self._batch = ()

    def _adapt(
        self, name: str, is_embedding: bool, is_head: bool, layer: Any, arguments: tuple[Tensor, ...], output: Tensor
    ) -> None:
        inputs = arguments[0].to(output.device)
        for packed, own in (logit_spans if is_head and self._batch[1:] else adapter_spans)(self._batch):
            if name in packed:
                rows = own if self._batch[1:] else slice(None)
                own_inputs = inputs[..., rows] if is_embedding else inputs[..., rows, :]
                output[..., rows, :] = packed[name](own_inputs, output[..., rows, :])


class _LowRank:
    def __init__(self, change: LowRank) -> None:
        self._tensors = [torch.from_numpy(array) for array in change]

    def __call__(self, inputs: Tensor, outputs: Tensor) -> Tensor:
        a, b, scales, shift = self._tensors = [tensor.to(inputs.device) for tensor in self._tensors]
        return (outputs + inputs.float() @ a.T @ b.T) * scales + shift


def adapter_base(model: Any) -> Base:
    """Experts are left out, since they do not see every row."""
    head, shapes, names = model.get_output_embeddings(), {}, {layer: name for name, layer in model.named_modules()}
    embedding = None if model.config.is_encoder_decoder else model.get_input_embeddings()
    for layer, name in names.items():
        for sizes in (("out_features", "in_features"), ("nf", "nx")):  # The second is GPT-2's Conv1D.
            if hasattr(layer, sizes[1]) and ".experts." not in name:
                shapes[name] = tuple(getattr(layer, size) for size in sizes)
    if embedding:
        shapes[names[embedding]] = tuple(embedding.weight.shape)

    def read(name: str) -> Dense:
        layer = model.get_submodule(name)
        weight, bias = layer.weight.T if hasattr(layer, "nf") else layer.weight, getattr(layer, "bias", None)
        if weight.shape != shapes[name] or weight.is_meta or not weight.is_floating_point() or weight.itemsize == 1:
            raise ConfigError(f"it needs the weights of {name}, which are quantised or offloaded on this backend")
        tensors = weight, torch.zeros(len(weight)) if bias is None else bias
        return Dense(*(tensor.detach().float().cpu().numpy() for tensor in tensors))

    is_tied = bool(embedding and head and embedding.weight is head.weight)
    return Base(shapes, names.get(embedding), names.get(head), is_tied, read)


def _with_weights(layer: Any, replacement: Dense) -> Any:
    """A copy of the layer, which keeps whatever else its class does, such as scaling an embedding."""
    twin = copy.copy(layer)
    weight, bias = (torch.from_numpy(array).to(layer.weight) for array in replacement)
    twin._parameters = {"weight": weight, "bias": bias}
    return twin


def _run_instead(twin: Any, inputs: Tensor, outputs: Tensor) -> Tensor:
    replaced: Tensor = type(twin).forward(twin, inputs)  # Calling the module would run its hooks again.
    return replaced
