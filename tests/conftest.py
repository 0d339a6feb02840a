import json
import os

import pytest

from harness import ROOT, Server, model_dir, program
from headrace.contracts.settings import Settings
from headrace.sources.hub import download
from quick_jvm import archive_options
from tiny_models import GPT2, SMOLLM2, TEMPLATE, save_model, save_sentencepiece_model

BROWSER_FLAGS = "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update"
STRICT_TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('System role not supported') }}"
    "{% elif m.content == 'Taboo' %}{{ raise_exception('Not that word') }}"
    "{% elif (m.role == 'user') != (loop.index0 is even) %}{{ raise_exception('Roles must alternate') }}"
    "{% endif %}{% endfor %}" + TEMPLATE
)


@pytest.fixture(scope="session", autouse=True)
def servers_environment(tmp_path_factory, pytestconfig):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAVA_OPTS", archive_options(pytestconfig.cache.mkdir("jvm")))
        patch.setenv("SERVING_DOWNLOAD_DIR", str(tmp_path_factory.mktemp("downloads")))
        yield


@pytest.fixture
def aws(monkeypatch, tmp_path):
    """Made-up credentials, and no look-up of real ones."""
    for name in [each for each in os.environ if each.startswith("AWS_")]:
        monkeypatch.delenv(name)
    values = {"ACCESS_KEY_ID": "test", "SECRET_ACCESS_KEY": "test", "DEFAULT_REGION": "us-east-1"}
    values |= {
        "EC2_METADATA_DISABLED": "true",
        "CONFIG_FILE": tmp_path / "none",
        "SHARED_CREDENTIALS_FILE": tmp_path / "none",
    }
    for name, value in values.items():
        monkeypatch.setenv(f"AWS_{name}", str(value))


@pytest.fixture(scope="module")
def browser():
    """It resolves only one name, `rebound.example`, which leads to loopback."""
    from playwright.sync_api import sync_playwright

    names = "MAP rebound.example 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=program("chromium", "google-chrome", "chromium-browser"),
            args=[*BROWSER_FLAGS.split(), "--disable-sync", f"--host-resolver-rules={names}"],
            chromium_sandbox=os.geteuid() != 0,
        )
        yield browser
        browser.close()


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
        return model_dir(root / name, *lines)

    short = model("short", "option.max_model_len=128")
    for file in download(SMOLLM2, Settings()).glob("*.*"):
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
