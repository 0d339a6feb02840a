"""Fits the KV cache into the GPU memory that the weights and a profiling run of the largest step leave."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import torch

from headrace.backends import sizing
from headrace.contracts.cache import Footprint
from headrace.contracts.errors import GPU_ADVICE, NoMemoryError
from headrace.contracts.plan import Share
from headrace.contracts.runner import MAX_LOGIT_ROWS, Capabilities, Chunk
from headrace.contracts.settings import Settings
from headrace.kernels.gpu.step import BLOCK_SIZE

_UTILIZATION = "option.gpu_memory_utilization"
_USUAL_UTILIZATION = 0.9
_LEFT_FREE = 0.03  # Of the card, whatever the setting: for the driver, and for kernels that load later.
_SAMPLER_BYTES = 64  # For each logit, with every filter on.


def gpu_capabilities(
    trial: Callable[[Sequence[Chunk], int], object],
    share: Share,
    settings: Settings,
    max_model_len: int,
    vocab_size: int,
    footprints: Mapping[torch.device, Footprint],
) -> Capabilities:
    """`trial` runs a batch on a temporary cache of that many blocks. `footprints` are those of each device's layers.

    All tensor-parallel ranks take the smallest size, so their caches match. Without a GPU, `share` gives the memory.
    """
    if not 0 < (settings[_UTILIZATION] if settings[_UTILIZATION] is not None else 1) <= 1:
        raise settings.error(_UTILIZATION, "expected a share above 0, up to 1")
    window = max(footprint.window for footprint in footprints.values())
    whole = Footprint(*map(sum, zip(*footprints.values(), strict=True)))._replace(window=window)
    room = int(share.memory_bytes * share.cache_share)
    if gpus := [device for device in footprints if device.type == "cuda"]:
        num_tokens, num_logits = sizing.step_budget(settings, share), _num_logits(settings)
        working = _working_bytes(lambda: trial(*_largest_step(num_tokens, num_logits, max_model_len)), gpus)
        working += num_logits * vocab_size * _SAMPLER_BYTES
        parts = {gpu: footprints[gpu].sequence_bytes(1) / whole.sequence_bytes(1) for gpu in gpus}
        room = min(round(cache_bytes(*_memory_of(gpu), working, share, settings) / parts[gpu]) for gpu in gpus)
    room, *negated = least_of_ranks([room, *(-size for size in whole)], share.num_ranks, next(iter(footprints)))
    largest = Footprint(*(-size for size in negated))
    if room < largest.sequence_bytes(BLOCK_SIZE) + largest.state_bytes:
        raise NoMemoryError(f"The GPU has no memory left for a KV cache. Raise {_UTILIZATION}. {GPU_ADVICE}")
    own = replace(share, memory_bytes=room, cache_share=1, num_models=1, granted_bytes=None)
    return sizing.paged_capabilities(own, settings, max_model_len, BLOCK_SIZE, largest, weight_bytes=0)


def cache_bytes(free: int, total: int, held: int, working: int, share: Share, settings: Settings) -> int:
    """`held` is the memory that this process already has, and `working` is what a step's activations need."""
    allowed = (settings[_UTILIZATION] or _USUAL_UTILIZATION) * total
    count = 1 if settings[_UTILIZATION] else share.num_models * max(1, settings.on("gpu")["minWorkers"])
    # A model whose weights exceed its equal share still gets a little of the remaining memory.
    room = max(allowed / count - held - working, (allowed - held - working) / count / 4)
    return int(min(room, free - _LEFT_FREE * total - working))


def least_of_ranks(values: Sequence[int], num_ranks: int, device: torch.device) -> list[int]:
    least = torch.tensor(values, dtype=torch.int64, device=device)
    if num_ranks > 1:
        torch.distributed.all_reduce(least, torch.distributed.ReduceOp.MIN)
    return least.tolist()


def _num_logits(settings: Settings) -> int:
    return int(max(MAX_LOGIT_ROWS, settings["option.max_rolling_batch_size"]))


def _largest_step(num_tokens: int, num_logits: int, max_model_len: int) -> tuple[list[Chunk], int]:
    """The profiling batch and its number of blocks. Its chunks share the blocks, since only memory use matters."""
    length = min(num_tokens, max_model_len)
    blocks = range(-(-length // BLOCK_SIZE))
    chunk = Chunk([0] * length, 0, blocks, min(length, num_logits), saved_states=[(length, 0)])
    return [chunk] * -(-num_tokens // length), len(blocks)


def _working_bytes(step: Callable[[], object], gpus: Sequence[torch.device]) -> int:
    """Twice a step's peak, because CUDA graphs keep memory of their own, and the allocator fragments."""
    for gpu in gpus:
        torch.cuda.reset_peak_memory_stats(gpu)
    step()
    peak = max(torch.cuda.max_memory_allocated(gpu) - torch.cuda.memory_allocated(gpu) for gpu in gpus)
    torch.cuda.empty_cache()
    return 2 * peak


def _memory_of(gpu: torch.device) -> tuple[int, int, int]:
    return *torch.cuda.mem_get_info(gpu), torch.cuda.memory_reserved(gpu)
