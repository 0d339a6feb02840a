"""Routes rows to experts. Tensor shapes depend only on the number of rows, so a CUDA graph can replay the routing."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from headrace.kernels.gpu.launching import takes_large_tiles


class Routes(NamedTuple):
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


def choose(
    scores: Tensor, rules: Any, choice_bias: Tensor | None, expert_scales: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Each row's experts and their weights. `rules` is a `layers.moe.Routing`."""
    scores = scores.sigmoid() if rules.uses_sigmoid else scores.softmax(-1)
    keys = scores if choice_bias is None else scores + choice_bias
    if rules.num_groups > 1:
        groups = torch.unflatten(keys, 1, (rules.num_groups, -1))
        left_out = groups.topk(2).values.sum(-1).topk(rules.num_groups - rules.num_active_groups, largest=False).indices
        keys = groups.scatter(1, left_out[:, :, None].expand(-1, -1, groups.shape[2]), -torch.inf).flatten(1)
    chosen = keys.topk(rules.num_active).indices
    shares = scores.gather(1, chosen)
    shares = shares / (shares.sum(-1, keepdim=True) + 1e-20) if rules.renormalises else shares
    shares = shares if rules.scale == 1 else shares * rules.scale
    return chosen, shares if expert_scales is None else shares * expert_scales[chosen]


def route(chosen: Tensor, shares: Tensor, num_experts: int) -> Routes:
    num_pairs, device = chosen.numel(), chosen.device
    size = 64 if num_pairs > 32 * num_experts and takes_large_tiles(device) else 16
    # Each expert's running count, as [expert, pair]: PyTorch scans only the last dimension in parallel.
    counts = (torch.arange(num_experts, device=device)[:, None] == chosen.view(1, -1)).cumsum(1)
    num_tiles = (counts[:, -1] + size - 1) // size
    ends = num_tiles.cumsum(0)
    slots = (ends - num_tiles)[chosen] * size + counts.gather(0, chosen.view(1, -1)).view_as(chosen) - 1
    tiles = torch.arange(min(num_pairs, num_experts + num_pairs // size), device=device)
    return Routes(shares, slots, torch.searchsorted(ends, tiles, right=True), size)
