"""The server in an environment that has none of the optional libraries."""

import os
import re
import shlex
import subprocess
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

import pytest

from harness import CHAT, ROOT, TEXT, Server, assert_refused, model_dir, user
from headrace.contracts.extras import EXTRAS
from tiny_models import save_encoder_decoder
from vision_models import data_url, file_of, noise, save_vision_model

ABSENT = re.compile(r"(torch|torchvision|accelerate|av|triton|deepspeed|onnx\w*|boto3|ray|llama_cpp\w*|peft)(-.*)?")
INSTALL = r": (\S+) -m pip install .*'torch>="


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """`headrace`, with links to all other packages of this environment."""
    venv.create(folder := tmp_path_factory.mktemp("base"), symlinks=True)
    for package in Path(sysconfig.get_path("purelib")).iterdir():
        if not ABSENT.fullmatch(package.name):
            (next(folder.glob("lib/*/site-packages")) / package.name).symlink_to(package)
    return [folder / "bin/python", "-c", "from headrace.cli import app; app()"]


@pytest.fixture
def gpu(tmp_path):
    (program := tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: NVIDIA A10G (UUID: GPU-1)'\n")
    program.chmod(0o755)
    return {**os.environ, "PATH": f"{tmp_path}:{os.environ['PATH']}", "CUDA_VISIBLE_DEVICES": "99"}


def check(command, *arguments, **options):
    done = subprocess.run([*command, "check", *arguments], capture_output=True, text=True, **options)
    return done.returncode, " ".join((done.stdout + done.stderr).split())


def test_the_commands_that_errors_give_install_what_the_extras_have():
    declared = tomllib.loads((ROOT / "engines/python/pyproject.toml").read_text())["project"]["optional-dependencies"]
    declared["deepspeed"][1:] = declared["torch"]
    assert {name: tuple(declared[name]) for name in declared.keys() - {"all", "dev"}} == EXTRAS


def test_text_is_served_and_whatever_needs_pytorch_says_how_to_get_it(base, tmp_path):
    save_vision_model(seeing := tmp_path / "seeing", "gemma3")
    with Server([seeing], command=[*base, "serve"]) as server:
        assert server.ready().json(TEXT, prompt="a", ignore_eos=True)["usage"]["completion_tokens"] == 16
        assert server.json(CHAT, messages=user("a"), max_tokens=1)["choices"]
        image = {"type": "image_url", "image_url": {"url": data_url(file_of(noise(32, 32)))}}
        assert_refused(server.post(CHAT, messages=user([image])), "-m pip install")
        for folder in (
            save_encoder_decoder(tmp_path / "t5", "t5"),
            model_dir(tmp_path / "imports", code="import torch\nhandle = None\n"),
            model_dir(tmp_path / "uses", code="from transformers import AutoModel as m\nhandle = m.from_config(0)\n"),
        ):
            message = server.post("/models", url=str(folder)).json()["message"]
            assert shlex.split(re.search(INSTALL, message)[1]) == [str(base[0])]


def test_a_gpu_that_cannot_be_used_stops_the_load_unless_the_cpu_is_asked_for(base, gpu, tiny_dir):
    status, report = check(base, tiny_dir, env=gpu)
    assert (status, "load_on_devices=cpu" in report, bool(re.search(INSTALL, report))) == (1, True, True)
    status, report = check([sys.executable, *base[1:]], tiny_dir, env=gpu)
    assert (status, "This machine has a GPU" in report) == (1, True)
    assert check(base, tiny_dir, "-o", "load_on_devices=cpu", env=gpu)[0] == 0
