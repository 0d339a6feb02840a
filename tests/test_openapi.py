import re
import subprocess
import sys
import time
from pathlib import Path

import jsonschema
import pytest

from harness import CHAT, ROOT, Server, user

SCHEMATHESIS = Path(sys.executable).with_name("schemathesis")


@pytest.fixture(scope="module")
def server(tiny_dir):
    options = ["-o", "option.enable_lora=true", "-o", "option.max_model_len=256"]
    with Server([tiny_dir, *options], variables={"HF_HUB_OFFLINE": 1}) as server:
        yield server.ready()


@pytest.fixture(scope="module")
def document(server):
    return server.http.get("/docs", follow_redirects=True).json()


def test_every_described_route_exists_and_every_documented_one_is_described(server, document):
    for path, operations in document["paths"].items():
        for method in operations:
            response = server.http.request(method, re.sub(r"\{\w+\}", "none", path))
            assert (response.status_code != 405, "no such route" in response.text) == (True, False), (method, path)
    docs = "".join(each.read_text() for each in (ROOT / "docs").glob("*.md"))
    assert set(re.findall(r"`(?:GET|POST|PUT|DELETE) (/[a-z0-9_/.]*)[`?]", docs)) - document["paths"].keys() == set()


def test_the_description_agrees_with_the_parser(server, document):
    schema = document["paths"][CHAT]["post"]["requestBody"]["content"]["application/json"]["schema"]
    validator = jsonschema.Draft202012Validator({**schema, "components": document["components"]})
    bodies = [
        {"messages": user("a"), "max_tokens": 1, **each} for each in ({}, {"n": 0}, {"top_p": 2}, {"tools": [{}]})
    ]
    assert [validator.is_valid(each) for each in bodies] == [server.post(CHAT, **each).is_success for each in bodies]


def test_schemathesis_finds_no_server_error_and_disturbs_no_stream(server, tmp_path):
    def stream():
        return server.streamed_text("The mill", max_tokens=200, ignore_eos=True)

    # Its own calls must not unload or multiply the model, so no name that it has read is used again.
    (tmp_path / "schemathesis.toml").write_text("[phases.fuzzing.extra-data-sources]\nresponses = false")
    options = "--checks not_a_server_error --phases fuzzing --max-examples 10 --seed 1 --generation-database none"
    options += " --suppress-health-check all --request-timeout 120"
    usual, texts = stream(), set()
    with (tmp_path / "report").open("w+") as report:
        command = [SCHEMATHESIS, "run", f"{server.url}/openapi.json", *options.split()]
        with subprocess.Popen(command, cwd=tmp_path, stdout=report, stderr=report) as fuzzer:
            while fuzzer.poll() is None:
                texts.add(stream())
                time.sleep(0.3)  # The fuzzer needs the cores too.
    assert (fuzzer.returncode, texts) == (0, {usual}), (tmp_path / "report").read_text()
    assert server.metric("requests_total", status="200") > 50
    assert ("Traceback" in server.log, server.metric("worker_restarts_total")) == (False, 0)
