"""Paged attention with an online softmax, for prefill and decode in one launch.

A lane is one token under one query head. A program takes a tile of one chunk's lanes that share a KV head, and reads a
span of keys at a time for all of them. If that makes too few programs, the keys are split too, as in Flash-Decoding.
"""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.gpu.int8_cache import TAIL_BYTES
from headrace.kernels.gpu.launching import launch, takes_large_tiles
from headrace.kernels.gpu.step import BLOCK_SIZE, GpuStep

_MAX_SPLITS = 32


def attend(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    step: GpuStep,
    scale: float,
    window: int | None,
    cap: float | None,
    sinks: Tensor | None = None,
) -> Tensor:
    """The launch depends only on the numbers of rows and of chunks, so a CUDA graph can replay it."""
    tail = TAIL_BYTES if keys.dtype == torch.int8 else 0
    (num_rows, num_heads, key_size), value_size, num_chunks = query.shape, values.shape[2] - tail, len(step.batch)
    query = query if query.stride()[1:] == (key_size, 1) else query.contiguous()
    key_width, value_width = (max(16, triton.next_power_of_2(size)) for size in (key_size, value_size))
    # Wide heads get smaller tiles, to fit the shared memory of the smaller cards.
    span = max(
        16,
        min(
            64 if takes_large_tiles(query.device) else 16, (16 << 10) // (max(key_width, value_width) * query.itemsize)
        ),
    )
    group, tile = num_heads // len(keys), 16 if num_rows == num_chunks else span
    num_tiles = num_rows * group // tile + num_chunks
    num_splits = max(1, min(_MAX_SPLITS, _enough_programs(query.device) // (num_tiles * len(keys))))
    out = parts = query.new_empty((num_rows, num_heads, value_size))
    log_sums = query.new_empty((num_rows, num_heads, num_splits), dtype=torch.float32)
    if num_splits > 1:
        parts = log_sums.new_empty((*log_sums.shape, value_size))
    tensors: tuple[Tensor, ...] = (query, keys, values, parts, log_sums, step.positions, step.last_seen)
    tensors += (step.first_rows, step.table_starts, step.tables)
    sizes = {"KEY_SIZE": key_size, "KEY_WIDTH": key_width, "VALUE_SIZE": value_size, "VALUE_WIDTH": value_width}
    launch(
        _attend,
        (num_tiles, len(keys), num_splits),
        *tensors,
        *(sinks, query.stride(0), num_chunks, keys.shape[1], window or 1 << 30, float(scale)),
        **{"CAP": float(cap or 0), "GROUP": group, "TILE": tile, "SPAN": span, "BLOCK": BLOCK_SIZE, **sizes},
        TAIL=tail,
        num_stages=2,
    )
    if num_splits > 1:
        constants = {"SIZE": value_size, "WIDTH": value_width, "MAX_SPLITS": _MAX_SPLITS}
        launch(_merge, (num_rows * num_heads,), parts, log_sums, out, num_splits, **constants)
    return out


@cache
def _enough_programs(device: torch.device) -> int:
    """Well above what runs at once, so that one long sequence in a batch is still split."""
    return 8 * torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 12


@triton.jit(do_not_specialize=["num_chunks", "num_slots", "window"])
def _attend(
    query: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    parts: tl.tensor,
    log_sums: tl.tensor,
    positions: tl.tensor,
    last_seen: tl.tensor,
    first_rows: tl.tensor,
    table_starts: tl.tensor,
    tables: tl.tensor,
    sinks: tl.tensor,
    row_stride: tl.tensor,
    num_chunks: tl.tensor,
    num_slots: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    CAP: tl.constexpr,
    GROUP: tl.constexpr,
    TILE: tl.constexpr,
    SPAN: tl.constexpr,
    BLOCK: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    TAIL: tl.constexpr,
) -> None:
    tile, kv_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    # Chunk c's tiles start at `first_row * GROUP // TILE + c`, which leaves each enough, and at most one to spare.
    chunk = tl.full((), -1, tl.int32)
    for first in range(0, num_chunks, 128):
        numbers = first + tl.arange(0, 128)
        first_tiles = tl.load(first_rows + numbers, numbers < num_chunks, 0).to(tl.int32) * GROUP // TILE + numbers
        chunk += tl.sum(((numbers < num_chunks) & (first_tiles <= tile)).to(tl.int32), 0)
    first_row = tl.load(first_rows + chunk).to(tl.int32)
    num_lanes = (tl.load(first_rows + chunk + 1).to(tl.int32) - first_row) * GROUP
    first_lane = (tile - first_row * GROUP // TILE - chunk) * TILE
    if first_lane >= num_lanes:
        return
    lanes = first_lane + tl.arange(0, TILE)
    is_lane, rows, heads = lanes < num_lanes, (first_row + lanes // GROUP).to(tl.int64), kv_head * GROUP + lanes % GROUP
    start = tl.load(positions + first_row).to(tl.int32)
    own_positions = start + lanes // GROUP
    key_dims, value_dims = tl.arange(0, KEY_WIDTH)[None, :], tl.arange(0, VALUE_WIDTH)[None, :]
    places = (rows * row_stride + heads * KEY_SIZE)[:, None] + key_dims
    queries = tl.load(query + places, is_lane[:, None] & (key_dims < KEY_SIZE), 0.0)

    low = tl.maximum(0, start + first_lane // GROUP + 1 - window)
    own_last = tl.load(last_seen + rows, is_lane, 0).to(tl.int32)
    high = tl.max(own_last, 0) + 1
    share = tl.cdiv(high - low, tl.num_programs(2) * SPAN) * SPAN
    low += split * share
    high = tl.minimum(high, low + share)
    table = tables + tl.load(table_starts + chunk)
    peak = tl.full((TILE,), -1e30, tl.float32)  # Finite, in case a lane's whole span is masked.
    total, result = tl.zeros((TILE,), tl.float32), tl.zeros((TILE, VALUE_WIDTH), tl.float32)
    if sinks is not None:  # A sink is like a key that the first split has already seen.
        peak = tl.where(split == 0, tl.load(sinks + heads), peak)
        total = tl.where(split == 0, 1.0, total)
    for first_seen in range(low, high, SPAN):
        seen = first_seen + tl.arange(0, SPAN)
        is_seen = seen < high
        slots = kv_head.to(tl.int64) * num_slots + tl.load(table + seen // BLOCK, is_seen, 0) * BLOCK + seen % BLOCK
        key = _load_heads(keys, slots, is_seen, KEY_SIZE, KEY_WIDTH, TAIL)
        scores = tl.dot(queries, tl.trans(key.to(queries.dtype)), input_precision="ieee") * scale
        if CAP > 0:
            scores = CAP * (2 * tl.sigmoid(scores * (2 / CAP)) - 1)
        is_visible = (seen[None, :] <= own_last[:, None]) & (own_positions[:, None] - seen[None, :] < window)
        scores = tl.where(is_seen[None, :] & is_visible, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
        value = _load_heads(values, slots, is_seen, VALUE_SIZE, VALUE_WIDTH, TAIL).to(queries.dtype)
        result = tl.dot(weights.to(queries.dtype), value, result * decay[:, None], input_precision="ieee")
        peak, total = new_peak, total * decay + tl.sum(weights, 1)

    total = tl.maximum(total, 1.0)  # Below 1 only if every key was masked.
    entries = (rows * (tl.num_programs(1) * GROUP) + heads) * tl.num_programs(2) + split
    tl.store(log_sums + entries, peak + tl.log(total), is_lane)
    is_result = is_lane[:, None] & (value_dims < VALUE_SIZE)
    tl.store(parts + entries[:, None] * VALUE_SIZE + value_dims, result / total[:, None], is_result)


@triton.jit
def _load_heads(
    store: tl.tensor, slots: tl.tensor, is_seen: tl.tensor, SIZE: tl.constexpr, WIDTH: tl.constexpr, TAIL: tl.constexpr
) -> tl.tensor:
    rows, dims = store + slots * (SIZE + TAIL), tl.arange(0, WIDTH)[None, :]
    heads = tl.load(rows[:, None] + dims, is_seen[:, None] & (dims < SIZE), 0)
    if TAIL > 0:
        heads = heads.to(tl.float32) * tl.load((rows + SIZE).to(tl.pointer_type(tl.float32)), is_seen, 0.0)[:, None]
    return heads


@triton.jit(do_not_specialize=["num_splits"])
def _merge(
    parts: tl.tensor,
    log_sums: tl.tensor,
    out: tl.tensor,
    num_splits: tl.tensor,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
) -> None:
    lane, splits, dims = tl.program_id(0), tl.arange(0, MAX_SPLITS), tl.arange(0, WIDTH)
    entries, is_split = lane * num_splits + splits, splits < num_splits
    logs = tl.load(log_sums + entries, is_split, float("-inf"))
    weights = tl.exp(logs - tl.max(logs, 0))
    results = tl.load(parts + entries[:, None] * SIZE + dims[None, :], is_split[:, None] & (dims[None, :] < SIZE), 0.0)
    tl.store(out + lane * SIZE + dims, tl.sum(results * weights[:, None], 0) / tl.sum(weights, 0), dims < SIZE)
