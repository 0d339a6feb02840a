"""Many models in little memory. `ulimit -v` sets the limit, since that needs no privilege."""

import random
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

from harness import HEADRACE, TEXT, Server, model_dir, saying, wait_until
from tiny_models import save_model

COUNTING = """
from pathlib import Path
from djl_python import Output

def handle(inputs):
    if Path(".short").exists():
        raise MemoryError("Not now")
    return Output().add(Path.cwd().name)
"""


def limited(megabytes, arguments):
    return Server(arguments, command=["sh", "-c", f'ulimit -v {megabytes << 10}; exec "$0" serve "$@"', HEADRACE])


def test_ten_models_take_turns_in_memory_for_two(tmp_path):
    names = [f"m{number}" for number in range(10)]
    for name in names:
        model_dir(tmp_path / name, "minWorkers=0", "required_memory_mb=900", code=COUNTING)
    order, seen = random.Random(0).choices(names, k=200), set()

    def ask(name):
        answer = server.post(f"/predictions/{name}")
        seen.add((len(server.workers()), server.http.get("/ping").status_code))
        return answer.text

    with limited(3072, ["--model-store", tmp_path]) as server, ThreadPoolExecutor(32) as clients:
        assert [each.id for each in server.ready().openai.models.list()] == names
        wait_until(lambda: not server.workers())
        assert "has loaded" not in server.log
        assert list(clients.map(ask, order)) == order
    assert (max(count for count, _ in seen), {status for _, status in seen}) == (2, {200})


def test_the_caches_of_models_that_come_one_at_a_time_share_one_budget(tmp_path):
    wide = save_model(tmp_path / "wide", max_position_embeddings=8192, head_dim=256, num_hidden_layers=8)

    def planned():
        sizes = dict(re.findall(r"INFO +(m\d): .*KV cache .*takes up to (\d+) MiB", server.log))
        return [int(sizes[f"m{number}"]) for number in range(4)]

    with limited(4096, []) as server:
        for number in range(4):
            assert server.ready().post("/models", url=str(wide), model_name=f"m{number}").status_code == 200
        wait_until(lambda: "m0: Beside the other models" in server.log)
        wait_until(lambda: sum(planned()) + 4 * 256 <= 4096 - 500)
        assert [each.max_model_len for each in server.openai.models.list()] == [8192] * 4
        texts = {server.text([5] * 300, model=f"m{number}", ignore_eos=True) for number in range(4)}
        assert len(texts) == 1


def test_a_passing_shortage_fails_no_model(tmp_path):
    folder = model_dir(tmp_path / "m", code=COUNTING)
    with Server([folder]) as server, ThreadPoolExecutor() as clients:
        (worker,) = server.ready().workers()
        (folder / ".short").touch()
        worker.kill()
        wait_until(lambda: "Its requests wait" in server.log)
        waiting = clients.submit(server.post, "/invocations")
        wait_until(lambda: server.log.count("Its requests wait") >= 3)
        assert server.http.get("/ping").status_code == 200
        (folder / ".short").unlink()
        assert waiting.result().text == "m"


def test_a_stores_broken_model_leaves_the_rest_serving_until_it_is_mended(tmp_path, tiny_dir):
    model_dir(tmp_path / "broken", code="raise ValueError('Oops')\nhandle = None\n")
    shutil.copytree(tiny_dir, tmp_path / "good")
    with Server(["--model-store", tmp_path]) as server:
        ping = server.ready().http.get("/ping")
        assert (ping.status_code, ping.json()) == (200, {"broken": {"status": "FAILED"}, "good": {"status": "Healthy"}})
        assert [server.post(TEXT, model=name, prompt="a").status_code for name in ("broken", "good")] == [503, 200]
        model_dir(tmp_path / "broken", code=saying("mended"))
        wait_until(lambda: server.post("/predictions/broken").text == "mended")


def test_a_store_in_which_nothing_loads_ends_the_command(tmp_path):
    for name in "ab":
        model_dir(tmp_path / name, code="raise ValueError('Oops')\nhandle = None\n")
    with Server(["--model-store", tmp_path]) as server:
        assert server.process.wait() == 1


def test_under_ulimit_a_model_has_room_for_grammars_or_is_refused(tiny_dir):
    with limited(1700, [tiny_dir, "-o", "option.max_rolling_batch_size=256"]) as server:
        assert server.ready().text("a", guided_regex="yes") == "yes"
    with limited(1200, [tiny_dir]) as server:
        assert (server.process.wait(), "`ulimit -v` allows 1200 MiB" in server.log) == (1, True)
