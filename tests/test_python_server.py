"""`headrace.Server`, which drives the frontend through py4j."""

import logging
import re
import signal
import subprocess
import sys

import httpx
import psutil
import pytest
from py4j.java_gateway import GatewayParameters, JavaGateway
from py4j.protocol import Py4JError

import headrace
from harness import is_gone, model_dir, saying, wait_until

SCRIPT = "import headrace, sys; headrace.Server().load(sys.argv[1]); print(flush=True); input()"


def listening(pid):
    return {each.laddr for each in psutil.Process(pid).net_connections() if each.status == psutil.CONN_LISTEN}


def test_models_are_loaded_scaled_and_unloaded(tiny_dir, tmp_path, caplog, monkeypatch):
    caplog.set_level(logging.INFO, "headrace.server")
    with headrace.Server(api_key="k") as server:
        http = httpx.Client(base_url=server.url, headers={"x-api-key": "k"}, trust_env=False, timeout=None)
        assert (server.models(), httpx.get(f"{server.url}/v1/models", trust_env=False).status_code) == ([], 401)
        tiny = server.load(tiny_dir, max_model_len=64, engine="native", job_queue_size=3)
        worker = headrace.WorkerStatus(1, "READY", 0, tiny.workers[0].pid, None)
        assert tiny == headrace.ModelStatus("tiny", None, "READY", 1, 1, 0, (worker,))
        assert http.get("/v1/models").json()["data"][0]["max_model_len"] == 64
        monkeypatch.chdir(model_dir(tmp_path / "here", code=saying("hi")))
        assert server.load(".", name="org/hello", version="2").version == "2"
        assert http.post("/predictions/org/hello").text == "hi"
        scaled = server.scale("org/hello/2", min_workers=2)
        assert (scaled.max_workers, [each.state for each in scaled.workers]) == (2, ["READY"] * 2)
        processes = [psutil.Process(each.pid) for each in (worker, *scaled.workers)]
        assert not any(re.search("(?i)gateway|SERVING_API_KEY", str(each.environ())) for each in processes)
        server.unload("org/hello")
        assert (server.models(), [*map(is_gone, processes)]) == ([tiny], [False, True, True])
    assert is_gone(processes[0])
    assert any('path="/predictions/org/hello" key="default" status=200' in each for each in caplog.messages)
    server.close()
    with pytest.raises(headrace.HeadraceError, match="has stopped"):
        server.models()


def test_it_listens_where_it_is_told(tmp_path):
    with headrace.Server(inference_address=f"unix:{tmp_path}/s") as server:
        http = httpx.Client(transport=httpx.HTTPTransport(uds=f"{tmp_path}/s"))
        assert (server.url, http.get("http://any/ping").status_code) == (f"unix:{tmp_path}/s", 200)


def test_faults_are_python_exceptions_and_the_gateway_needs_its_secret(tmp_path):
    folder, invalid, config = (
        model_dir(tmp_path / "a", code=saying("")),
        headrace.InvalidRequestError,
        headrace.ConfigError,
    )
    with headrace.Server() as server:
        frontend = psutil.Process(server.load(folder).workers[0].pid).ppid()
        for call, kind, words in [
            (lambda: server.load(folder), invalid, "already registered"),
            (lambda: server.load(tmp_path / "none"), config, "no such file"),
            (lambda: server.load(folder, name="b", max_modle_len=1), config, "Did you mean"),
            (lambda: server.load(folder, name="b", minWorkers="many"), config, "Server.load.*whole number"),
            (lambda: server.load(folder, name="a\nb"), invalid, "one line"),
            (lambda: server.scale("b", min_workers=1), invalid, "There is no model 'b'"),
            (lambda: server.scale("a", min_workers=3, max_workers=2), invalid, "max_worker"),
            (lambda: server.scale("a", min_workers=-1), invalid, "from 0 up"),
            (lambda: headrace.Server(port="abc"), config, "expected a port"),
            (lambda: server.scale("a"), invalid, "required"),
            (lambda: server.unload("b"), invalid, "There is no model 'b'"),
            (lambda: headrace.Server(port=httpx.URL(server.url).port), config, "Cannot listen"),
            (lambda: headrace.Server(apikey="k"), config, "Did you mean api_key"),
        ]:
            with pytest.raises(kind, match=words):
                call()
        (gateway,) = (each for each in listening(frontend) if each.port != httpx.URL(server.url).port)
        assert gateway.ip.endswith("127.0.0.1")
        for secret in (None, "guess"):
            stranger = JavaGateway(gateway_parameters=GatewayParameters(port=gateway.port, auth_token=secret))
            with pytest.raises(Py4JError):
                stranger.entry_point.unload("a")
        assert [each.name for each in server.models()] == ["a"]


def test_it_dies_with_its_parent(tmp_path):
    command = [sys.executable, "-c", SCRIPT, model_dir(tmp_path, code=saying(""))]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        descendants = psutil.Process(parent.pid).children(recursive=True)
        parent.send_signal(signal.SIGKILL)
    assert len(descendants) >= 2
    wait_until(lambda: all(map(is_gone, descendants)))


def test_a_server_from_the_command_line_has_no_gateway(smol):
    assert len(listening(smol.process.pid)) == 1
