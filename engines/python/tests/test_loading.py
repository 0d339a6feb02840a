"""What the preparation step decides."""

import json
import os
import shutil

import pytest

from headrace.contracts.errors import ConfigError
from headrace.contracts.plan import Device, Share
from headrace.contracts.settings import Setting, Settings
from headrace.planning import prepare as preparing
from headrace.planning.check import examine
from headrace.planning.devices import choose_devices, show_only
from headrace.planning.notes import Notes
from headrace.planning.planner import plan_load, resolve_model
from headrace.planning.prepare import prepare
from headrace.planning.task import choose_task
from headrace.sources.entry_point import find_entry
from headrace.sources.model_dir import open_model
from tiny_models import ARCHITECTURES, change_config, save_model


def settings(lines):
    return Settings(Setting(*line.split("=", 1), "test") for line in lines.split())


@pytest.mark.parametrize(
    ("lines", "num_gpus", "prefers_all", "expected"),
    [
        ("", 0, True, [()]),
        ("load_on_devices=0;1 option.tensor_parallel_degree=MAX", 0, True, [()]),
        ("load_on_devices=-1", 2, True, [()]),
        ("", 2, False, [(0,), (1,)]),
        ("", 2, True, [(0, 1)]),
        ("load_on_devices=GPU3;1", 4, False, [(3,), (1,)]),
        ("option.tensor_parallel_degree=2", 5, True, [(0, 1), (2, 3)]),
        ("option.tensor_parallel_degree=2 option.pipeline_parallel_degree=2", 4, False, [(0, 1, 2, 3)]),
    ],
)
def test_devices(lines, num_gpus, prefers_all, expected):
    assert [device.ids for device in choose_devices(settings(lines), num_gpus, prefers_all)] == expected


@pytest.mark.parametrize("line", ["load_on_devices=2", "load_on_devices=tpu", "option.tensor_parallel_degree=4"])
def test_devices_that_are_not_there_stop_the_load(line):
    with pytest.raises(ConfigError, match=line):
        choose_devices(settings(line), 2, False)


def test_a_worker_sees_its_own_among_the_gpus_that_the_server_sees(monkeypatch):

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,GPU-abc,7")
    show_only(Device("gpu", (1, 2)))
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "GPU-abc,7"


def test_one_process_with_several_gpus_gets_a_backend_that_can_spread_over_them(tiny_llama):
    model = resolve_model(tiny_llama, Settings(), Notes())
    plans = [plan_load(model, Share(1, 1, 1, device)).load for device in ("cuda:1", "auto")]
    assert [plan.backend for plan in plans] == ["native", "transformers"]


@pytest.mark.parametrize(("degree", "gpus", "num_ranks"), [("", [(0, 1, 2)], 3), ("1", [(0,), (1,), (2,)], None)])
def test_gpus_get_the_native_backend_with_a_rank_on_each(tiny_llama, monkeypatch, degree, gpus, num_ranks):
    monkeypatch.setattr(preparing, "count_gpus", lambda _: 3)
    plan, pool = preparing.prepare(str(tiny_llama), [], [Setting("option.tensor_parallel_degree", degree, "test")], 1)
    assert Settings(plan.settings)["option.engine"] == "native"
    assert ([device.ids for device in pool.devices], plan.num_ranks) == (gpus, num_ranks)


@pytest.mark.parametrize(
    ("config", "lines", "task"),
    [
        ({"architectures": ["GPT2LMHeadModel"]}, "", "text-generation"),
        ({"architectures": ["BloomModel"]}, "", "text-generation"),
        ({"architectures": ["MarianMTModel"], "is_encoder_decoder": True}, "", "text2text-generation"),
        ({"architectures": ["BertModel"]}, "", "text-embedding"),
        ({"architectures": ["BertForMaskedLM"]}, "option.task=Feature-Extraction", "text-embedding"),
        ({"architectures": ["BertForSequenceClassification"]}, "reranking=true", "text-ranking"),
        ({"architectures": ["BertForQuestionAnswering"]}, "", "question-answering"),
    ],
)
def test_tasks(tmp_path, config, lines, task):
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert choose_task(tmp_path, settings(lines)) == task


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("workflow.yml", "", "workflows are not supported"),
        ("MAR-INF/MANIFEST.json", "", "TorchServe archives are not supported"),
        ("saved_model.pb", "", "TensorFlow engine, and engines that run inside DJL's JVM"),
        ("serving.properties", "engine=MXNet", "engine=MXNet: engines that run inside DJL's JVM"),
        ("serving.properties", "option.entryPoint=djl_python.stable-diffusion", "no such built-in handler"),
        ("serving.properties", "option.entryPoint=absent.py", "there is no .*absent.py"),
        ("serving.properties", "option.entryPoint=a\nminWorkers=3\nmaxWorkers=2", "less than minWorkers"),
        ("serving.properties", "option.entryPoint=a\noption.env=A", "NAME=value"),
        ("serving.properties", "option.model_id=gs://a/b", "expected a path, or a file:"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(tmp_path, name, text, message):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text(text)
    (tmp_path / "README").touch()
    with pytest.raises(ConfigError, match=message):
        prepare(str(tmp_path), [], [], 1)


@pytest.mark.parametrize(
    ("source", "handles"),
    [
        ("try:\n from a import b as handle\nexcept ImportError: pass", True),
        ("from a import *", True),
        ("handle = Service().handle", True),
        ("from a import *\n@output_formatter\ndef write(handle): handle = 1", False),
        ("with open('a') as handle: pass\nclass A:\n def handle(self): pass\nf = input_formatter(print)", False),
    ],
)
def test_a_handler_is_told_from_formatters(tmp_path, source, handles):
    (tmp_path / "model.py").write_text(source)
    assert find_entry(tmp_path, Settings()).handles == handles


@pytest.mark.parametrize("ending", ["", "/", "/0.0.1/all-MiniLM-L6-v2"])
def test_a_model_of_djls_zoo_is_the_hubs(ending):
    _, found = open_model(f"djl://ai.djl.huggingface.pytorch/sentence-transformers/all-MiniLM-L6-v2{ending}", [], [])
    assert found["option.model_id"] == "sentence-transformers/all-MiniLM-L6-v2"


def test_check_keeps_the_note_that_explains_an_error(tiny_llama, tmp_path):
    change_config(folder := shutil.copytree(tiny_llama, tmp_path / "model"), model_type="gpt2")
    findings = examine(str(folder), [], [Setting("option.quantize", "int4", "test")])
    assert "only native" in findings.errors[0]
    assert "The transformers backend takes this model" in findings.notes[0]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model_type": "vit", "architectures": None}, "no class that generates text"),
        ({"model_type": "never_heard_of"}, "never_heard_of"),
        ({"num_hidden_layers": 3}, "layers.2"),
        ({"intermediate_size": 64}, "config.json implies floats [64, 72]"),
        ({"model_type": "gpt2", "quantization_config": {"quant_method": "aqlm"}}, "cannot run this quantisation"),
    ],
)
def test_what_would_not_load_fails_the_check_in_one_line(changes, words, tiny_llama, tmp_path):
    change_config(folder := shutil.copytree(tiny_llama, tmp_path / "model"), **changes)
    (error,) = examine(str(folder), [], [Setting("option.task", "text-generation", "test")]).errors
    assert words in error
    assert "\n" not in error
    assert len(error) < 400


@pytest.mark.parametrize("name", ["gemma4_text", "granitemoehybrid", "qwen3_5_text", "nemotron_h"])
def test_check_sizes_the_cache_of_unlike_layers_on_transformers(name, tmp_path):
    findings = examine(
        str(save_model(tmp_path, name, **ARCHITECTURES[name])), [], [Setting("option.engine", "transformers", "test")]
    )
    assert not findings.errors
    assert "KV cache" in findings.facts


def test_check_warns_of_a_context_that_the_cache_shortens(tiny_llama):
    findings = examine(str(tiny_llama), [], [Setting("option.max_batch_total_tokens", "32", "test")])
    assert "The context is 32 tokens" in findings.warnings[0]
