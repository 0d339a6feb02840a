"""Dropping models into a watched store."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest

from harness import Server, is_gone, model_dir, saying, wait_until
from tiny_models import replace_keeping_size_and_mtime, save_model


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return tmp_path_factory.mktemp("store") / "not yet made"


@pytest.fixture(scope="module")
def server(store):
    with Server(["--model-store", store]) as server:
        assert (server.ready().http.get("/ping").json(), "It has no models" in server.log) == ({}, True)
        yield server
        assert server.metric("worker_restarts_total") == 0


def said(server, name):
    return server.http.post(f"/predictions/{name}", json={"inputs": "a"})


@contextmanager
def under_load(server, name):
    """Yields the answers so far. Every one must be a 200, and so must every ping."""
    answers, stop = [], threading.Event()

    def keep_asking():
        while not stop.is_set():
            response = said(server, name)
            assert (response.status_code, server.http.get("/ping").status_code) == (200, 200), response.text
            answers.append(response.text)
            stop.wait(0.02)  # The new version's load needs the cores too.

    with ThreadPoolExecutor(3) as threads:
        clients = [threads.submit(keep_asking) for _ in range(3)]
        try:
            wait_until(lambda: answers)
            yield answers
        finally:
            stop.set()
        assert [each.result() for each in clients] == [None] * 3


def test_a_changed_model_takes_over_without_a_failed_request_and_a_broken_one_does_not(server, store):
    folder = model_dir(store / "my-model", code=saying("one"))
    wait_until(lambda: said(server, "my_model").text == "one")
    (old,) = server.workers()
    with under_load(server, "my-model") as answers:
        (folder / "model.py").write_text("def handle(:")
        server.wait_for_log("my-model keeps its old version: SyntaxError")
        assert set(answers) == {"one"}
        (folder / "model.py").write_text(saying("two"))
        wait_until(lambda: "two" in answers and is_gone(old))


@pytest.mark.parametrize("backend", ["native", "transformers"])
def test_weights_may_be_copied_over_those_in_use(server, store, tmp_path, backend):
    store.mkdir(exist_ok=True)
    folder = model_dir(save_model(tmp_path / "old"), f"option.engine={backend}").rename(store / backend)
    new = save_model(tmp_path / "new", intermediate_size=40)
    wait_until(lambda: said(server, backend).status_code == 200)
    with under_load(server, backend) as answers:
        shutil.copytree(new, folder, dirs_exist_ok=True)
        wait_until(lambda: server.log.count(f"{backend} is ready") == 2)
        wait_until(lambda: answers[-1] != answers[0])
    assert len(set(answers)) == 2


def test_mending_a_model_whose_load_hangs_starts_it_again(server, store):
    folder = model_dir(store / "stuck", code="import time\nhandle = time.sleep(9999)")
    server.wait_for_log("Loading stuck")
    (folder / "model.py").write_text(saying("mended"))
    wait_until(lambda: said(server, "stuck").text == "mended")


def test_a_directory_that_is_still_being_copied_waits(server, store):
    folder = model_dir(store / "slow", code=saying("slow"))
    model_dir(store / "quick", code=saying("quick"))
    with (folder / "weights.dat").open("wb", buffering=0) as file:
        wait_until(lambda: file.write(b"more") and said(server, "quick").text == "quick")
        assert "Loading slow" not in server.log
    wait_until(lambda: said(server, "slow").text == "slow")


def test_an_archive_is_served_and_other_files_are_passed_over(server, store, tmp_path):
    model_dir(store / ".hidden", code=saying("hidden"))
    (store / "README.md").write_text("Our models")
    shutil.make_archive(store / "packed", "zip", model_dir(tmp_path, code=saying("packed")))
    wait_until(lambda: said(server, "packed").text == "packed")
    assert "hidden" not in server.log


def test_a_removed_model_answers_what_it_holds_and_then_stops(server, store, tmp_path):
    folder = model_dir(store / "leaving", code="probe.py")
    wait_until(lambda: server.act("leaving", "describe").status_code == 200)
    with ThreadPoolExecutor() as threads:
        held = [threads.submit(server.act, "leaving", "wait", content=str(tmp_path / "go")) for _ in range(2)]
        wait_until(lambda: server.metric("queued_requests", model="leaving"))
        shutil.rmtree(folder)
        wait_until(lambda: server.http.get("/models/leaving").status_code == 404)
        (tmp_path / "go").touch()
        (pid,) = {int(each.result().text) for each in held}
    wait_until(lambda: pid not in [each.pid for each in server.workers()])


def test_weights_that_are_replaced_with_the_same_size_and_mtime_are_loaded_again(server, store, tmp_path):
    folder = shutil.move(save_model(tmp_path / "stale"), store)
    wait_until(lambda: said(server, "stale").status_code == 200)
    before = said(server, "stale").text
    other = save_model(tmp_path / "other", initializer_range=0.3) / "model.safetensors"
    replace_keeping_size_and_mtime(Path(folder, "model.safetensors"), other.read_bytes())
    wait_until(lambda: said(server, "stale").text != before)
