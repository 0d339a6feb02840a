"""Puts a batch's GivenRows into a `transformers` model's forward pass, which then needs no image of its own."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from headrace.contracts.runner import Chunk, given_rows


@contextmanager
def giving(model: Any, batch: Sequence[Chunk]) -> Iterator[None]:
    with ExitStack() as hooks:
        if any(chunk.given for chunk in batch):
            embedding = model.get_input_embeddings()
            for rows, embeddings, additions in given_rows(batch, embedding.embedding_dim):
                hooks.enter_context(embedding.register_forward_hook(partial(_put, rows, embeddings, False)))
                for number, own in enumerate(() if additions is None else additions.swapaxes(0, 1)):
                    layer = model.get_decoder().layers[number]
                    hooks.enter_context(layer.register_forward_hook(partial(_put, rows, own, True)))
        yield


def _put(rows: Any, values: Any, adds: bool, module: Any, inputs: Any, output: Tensor) -> Tensor:
    index = torch.tensor(rows, device=output.device)
    return output[0].index_put((index,), torch.tensor(values).to(output), accumulate=adds)[None]
