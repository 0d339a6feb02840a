"""`python -m benchmarks.monitoring`: the throughput cost of metrics and traces, on 16 streams."""

import threading
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from statistics import mean

import psutil

from benchmarks import load, report, servers
from benchmarks.servers import Server
from benchmarks.turns import mean_loss, take_turns
from headrace.planning.machine import allowed_cpus

_NUM_STREAMS, _SCRAPE_SECONDS = 16, 2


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
    loss = mean_loss(list(rates))
    added = f"{mean(after - before for before, after in shares):.2f}"
    rows = [
        ["Output tokens a second", *(report.spread(series) for series in zip(*rates, strict=True)), loss],
        ["The frontend's percentage of the cores", *(report.spread(e, 2) for e in zip(*shares, strict=True)), added],
    ]
    head = ["int8, 16 streams", "Default", "Everything on", "Cost"]
    report.publish("monitoring", report.table(head, rows), arguments)


def _race(*both: Server) -> tuple[list[float], list[float]]:
    """Each server's rate, and its frontend's percentage of the cores."""
    frontends = [psutil.Process(server.pid) for server in both]
    before = [sum(frontend.cpu_times()[:2]) for frontend in frontends]
    seconds = take_turns(list(both), _NUM_STREAMS)
    used = [sum(frontend.cpu_times()[:2]) - start for frontend, start in zip(frontends, before, strict=True)]
    shares = [100 * own / allowed_cpus() / whole for own, whole in zip(used, seconds, strict=True)]
    return [_NUM_STREAMS * load.NUM_NEW_TOKENS / own for own in seconds], shares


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
