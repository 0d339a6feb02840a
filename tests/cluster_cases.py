"""Workers on two Ray nodes. test_cluster.py runs these in namespaces that have no way out."""

import shutil
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import SimpleHTTPRequestHandler
from pathlib import Path

import psutil
import pytest

from harness import TEXT, Server, http_site, model_dir, saying, wait_until
from ray_cluster import ADDRESS, HEAD, Cluster
from tiny_models import save_adapter, save_model

LONG = {"temperature": 1, "seed": 1, "max_tokens": 4000, "ignore_eos": True}
HANDLER = """
import os
from djl_python import Output
from helper import WORD

known = {}

def handle(inputs):
    print("A handler's line")
    known.update(inputs.get_properties())
    return Output().add_as_json([WORD, os.environ["COLOUR"], known["size"]])
"""


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Only the frontend's machine has this folder."""
    folder = tmp_path_factory.mktemp("models")
    save_model(folder / "weights", max_position_embeddings=10_000)
    for name, rank in (("first", 4), ("later", 8)):
        save_adapter(folder / "weights", folder / name, r=rank)
    return folder


@pytest.fixture(scope="module")
def started(models):
    folder = Path(tempfile.mkdtemp())  # Ray's sockets need a short path.
    yield Cluster(folder, models)
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture
def cluster(started):
    started.fill(2)
    return started


def nodes_of(server, name):
    (model,) = server.http.get(f"/models/{name}").json()[0]["models"]
    return [(e["node"], e["requests"]) for e in model["workerGroups"][0]["workers"] if e["status"] == "READY"]


def test_a_handler_gets_its_files_and_settings_and_gives_its_node_back(cluster, models):
    folder = model_dir(models / "own", "option.env=COLOUR=red", "option.size=3", "option.num_cores=2", code=HANDLER)
    with Server(["--ray-address", ADDRESS]) as server:
        server.ready()
        for word in ("one", "other"):  # Each load needs both nodes whole.
            (folder / "helper.py").write_text(f"WORD = {word!r}")
            server.json("/models", url=str(folder), min_worker=2)
            assert (server.json("/invocations"), len(dict(nodes_of(server, "own")))) == ([word, "red", "3"], 2)
            server.http.delete("/models/own").raise_for_status()
        server.wait_for_log("A handler's line")
        (folder / "helper.py").unlink()
        assert "helper" in server.post("/models", url=str(folder)).json()["message"]


def test_the_start_stops_without_the_clusters_token(cluster, models):
    with Server([models / "weights", "--ray-address", ADDRESS], variables={"RAY_AUTH_TOKEN": "wrong"}) as server:
        assert (server.process.wait(), "token" in server.log.splitlines()[-1]) == (1, True)


def test_a_full_set_of_workers_leaves_room_for_another_model(cluster, models):
    (models / "remote.py").write_text(saying("hi"))
    files = partial(SimpleHTTPRequestHandler, directory=models)
    first = model_dir(models / "wide", "minWorkers=2", code=saying("hello"))
    with Server([first, "--ray-address", "auto"]) as server, http_site(files, HEAD) as url:
        server.ready().json("/models", url=str(model_dir(models / "named", f"option.entryPoint={url}/remote.py")))
        assert (server.post("/predictions/named").text, len(dict(nodes_of(server, "wide")))) == ("hi", 2)


def test_a_tensor_parallel_group_answers_as_one_worker_does(cluster, models):
    settings = ["option.model_id=../weights", "option.engine=transformers", "option.dtype=fp32"]
    split = model_dir(models / "split", *settings, "option.tensor_parallel_degree=2", f"option.ray_address={ADDRESS}")
    with Server([split, model_dir(models / "whole", *settings)]) as server:
        first, second = (server.ready().text("Once", model=each, ignore_eos=True) for each in ("split", "whole"))
        ranks = [each for each in psutil.process_iter(["cmdline"], []) if "headrace.worker" in each.info["cmdline"]]
        places = Counter(Path(f"/proc/{each.pid}/ns/net").readlink() for each in ranks)
        del places[Path("/proc/self/ns/net").readlink()]
        assert (first, [*places.values()]) == (second, [2])
        assert [nodes_of(server, each) == [(None, 0)] for each in ("split", "whole")] == [False, True]


@pytest.mark.parametrize("how", ["kill", "unplug"])
def test_the_streams_of_a_lost_node_finish_on_the_other(cluster, models, how):
    folder = model_dir(models / "llm", "option.model_id=../weights", "option.lora_adapters=first=../first")
    with Server([folder, "--ray-address", ADDRESS, "-o", "minWorkers=2"]) as server, ThreadPoolExecutor() as threads:
        server.ready().json("/models/llm/adapters", name="later", src=str(models / "later"))
        names = ["llm", "llm", "first", "later"]
        expected = [server.streamed_text("a", model=each, **LONG) for each in names]
        answers = [threads.submit(server.streamed_text, "a", model=each, **LONG) for each in names]
        before = server.metric("generated_tokens_total")
        wait_until(lambda: sum(count for _, count in nodes_of(server, "llm")) == 4)
        wait_until(lambda: server.metric("generated_tokens_total") > before + 100)
        (lost, num_held), (kept, _) = nodes_of(server, "llm")
        getattr(cluster, how)(lost)
        assert ([each.result() for each in answers], len(set(expected))) == (expected, 3)
        assert (server.metric("resumed_requests_total"), lost != kept) == (num_held, True)
        wait_until(lambda: nodes_of(server, "llm") == [(kept, 0)] * 2)
        assert server.post(TEXT, prompt="a", model="later").status_code == 200
