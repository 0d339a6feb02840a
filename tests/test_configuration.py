"""The server's own settings: flags, config.properties, variables, addresses."""

import ssl
import subprocess

import httpx
import pytest
import trustme
from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.serialization import pkcs12

from harness import HEADRACE, Server, model_dir, saying, wait_until


def config(folder, *lines):
    (folder / "config.properties").write_text("\n".join(lines))
    return folder / "config.properties"


def test_a_models_settings_have_their_ranks(tmp_path):
    model_dir(tmp_path / "m", "option.c=file", "option.d=file", "option.predict_timeout=1", code="probe.py")
    file = config(tmp_path, "option.a=config", "option.b=config", "job_queue_size=1", "max_idle_time=2", "netty=1")
    variables = {"OPTION_B": "variable", "OPTION_C": "variable", "OPTION_E": " ", "OPTION_camelCase": "kept"}
    variables |= {"SERVING_JOB_QUEUE_SIZE": 3, "SAGEMAKER_MODEL_SERVER_TIMEOUT_SECONDS": 44, "MAX_BATCH_SIZE": 5}
    variables |= {"SERVING_MIN_WORKRS": 2, "SERVING_PORT": 1}
    arguments = ["-f", file, "-m", f"[test:v1:MPI:cpu]=file:{tmp_path}/m", "-o", "option.d=flag"]
    with Server(arguments, command=[HEADRACE.with_name("djl-serving")], variables=variables) as server:
        assert server.ready().act("test/v1", "describe").json()["warm_up"] == {
            **{"a": "config", "b": "variable", "c": "file", "d": "flag", "camelCase": "kept", "predict_timeout": "44"},
            **{"job_queue_size": "3", "max_idle_time": "2", "max_rolling_batch_size": "5", "load_on_devices": "cpu"},
            **{"engine": "MPI", "tensor_parallel_degree": 1, "model_dir": str(tmp_path / "m"), "device_id": "-1"},
        }
        assert [word in server.log for word in ("netty is not", "mean minWorkers?", "SERVING_PORT")] == [
            True,
            True,
            False,
        ]


def test_management_can_have_an_address_of_its_own_and_inference_cors(tmp_path):
    model_dir(tmp_path / "models/m", code="probe.py")
    lines = [
        "model_store=models",
        f"management_address=unix:{tmp_path}/socket",
        "cors_allowed_origin=https://a.example",
    ]
    config(tmp_path, *lines, "cors_allowed_headers=*", "request_id_header_key=X-Trace", "wlm_error_http_code=502")
    with Server([], variables={"MODEL_SERVER_HOME": tmp_path, "SAGEMAKER_MAX_PAYLOAD_IN_MB": 1}) as server:
        management = httpx.Client(transport=httpx.HTTPTransport(uds=f"{tmp_path}/socket"), base_url="http://any")
        for client, statuses in ((server.ready().http, [200, 404, 200]), (management, [200, 200, 404])):
            assert [client.get(route).status_code for route in ("/ping", "/models", "/v1/models")] == statuses
        for response in (server.http.options("/v1/chat/completions"), server.act("m", "describe")):
            allowed = [response.headers[f"access-control-allow-{name}"] for name in ("origin", "headers")]
            assert (response.status_code, allowed, "x-trace" in response.headers) == (
                200,
                ["https://a.example", "*"],
                True,
            )
        assert server.act("m", "describe", content=bytes(2**20 + 1)).status_code == 413
        assert server.act("m", "evaluate", content="os._exit(1)").status_code == 502
    assert not (tmp_path / "socket").exists()


@pytest.mark.parametrize("form", ["pem", "keystore", "self-signed"])
def test_https(tmp_path, form):
    authority, trust = trustme.CA(), ssl.create_default_context()
    issued = authority.issue_cert("127.0.0.1")
    authority.configure_trust(trust)
    key, certificate = issued.private_key_pem.bytes(), issued.cert_chain_pems[0].bytes()
    pair = serialization.load_pem_private_key(key, None), x509.load_pem_x509_certificate(certificate)
    store = pkcs12.serialize_key_and_certificates(b"a", *pair, None, serialization.BestAvailableEncryption(b"s3 #cret"))
    for name, data in {"key.pem": key, "cert.pem": certificate, "store.p12": store}.items():
        (tmp_path / name).write_bytes(data)
    lines = {
        "pem": ["private_key_file=key.pem", "certificate_file=cert.pem"],
        "keystore": ["keystore=store.p12", "keystore_pass=s3 #cret"],
    }
    with Server(
        ["-f", config(tmp_path, "inference_address=https://127.0.0.1:8443", *lines.get(form, []))], cwd=tmp_path
    ) as server:
        assert server.ready().url.startswith("https://")
        assert httpx.get(f"{server.url}/ping", verify=form in lines and trust, trust_env=False).json() == {}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-o", "inference_address=ftp://a"], "inference_address=ftp://a: expected http://"),
        (["-o", "inference_address=https://127.0.0.1", "-o", "private_key_file=absent"], "absent: cannot be read"),
        (["-o", "inference_address=https://127.0.0.1", "-o", f"keystore={__file__}"], "Cannot listen"),
        (["-f", "absent.properties"], "absent.properties: cannot be read"),
        (["-m", "a=/one", "-m", "a=/two"], "Two models have the name a"),
        (["-m", "a:b:c:d:e=/one"], "expected name:version:engine:devices"),
        (["-i", "ai.djl:a:1"], "inside DJL's JVM"),
    ],
)
def test_a_bad_configuration_stops_the_start(arguments, message):
    result = subprocess.run([HEADRACE, "serve", "--port", "0", *arguments], capture_output=True, text=True, check=False)
    assert (result.returncode > 0, message in result.stderr, "\tat " in result.stderr) == (True, True, False), (
        result.stderr
    )


def test_hf_model_id_adds_a_model_beside_the_listed_ones(tmp_path):
    listed = f"a={model_dir(tmp_path / 'm', code=saying('a'))}, {tmp_path / 'm'}"
    variables = {"HF_MODEL_ID": "sentence-transformers/all-MiniLM-L6-v2", "SERVING_LOAD_MODELS": listed}
    with Server([], variables=variables | {"OPTION_ASYNC_MODE": "true"}) as server:
        assert list(server.ready().http.get("/ping").json()) == ["a", "m", "sentence_transformers_all_MiniLM_L6_v2"]
        assert len(server.openai.embeddings.create(model=variables["HF_MODEL_ID"], input="a").data[0].embedding) == 384
        assert len(server.json("/predictions/sentence_transformers_all_MiniLM_L6_v2", inputs="a")) == 1


def test_option_model_id_alone_is_enough_and_may_be_served_under_another_name(tmp_path, tiny_dir):
    with Server(["-s", tmp_path], variables={"OPTION_MODEL_ID": tiny_dir, "OPTION_SERVED_MODEL_NAME": "lmi"}) as server:
        assert [model.id for model in server.ready().openai.models.list()] == ["lmi"]
        assert server.json("/predictions/lmi", prompt="a")["model"] == "lmi"


@pytest.mark.parametrize("name", ["SERVING_FAIL_FAST", "SERVING_HEALTH_CHECK_OVERRIDE"])
def test_a_failed_model_may_end_the_server_or_be_overlooked(tmp_path, name):
    with Server(
        [model_dir(tmp_path / "m", code="probe.py")], variables={name: "true", "SERVING_RETRY_THRESHOLD": 0}
    ) as server:
        (worker,) = server.ready().workers()
        worker.kill()
        if name == "SERVING_FAIL_FAST":
            assert server.process.wait() == 137
        else:
            wait_until(lambda: server.http.get("/ping").json()["m"]["status"] == "FAILED")
            assert server.http.get("/ping").status_code == 200
