"""However the frontend ends, it leaves nothing behind."""

import signal
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import psutil
import pytest

from harness import TEXT, Server, is_gone, model_dir, wait_until

WITH_A_HELPER = """
import pathlib, subprocess, time
from djl_python import Output

helper = subprocess.Popen(["sleep", "600"], stdin=subprocess.DEVNULL)
print("The helper is", helper.pid, flush=True)
if pathlib.Path("slow").exists():
    time.sleep(600)

def handle(inputs):
    return Output().add("ok")
"""


def test_sigterm_refuses_new_work_and_lets_a_stream_finish(tiny_dir):
    with Server([tiny_dir, "-o", "shutdown_grace_period=200"]) as server, ThreadPoolExecutor() as threads:
        answer = threads.submit(server.ready().events, TEXT, prompt="a", max_tokens=5000, ignore_eos=True)
        wait_until(lambda: server.metric("running_requests"))
        (worker,) = server.workers()
        worker.suspend()  # So that the stream cannot end before the questions below.
        server.process.terminate()
        server.wait_for_log("Shutting down")
        refused = server.post(TEXT, prompt="a")
        assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
        assert [server.http.get(each).status_code for each in ("/ping", "/v2/health/live")] == [503, 200]
        worker.resume()
        assert (len(answer.result()), server.process.wait(), is_gone(worker)) == (5000, 0, True)


def test_after_the_grace_period_a_stream_ends_with_its_error(tiny_dir):
    with Server([tiny_dir, "--graceful-termination-timeout", "1"]) as server:
        endless = {"max_tokens": 99_000, "ignore_eos": True}
        stream = server.ready().openai.completions.create(model="m", prompt="a", stream=True, extra_body=endless)
        server.process.terminate()
        with pytest.raises(openai.APIError, match="The worker stopped"):
            list(stream)
        assert server.process.wait() == 0


@pytest.mark.parametrize("state", ["loading", "ready", "frozen"])
@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL], ids=lambda each: each.name)
def test_no_descendant_and_no_file_is_left(tmp_path, ending, state):
    folder = model_dir(tmp_path, code=WITH_A_HELPER)
    if state == "loading":
        (folder / "slow").touch()
    with tempfile.TemporaryDirectory() as short:  # For a socket's path.
        arguments = [folder, *(["-o", f"management_address=unix:{short}/m"] if ending == signal.SIGTERM else [])]
        with Server(arguments, variables={"JAVA_OPTS": f"-Djava.io.tmpdir={short}", "TMPDIR": short}) as server:
            helper = psutil.Process(int(server.wait_for_log(r"The helper is (\d+)")[1]))
            worker = helper.parent()
            if state != "loading":
                server.ready()
            if state == "frozen":
                worker.suspend()
            server.process.send_signal(ending)
            assert server.process.wait() == (0 if ending == signal.SIGTERM else -ending)
            wait_until(lambda: is_gone(worker) and is_gone(helper))
            assert ([*Path(short).iterdir()], "Error" in server.log) == ([], False)


def test_a_dead_workers_children_go_with_it(tmp_path):
    with Server([model_dir(tmp_path, code=WITH_A_HELPER)]) as server:
        helper = psutil.Process(int(server.ready().wait_for_log(r"The helper is (\d+)")[1]))
        helper.parent().kill()
        wait_until(lambda: is_gone(helper))
        assert server.post("/invocations").text == "ok"
