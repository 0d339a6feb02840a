"""Runs one model's shards in step: rank 0 has the scheduler, and tells the others each batch."""

from collections import deque
from collections.abc import Iterator, Sequence

import msgspec

from headrace.backends import load_runner
from headrace.contracts.plan import LoadPlan
from headrace.contracts.runner import Chunk, Logits, Runner
from headrace.contracts.settings import Settings
from headrace.worker.frames import Step
from headrace.worker.ranks import FollowerService, Ranks


class LeadingRunner:
    def __init__(self, plan: LoadPlan, settings: Settings, ranks: Ranks) -> None:
        self._runner = runner = _load_shard(plan, settings)
        self.tokenizer, self.capabilities, self.vocab_size = runner.tokenizer, runner.capabilities, runner.vocab_size
        self._ranks = ranks
        ranks.wait_for_followers()

    def run(self, batch: Sequence[Chunk]) -> Iterator[Logits]:
        self._ranks.tell(Step(msgspec.Raw(msgspec.msgpack.encode(batch))))
        return self._runner.run(batch)


def following_service(plan: LoadPlan, settings: Settings) -> FollowerService:
    runner = _load_shard(plan, settings)

    def obey(step: Step) -> None:
        deque(runner.run(msgspec.msgpack.decode(step.chunks, type=list[Chunk])), maxlen=0)

    return FollowerService(obey)


def _load_shard(plan: LoadPlan, settings: Settings) -> Runner:
    import torch

    torch.distributed.init_process_group("gloo" if plan.share.device == "cpu" else "nccl")
    return load_runner(plan, settings)
