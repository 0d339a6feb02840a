"""Runs a model's shards in lockstep: rank 0 has the scheduler, and sends each batch to the other ranks."""

import itertools
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import msgspec
import numpy as np

from headrace.backends import load_runner
from headrace.contracts.adapter import Adapter, Tuning
from headrace.contracts.errors import ConfigError
from headrace.contracts.plan import LoadPlan
from headrace.contracts.runner import Chunk
from headrace.contracts.settings import Settings
from headrace.worker.protocol.frames import AdapterWeights, Float32Array, RunBatch
from headrace.worker.tensor_parallel.ranks import FollowerService, Ranks


@dataclass(eq=False)
class _NumberedAdapter:
    """An adapter, as rank 0 packed it. The other ranks find their shards of it by `number`."""

    number: int
    packed: Any


class LeadingRunner:
    def __init__(self, plan: LoadPlan, settings: Settings, ranks: Ranks) -> None:
        self._runner = runner = _load_shard(plan, settings)
        self.tokenizer, self.capabilities, self.vocab_size = runner.tokenizer, runner.capabilities, runner.vocab_size
        self._ranks = ranks
        self._shards_adapters = plan.backend == "native"
        self._numbers = itertools.count()
        self._adapter_changes: deque[AdapterWeights] = deque()  # The next step sends these to the other ranks.
        ranks.wait_for_followers()

    def pack_adapter(self, tuning: Tuning) -> _NumberedAdapter:
        if not self._shards_adapters:
            raise ConfigError("with more than one rank, only the native backend takes adapters")
        adapter = _NumberedAdapter(next(self._numbers), self._runner.pack_adapter(tuning))
        self._adapter_changes.append(AdapterWeights(adapter.number, _converted(tuning, _to_wire)))
        weakref.finalize(adapter, self._adapter_changes.append, AdapterWeights(adapter.number, None))
        return adapter

    def run(self, batch: Sequence[Chunk]) -> Iterator[Any]:
        changes = [self._adapter_changes.popleft() for _ in range(len(self._adapter_changes))]
        numbered = _repacked(batch, lambda adapter: adapter.number)
        self._ranks.tell(RunBatch(msgspec.Raw(msgspec.msgpack.encode(numbered)), changes))
        logits: Iterator[Any] = self._runner.run(_repacked(batch, lambda adapter: adapter.packed))
        return logits


def following_service(plan: LoadPlan, settings: Settings) -> FollowerService:
    runner = _load_shard(plan, settings)
    packed: dict[int, Any] = {}  # This rank's shards of the adapters, by number.

    def execute(step: RunBatch) -> None:
        for adapter in step.adapters:
            if adapter.tuning is None:
                del packed[adapter.number]
            else:
                packed[adapter.number] = runner.pack_adapter(_converted(adapter.tuning, _from_wire))
        deque(runner.run(_repacked(msgspec.msgpack.decode(step.chunks, type=list[Chunk]), packed.get)), maxlen=0)

    return FollowerService(execute)


def _converted(tuning: Tuning, convert: Callable[[Any], Any]) -> dict[str, dict[str, Any]]:
    return {name: {role: convert(tensor) for role, tensor in tensors.items()} for name, tensors in tuning.items()}


def _to_wire(array: Any) -> Float32Array:
    return Float32Array(array.shape, bytearray(np.ascontiguousarray(array, np.float32).data))


def _from_wire(array: Float32Array) -> Any:
    return np.frombuffer(array.data, np.float32).reshape(array.shape)


def _repacked(batch: Sequence[Chunk], change: Any) -> list[Chunk]:
    """Maps each adapter's `packed`. Chunks with one key share one Adapter, since a Runner groups them by identity."""
    by_key = {old.key: Adapter(old.key, change(old.packed)) for chunk in batch if (old := chunk.adapter)}
    return [replace(chunk, adapter=by_key[chunk.adapter.key]) if chunk.adapter else chunk for chunk in batch]


def _load_shard(plan: LoadPlan, settings: Settings) -> Any:
    import torch

    torch.distributed.init_process_group("gloo" if plan.share.device == "cpu" else "nccl")
    return load_runner(plan, settings)
