"""`python -m benchmarks.overhead`: what the frontend and a worker cost a request whose handler does nothing."""

import selectors
import socket
import time
from contextlib import ExitStack
from statistics import median, quantiles

from benchmarks import report, servers

_HANDLER = 'from djl_python import Output\n\n\ndef handle(inputs):\n    return Output().add("done")\n'
_CALL = b"POST /invocations HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\nContent-Length: 2\r\n\r\n{}"
_PING = b"GET /ping HTTP/1.1\r\nHost: x\r\n\r\n"
_CASES = {
    "Handler, 1 connection": (_CALL, b"done", 1),
    "Handler, 16 connections": (_CALL, b"done", 16),
    "`/ping`, which needs no worker, 1 connection": (_PING, b"}}", 1),
}
_ROUND_SECONDS = 2


def main() -> None:
    arguments = report.parser(__spec__.name, __doc__, num_rounds=5).parse_args()
    (model_dir := servers.WORK_DIR / "nothing").mkdir(parents=True, exist_ok=True)
    (model_dir / "model.py").write_text(_HANDLER)
    with servers.headrace(model_dir, generates=False) as server:
        # The first round warms the JVM up.
        _, *rounds = ([_measure(server.port, *case) for case in _CASES.values()] for _ in range(arguments.rounds + 1))
    rows = []
    for name, samples in zip(_CASES, zip(*rounds, strict=True), strict=True):
        millis = [1000 * latency for sample in samples for latency in sample]
        rate = report.spread([len(latencies) / _ROUND_SECONDS for latencies in samples], 0)
        rows.append([name, f"{median(millis):.2f} ms", f"{quantiles(millis, n=100)[-1]:.2f} ms", rate])
    report.publish("overhead", report.table(["", "Median", "99th percentile", "Requests a second"], rows), arguments)


def _measure(port: int, request: bytes, ending: bytes, num_connections: int) -> list[float]:
    """Each request's latency in seconds. A connection sends its next request when it has the last answer."""
    seconds = []
    with ExitStack() as stack, selectors.DefaultSelector() as selector:
        started = {
            stack.enter_context(socket.create_connection(("127.0.0.1", port))): 0.0 for _ in range(num_connections)
        }
        for connection in started:
            selector.register(connection, selectors.EVENT_READ, connection)
            started[connection] = time.perf_counter()
            connection.sendall(request)
        deadline = time.perf_counter() + _ROUND_SECONDS
        while time.perf_counter() < deadline:
            for connection in (key.data for key, _ in selector.select()):
                answer = connection.recv(4096)
                if not (answer.startswith(b"HTTP/1.1 200") and answer.endswith(ending)):
                    raise RuntimeError(f"Not the whole answer: {answer!r}")
                seconds.append((now := time.perf_counter()) - started[connection])
                started[connection] = now
                connection.sendall(request)
    return seconds


if __name__ == "__main__":
    main()
