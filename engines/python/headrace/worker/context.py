"""Settles a new worker into its directory, its device and its share of the machine."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from headrace.contracts.plan import Device, Share
from headrace.contracts.settings import Settings
from headrace.planning.devices import show_only
from headrace.planning.machine import available_memory_bytes, pinned, share_out
from headrace.planning.memory import PROCESS_BYTES, check_memory
from headrace.sources.entry_point import Entry, find_entry
from headrace.worker.protocol.channel import Channel
from headrace.worker.protocol.frames import Load
from headrace.worker.tensor_parallel.ranks import Ranks


@dataclass(frozen=True, slots=True)
class WorkerContext:
    name: str
    version: str | None
    model_dir: Path | None
    settings: Settings
    entry: Entry | None
    device: Device
    share: Share
    ranks: Ranks | None


def enter_context(frame: Load, rank: int, frontend: Channel) -> WorkerContext:
    """Call this before any numerical library is imported, because those libraries read their thread counts once."""
    plan, device, count = frame.plan, frame.device, frame.plan.num_ranks or 1
    ranks = Ranks(rank, count) if plan.num_ranks else None
    if ranks and not rank:
        ranks.start_followers(frame, frontend)
    model_dir, settings = Path(plan.model_dir) if plan.model_dir else None, Settings(plan.settings, are_tidy=True)
    if frame.max_model_len:
        settings = settings.with_value("option.max_model_len", str(frame.max_model_len))
    entry = find_entry(model_dir, settings)
    memory_bytes = max(plan.memory_bytes, available_memory_bytes())  # Other models may have stopped since the plan.
    share = replace(share_out(settings, frame.num_workers * count, plan.num_models, memory_bytes), num_ranks=count)
    if settings["option.thread_pinning"] == "core":
        share = pinned(share, frame.place * count + rank)
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        os.environ.setdefault(name, os.environ.get("OMP_NUM_THREADS", str(share.num_threads)))
    # As in DJL, a handler with no tensor parallel degree sees every GPU, and is told which one is its own.
    if entry and entry.handles and device.ids and not (ranks or settings["option.tensor_parallel_degree"]):
        gpus = [device.ids[0]]
    else:
        show_only(device)
        gpus = [rank] if ranks and device.ids else list(range(len(device.ids)))
    share = replace(share, device="auto" if gpus[1:] else f"cuda:{gpus[0]}" if gpus else "cpu")
    if frame.granted_bytes and not gpus:
        share = replace(share, granted_bytes=max(1, (frame.granted_bytes - PROCESS_BYTES) // count))
    check_memory(model_dir, settings, gpus)
    if model_dir:
        os.chdir(model_dir)
    if ranks:
        ranks.announce()
        ranks.prepare_torch(share.device)
    return WorkerContext(frame.model_name, frame.model_version, model_dir, settings, entry, device, share, ranks)
