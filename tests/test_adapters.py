"""LoRA adapters, against PEFT, through the real server."""

import json
import shutil
from functools import partial

import peft
import pytest
import torch

from harness import TEXT, Server, assert_refused, at_once, model_dir, wait_until
from tiny_models import reference_model, save_adapter, save_model

PROMPT = [2 + 7 * n % 250 for n in range(200)]
HANDLER = """
from djl_python import Output

known = {}

def register_adapter(inputs):
    if inputs.get_property("src") == "bad":
        raise ValueError("no such weights")
    known[inputs.get_property("name")] = inputs.get_property("colour")
    return Output(message="Mine is in")

def unregister_adapter(inputs):
    del known[inputs.get_property("name")]

def handle(inputs):
    return Output().add_as_json([known, inputs.get_property("X-Amzn-SageMaker-Adapter-Identifier")])
"""


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = save_model(tmp_path_factory.mktemp("lora") / "base")
    save_adapter(folder, folder / "adapters/a", r=16, use_rslora=True, target_modules="all-linear")
    patterns = {"rank_pattern": {"v_proj": 5}, "alpha_pattern": {"1.mlp.up_proj": 2}}
    more = {"use_dora": True, "modules_to_save": ["embed_tokens", "lm_head"]}
    save_adapter(folder, folder.parent / "b", r=3, target_modules=["q_proj", "v_proj", "up_proj"], **patterns, **more)
    return folder


@pytest.fixture(scope="module", params=["native", "transformers"])
def server(request, base):
    options = [f"engine={request.param}", "dtype=fp32", "lora_adapters=org/b=../b"]
    with Server([base, *(word for each in options for word in ("-o", f"option.{each}"))]) as server:
        yield server.ready()
        assert "Traceback" not in server.log


def complete(server, model, **body):
    return server.json(
        TEXT,
        model=model,
        prompt=PROMPT,
        temperature=0,
        max_tokens=8,
        ignore_eos=True,
        logprobs=0,
        return_token_ids=True,
        **body,
    )


def assert_as_peft(answer, base, adapter):
    model, (choice,) = reference_model(base), answer["choices"]
    model = peft.PeftModel.from_pretrained(model, adapter) if adapter else model
    with torch.no_grad():
        best = (
            model(torch.tensor([PROMPT + choice["token_ids"]])).logits[0, len(PROMPT) - 1 : -1].log_softmax(-1).max(-1)
        )
    assert choice["token_ids"] == best.indices.tolist()
    assert choice["logprobs"]["token_logprobs"] == pytest.approx(best.values.tolist(), abs=1e-3)


def change(server, method, path="", **parameters):
    return server.http.request(method, f"/models/base/adapters{path}", params=parameters)


def test_adapters_in_one_batch_each_match_peft_and_share_no_cache(server, base):
    folders = {"a": base / "adapters/a", "org/b": base.parent / "b", "base": None}
    for is_again in (False, True):
        answers = at_once(*(partial(complete, server, name) for name in folders))
        for answer, (name, folder) in zip(answers, folders.items(), strict=True):
            assert_as_peft(answer, base, folder)
            assert (answer["model"], answer["usage"]["prompt_tokens_details"]["cached_tokens"] > 0) == (name, is_again)
    assert len({each["choices"][0]["text"] for each in answers}) == 3


def test_new_weights_under_the_same_name_do_not_meet_the_old_cache(server, base, tmp_path):
    save_adapter(base, tmp_path, seed=1)
    assert change(server, "POST", name="c", src=tmp_path).json() == {"status": "Adapter c registered"}
    assert_as_peft(complete(server, "c"), base, tmp_path)
    save_adapter(base, tmp_path, seed=2)
    assert change(server, "POST", "/c/update").json() == {"status": "Adapter c updated"}
    assert_as_peft(complete(server, "c"), base, tmp_path)
    assert change(server, "DELETE", "/c").json() == {"status": "Adapter c unregistered"}
    assert server.post(TEXT, model="c", prompt="a").status_code == 404


def test_every_dialect_names_an_adapter_its_own_way(server):
    text, plain = (server.text("Hi", model=name, max_tokens=9) for name in ("a", "base"))
    body, header = {"inputs": "Hi", "parameters": {"max_new_tokens": 9}}, {"X-Amzn-SageMaker-Adapter-Identifier": "a"}
    answers = [
        server.json("/invocations", **body, adapters="a"),
        server.json("/invocations?adapter=a", **body),
        server.http.post("/invocations", json={**body, "adapters": "org/b"}, headers=header).json(),
        server.json("/generate", inputs="Hi", parameters={"max_new_tokens": 9, "adapter_id": "a"}),
        *server.json("/invocations", **body | {"inputs": ["Hi", "Hi"]}, adapters=["a", ""]),
    ]
    assert [each["generated_text"] for each in answers] == [text] * 5 + [plain] != [text] * 6
    assert_refused(server.post("/invocations", **body, adapters="z"), "no adapter 'z'", "org/b", status=424)
    assert [each.id for each in server.openai.models.list()] == ["base", "a", "org/b"]
    assert server.openai.models.retrieve("org/b").parent == "base"


def test_the_routes_list_and_refuse_as_djls_do(server, base):
    entry = {"name": "a", "src": str(base / "adapters/a"), "preload": True, "pin": False}
    assert server.http.get("/adapters?limit=1").json() == {"nextPageToken": "1", "adapters": [entry]}
    assert change(server, "GET", "/a").json() == entry
    statuses = [
        change(server, "POST", name="a", src=base / "adapters/a"),
        change(server, "POST", name="z"),
        change(server, "POST", name="z", src=base / "none"),
        *(change(server, *each.split()) for each in ("GET /z", "POST /z/update", "DELETE /z")),
        server.http.get("/models/none/adapters"),
    ]
    assert [each.status_code for each in statuses] == [409, 400, 424, 404, 404, 404, 404]


@pytest.mark.parametrize(
    ("options", "word"),
    [
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
        ({"modules_to_save": ["input_layernorm"]}, "input_layernorm"),
        ({"modules_to_save": ["o_proj"]}, "o_proj whole"),
    ],
)
def test_a_setting_that_is_not_implemented_fails_the_load_by_name(server, base, tmp_path, options, word):
    response = change(server, "POST", name="odd", src=save_adapter(base, tmp_path, **options))
    assert (response.status_code, word in response.json()["message"]) == (424, True)
    assert change(server, "GET", "/odd").status_code == 404


def test_an_adapter_cannot_take_the_models_name(server, base):
    change(server, "POST", name="base", src=base / "adapters/a").raise_for_status()
    assert_as_peft(complete(server, "base"), base, None)
    change(server, "DELETE", "/base").raise_for_status()


def test_a_backend_that_takes_no_adapters_says_so_before_it_loads(base):
    with Server([base, "-o", "option.engine=onnxruntime"]) as server:
        assert (server.process.wait(), "takes no adapters" in server.log) == (1, True)


def test_a_replacement_worker_has_the_adapters(server, base, tmp_path):
    change(server, "POST", name="late", src=save_adapter(base, tmp_path, seed=3)).raise_for_status()
    server.workers()[0].kill()
    wait_until(lambda: server.metric("worker_restarts_total") == 1)
    assert_as_peft(complete(server, "late"), base, tmp_path)


def test_a_bad_adapter_in_the_folder_fails_the_start(base, tmp_path):
    config = shutil.copytree(base, tmp_path / "copy") / "adapters/a/adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"use_dora": True}))
    with Server([tmp_path / "copy"]) as server:
        assert (server.process.wait(), "The adapter a did not load" in server.log, "use_dora" in server.log) == (
            1,
            True,
            True,
        )


@pytest.mark.parametrize("mode", ["option.rolling_batch=disable", "option.rolling_batch=auto"])
def test_a_handler_gets_the_adapter_commands(tmp_path, mode):
    (model_dir(tmp_path / "base", mode, "minWorkers=2", code=HANDLER) / "adapters/first").mkdir(parents=True)
    with Server([tmp_path / "base"]) as server:
        assert change(server.ready(), "POST", name="c", src="x", colour="red").json() == {"status": "Mine is in"}
        assert change(server, "POST", name="d", src="bad").json()["message"] == "no such weights"
        assert change(server, "DELETE", "/first").json() == {"status": "Adapter first unregistered"}
        assert at_once(*[partial(server.json, "/invocations", model="c")] * 8) == [[{"c": "red"}, "c"]] * 8
