"""Routes rows to experts. Tensor shapes depend only on the number of rows, so a CUDA graph can replay the routing."""

from typing import NamedTuple

import torch
from torch import Tensor

from headrace.kernels.gpu.launching import takes_large_tiles


class Routing(NamedTuple):
    """A slot is one row sent to one expert. Slots are grouped in tiles, and each tile has one expert."""

    shares: Tensor  # The routing weights, as [row, choice].
    slots: Tensor
    experts: Tensor  # Each tile's expert. An empty tile has the number of experts.
    tile_size: int

    def dispatch(self, rows: Tensor) -> Tensor:
        sent = rows.new_zeros((len(self.experts) * self.tile_size, rows.shape[1]))
        return sent.index_put_((self.slots,), rows[:, None])

    def combine(self, results: Tensor) -> Tensor:
        return (results[self.slots] * self.shares[:, :, None]).sum(1).to(results.dtype)


def route(scores: Tensor, num_active: int, renormalises: bool) -> Routing:
    shares, chosen = scores.softmax(-1).topk(num_active)
    num_pairs, num_experts, device = chosen.numel(), scores.shape[1], scores.device
    size = 64 if num_pairs > 32 * num_experts and takes_large_tiles(device) else 16
    counts = (chosen.view(-1, 1) == torch.arange(num_experts, device=device)).cumsum(0)  # Running count by expert.
    num_tiles = (counts[-1] + size - 1) // size
    ends = num_tiles.cumsum(0)
    slots = (ends - num_tiles)[chosen] * size + counts.gather(1, chosen.view(-1, 1)).view_as(chosen) - 1
    tiles = torch.arange(min(num_pairs, num_experts + num_pairs // size), device=device)
    shares = shares / shares.sum(-1, keepdim=True) if renormalises else shares
    return Routing(shares, slots, torch.searchsorted(ends, tiles, right=True), size)
