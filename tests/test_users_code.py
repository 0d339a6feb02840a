"""Code in a model's directory is run, pointed out, or under SageMaker's secure mode refused."""

import json
from functools import partial

import pytest

from harness import CHAT, TEXT, Server, at_once, model_dir, saying, user
from headrace.contracts.errors import ConfigError
from headrace.planning.check import examine
from headrace.sources.secure_mode import check_adapter
from tiny_models import save_adapter

ASYNC_SERVICE = "option.entryPoint=djl_python.lmi_vllm.vllm_async_service"
FILTER = """
from djl_python import Output

async def handle(inputs):
    if not inputs.is_empty() and "forbidden" in inputs.get_as_string():
        return Output(403).add("Filtered.")

def register_adapter(inputs):
    if inputs.get_property("name") == "forbidden":
        raise ValueError("Not that name.")
"""
CONTROLS = "DISALLOW_CUSTOM_INFERENCE_SCRIPTS, DISALLOW_REQUIREMENTS_TXT,DISALLOW_PICKLE_FILES"
CONTROLS += ",DISALLOW_TRUST_REMOTE_CODE,DISALLOW_CHAT_TEMPLATE"


@pytest.fixture(scope="module")
def filtered(tiny_dir, tmp_path_factory):
    root = tmp_path_factory.mktemp("filtered")
    adapters = f"option.lora_adapters=adapted={save_adapter(tiny_dir, root / 'adapter')}"
    folder = model_dir(root / "filtered", f"option.model_id={tiny_dir}", ASYNC_SERVICE, adapters, code=FILTER)
    with Server([folder, tiny_dir]) as server:
        yield server.ready()


def test_under_lmis_async_service_the_handler_answers_first(filtered):
    response = filtered.post(CHAT, model="filtered", messages=user("forbidden"))
    assert (response.status_code, response.text) == (403, "Filtered.")


def test_its_adapter_function_is_asked_first_too(filtered, tiny_dir):
    assert "Not that name" in filtered.post("/models/filtered/adapters", name="forbidden", src=str(tiny_dir)).text


def test_what_it_passes_on_gets_the_engines_answers_and_refusals(filtered):
    expected = filtered.text("a", model="tiny")
    asks = (filtered.text, filtered.streamed_text) * 2
    assert at_once(*(partial(ask, "a", model="filtered") for ask in asks)) == [expected] * 4
    assert filtered.text("a", model="adapted") != expected
    assert filtered.post(TEXT, model="filtered", prompt="").status_code == 400


def test_the_requests_that_it_passes_on_share_the_engine(filtered):
    with filtered.open_request(TEXT, model="filtered", prompt="a", max_tokens=99_000, ignore_eos=True):
        filtered.wait_until_running(1)
        assert filtered.post(TEXT, model="filtered", prompt="a").status_code == 200
    filtered.wait_until_idle()


def findings(folder, tiny_dir, *lines, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    return examine(str(model_dir(folder, f"option.model_id={tiny_dir}", *lines)), [], [])


@pytest.mark.parametrize(
    ("line", "files", "said"),
    [
        ("option.entryPoint=djl_python.huggingface", {"model.py": saying("a")}, "model.py is not run"),
        ("option.entryPoint=djl_python.huggingface", {"model.py": saying("_formatter")}, "`handle` is not called"),
        ("option.entryPoint=other.py", {"model.py": saying("a"), "other.py": saying("b")}, "model.py is not run"),
        ("", {"code/inference.py": "def model_fn(): ..."}, "inference.py is not run"),
        ("", {"model.py": saying("a") + "@input_formatter\ndef f(): ..."}, "formatters are not applied"),
    ],
)
def test_code_that_is_not_run_is_pointed_out(tmp_path, tiny_dir, line, files, said):
    assert said in " ".join(findings(tmp_path, tiny_dir, line, files=files).warnings)


def test_code_that_djl_would_run_and_headrace_cannot_is_refused(tmp_path, tiny_dir, filtered):
    (error,) = findings(tmp_path, tiny_dir, ASYNC_SERVICE, files={"model.py": FILTER + "def input_fn(): ..."}).errors
    assert "`input_fn` is not supported" in error
    response = filtered.post("/models/filtered/adapters", name="coded", src=str(save_adapter(tiny_dir, tmp_path)))
    assert "model.py: no function is marked" in response.text


@pytest.fixture
def secure(monkeypatch, tmp_path):
    values = {"SECURE_MODE": "True", "SECURITY_CONTROLS": CONTROLS, "UNTRUSTED_CHANNELS": str(tmp_path)}
    for name, value in values.items():
        monkeypatch.setenv(f"SAGEMAKER_{name}", value)


@pytest.mark.parametrize(
    ("line", "files", "control"),
    [
        ("option.entryPoint=djl_python.huggingface", {"model.py": ""}, "DISALLOW_CUSTOM_INFERENCE_SCRIPTS"),
        ("option.entryPoint=os", {}, "DISALLOW_CUSTOM_INFERENCE_SCRIPTS"),
        ("", {"requirements.txt": "six"}, "DISALLOW_REQUIREMENTS_TXT"),
        ("", {"deep/weights.PKL": ""}, "DISALLOW_PICKLE_FILES"),
        ("option.trust_remote_code=true", {}, "DISALLOW_TRUST_REMOTE_CODE"),
        ("", {"tokenizer_config.json": json.dumps({"chat_template": "a"})}, "DISALLOW_CHAT_TEMPLATE"),
        ("", {"chat_template.jinja": "a"}, "DISALLOW_CHAT_TEMPLATE"),
        ("option.env=PYTHONPATH=.", {}, "SAGEMAKER_SECURE_MODE"),
    ],
)
def test_secure_mode_refuses_by_the_controls_name(secure, tmp_path, tiny_dir, line, files, control):
    (error,) = findings(tmp_path, tiny_dir, line, files=files).errors
    assert error.endswith(f"{control} forbids it")


def test_secure_mode_applies_only_the_listed_controls_and_to_adapters_too(secure, monkeypatch, tmp_path, tiny_dir):
    monkeypatch.setenv("SAGEMAKER_SECURITY_CONTROLS", "DISALLOW_PICKLE_FILES")
    assert findings(tmp_path, tiny_dir, files={"model.py": saying("a")}).errors == []
    (tmp_path / "adapter_model.bin").touch()
    with pytest.raises(ConfigError, match="DISALLOW_PICKLE_FILES"):
        check_adapter(tmp_path)


@pytest.mark.parametrize("controls", [CONTROLS, "DISALLOW_SOMETHING_NEW"])
def test_in_secure_mode_the_server_ends_without_running_the_code(secure, tmp_path, controls):
    folder = model_dir(tmp_path, code=f"open({str(tmp_path / 'ran')!r}, 'w')\n" + saying("a"))
    with Server([folder], variables={"SAGEMAKER_SECURITY_CONTROLS": controls}) as server:
        assert server.process.wait() == 1
        assert controls.partition(",")[0] in server.log
    assert not (tmp_path / "ran").exists()
