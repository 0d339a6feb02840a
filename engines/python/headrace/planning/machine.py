"""Finds the CPUs and memory that this process is allowed, control groups and `ulimit -v` included."""

import math
import os
import re
import resource
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil

from headrace.contracts.errors import ConfigError
from headrace.contracts.plan import Share
from headrace.contracts.settings import Settings
from headrace.planning.notes import Notes

_CACHE_SHARE = 0.5  # For all models' caches together. The rest is for activations, and for other processes.
_MAPPED_BYTES = 1536 << 20  # A worker's libraries and its threads' stacks, which `ulimit -v` counts in full.
_NO_LIMIT = ("max", "-1")


def share_out(
    settings: Settings,
    num_workers: int = 1,
    num_models: int = 1,
    memory_bytes: int | None = None,
    notes: Notes | None = None,
) -> Share:
    """`memory_bytes` is the memory that was available before any of these workers started."""
    num_cpus = allowed_cpus()
    num_threads = settings["option.num_cores"] or max(1, num_cpus // num_workers)
    (notes or Notes()).info(f"{num_threads} compute threads in each worker, {num_cpus} CPUs allowed")
    own_bytes = (memory_bytes or available_memory_bytes()) // num_workers
    own_bytes = max(1, min(own_bytes, _address_space() - _MAPPED_BYTES))
    return Share(num_threads, own_bytes, _CACHE_SHARE / num_models, num_models=num_models)


def pinned(share: Share, place: int) -> Share:
    """Pins the calling thread and its future threads. `place` is this process's index among the model's."""
    cpus = sorted(os.sched_getaffinity(0), key=lambda cpu: (_siblings(cpu).index(cpu), cpu))  # Whole cores first.
    cores = tuple(cpus[(place * share.num_threads + number) % len(cpus)] for number in range(share.num_threads))
    os.sched_setaffinity(0, cores)
    return replace(share, cores=cores)


def allowed_cpus(root: Path = Path("/")) -> int:
    process = psutil.Process()
    visible = len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else psutil.cpu_count() or 1
    counts = [visible]
    for group in _control_groups(root, "cpu"):
        words = _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        if words and words[0] not in _NO_LIMIT:
            counts.append(math.floor(int(words[0]) / int(words[1])))  # One more thread would be throttled.
    return max(1, min(counts))


def available_memory_bytes(root: Path = Path("/")) -> int:
    amounts = [psutil.virtual_memory().available]
    for group in _control_groups(root, "memory"):
        words = _words(group / "memory.max") or _words(group / "memory.limit_in_bytes")
        if words and words[0] not in _NO_LIMIT:
            stat = _words(group / "memory.stat")
            usage = dict(zip(stat[::2], stat[1::2], strict=True))
            # The page cache counts towards the limit too, but the kernel reclaims it.
            amounts.append(int(words[0]) - int(usage.get("anon") or usage.get("total_rss") or 0))
    amounts.append(_address_space() - psutil.Process().memory_info().vms)
    return max(0, min(amounts))


def resident_bytes() -> int:
    """Of this process and its children. A page that several processes share is divided among them."""
    total, own = 0, psutil.Process()
    for process in (own, *own.children(recursive=True)):
        with suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total


def _address_space() -> int:
    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    return sys.maxsize if limit == resource.RLIM_INFINITY else limit


def check_address_space() -> None:
    """With too little of it, libraries fail or hang as they load."""
    if (limit := _address_space()) <= _MAPPED_BYTES:
        needed = f"A worker maps {_MAPPED_BYTES >> 20} MiB beside its weights and its cache"
        raise ConfigError(f"{needed}, and `ulimit -v` allows {limit >> 20} MiB.")


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """The process's group and its ancestors, in cgroup v1 or v2. Some of them may not be mounted."""
    for line in _words(root / "proc/self/cgroup"):
        _, _, rest = line.partition(":")
        controllers, _, path = rest.partition(":")
        if controller in controllers.split(",") or not controllers:
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            own = Path(path.lstrip("/"))
            yield from (mount / group for group in (own, *own.parents))


def _siblings(cpu: int) -> list[int]:
    """The hardware threads that share this CPU's core."""
    listed = "".join(_words(Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")))
    return sorted({cpu, *map(int, re.findall(r"\d+", listed))})


def _words(file: Path) -> list[str]:
    return file.read_text().split() if file.exists() else []
