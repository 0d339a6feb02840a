"""Runs one model's shards in step: rank 0 has the scheduler, and tells the others each batch."""

import itertools
import pickle
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from headrace.backends import load_runner
from headrace.contracts.adapter import Adapter, Factors
from headrace.contracts.errors import ConfigError
from headrace.contracts.plan import LoadPlan
from headrace.contracts.runner import Chunk
from headrace.contracts.settings import Settings
from headrace.worker.protocol.frames import RunBatch
from headrace.worker.tensor_parallel.ranks import FollowerService, Ranks


@dataclass(eq=False)
class _Shared:
    """An adapter, as rank 0 packed it. The other ranks know theirs by the number."""

    number: int
    own: Any


class LeadingRunner:
    def __init__(self, plan: LoadPlan, settings: Settings, ranks: Ranks) -> None:
        self._runner = runner = _load_shard(plan, settings)
        self.tokenizer, self.capabilities, self.vocab_size = runner.tokenizer, runner.capabilities, runner.vocab_size
        self._ranks = ranks
        self._shards_adapters = plan.backend == "native"
        self._numbers = itertools.count()
        self._news: deque[tuple[int, bytes | None]] = deque()  # Of adapters, for the next step to take along.
        ranks.wait_for_followers()

    def pack_adapter(self, factors: Factors) -> _Shared:
        if not self._shards_adapters:
            raise ConfigError("with more than one rank, only the native backend takes adapters")
        shared = _Shared(next(self._numbers), self._runner.pack_adapter(factors))
        self._news.append((shared.number, pickle.dumps(factors)))
        weakref.finalize(shared, self._news.append, (shared.number, None))
        return shared

    def run(self, batch: Sequence[Chunk]) -> Iterator[Any]:
        news = [self._news.popleft() for _ in range(len(self._news))]
        numbered = _repacked(batch, lambda shared: shared.number)
        self._ranks.tell(RunBatch(msgspec.Raw(msgspec.msgpack.encode(numbered)), news))
        logits: Iterator[Any] = self._runner.run(_repacked(batch, lambda shared: shared.own))
        return logits


def following_service(plan: LoadPlan, settings: Settings) -> FollowerService:
    runner, packed = _load_shard(plan, settings), {}

    def obey(step: RunBatch) -> None:
        for number, factors in step.adapters:
            if factors:
                packed[number] = runner.pack_adapter(pickle.loads(factors))
            else:
                del packed[number]
        deque(runner.run(_repacked(msgspec.msgpack.decode(step.chunks, type=list[Chunk]), packed.get)), maxlen=0)

    return FollowerService(obey)


def _repacked(batch: Sequence[Chunk], change: Any) -> list[Chunk]:
    """Chunks under the same weights get one Adapter, which is how a Runner sees that they belong together."""
    by_key = {each.key: Adapter(each.key, change(each.packed)) for chunk in batch if (each := chunk.adapter)}
    return [replace(chunk, adapter=by_key[chunk.adapter.key]) if chunk.adapter else chunk for chunk in batch]


def _load_shard(plan: LoadPlan, settings: Settings) -> Any:
    import torch

    torch.distributed.init_process_group("gloo" if plan.share.device == "cpu" else "nccl")
    return load_runner(plan, settings)
