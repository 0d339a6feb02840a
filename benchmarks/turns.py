"""Compares servers that differ by a few percent, on a machine whose speed changes by more than that."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from statistics import mean, stdev

import psutil

from benchmarks import load
from benchmarks.servers import Server

_TURN_SECONDS = 0.1


def take_turns(servers: list[Server], num_streams: int) -> list[float]:
    """The seconds that each needs for the same prompts. One runs while the others are stopped."""
    prompts, seconds = load.make_prompts(num_streams), dict.fromkeys(servers, 0.0)
    groups = {server: (psutil.Process(server.pid), server.worker()) for server in servers}

    def tell(number: signal.Signals, *which: Server) -> None:
        for process in (process for server in which for process in groups[server]):
            process.send_signal(number)

    with ThreadPoolExecutor() as threads, ExitStack() as stack:
        stack.callback(tell, signal.SIGCONT, *servers)
        tell(signal.SIGSTOP, *servers)
        runs = {own: threads.submit(load.measure_throughput, own.port, prompts, num_streams) for own in servers}
        while unfinished := [server for server in servers if not runs[server].done()]:
            for server in unfinished:
                start = time.perf_counter()
                tell(signal.SIGCONT, server)
                wait([runs[server]], _TURN_SECONDS)
                tell(signal.SIGSTOP, server)
                seconds[server] += time.perf_counter() - start
    for run in runs.values():
        run.result()
    return list(seconds.values())


def mean_loss(rates: list[list[float]]) -> str:
    """Of the second rate of each pair against the first, with two standard errors."""
    losses = [100 * (1 - after / before) for before, after in rates]
    return f"**{mean(losses):.1f}%** ± {2 * stdev(losses) / len(losses) ** 0.5:.1f}"
