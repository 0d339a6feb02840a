"""Settles a new worker into its directory, its device and its share of the machine."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from headrace.backends.machine import share_out
from headrace.contracts.plan import Device, Share
from headrace.contracts.settings import Settings
from headrace.loading.devices import show_only
from headrace.loading.entry import Entry, find_entry
from headrace.loading.memory import check_memory
from headrace.worker.frames import Load


@dataclass(frozen=True, slots=True)
class Seat:
    name: str
    version: str | None
    model_dir: Path | None
    settings: Settings
    entry: Entry | None
    device: Device
    share: Share


def take_seat(frame: Load) -> Seat:
    """Only before a numerical library is imported, because they read their thread counts once."""
    plan, device = frame.plan, frame.device
    model_dir, settings = Path(plan.model_dir) if plan.model_dir else None, Settings(plan.settings, are_tidy=True)
    entry = find_entry(model_dir, settings)
    share = share_out(settings, frame.num_workers, plan.num_models, plan.memory_bytes)
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        os.environ.setdefault(name, os.environ.get("OMP_NUM_THREADS", str(share.num_threads)))
    # As in DJL, a handler with no parallel degree sees every GPU, and is told which one is its own.
    sees_all = bool(entry and device.ids and not settings["option.tensor_parallel_degree"])
    if sees_all:
        share = replace(share, device=f"cuda:{device.ids[0]}")
    else:
        show_only(device)
        share = replace(share, device={0: "cpu", 1: "cuda:0"}.get(len(device.ids), "auto"))
    check_memory(model_dir, settings, device.ids if sees_all else range(len(device.ids)))
    if model_dir:
        os.chdir(model_dir)
    return Seat(frame.model_name, frame.model_version, model_dir, settings, entry, device, share)
