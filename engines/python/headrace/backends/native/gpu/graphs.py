"""Replays decode steps from CUDA graphs, so that hundreds of launches cost the host one call."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from headrace.contracts.runner import Chunk
from headrace.kernels.gpu.step import GpuStep, decoding_buffer

_SIZES = (1, 2, 4, *range(8, 64, 8), *range(64, 257, 16))


def capture(work: Callable[[], object], device: torch.device, pools: list[Any]) -> Callable[[], object] | None:
    """Returns a function that replays `work`, or None without CUDA. Graphs with the same `pools` share memory."""
    if device.type != "cuda":
        return None
    graph = torch.cuda.CUDAGraph()
    pools[:] = pools or [torch.cuda.graph_pool_handle()]
    # NCCL's watchdog, on another thread, makes calls that a capture of the whole process would refuse.
    with (
        torch.cuda.device(device),
        torch.cuda.stream(torch.cuda.current_stream()),  # A failed capture may not restore the stream.
        torch.cuda.graph(graph, pools[0], capture_error_mode="thread_local"),
    ):
        work()
    return graph.replay


class Graphs:
    """A CUDA graph for each batch size bucket. A step is padded up to the next bucket."""

    def __init__(
        self, forward: Callable[[GpuStep], Tensor], max_sequences: int, max_model_len: int, device: torch.device
    ) -> None:
        """Runs each size once, so that nothing is left to compile during a capture."""
        self._forward = forward
        self._device = device
        self._sizes = sorted({min(size, max_sequences) for size in _SIZES})
        self._buffer = decoding_buffer(self._sizes[-1], max_model_len, device)
        self._replays: dict[int, Callable[[], object]] = {}
        for size in self._sizes:
            self._logits = forward(self._step([], size))  # The largest is kept as every graph's output.

    def capture(self) -> bool:
        pools: list[Any] = []
        for size in reversed(self._sizes):  # Smaller graphs then reuse the largest one's memory.
            if not (
                replay := capture(
                    partial(_work, self._forward, self._step([], size), self._logits), self._device, pools
                )
            ):
                return False
            self._replays[size] = replay
        return True

    def takes(self, batch: Sequence[Chunk]) -> bool:
        is_plain = (
            len(chunk.token_ids) == chunk.num_logits == 1 and not (chunk.adapter or chunk.given) for chunk in batch
        )
        return len(batch) <= self._sizes[-1] and all(is_plain)

    def replay(self, batch: Sequence[Chunk]) -> Tensor:
        size = next(bucket for bucket in self._sizes if bucket >= len(batch))
        self._step(batch, size)  # It fills the buffer that the graph reads.
        self._replays[size]()
        return self._logits[: len(batch)]

    def _step(self, batch: Sequence[Chunk], size: int) -> GpuStep:
        return GpuStep(batch, self._device, self._buffer, size - len(batch))


def _work(forward: Callable[[GpuStep], Tensor], step: GpuStep, logits: Tensor) -> None:
    logits[: len(step.batch)].copy_(forward(step))
