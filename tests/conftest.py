import json
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

from harness import ROOT, Server
from tiny_models import GPT2, SMOLLM2, TEMPLATE, save_model, save_sentencepiece_model

STRICT_TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('System role not supported') }}"
    "{% elif (m.role == 'user') != (loop.index0 is even) %}{{ raise_exception('Roles must alternate') }}"
    "{% endif %}{% endfor %}" + TEMPLATE
)


@pytest.fixture(scope="session")
def smol():
    """The example directory, in float32."""
    with Server([ROOT / "examples/smollm2", "-o", "option.dtype=fp32"]) as server:
        yield server.ready()
        assert "Traceback" not in server.log
        assert "ERROR" not in server.log
        assert server.metric("worker_restarts_total") == 0


@pytest.fixture(scope="session")
def tiny_dir(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("models") / "tiny", max_position_embeddings=100_000)


@pytest.fixture(scope="session")
def zoo(tmp_path_factory, tiny_dir):
    """One server with a model for each special case."""
    root = tmp_path_factory.mktemp("zoo")

    def model(name, *lines):
        (root / name).mkdir(exist_ok=True)
        (root / name / "serving.properties").write_text("\n".join(lines))
        return root / name

    short = model("short", "option.max_model_len=128")
    for file in Path(snapshot_download(SMOLLM2, allow_patterns=["*.json", "*.txt", "model.safetensors"])).glob("*.*"):
        if file.name != "generation_config.json":
            (short / file.name).symlink_to(file)
    (short / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, 30]}))
    (save_model(model("strict", "option.tgi_compat=true")) / "chat_template.jinja").write_text(STRICT_TEMPLATE)
    models = [
        short,
        root / "strict",
        model("gpt2", f"option.model_id={GPT2}", "option.dtype=fp32"),
        model("int8", f"option.model_id={SMOLLM2}", "option.quantize=int8", "option.max_batch_total_tokens=192"),
        save_sentencepiece_model(model("pieces", "option.output_formatter=sse")),
        model("slot", f"option.model_id={tiny_dir}", "option.max_rolling_batch_size=1", "job_queue_size=2"),
        tiny_dir,
    ]
    with Server(models) as server:
        yield server.ready()
        assert "Traceback" not in server.log
        assert server.metric("worker_restarts_total") == 0
