"""The image's entry point and configuration, called as SageMaker would, on loopback."""

import json
import os
import shutil
import socket
import subprocess
import sys

import pytest

from harness import HEADRACE, ROOT, Server, model_dir, saying, user
from headrace.launch.plan import plan_launch
from sagemaker_platform import ATTRIBUTES, runtime_client
from tiny_models import save_adapter

ENTRY_POINT = ROOT / "docker/entrypoint.sh"

pytestmark = pytest.mark.usefixtures("aws")


def container(store, **variables):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        variables["SAGEMAKER_BIND_TO_PORT"] = probe.getsockname()[1]
    variables |= {"MODEL_SERVER_HOME": ROOT / "docker", "SERVING_MODEL_STORE": store}
    variables["PATH"] = f"{HEADRACE.parent}:{os.environ['PATH']}"
    return Server(["--host", "127.0.0.1"], command=[ENTRY_POINT, "serve"], port=None, variables=variables)


def test_the_images_configuration_meets_the_contract(monkeypatch):
    monkeypatch.setenv("MODEL_SERVER_HOME", str(ROOT / "docker"))
    monkeypatch.setenv("HF_MODEL_ID", "/opt/ml/model")
    launch = plan_launch([], [], {}, None, None, None)
    assert (launch.inference.host, launch.inference.port, launch.store) == ("0.0.0.0", 8080, "/opt/ml/model")
    assert (launch.models, launch.allows_remote_management) == ([], False)
    monkeypatch.setenv("SAGEMAKER_MULTI_MODEL", "true")
    monkeypatch.setenv("SAGEMAKER_BIND_TO_PORT", "9001")
    launch = plan_launch([], [], {}, None, None, None)
    assert (launch.inference.port, launch.store, launch.allows_remote_management) == (9001, None, True)


def test_other_arguments_are_a_command_except_those_of_djls_own_tools():
    assert subprocess.run([ENTRY_POINT, "echo", "a  b"], capture_output=True, check=True).stdout == b"a  b\n"
    assert subprocess.run([ENTRY_POINT, "partition"], capture_output=True, check=False).returncode == 1


def test_boto3_invokes_and_streams_and_nothing_is_written_to_the_model(tiny_dir, tmp_path):
    model = model_dir(shutil.copytree(tiny_dir, tmp_path / "model"), "option.rolling_batch=lmi-dist", "engine=MPI")
    before = sorted(model.rglob("*"))
    with container(model) as server, runtime_client(server.ready().http) as sagemaker:
        assert server.http.get("/ping").json() == {"model": {"status": "Healthy"}}
        request = {"EndpointName": "e", "ContentType": "application/json"}
        body = {"inputs": "a", "parameters": {"ignore_eos_token": True}}
        whole = sagemaker.invoke_endpoint(**request, Body=json.dumps(body))
        stream = sagemaker.invoke_endpoint_with_response_stream(**request, Body=json.dumps(body | {"stream": True}))
        lines = list(map(json.loads, b"".join(each["PayloadPart"]["Bytes"] for each in stream["Body"]).splitlines()))
        assert json.load(whole["Body"]) == {"generated_text": "".join(each["token"]["text"] for each in lines)}
        assert (len(lines), stream["ContentType"]) == (30, "application/jsonlines")
        chat = sagemaker.invoke_endpoint(**request, Body=json.dumps({"messages": user("a"), "max_tokens": 1}))
        assert json.load(chat["Body"])["object"] == "chat.completion"
        with pytest.raises(sagemaker.exceptions.ModelError):
            sagemaker.invoke_endpoint(**request, Body="{}")
    assert sorted(model.rglob("*")) == before


def test_custom_attributes_go_both_ways_to_a_handler_in_a_wrapping_folder(tmp_path):
    model_dir(tmp_path / "model/mymodel", "minWorkers=1", code="probe.py")
    with (
        container(tmp_path / "model", SAGEMAKER_NUM_MODEL_WORKERS=2) as server,
        runtime_client(server.ready().http) as sagemaker,
    ):
        order = json.dumps({"headers": {ATTRIBUTES: "seen=1"}})
        answer = sagemaker.invoke_endpoint(EndpointName="e", Body=order, CustomAttributes="accept_eula=true;x-do=obey")
        assert (answer["Body"].read(), answer["CustomAttributes"], len(server.workers())) == (b"body", "seen=1", 2)
        answer = sagemaker.invoke_endpoint(
            EndpointName="e", Body="a", CustomAttributes="x-do=describe", InferenceId="i1"
        )
        assert json.load(answer["Body"])["properties"]["requestId"] == "i1"
    assert not (tmp_path / "model/mymodel/__pycache__").exists()


def test_a_multi_model_endpoint_loads_on_demand_and_refuses_what_cannot_fit(tmp_path):
    for name in "ab":
        model_dir(tmp_path / f"{name}.tar.gz", code=saying(name))
    with (model_dir(tmp_path / "huge", code=saying("")) / "weights.bin").open("wb") as file:
        file.truncate(4 << 40)
    with (
        container(tmp_path, SAGEMAKER_MULTI_MODEL="true") as server,
        runtime_client(server.ready().http, tmp_path) as sagemaker,
    ):
        assert (server.http.get("/models").json(), server.post("/models/a/invoke").status_code) == ({"models": []}, 404)
        for name in "aba":
            answer = sagemaker.invoke_endpoint(EndpointName="e", Body="?", TargetModel=f"{name}.tar.gz")
            assert answer["Body"].read().decode() == name
        assert server.post("/models", model_name="huge", url=str(tmp_path / "huge")).status_code == 507
        assert (server.http.delete("/models/atargz").status_code, len(server.workers())) == (200, 1)


@pytest.mark.parametrize(
    ("driver", "is_used"), [("535.216.01", True), ("580.65.06", False), ("NVIDIA-SMI failed", False)]
)
def test_cudas_compatibility_libraries_are_used_only_under_an_older_driver(tmp_path, driver, is_used):
    (tmp_path / "libcuda.so.1").touch()
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho {driver}; echo {driver}\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "CUDA_COMPAT_DIR": str(tmp_path), "LD_LIBRARY_PATH": "/a"}
    found = subprocess.check_output([ENTRY_POINT, "printenv", "LD_LIBRARY_PATH"], env=variables, text=True)
    assert found == f"{tmp_path}:" * is_used + "/a\n"


def test_the_platform_may_change_only_the_adapters_that_it_has_brought(tiny_dir, tmp_path):
    """In a network of its own, where 0.0.0.0 is loopback alone."""
    model = shutil.copytree(tiny_dir, tmp_path / "ml/model")
    for folder in (model / "adapters/own", tmp_path / "ml/models/brought", tmp_path / "elsewhere"):
        save_adapter(tiny_dir, folder, target_modules=["q_proj"])
    calls = [("POST", "/adapters", folder) for folder in ("elsewhere", "ml/model/adapters/own", "ml/models/brought")]
    calls += [("DELETE", "/adapters/own", ""), ("POST", "/models", ""), ("DELETE", "/adapters/new", "")]
    script = f"""
import subprocess
from harness import Server, program
subprocess.run([program("ip"), "link", "set", "lo", "up"], check=True)
with Server(["-s", "{model}", "--host", "0.0.0.0", "-o", "open_adapter_folder={tmp_path}/ml"]) as server:
    server.ready()
    bodies = [(method, route, src and dict(name="new", src="{tmp_path}/" + src)) for method, route, src in {calls}]
    statuses = [server.http.request(method, route, json=body or None).status_code for method, route, body in bodies]
print(statuses)
"""
    output = subprocess.check_output(["unshare", "-rn", sys.executable, "-c", script], cwd=ROOT / "tests", text=True)
    assert output.splitlines()[-1] == "[403, 403, 200, 403, 403, 200]"
