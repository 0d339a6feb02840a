"""`python -m benchmarks.monitoring`: the throughput cost of metrics and traces, on 16 streams."""

import signal
import threading
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from statistics import mean, stdev

import psutil

from benchmarks import load, report, servers
from benchmarks.servers import Server
from headrace.planning.machine import allowed_cpus

_NUM_STREAMS, _SCRAPE_SECONDS, _TURN_SECONDS = 16, 2, 0.1


class _Collector(BaseHTTPRequestHandler):
    num_bytes = 0

    def do_POST(self) -> None:
        _Collector.num_bytes += len(self.rfile.read(int(self.headers["content-length"])))
        self.send_response_only(200)
        self.end_headers()


def main() -> None:
    arguments = report.parser(__spec__.name, __doc__, num_rounds=15).parse_args()
    collector = ThreadingHTTPServer(("127.0.0.1", 0), _Collector)
    threading.Thread(target=collector.serve_forever, daemon=True).start()
    all_on = [f"otlp_endpoint=127.0.0.1:{collector.server_port}/v1/traces", "tgi_metrics=true", "djl_metrics=true"]
    serve = partial(servers.headrace, load.model_dir(), "quantize=int8", "speculate=0")
    with serve() as plain, serve(settings=all_on) as watched, _scraping(watched.port):
        _, *rounds = (_race(plain, watched) for _ in range(arguments.rounds + 1))  # The first round warms the JVMs up.
    if not _Collector.num_bytes:
        raise RuntimeError("No trace has arrived.")
    rates, shares = zip(*rounds, strict=True)
    losses = [100 * (1 - after / before) for before, after in rates]
    loss = f"**{mean(losses):.1f}%** ± {2 * stdev(losses) / len(losses) ** 0.5:.1f}"
    added = f"{mean(after - before for before, after in shares):.2f}"
    rows = [
        ["Output tokens a second", *(report.spread(series) for series in zip(*rates, strict=True)), loss],
        ["The frontend's percentage of the cores", *(report.spread(e, 2) for e in zip(*shares, strict=True)), added],
    ]
    head = ["int8, 16 streams", "Default", "Everything on", "Cost"]
    report.publish("monitoring", report.table(head, rows), arguments)


def _race(*both: Server) -> tuple[list[float], list[float]]:
    """Each server's rate, and its frontend's percentage of the cores. One server runs while the other is stopped."""
    prompts, seconds = load.make_prompts(_NUM_STREAMS), dict.fromkeys(both, 0.0)
    groups = {server: (psutil.Process(server.pid), server.worker()) for server in both}
    before = {server: sum(groups[server][0].cpu_times()[:2]) for server in both}

    def tell(number: signal.Signals, *which: Server) -> None:
        for process in (process for server in which for process in groups[server]):
            process.send_signal(number)

    with ThreadPoolExecutor() as threads, ExitStack() as stack:
        stack.callback(tell, signal.SIGCONT, *both)
        tell(signal.SIGSTOP, *both)
        runs = {server: threads.submit(load.measure_throughput, server.port, prompts, _NUM_STREAMS) for server in both}
        while unfinished := [server for server in both if not runs[server].done()]:
            for server in unfinished:
                start = time.perf_counter()
                tell(signal.SIGCONT, server)
                wait([runs[server]], _TURN_SECONDS)
                tell(signal.SIGSTOP, server)
                seconds[server] += time.perf_counter() - start
    for run in runs.values():
        run.result()
    used = {server: (sum(groups[server][0].cpu_times()[:2]) - before[server]) / allowed_cpus() for server in both}
    rates = [_NUM_STREAMS * load.NUM_NEW_TOKENS / seconds[server] for server in both]
    return rates, [100 * used[server] / seconds[server] for server in both]


@contextmanager
def _scraping(port: int) -> Iterator[None]:
    def scrape() -> None:
        while not done.wait(_SCRAPE_SECONDS):
            with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as response:
                response.read()

    done = threading.Event()
    threading.Thread(target=scrape, daemon=True).start()
    yield
    done.set()


if __name__ == "__main__":
    main()
