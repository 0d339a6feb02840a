"""Metrics, the request's line and traces, read by Prometheus and by OpenTelemetry's own message types."""

import json
import re
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler

import grpc
import httpx
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from harness import CHAT, ROOT, TEXT, Server, at_once, http_site, model_dir, program, saying, user, wait_until

TRACE_ID, PARENT_ID = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
PHASES = ["preprocess", "queue", "prompt", "decode", "postprocess"]
NAME = 'a "b" \\c'
LONG = {"prompt": "a", "max_tokens": 3000, "ignore_eos": True}


class Receiver(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans, self.services = [], set()

    def Export(self, request, _=None):
        for group in request.resource_spans:
            self.services.add(attributes(group.resource)["service.name"])
            self.spans += [span for scope in group.scope_spans for span in scope.spans]
        return trace_service_pb2.ExportTraceServiceResponse()


@contextmanager
def receiving_grpc():
    receiver, listener = Receiver(), grpc.server(ThreadPoolExecutor(1))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(receiver, listener)
    receiver.endpoint = f"127.0.0.1:{listener.add_insecure_port('127.0.0.1:0')}"
    listener.start()
    yield receiver
    listener.stop(0)


@contextmanager
def receiving_http():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            assert self.path == "/v1/traces"
            body = self.rfile.read(int(self.headers["content-length"]))
            receiver.Export(trace_service_pb2.ExportTraceServiceRequest.FromString(body))
            self.send_response(200)
            self.end_headers()

    receiver = Receiver()
    with http_site(Handler) as url:
        receiver.endpoint = f"{url}/v1/traces"
        yield receiver


def attributes(holder):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in holder.attributes}


@pytest.fixture(scope="module")
def receiver():
    with receiving_grpc() as receiver:
        yield receiver


@pytest.fixture(scope="module")
def server(tiny_dir, tmp_path_factory, receiver):
    folder = model_dir(tmp_path_factory.mktemp("m") / NAME, f"option.model_id={tiny_dir}")
    options = ["--json-output", "-o", "tgi_metrics=true", "-o", "option.max_rolling_batch_size=1"]
    variables = {"SERVING_PROMETHEUS": "true", "OTLP_ENDPOINT": receiver.endpoint}
    with Server([folder, *options, "--otlp-service-name", "mill"], variables=variables) as server:
        yield server.ready()
        assert all({"timestamp", "level", "message"} <= json.loads(each).keys() for each in server.log.splitlines())


def ask(server, request_id, route=TEXT, headers=None, **body):
    response = server.http.post(route, json=body, headers={"x-request-id": request_id, **(headers or {})})
    return response, line_of(server, request_id)


def line_of(server, request_id):
    server.wait_for_log(re.escape(json.dumps(request_id)) + ".*\n")
    (line,) = (each for each in map(json.loads, server.log.splitlines()) if each.get("id") == request_id)
    return line


def figure(server, name):
    lines = server.http.get("/server/metrics").text.splitlines()
    return sum(float(each.split()[-1]) for each in lines if re.match(name + "[{ ]", each))


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_is_counted_once_in_its_line_and_under_every_name(server, stream):
    body = {"prompt": [5 + stream] * 70, "max_tokens": 9, "ignore_eos": True, "stream": stream}
    growth = {
        "headrace_prompt_tokens_total": 140,
        "headrace_cached_tokens_total": 64,
        "headrace_generated_tokens_total": 18,
        "headrace_queue_time_seconds_count": 3,
        "headrace_time_to_first_token_seconds_count": 2,
        "headrace_time_between_tokens_seconds_count": 16,
        "tgi_request_count": 3,
        "tgi_request_success": 2,
        'tgi_request_failure{err="validation".*"}': 1,
        "tgi_request_generated_tokens_sum": 18,
        "tgi_request_duration_count": 2,
        "Response_2XX_total": 2,
        "Response_4XX_total": 1,
    }
    before = {name: figure(server, name) for name in growth}
    _, line = [ask(server, f"count {stream} {each}", **body)[1] for each in range(2)]
    assert ask(server, f"refused {stream}", prompt="a", top_p=7)[1]["status"] == 400
    assert {name: figure(server, name) - before[name] for name in growth} == growth
    expected = {"prompt_tokens": 70, "cached_tokens": 64, "generated_tokens": 9, "status": 200, "model": NAME}
    assert expected.items() <= line.items()
    assert sum(line[f"{each}_ms"] for each in PHASES) == pytest.approx(line["total_ms"], abs=0.3)
    assert (figure(server, "OutputTokens"), figure(server, "DJLServingStart_total")) == (9, 1)
    assert figure(server, "RequestLatency") == pytest.approx(1000 * line["total_ms"], abs=60)


def test_the_time_behind_another_request_is_the_queues(server):
    def second():
        wait_until(lambda: server.metric("running_requests"))
        return ask(server, "second", prompt="a", max_tokens=1)[1]

    first, behind = at_once(lambda: ask(server, "first", **LONG)[1], second)
    assert [max(PHASES, key=lambda phase: each[f"{phase}_ms"]) for each in (first, behind)] == ["decode", "queue"]


def test_tokens_count_as_they_come_and_a_client_that_leaves_has_its_line(server):
    before = server.metric("generated_tokens_total")
    with server.open_request(TEXT, **{**LONG, "max_tokens": 99_000}):
        wait_until(lambda: server.metric("generated_tokens_total") > before + 10)
    line = json.loads(server.wait_for_log(r'.*"status":499.*\n')[0])
    assert (line["prompt_tokens"], line["generated_tokens"]) == (2, server.metric("generated_tokens_total") - before)


def test_a_request_that_outlives_its_worker_is_counted_once(server):
    def kill():
        wait_until(lambda: server.metric("generated_tokens_total") > before + 10)
        server.workers()[0].send_signal(signal.SIGKILL)

    before = server.metric("generated_tokens_total")
    (_, line), _ = at_once(lambda: ask(server, "survivor", **LONG), kill)
    assert (line["status"], line["resumed"], line["worker"], line["generated_tokens"]) == (200, 1, 2, 3000)
    counts = [server.metric(each) for each in ("resumed_requests_total", "worker_restarts_total")]
    assert [*counts, server.metric("generated_tokens_total") - before] == [1, 1, 3000]


def test_djls_filter_picks_metrics_by_name(server):
    text = server.http.get("/server/metrics", params={"name[]": ["RollingBatchSize", "DJLServingStart"]}).text
    assert re.findall(r"(?m)^\w+", text) == ["DJLServingStart_total", "RollingBatchSize"]


def test_a_trace_continues_the_callers(server, receiver):
    unsampled = {"traceparent": f"00-{'1' * 32}-{PARENT_ID}-00"}
    assert "trace_id" not in ask(server, "unsampled", headers=unsampled, prompt="a", max_tokens=1)[1]
    own = ask(server, "garbled", headers={"traceparent": "00-zz"}, prompt="a", max_tokens=1)[1]["trace_id"]
    caller = {"traceparent": f"00-{TRACE_ID}-{PARENT_ID}-01"}
    _, line = ask(server, "traced", CHAT, caller, messages=user("secret"), max_tokens=5, ignore_eos=True)
    wait_until(lambda: any(each.trace_id.hex() == TRACE_ID and each.name.startswith("POST") for each in receiver.spans))
    *phases, root = (each for each in receiver.spans if each.trace_id.hex() == TRACE_ID)
    assert (root.name, root.parent_span_id.hex(), line["trace_id"]) == (f"POST {CHAT}", PARENT_ID, TRACE_ID)
    expected = {"gen_ai.request.model": NAME, "gen_ai.usage.output_tokens": 5, "headrace.request_id": "traced"}
    assert expected.items() <= attributes(root).items()
    assert [(each.name, each.parent_span_id) for each in phases] == [(name, root.span_id) for name in PHASES]
    millis = [(each.end_time_unix_nano - each.start_time_unix_nano) / 1e6 for each in (*phases, root)]
    assert millis == pytest.approx([line[f"{each}_ms"] for each in (*PHASES, "total")], abs=0.06)
    traces = {each.trace_id.hex() for each in receiver.spans}
    assert (own in traces, "1" * 32 in traces, receiver.services) == (True, False, {"mill"})
    assert "secret" not in str(receiver.spans) + server.log


def test_a_stream_that_fails_after_its_200_is_no_success(tmp_path):
    with Server([model_dir(tmp_path / "probe", code="probe.py")]) as server:
        for ending in ("1 / 0", "__import__('os')._exit(1)"):
            stream = f"Output().add_stream_content({ending} if each else 'a' for each in range(2))"
            assert server.ready().act("probe", "evaluate", content=stream).status_code == 200
        server.wait_for_log("(?s)status=424 .*status=503 .*error=worker_lost")
        assert [server.metric("requests_total", status=each) for each in (200, 424, 503)] == [0, 1, 1]


def test_the_plain_line_keeps_a_clients_text_as_text_and_the_last_spans_leave_at_shutdown(tmp_path):
    folder = model_dir(tmp_path / "plain", code=saying("hi"))
    with receiving_http() as receiver, Server([folder, "--otlp-endpoint", receiver.endpoint]) as server:
        server.ready().http.post("/invocations", headers={"x-request-id": 'a" status=500'})
        server.http.post("/nowhere", headers={"x-request-id": "lost"})
        assert not re.search("tgi_|Response_", server.http.get("/metrics").text)
        server.process.terminate()
        server.process.wait()
        served, lost = re.findall(r"(?m)^[\d-]{10} [\d:]{8} INFO  Request (.*)", server.log)
    assert re.fullmatch(
        r'id="a\\" status=500" method=POST path=/invocations status=200 (\w+_ms=[\d.]+ ){6}prompt_tokens=0 '
        r"cached_tokens=0 generated_tokens=0 model=plain worker=1 trace_id=\w{32}",
        served,
    )
    assert lost.startswith("id=lost method=POST path=/nowhere status=404 total_ms=")
    assert ({"POST /invocations", "decode", "POST"} <= {e.name for e in receiver.spans}, receiver.services) == (
        True,
        {"headrace"},
    )


def test_a_collector_that_is_away_costs_one_line(tmp_path):
    with Server([model_dir(tmp_path, code=saying("hi")), "--otlp-endpoint", "127.0.0.1:1"]) as server:
        assert server.ready().post("/invocations").text == "hi"
        server.wait_for_log("Failed to export .*127.0.0.1:1\n")
        assert "\tat " not in server.log


@pytest.mark.parametrize("endpoint", ["ftp://a:1", "http://", "a b", "http://a:99999", "http://user:word@a"])
def test_a_bad_endpoint_stops_the_start(endpoint):
    with Server(["--otlp-endpoint", endpoint]) as server:
        assert (server.process.wait(), "otlp_endpoint" in server.log, "expected" in server.log) == (1, True, True)


@contextmanager
def scraping(server, folder):
    target = {"job_name": "headrace", "static_configs": [{"targets": [server.url.removeprefix("http://")]}]}
    (folder / "config").write_text(json.dumps({"global": {"scrape_interval": "250ms"}, "scrape_configs": [target]}))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    flags = ["--config.file=config", "--storage.tsdb.path=data", f"--web.listen-address={address}"]
    with subprocess.Popen([program("prometheus"), *flags], cwd=folder, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert any("Server is ready" in line for line in process.stderr)
            yield httpx.Client(base_url=f"http://{address}/api/v1", trust_env=False)
        finally:
            process.kill()


def test_prometheus_gives_a_figure_for_every_query_of_the_dashboard(server, tmp_path):
    dashboard = json.loads((ROOT / "deploy/grafana.json").read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", dashboard["templating"]["list"][1]["query"]).groups()

    def has_figure(query):
        text = query.replace("$model", ".*").replace("$__rate_interval", "1m")
        results = prometheus.get("/query", params={"query": text}).raise_for_status().json()["data"]["result"]
        return results and all(each["metric"]["model"] == NAME and each["value"][1] != "NaN" for each in results)

    def are_all_answered():
        server.text([7, 8, 9] * 20, max_tokens=200, ignore_eos=True, logit_bias={"7": 100})  # It is easy to guess.
        return all(map(has_figure, [each for each in queries if "by (model, status)" not in each] + [metric]))

    with scraping(server, tmp_path) as prometheus:
        wait_until(are_all_answered)
        assert all(map(has_figure, queries))
        assert prometheus.get(f"/label/{label}/values", params={"match[]": metric}).json()["data"] == [NAME]
    assert 0 < server.metric("accepted_tokens_total") <= server.metric("guessed_tokens_total")


def test_the_manual_names_every_metric(server):
    manual = (ROOT / "docs/monitoring.md").read_text()
    names = re.findall(r"(?m)^# TYPE (?:headrace_|tgi_)?(\w+)", server.http.get("/metrics").text)
    assert [each for each in names if not each.endswith("_max") and f"`{each}`" not in manual] == []
