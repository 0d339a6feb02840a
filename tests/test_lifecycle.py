"""Starting, failing to start, losing a worker and stopping."""

import os
import shutil
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

import headrace
from harness import HEADRACE, TEXT, Server, is_gone, wait_until
from headrace.planning.machine import allowed_cpus


def test_a_model_that_cannot_come_back_fails_the_ping(tiny_dir, tmp_path):
    folder = shutil.copytree(tiny_dir, tmp_path / "doomed")
    with Server([folder]) as server:
        (worker,) = wait_for_workers(server.ready(), 1)
        (folder / "model.safetensors").write_bytes(b"")
        worker.kill()
        wait_until(lambda: server.http.get("/ping").status_code == 503)
        assert server.post("/invocations", inputs="a").status_code == 503
        assert "model.safetensors" in server.log


def wait_for_workers(server, count):
    wait_until(lambda: len(server.workers()) == count)
    return server.workers()


def test_ping_waits_for_the_model_and_unseeded_answers_differ_after_each_start(tiny_dir):
    texts = set()
    for _ in range(3):
        with Server([tiny_dir]) as server:
            assert server.connect().http.get("/ping").status_code == 503
            texts.add(server.text("Name a colour for a boat.", temperature=0.8, max_tokens=40, ignore_eos=True))
            assert server.http.get("/ping").status_code == 200
    assert len(texts) == 3


def test_threads_follow_the_affinity_mask(tiny_dir):
    with Server([tiny_dir], preexec_fn=lambda: os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])) as server:
        assert server.wait_for_log(r"(\d+) compute threads in each worker, (\d+) CPUs allowed").groups() == ("1", "1")


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_workers_share_the_cpus_and_none_outlives_the_frontend(tiny_dir, ending, tmp_path_factory):
    tmp_path = tmp_path_factory.mktemp("t")  # A socket's path must be short.
    with Server(
        [tiny_dir, "-o", "minWorkers=2"], env={**os.environ, "JAVA_OPTS": f"-Djava.io.tmpdir={tmp_path}"}
    ) as server:
        workers = wait_for_workers(server.ready(), 2)
        assert f"{max(1, allowed_cpus() // 2)} compute threads" in server.log
        server.process.send_signal(ending)
        wait_until(lambda: all(map(is_gone, workers)))
        assert list(tmp_path.iterdir()) == []


def test_the_server_and_the_python_api_read_an_untidy_file_alike(tiny_dir, tmp_path):
    lines = [
        f"\ufeffoption.model_id = {tiny_dir}  ",
        'option.dtype = "FP32" # exact',
        "option.tgi_compat=TRUE",
        "option.max_modle_len=5",
    ]
    (tmp_path / "serving.properties").write_bytes("\r\n".join([*lines, "option.max_model_len : 50\t"]).encode())
    with Server([tmp_path, "-o", "option.max_model_len=40"]) as server:
        (answer,) = server.ready().json("/invocations", inputs="a", parameters={"max_new_tokens": 5})
        expected = headrace.LLM(tmp_path).generate("a", temperature=0, max_tokens=5)
        assert [each["logprob"] for each in answer["details"]["tokens"]] == expected.logprobs
        assert server.openai.models.list().data[0].max_model_len == 40
        assert server.log.count("Did you mean option.max_model_len?") == 1


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("option.dtype=fp33", "{file}: option.dtype=fp33: expected one of auto, fp32, bf16, fp16, int8"),
        ("option.model_id=/no/such/model", "{file}: option.model_id=/no/such/model: there is no such folder"),
        (
            "option.model_id=nobody/nothing",
            "{file}: option.model_id=nobody/nothing: there is no such folder, and the Hub",
        ),
        ("option.max_model_len=999999", "{file}: option.max_model_len=999999: the model has only 100000 positions"),
        ("option.model_id=", "{folder}: there is no model here: looked for config.json, model.py, a .gguf"),
    ],
)
def test_a_bad_setting_stops_the_start_with_one_plain_message(line, message, tiny_dir, tmp_path):
    file = tmp_path / "serving.properties"
    file.write_text(f"option.model_id={tiny_dir}\n{line}\n")
    with Server([tmp_path], env={**os.environ, "HF_HUB_OFFLINE": "1"}) as server:
        assert server.process.wait() == 1
        (error,) = [each for each in server.log.splitlines() if " INFO " not in each]
        assert error.startswith("Error: " + message.format(file=file, folder=tmp_path))


def test_a_port_in_use_stops_the_start(smol, tiny_dir):
    port = smol.url.rpartition(":")[2]
    result = subprocess.run([HEADRACE, "serve", tiny_dir, "--port", port], capture_output=True, text=True, check=False)
    assert (result.returncode, result.stderr) == (
        1,
        f"Error: Cannot listen on 127.0.0.1:{port}: Address already in use\n",
    )


def test_the_frontend_also_runs_on_the_jdk_that_java_home_names(tiny_dir):
    home = Path(shutil.which("javac")).resolve().parent.parent
    with Server([tiny_dir], env={**os.environ, "JAVA_HOME": str(home)}) as server:
        assert server.ready().post(TEXT, prompt="a").status_code == 200
        assert Path(psutil.Process(server.process.pid).exe()).is_relative_to(home)
