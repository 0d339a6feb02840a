"""`headrace download-weights` and `headrace worker`."""

import json
import os
import stat
import subprocess
import tempfile
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file

from harness import HEADRACE, TEXT, Server, assert_refused, is_gone, model_dir, saying, wait_until
from headrace.backends.transformers.merging import merge_adapter
from headrace.contracts.errors import ConfigError
from headrace.contracts.settings import Settings
from headrace.sources.weights import find_weights
from tiny_models import reference_model, save_adapter, save_model


def download(*arguments, status=0, **variables):
    command = [HEADRACE, "download-weights", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)
    assert (done.returncode, "Traceback" in done.stderr) == (status, False), done.stderr
    return done.stderr


def worker(*arguments, **options):
    return Server(arguments, (HEADRACE, "worker"), port=None, **options)


@pytest.fixture
def address():
    with tempfile.TemporaryDirectory() as folder:  # pytest's own paths can be too long for a socket.
        yield Path(folder, "worker")


def test_a_downloaded_model_serves_offline(tmp_path):
    model, cache = "HuggingFaceTB/SmolLM2-135M-Instruct", {"HF_HUB_CACHE": str(tmp_path)}
    assert "100%" in download(model, "--revision", "main", "--trust-remote-code", **cache)
    assert "no-such" in download(model, "--revision", "no-such", status=1, HF_HUB_OFFLINE="1", **cache)
    assert {file.suffix for file in tmp_path.glob("*/snapshots/*/*")} == {".json", ".txt", ".safetensors"}
    with Server([], variables={"MODEL_ID": model, "HUGGINGFACE_HUB_CACHE": tmp_path, "HF_HUB_OFFLINE": 1}) as server:
        answer = server.ready().json(
            "/invocations", inputs="The capital of France is", parameters={"max_new_tokens": 1}
        )
        assert answer == [{"generated_text": "The capital of France is Paris"}]


def test_pickles_become_safetensors_unless_they_are_asked_for(tmp_path):
    file = save_model(tmp_path) / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    torch.save(tensors, tmp_path / "pytorch_model.bin")
    file.unlink()
    assert download(tmp_path, "--extension", ".bin", "--logger-level", "ERROR") == ""
    assert not file.exists()
    lines = download(tmp_path, "--auto-convert", "--json-output").splitlines()
    assert "Converting" in json.loads(lines[0])["message"]
    torch.testing.assert_close(load_file(file), tensors, rtol=0, atol=0)


def test_a_model_directory_names_what_to_download(tmp_path):
    folder = model_dir(tmp_path, "option.model_id=HuggingFaceTB/SmolLM2-135M-Instruct")
    assert "models--HuggingFaceTB" in download(folder).splitlines()[-1]
    model_dir(folder, "option.model_id=HuggingFaceTB/SmolLM2-135M-Instruct", "option.revision=main")
    assert "no-such" in download(folder, "--revision", "no-such", status=1, HF_HUB_OFFLINE="1")
    for name in ("a.gguf", "b.gguf"):
        (folder / name).touch()
    assert download(model_dir(folder, "option.model_file=b.gguf")).endswith("b.gguf\n")


def test_a_merge_spares_a_folder_of_the_users_and_is_not_served_when_stale(tmp_path):
    adapter = save_adapter(base := save_model(tmp_path / "base"), tmp_path / "adapter")
    (adapter / "merged").mkdir()
    assert "in the way" in download(adapter, "--merge-lora", status=1)
    (adapter / "merged").rmdir()
    merge_adapter(adapter, base, adapter / "merged", Settings())
    assert find_weights(adapter, Settings()) == adapter / "merged"
    with pytest.raises(ConfigError, match="has changed"):
        find_weights(save_adapter(base, adapter, seed=1), Settings())


def test_a_merged_adapter_serves_as_a_model(tmp_path):
    base, ids = save_model(tmp_path / "base"), list(range(2, 30))
    adapter = save_adapter(base, tmp_path / "adapter", use_rslora=True)
    with Server([adapter]) as server:
        assert (server.process.wait(), "--merge-lora" in server.log) == (1, True)
    download(adapter, "--merge-lora")
    logits = peft.PeftModel.from_pretrained(reference_model(base), adapter)(torch.tensor([ids])).logits[0]
    with Server([adapter, "-o", "option.dtype=fp32"]) as server:
        scores = server.ready().json(TEXT, prompt=ids, echo=True, max_tokens=0, logprobs=0)["choices"][0]["logprobs"]
    assert scores["token_logprobs"][1:] == pytest.approx(logits.log_softmax(-1)[range(27), ids[1:]].tolist(), abs=1e-3)


def test_a_frontend_attaches_to_a_sharded_worker(zoo, tiny_dir, address, tmp_path):
    front = model_dir(tmp_path, f"option.worker_address={address}")
    arguments = [tiny_dir, "--uds-path", address, "--sharded", "--max-input-tokens", 10, "--dtype", "float32"]
    with Server([front]) as server, worker(*arguments, variables={"WORLD_SIZE": 2}) as alone:
        assert server.ready().streamed_text("Hi", max_tokens=4) == zoo.text("Hi", model="tiny", max_tokens=4)
        assert_refused(server.post(TEXT, prompt="a" * 10), "limit 10")
        (first,) = alone.workers()
        ranks = [first, *first.children()]
        assert (len(ranks), stat.S_IMODE(address.stat().st_mode)) == (2, 0o600)
    assert (alone.process.returncode, address.exists()) == (0, False)
    wait_until(lambda: all(map(is_gone, ranks)))


def test_either_side_can_be_restarted(address, tmp_path):
    """Both read one directory, as someone who debugs a handler would have it."""
    folder = model_dir(tmp_path, f"option.worker_address={address}", code=saying("one"))
    with worker(folder, "--uds-path", address) as alone:
        alone.wait_for_log("is ready at")
        with worker(folder, "--uds-path", address) as second:
            assert (second.process.wait(), "Cannot listen" in second.log) == (1, True)
        with Server([folder]) as server:
            assert server.ready().post("/invocations").text == "one"
        with Server([folder]) as server:
            assert server.ready().post("/invocations").text == "one"
            alone.process.kill()
            wait_until(lambda: server.metric("worker_restarts_total") == 1)
            assert server.http.get("/health").status_code == 503
            (folder / "model.py").write_text(saying("another"))
            with worker(folder, "--uds-path", address):
                assert server.post("/invocations").text == "another"


def test_a_worker_that_cannot_load_says_why(address, tmp_path):
    with worker(model_dir(tmp_path, code="def handle(inputs):\n    1 / 0\n"), "--uds-path", address) as alone:
        assert (alone.process.wait(), "Error: ZeroDivisionError" in alone.log, address.exists()) == (1, True, False)
