"""Describes each step's batch to the kernels, in tables at fixed addresses."""

from collections.abc import Sequence

from headrace.contracts.runner import Capabilities, Chunk, adapter_spans
from headrace.kernels.cpu.experts import RoutingTables
from headrace.kernels.cpu.formats import WeightFormat
from headrace.kernels.cpu.layout import Layout
from headrace.kernels.cpu.lora import Segments
from headrace.kernels.cpu.program import Counts
from headrace.kernels.cpu.states import StateTable


class CpuBatch:
    def __init__(self, sizes: Capabilities, input_format: WeightFormat, num_threads: int) -> None:
        limits = sizes.max_step_tokens, sizes.max_sequences, sizes.max_model_len
        self.segments = Segments(input_format, sizes.max_step_tokens)
        self.states = StateTable(sizes.max_step_tokens, sizes.states.num_blocks)
        self.routings: set[RoutingTables] = set()
        self._full, self._windowed = (Layout(*limits, num_threads, splits) for splits in (True, False))
        self._sizes = sizes

    def layout_for(self, window: int | None) -> tuple[Layout, int]:
        """The layout of the full or the window cache group, and that group's number of blocks."""
        return (
            (self._windowed, self._sizes.window_blocks.num_blocks) if window else (self._full, self._sizes.num_blocks)
        )

    def fill(self, batch: Sequence[Chunk]) -> Counts:
        self._full.fill(batch, is_windowed=False)
        if self._sizes.window:
            self._windowed.fill(batch, is_windowed=True)
        if self._sizes.states.num_blocks:
            self.states.fill(batch)
        self.segments.fill((adapter.factors, rows) for adapter, rows in adapter_spans(batch))
        num_rows = self._full.num_rows
        num_experts = max((routing.most_experts(num_rows) for routing in self.routings), default=0)
        attention = self._full.num_items, self._full.num_splits
        return Counts(num_rows, self._full.num_query_tiles, self.segments.count, num_experts, len(batch), *attention)
