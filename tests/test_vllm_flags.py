"""The flags of `vllm serve`."""

import argparse
import shlex
import subprocess
from pathlib import Path

import pytest

from harness import HEADRACE, Server
from headrace.launch.options import read_flags
from headrace.launch.plan import plan_launch
from headrace.launch.vllm import refuse_second_key, rewrite
from tiny_models import save_adapter


def test_a_vllm_command_line_serves(tiny_dir, tmp_path):
    save_adapter(tiny_dir, tmp_path, target_modules=["q_proj"])
    flags = f"""--model {tiny_dir} --served-model-name chat other --max-model-len 1K --max_num_seqs=4 -tp 1 --dtype auto
        --gpu-memory-utilization 0.8 --no-enable-prefix-caching --enable-auto-tool-choice --tool-call-parser hermes
        --enable-lora --lora-modules french={tmp_path} --enforce-eager --api-key secret -p 0"""
    with Server(flags.split(), port=None) as server:
        assert server.ready().http.get("/v1/models").status_code == 401
        server.http.headers["authorization"] = "Bearer secret"
        listed = server.http.get("/v1/models").json()["data"]
        assert [(each["id"], each["max_model_len"]) for each in listed] == [("chat", 1024), ("french", 1024)]
        for _ in range(2):
            usage = server.json("/v1/completions", model="other", prompt=[5] * 100)["usage"]
        assert usage["prompt_tokens_details"]["cached_tokens"] == 0


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("m -p 80 -pp=2", "-o option.pipeline_parallel_degree=2 m -p 80"),
        ("--device cuda --chat-template .", f"-o option.chat_template={Path.cwd()} -o load_on_devices=*"),
        ("--speculative-model .", f"-o option.speculative_draft_model={Path.cwd()}"),
        ("--download-dir hub", "--huggingface-hub-cache hub"),
        ("--max-model-len -1", "-o option.max_model_len=-1"),
        ("""--lora-modules '{"name": "a", "path": "/a"}' b=/b""", "-o option.lora_adapters=a=/a,b=/b"),
        ("""--allowed-origins '["https://a", "https://b"]'""", "-o cors_allowed_origin=https://a,https://b"),
        (
            """--speculative-config '{"model": "d", "num_speculative_tokens": 3}'""",
            "-o option.speculative_draft_model=d -o option.speculate=3",
        ),
    ],
)
def test_flags_become_keys(flags, expected):
    assert rewrite(shlex.split(flags), ()) == expected.split()


@pytest.mark.parametrize(
    ("flag", "advice"), [("--max-model-length", "Did you mean --max-model-len?"), ("--hf-overrides", "-o KEY=VALUE")]
)
def test_an_unknown_flag_gets_no_hint_at_an_unrelated_one(flag, advice):
    done = subprocess.run([HEADRACE, "serve", "m", flag, "1"], capture_output=True, text=True)
    assert (done.returncode, advice in done.stderr) == (2, True)


@pytest.mark.parametrize(
    "flags",
    [
        "m --api-key one se/cret",
        "-p 0 m --api-key=one secret",
        "--model=m --api-key one secret",
        "--model-id m --api-key one secret",
        "--api-key one secret m",
        "m --api-key one --api-key secret",
    ],
)
def test_a_second_key_is_not_taken_for_a_model(flags):
    done = subprocess.run([HEADRACE, "serve", *flags.split()], capture_output=True, text=True)
    assert (done.returncode, "takes one key" in done.stderr) == (2, True)
    assert "cret" not in done.stdout + done.stderr


def test_the_only_model_may_follow_the_key():
    refuse_second_key(["--api-key", "one", "org/model"], ["org/model"])
    with pytest.raises(argparse.ArgumentError):
        refuse_second_key(["--api-key", "one", "org/model"], ["org/model", "another"])


def test_a_socket_is_never_exchanged_for_a_port(monkeypatch):
    with pytest.raises(argparse.ArgumentError, match="--host"):
        rewrite(["--uds", "socket", "--host=0.0.0.0"], ())
    monkeypatch.setenv("PORT", "80")
    flags = read_flags(rewrite(["--uds", "/tmp/socket"], ())[1:], None, False)
    assert plan_launch([], flags, {}, None, None, None).inference.scheme == "unix"


def test_a_model_that_a_list_of_names_has_swallowed_is_pointed_out():
    done = subprocess.run([HEADRACE, "serve", "--served-model-name", "chat", "org/m"], capture_output=True, text=True)
    assert (done.returncode, "Name the model before it" in done.stderr) == (2, True)


def test_several_names_are_taken_wherever_the_model_comes_from(tiny_dir, tmp_path):
    names = ["--served-model-name", "chat", "other"]
    assert subprocess.run([HEADRACE, "check", tiny_dir, *names], capture_output=True).returncode == 0
    (tmp_path / "tiny").symlink_to(tiny_dir)
    with Server(names, variables={"SERVING_MODEL_STORE": tmp_path}) as server:
        assert server.ready().post("/v1/completions", model="other", prompt="a").status_code == 200
