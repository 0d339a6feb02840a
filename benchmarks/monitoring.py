"""`python -m benchmarks.monitoring`: what metrics and traces cost 16 streams."""

import itertools
import threading
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from statistics import mean, stdev

import psutil

from benchmarks import load, report, servers
from benchmarks.servers import Server
from headrace.backends.machine import allowed_cpus

_NUM_STREAMS, _SCRAPE_SECONDS = 16, 1
_SEEDS = itertools.count()


class _Collector(BaseHTTPRequestHandler):
    num_bytes = 0

    def do_POST(self) -> None:
        _Collector.num_bytes += len(self.rfile.read(int(self.headers["content-length"])))
        self.send_response_only(200)
        self.end_headers()


def main() -> None:
    arguments = report.parser(__spec__.name, __doc__, num_rounds=20).parse_args()
    collector = ThreadingHTTPServer(("127.0.0.1", 0), _Collector)
    threading.Thread(target=collector.serve_forever, daemon=True).start()
    all_on = [f"otlp_endpoint=127.0.0.1:{collector.server_port}/v1/traces", "tgi_metrics=true", "djl_metrics=true"]
    serve = partial(servers.headrace, load.model_dir(), "quantize=int8", "speculate=0")
    with serve() as plain, serve(settings=all_on) as watched:
        pairs = []
        for number in range(arguments.rounds + 1):
            prompts, order = load.make_prompts(_NUM_STREAMS, next(_SEEDS)), (plain, watched)[:: (-1) ** number]
            results = {each: _measure(each, prompts, each is watched) for each in order}
            pairs.append((results[plain], results[watched]))
    if not _Collector.num_bytes:
        raise RuntimeError("No trace has arrived.")
    _, *pairs = pairs  # The first warms the JVMs up.
    rates, shares = ([(before[each], after[each]) for before, after in pairs] for each in range(2))
    losses = [100 * (1 - after / before) for before, after in rates]
    loss = f"**{mean(losses):.1f}%** ± {2 * stdev(losses) / len(losses) ** 0.5:.1f}"
    added = f"**{mean(after - before for before, after in shares):.2f}%**"
    rows = [
        ["Output tokens a second", *(report.spread(each) for each in zip(*rates, strict=True)), loss],
        [
            "The frontend's share of the cores, %",
            *(report.spread(each, 2) for each in zip(*shares, strict=True)),
            added,
        ],
    ]
    report.publish(
        "monitoring", report.table(["int8, 16 streams", "Default", "Everything on", "Cost"], rows), arguments
    )


def _measure(server: Server, prompts: list[list[int]], is_scraped: bool) -> tuple[float, float]:
    """The rate, and the frontend's percentage of the cores."""
    frontend = psutil.Process(server.pid)
    before, start = sum(frontend.cpu_times()[:2]), time.perf_counter()
    with _scraping(server.port, is_scraped):
        rate = load.measure_throughput(server.port, prompts, _NUM_STREAMS)
    return rate, 100 * (sum(frontend.cpu_times()[:2]) - before) / (time.perf_counter() - start) / allowed_cpus()


@contextmanager
def _scraping(port: int, is_on: bool) -> Iterator[None]:
    def scrape() -> None:
        while is_on and not done.wait(_SCRAPE_SECONDS):
            with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as response:
                response.read()

    done = threading.Event()
    threading.Thread(target=scrape, daemon=True).start()
    yield
    done.set()


if __name__ == "__main__":
    main()
