"""Replays decoding steps from CUDA graphs, so that hundreds of launches cost the host one call."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from headrace.contracts.runner import Chunk
from headrace.kernels.gpu.step import GpuStep, decoding_buffer

_SIZES = (1, 2, 4, *range(8, 64, 8), *range(64, 257, 16))


def capture(work: Callable[[], object], device: torch.device, pools: list[Any]) -> Callable[[], object] | None:
    """What replays the work, or None on a device without graphs. Graphs with the same `pools` share their memory."""
    if device.type != "cuda":
        return None
    graph = torch.cuda.CUDAGraph()
    pools[:] = pools or [torch.cuda.graph_pool_handle()]
    # NCCL's watchdog, on another thread, makes calls that a capture of the whole process would refuse.
    with (
        torch.cuda.device(device),
        torch.cuda.stream(torch.cuda.current_stream()),  # A capture that fails may not put it back.
        torch.cuda.graph(graph, pools[0], capture_error_mode="thread_local"),
    ):
        work()
    return graph.replay


class Graphs:
    """One for each of some batch sizes. A step is padded to the next."""

    def __init__(
        self, forward: Callable[[GpuStep], Tensor], max_sequences: int, max_model_len: int, device: torch.device
    ) -> None:
        """Runs each size once, so that nothing is left to compile during a capture."""
        self._forward = forward
        self._device = device
        self._sizes = sorted({min(each, max_sequences) for each in _SIZES})
        self._buffer = decoding_buffer(self._sizes[-1], max_model_len, device)
        self._replays: dict[int, Callable[[], object]] = {}
        for size in self._sizes:
            self._logits = forward(self._step([], size))  # The largest is kept, and all write to it.

    def capture(self) -> bool:
        pools: list[Any] = []
        for size in reversed(self._sizes):  # The smaller ones then fit into the memory of the first.
            if not (
                replay := capture(
                    partial(_work, self._forward, self._step([], size), self._logits), self._device, pools
                )
            ):
                return False
            self._replays[size] = replay
        return True

    def takes(self, batch: Sequence[Chunk]) -> bool:
        is_plain = (len(each.token_ids) == each.num_logits == 1 and not each.adapter for each in batch)
        return len(batch) <= self._sizes[-1] and all(is_plain)

    def replay(self, batch: Sequence[Chunk]) -> Tensor:
        size = next(each for each in self._sizes if each >= len(batch))
        self._step(batch, size)  # It fills the buffer that the graph reads.
        self._replays[size]()
        return self._logits[: len(batch)]

    def _step(self, batch: Sequence[Chunk], size: int) -> GpuStep:
        return GpuStep(batch, self._device, self._buffer, size - len(batch))


def _work(forward: Callable[[GpuStep], Tensor], step: GpuStep, logits: Tensor) -> None:
    logits[: len(step.batch)].copy_(forward(step))
