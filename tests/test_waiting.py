"""Nobody waits in silence, or behind work that is long or abandoned."""

import signal
import time
from contextlib import ExitStack

import anthropic
import pytest

from harness import CHAT, KEEP_ALIVE, PING, TEXT, Server, model_dir, user, wait_until
from tiny_models import save_bert

# Each step waits while the file `hold` exists, gives no token while `idle` does, and fails if `poison` does.
# Parsing is counted in `parsed`.
HOOKS = """
import os, sys, time
from pathlib import Path
HERE = Path(__file__).parent
if "headrace.worker" in sys.orig_argv:
    from headrace.engine import engine
    from headrace.text import chat

    def step(self, real=engine.Engine.step):
        while (HERE / "hold").exists():
            time.sleep(0.01)
        if (HERE / "idle").exists():  # As a step of a long prefill is.
            return time.sleep(0.01) or []
        if (HERE / "poison").exists():
            return [engine.RequestFailed(request_id, "Poisoned.") for request_id in self._live]
        return real(self)

    def check_size(*arguments, real=chat._check_size):
        with (HERE / "parsed").open("a") as file:
            file.write("x")
        while (HERE / "hold parsing").exists():
            time.sleep(0.01)
        real(*arguments)

    engine.Engine.step, chat._check_size = step, check_size
"""
SILENT_HANDLER = """
import os, time
from djl_python import Output

def events(flag):
    yield "data: one\\n\\n"
    while not os.path.exists(flag):
        time.sleep(0.01)
    yield "data: two\\n\\n"

def handle(inputs):
    if not inputs.is_empty():
        output = Output().add_property("Content-Type", "text/event-stream")
        return output.add_stream_content(events(inputs.get_as_string()), None)
"""


@pytest.fixture(scope="module")
def hooks(tmp_path_factory):
    (folder := tmp_path_factory.mktemp("hooks")).joinpath("sitecustomize.py").write_text(HOOKS)
    return folder


@pytest.fixture(scope="module")
def server(tiny_dir, hooks):
    with Server([tiny_dir], variables={"PYTHONPATH": hooks}) as server:
        yield server.ready()
        assert "Traceback" not in server.log


@pytest.fixture
def flag(hooks):
    """Gives a flag's file. None outlasts the test."""
    yield hooks.joinpath
    for name in ("hold", "hold parsing", "idle", "poison", "parsed"):
        (hooks / name).unlink(missing_ok=True)


def test_a_long_prefill_is_filled_with_keep_alives_that_clients_pass_over(server, flag):
    client = anthropic.Anthropic(base_url=server.url, api_key="unused", max_retries=0)
    body = {"model": "m", "messages": user("a"), "max_tokens": 3, "stream": True}
    flag("idle").touch()
    with client.messages.with_streaming_response.create(**body) as response:
        assert next(response.iter_bytes()) == PING
    stream = server.openai.chat.completions.create(**body, extra_body={"ignore_eos": True})
    flag("idle").unlink()
    assert [chunk.choices[0].finish_reason for chunk in stream][-1] == "length"


def test_a_failure_keeps_its_status_until_a_keep_alive_has_opened_the_stream(server, flag):
    body = {"prompt": "a", "stream": True}
    flag("poison").touch()
    assert server.post(TEXT, **body).status_code == 500
    flag("hold").touch()
    with server.http.stream("POST", TEXT, json=body) as response:
        flag("hold").unlink()
        assert response.read().replace(KEEP_ALIVE, b"").startswith(b'data: {"error":{"message":"Poisoned."')
    assert response.content.startswith(KEEP_ALIVE)


def test_a_stream_is_kept_alive_while_its_worker_is_away(server):
    body = {"prompt": "a", "max_tokens": 3000, "ignore_eos": True, "stream": True}
    with server.http.stream("POST", TEXT, json=body) as response:
        lines, (worker,) = response.iter_lines(), server.workers()
        worker.send_signal(signal.SIGSTOP)
        assert KEEP_ALIVE.decode().strip() in lines
        worker.kill()
        assert "data: [DONE]" in lines


def test_a_stream_that_a_handler_leaves_to_the_engine_gets_keep_alives(tiny_dir, hooks, flag, tmp_path):
    settings = f"option.model_id={tiny_dir}", "option.entryPoint=djl_python.lmi_vllm.vllm_async_service"
    folder = model_dir(tmp_path / "m", *settings, code="def handle(inputs): ...\n")
    with Server([folder], variables={"PYTHONPATH": hooks}) as server:
        server.ready()
        flag("idle").touch()
        with server.http.stream("POST", TEXT, json={"prompt": "a", "stream": True}) as response:
            flag("idle").unlink()
            assert response.read().startswith(KEEP_ALIVE)
        assert response.content.endswith(b"data: [DONE]\n\n")


def test_a_handlers_events_get_keep_alives_between_them(tmp_path):
    with (
        Server([model_dir(tmp_path / "m", code=SILENT_HANDLER)]) as server,
        server.ready().http.stream("POST", "/invocations", content=str(tmp_path / "go")) as response,
    ):
        chunks = response.iter_bytes()
        assert [next(chunks), next(chunks)] == [b"data: one\n\n", KEEP_ALIVE]
        (tmp_path / "go").touch()
        assert b"".join(chunks).endswith(b"data: two\n\n")


def test_large_bodies_hold_up_no_small_one_and_are_not_parsed_once_abandoned(server, flag):
    flag("hold parsing").touch()
    with ExitStack() as stack:
        for _ in range(20):
            stack.enter_context(server.open_request(CHAT, messages=user("a" * 50_000), max_tokens=1))
        server.wait_until_running(20)
        wait_until(flag("parsed").exists)
        assert server.post(TEXT, prompt="a", max_tokens=1).status_code == 200
    server.post(TEXT, prompt="a", max_tokens=1)  # By its end the worker has heard of the hang-ups.
    flag("hold parsing").unlink()
    server.wait_until_idle()
    assert len(flag("parsed").read_text()) < 5


@pytest.mark.parametrize(
    ("head", "long", "short"),
    [
        ("BertModel", {"input": ["a " * 500] * 2048}, {"input": "a"}),
        ("BertForSequenceClassification", {"inputs": ["a " * 240] * 2048}, {"inputs": "a"}),
    ],
    ids=["embeddings", "a pipeline"],
)
def test_a_long_task_lets_others_pass_outlasts_the_time_out_and_can_be_cancelled(tmp_path, head, long, short):
    folder = save_bert(tmp_path, head, hidden_size=256, num_hidden_layers=24, intermediate_size=1024)  # Many minutes.
    with Server([folder, "-o", "option.predict_timeout=5"]) as server:
        with server.ready().open_request("/invocations", **long):
            server.wait_until_running(1)
            assert server.post("/invocations", **short).status_code == 200
            time.sleep(6)
            assert server.metric("running_requests") == 1
        server.wait_until_idle()
        assert server.metric("worker_restarts_total") == 0
