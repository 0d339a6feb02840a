"""Keys, browsers, and the places that models may come from."""

import json
import shutil

import pytest
import torch

from harness import CHAT, TEXT, Server, model_dir, saying, user
from tiny_models import save_adapter

KEY, MANAGER = {"authorization": "Bearer secret-of-users"}, {"x-api-key": "secret-of-managers"}


@pytest.fixture(scope="module")
def places(tmp_path_factory):
    root = tmp_path_factory.mktemp("places")
    for name in ("allowed/inside", "allowed-not/beside", "outside"):
        model_dir(root / name, code=saying("hello"))
    (root / "allowed/link").symlink_to(root / "outside")
    return root


@pytest.fixture(scope="module")
def server(tiny_dir, places):
    variables = {"SERVING_API_KEY": "secret-of-users", "SERVING_MANAGEMENT_KEY": "secret-of-managers"}
    variables |= {"SERVING_ALLOWED_MODEL_SOURCES": f" '{places}/allowed/' , http://127.0.0.1:1/models, our-org"}
    variables |= {"HF_TOKEN": "secret-token", "HF_HUB_OFFLINE": 1}
    with Server([tiny_dir, "-o", "option.enable_lora=true", "--logger-level", "debug"], variables=variables) as server:
        yield server.ready()
        assert "secret" not in server.log


def test_management_takes_its_own_key_alone(server):
    routes = [
        "GET /models",
        "GET /models/tiny",
        "GET /adapters",
        "POST /models",
        "PUT /models/tiny",
        "DELETE /models/tiny",
    ]
    for method, path in map(str.split, [*routes, "POST /server/logging", "DELETE //models/tiny/", "GET /%6dodels"]):
        assert server.http.request(method, server.url + path, headers=KEY).status_code == 401, path
    assert server.http.get("/models", headers=MANAGER).status_code == 200
    for path in (TEXT, "/models/tiny/invoke"):
        statuses = [
            server.http.post(path, json={"prompt": "a"}, headers=each).status_code for each in ({}, KEY, MANAGER)
        ]
        assert statuses == [401, 200, 200]
    assert server.http.get("/server/metrics").status_code == 200


def test_models_and_adapters_come_only_from_the_allowed_places(server, places, tiny_dir):
    def status(url):
        return server.http.post("/models", params={"url": url, "model_name": "m"}, headers=MANAGER).status_code

    paths = [f"{places}/{each}" for each in ("outside", "allowed-not/beside", "allowed/../outside", "allowed/link")]
    urls = [f"http://127.0.0.1:1/{each}" for each in ("models2/a.zip", "models/../a.zip", "models/%2E%2e/a.zip")]
    for url in [*paths, *urls, f"file://{places}/allowed/%2e%2e/outside", "our-org2/model", "our-org/../.."]:
        assert status(url) == 403, url
    assert {status("our-org/model"), status("http://user:secret@127.0.0.1:1/models/a.zip")} == {404, 403}
    assert status("http://127.0.0.1:1/models/a.zip?signature=secret") == 500
    assert status(f"file://{places}/allowed/inside") == 200
    assert server.http.delete("/models/m", headers=MANAGER).status_code == 200
    inside, outside = (save_adapter(tiny_dir, places / each) for each in ("allowed/adapter", "adapter"))
    calls = [("", {"name": "a", "src": outside}), ("", {"name": "a", "src": inside}), ("/a/update", {"src": outside})]
    answers = [server.http.post(f"/adapters{path}", params=query, headers=MANAGER) for path, query in calls]
    assert [each.status_code for each in answers] == [403, 200, 403]


def test_prompts_and_keys_stay_out_of_the_log(server):
    bodies = [{"prompt": "secret"}, {"prompt": "secret", "guided_regex": "(secret"}, {"prompt": ["secret", 1]}]
    statuses = [server.http.post(TEXT, json=each, headers=KEY).status_code for each in bodies]
    statuses += [server.http.post(CHAT, json={"messages": user("secret")}, headers={"x-api-key": "secret"}).status_code]
    assert (statuses, "secret" in server.log) == ([200, 400, 400, 401], False)


@pytest.mark.parametrize("call", ["GET /models", "POST /models", "DELETE /models/none", "GET /adapters"])
def test_a_web_page_cannot_manage_a_server_on_loopback(smol, call):
    def status(**headers):
        return smol.http.request(*call.split(), headers=headers).status_code

    assert [status(origin=each) for each in ("https://page.example", "null")] == [403, 403]
    assert [status(host=each) for each in ("page.example:8080", "localhost.page.example")] == [403, 403]
    assert 403 not in [status(host=each) for each in ("localhost:8080", "[::1]:8080", "127.0.0.1")]


def test_a_key_that_protects_nothing_or_keeps_its_quotes_is_pointed_out(tmp_path):
    with Server([model_dir(tmp_path, "API_KEY=secret", code=saying("a")), "-o", 'management_key="secret"']) as server:
        assert "API_KEY does not protect the server here" in server.ready().log
        assert ("management_key is taken as it is written" in server.log, "secret" in server.log) == (True, False)


class Touches:
    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return open, (str(self.file), "w")


@pytest.mark.parametrize("hiding_place", ["modelling code", "pickle"])
def test_without_trust_no_code_of_a_model_runs(tiny_dir, tmp_path, hiding_place):
    folder, sign = shutil.copytree(tiny_dir, tmp_path / "m"), tmp_path / "ran"
    if hiding_place == "pickle":
        (folder / "model.safetensors").unlink()
        torch.save({"weight": Touches(sign)}, folder / "pytorch_model.bin")
    else:
        (folder / "own.py").write_text(f"open({str(sign)!r}, 'w')")
        own = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
        (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | own))
    with Server([folder]) as server:
        assert (server.process.wait(), sign.exists()) == (1, False)
