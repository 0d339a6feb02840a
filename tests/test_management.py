"""Loading, scaling and unloading over HTTP, and the workload manager behind it."""

import functools
import http.server
import shutil
import zipfile
from concurrent.futures import ThreadPoolExecutor

import boto3
import pytest
from moto.server import ThreadedMotoServer

from harness import Server, http_site, model_dir, own_cache, saying, wait_until
from headrace.planning.machine import allowed_cpus


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    first = model_dir(tmp_path_factory.mktemp("startup") / "first", code=saying("first"))
    with Server([first]) as server:
        yield server.ready()


@pytest.fixture
def server(running):
    yield running
    for name in {each["modelName"] for each in running.http.get("/models").json()["models"]} - {"first"}:
        assert running.http.delete(f"/models/{name}").json() == {"status": f'Model or workflow "{name}" unregistered'}
    wait_until(lambda: len(running.workers()) == 1)


def register(server, url, status=200, **parameters):
    response = server.http.post("/models", params={"url": str(url), **parameters})
    assert response.status_code == status, response.text
    return response.json()


def group(server, name):
    return server.http.get(f"/models/{name}").json()[0]["models"][0]["workerGroups"][0]


def test_a_model_is_registered_described_and_listed_as_in_djl(server, tmp_path):
    folder = model_dir(tmp_path / "m", "batch_size=2", "max_idle_time=7", code=saying("m"))
    assert register(server, folder, model_version="v1", batch_size=1, max_worker=3) == {
        "status": 'Model "m" registered.'
    }
    (described,) = server.http.get("/models/m/v1").json()
    (worker,) = described["models"][0]["workerGroups"][0].pop("workers")
    assert (set(worker), worker["status"]) == (
        {"id", "startTime", "status", "answers", "requests", "pid", "node"},
        "READY",
    )
    groups = [{"device": {"deviceType": "cpu", "deviceId": -1}, "minWorkers": 1, "maxWorkers": 3}]
    settings = {"batchSize": 1, "maxBatchDelayMillis": 100, "maxIdleSeconds": 7, "queueSize": 1000}
    state = {"requestInQueue": 0, "status": "Healthy", "loadedAtStartup": False, "workerGroups": groups}
    details = {"modelName": "m", "version": "v1", "modelUrl": str(folder), **settings, **state}
    assert described == {"workflowName": "m", "version": "v1", "models": [details]}
    assert server.http.get("/models?limit=1").json()["nextPageToken"] == "1"
    listed = {"modelName": "m", "version": "v1", "modelUrl": str(folder), "status": "READY"}
    assert server.http.get("/models?limit=1&next_page_token=1").json() == {"models": [listed]}
    register(server, folder, 409, model_version="v1")
    assert server.post("/invocations", model="anything").text == "first"


def test_versions_take_turns_unless_one_is_named(server, tmp_path):
    for version in "12":
        register(
            server, model_dir(tmp_path / version, code=saying(version)).as_uri(), model_name="m", model_version=version
        )
    assert sorted(server.http.get("/predictions/m").text for _ in range(4)) == list("1122")
    for route in ("/predictions/m/2", "/invocations?model_name=m&model_version=2", "/models/m/2/invoke"):
        assert [server.http.post(route).text for _ in range(2)] == ["2", "2"]
    assert server.http.get("/v2/models/m").json()["versions"] == ["1", "2"]
    assert [server.http.get(f"/v2/models/m/{path}/ready").status_code for path in ("version/1", "versions/2")] == [
        200
    ] * 2
    server.http.delete("/models/m/2")
    assert [server.http.get(route).status_code for route in ("/predictions/m/2", "/predictions/m")] == [404, 200]


def test_a_model_that_loads_in_the_background_leaves_the_ping_alone(server, tmp_path):
    code = "import os, time\nwhile not os.path.exists('go'): time.sleep(0.01)\n" + saying("late")
    response = server.post("/models", url=str(model_dir(tmp_path / "late", code=code)), synchronous=False)
    assert (response.status_code, response.json()) == (202, {"status": 'Model "late" registration scheduled.'})
    ping = server.http.get("/ping")
    assert (ping.status_code, ping.json()["late"]) == (200, {"status": "PENDING"})
    assert (server.http.get("/v2/models/late/ready").status_code, server.http.put("/models/late").status_code) == (
        424,
        503,
    )
    (tmp_path / "late/go").touch()
    assert server.http.get("/predictions/late").text == "late"


@pytest.mark.parametrize(
    ("lines", "code", "status", "message"),
    [
        ([], "def handle(inputs):\n raise KeyError('a')", 500, "KeyError: 'a'"),
        ([], "from djl_python import Output\nhandle = lambda _: Output().error('No')", 500, "warm-up call gave 424"),
        ([], "def handle(inputs):\n raise MemoryError", 507, "MemoryError"),
        ([], "import sys\nhandle = sys.exit(3)", 500, "exited with status 1"),
        ([], "def handel(inputs):\n pass", 500, "no function `handle`"),
        (
            ["option.model_loading_timeout=1"],
            "import time\nhandle = time.sleep(999)",
            500,
            "option.model_loading_timeout",
        ),
        (["required_memory_mb=99999999"], saying(""), 507, "99999999"),
        (["engine=PyTorch"], None, 500, "inside DJL's JVM"),
    ],
)
def test_a_failed_load_says_why_and_is_rolled_back(server, tmp_path, lines, code, status, message):
    assert message in register(server, model_dir(tmp_path / "m", *lines, code=code), status)["message"]
    assert server.http.get("/ping").json() == {"first": {"status": "Healthy"}}


@pytest.mark.parametrize(
    ("method", "route", "status", "word"),
    [
        ("POST", "/models", 400, "url"),
        ("POST", "/models?url=/no/such/model", 404, "no such file"),
        ("POST", "/models?url=/a&batch_size=many", 400, "batch_size"),
        ("POST", "/models?url=/a&model_name=a%0Ab", 400, "one line"),
        ("PUT", "/models/first?min_worker=3&max_worker=2", 400, "max_worker"),
        ("PUT", "/models/first?min_worker=1&device=gpu0", 400, "device"),
        ("PUT", "/models/first?minWorkers=2", 400, "min_worker"),
        ("POST", "/models?url=absent.gguf", 404, "no such file"),
        ("GET", "/models?limit=x", 400, "limit"),
        ("DELETE", "/models/absent", 404, "first"),
        ("POST", "/workflows?url=a", 400, "Workflows are not supported"),
        ("GET", "/models/first/adapters", 400, "LoRA is not enabled"),
        ("POST", "/server/logging?level=loud", 400, "level"),
    ],
)
def test_a_bad_management_request_is_refused(server, method, route, status, word):
    response = server.http.request(method, route)
    assert (response.status_code, word in response.json()["message"]) == (status, True), response.text


def test_a_web_page_cannot_manage_models(server):
    assert server.http.delete("/models/first", headers={"origin": "http://example.com"}).status_code == 403


def test_scaling_answers_when_the_workers_are_there(server, tmp_path):
    register(server, model_dir(tmp_path / "m", code=saying("m")))
    status = 'Workflow "m" worker scaled. New Worker configuration min workers:2 max workers:2'
    assert server.http.put("/models/m?min_worker=2").json() == {"status": status}
    assert [each["status"] for each in group(server, "m")["workers"]] == ["READY", "READY"]
    server.http.put("/models/m?max_worker=1")
    wait_until(lambda: len(group(server, "m")["workers"]) == 1)


def test_workers_come_with_load_share_the_cores_and_go_when_idle(server, tmp_path):
    register(server, model_dir(tmp_path / "m", "maxWorkers=2", "max_idle_time=1", code="probe.py"))
    assert server.act("m", "describe").json()["environment"]["OMP_NUM_THREADS"] == str(max(1, allowed_cpus() // 2))
    with ThreadPoolExecutor() as threads:
        held = [threads.submit(server.act, "m", "wait", content="go") for _ in range(3)]
        wait_until(lambda: (server.metric("running_requests"), server.metric("queued_requests")) == (2, 1))
        (tmp_path / "m/go").touch()
        assert len({each.result().text for each in held}) == 2
    wait_until(lambda: len(group(server, "m")["workers"]) == 1)


def test_a_handler_that_hangs_is_replaced(server, tmp_path):
    register(server, model_dir(tmp_path / "m", "option.predict_timeout=1", code="probe.py"))
    response = server.act("m", "wait", content="never")
    assert (response.status_code, "predict_timeout" in response.json()["message"]) == (503, True)
    assert (server.act("m", "describe").status_code, server.metric("worker_restarts_total", model="m")) == (200, 1)


def test_a_handler_that_exits_on_every_request_fails_the_ping_past_the_threshold(server, tmp_path):
    register(server, model_dir(tmp_path / "m", "retry_threshold=2", code="probe.py"))
    pings = []
    for _ in range(3):
        assert server.act("m", "evaluate", content="sys.exit(1)").status_code == 503
        pings.append(server.http.get("/ping").status_code)
    assert (pings, server.http.get("/ping").json()["m"]) == ([200, 200, 503], {"status": "FAILED"})
    assert server.http.get("/v2/health/ready").status_code == 424


def test_truncated_weights_are_named_as_the_cause(server, tiny_dir, tmp_path):
    weights = shutil.copytree(tiny_dir, tmp_path / "m") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    assert f"{weights}: the file is damaged" in register(server, weights.parent, 500)["message"]
    assert f"{weights}: the file is damaged" in server.log


def test_a_model_gives_the_same_text_as_a_folder_and_in_every_kind_of_archive(server, tiny_dir, tmp_path):
    flat = shutil.make_archive(tmp_path / "flat", "gztar", tiny_dir)
    wrapped = [shutil.make_archive(tmp_path / kind, kind, tiny_dir.parent, tiny_dir.name) for kind in ("gztar", "zip")]
    for each in (tiny_dir, flat, *wrapped):
        register(server, each)
    texts = {server.text("a", model=name, ignore_eos=True) for name in ("tiny", "flat", "gztar", "zip")}
    assert (len(texts), all(texts)) == (1, True)
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/a.txt").touch()
    empty = shutil.make_archive(tmp_path / "empty", "zip", tmp_path, "notes")
    assert "looked for config.json, model.py" in register(server, empty, 404)["message"]


def test_a_model_and_an_entry_point_come_over_http(server, tmp_path):
    shutil.make_archive(tmp_path / "remote", "gztar", model_dir(tmp_path / "code", code=saying("remote")))
    files = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http_site(files) as url:
        register(server, f"{url}/remote.tar.gz?signature=secret")
        register(server, model_dir(tmp_path / "entry", f"option.entryPoint={url}/code/model.py"))
        register(server, f"{url}/absent.zip?signature=secret", 404)
        assert "not a whole zip or tar" in register(server, f"{url}/code/model.py", 500)["message"]
    assert [server.http.get(f"/predictions/{name}").text for name in ("remote", "entry")] == ["remote"] * 2
    assert "secret" not in server.log + server.http.get("/models").text


@pytest.mark.usefixtures("aws")
def test_models_and_weights_come_from_s3(tmp_path, tiny_dir):
    s3 = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    s3.start()
    endpoint = "http://{}:{}".format(*s3.get_host_and_port())
    client = boto3.client("s3", endpoint_url=endpoint)
    client.create_bucket(Bucket="models")
    for file in tiny_dir.iterdir():
        client.upload_file(file, "models", f"llm/tiny/{file.name}")
    client.put_object(Bucket="models", Key="llm/tiny-2/config.json", Body="Another model's")
    client.put_object(Bucket="models", Key="bad/../../escaped", Body="")
    code = model_dir(tmp_path / "code", "option.s3url=s3://models/llm/tiny/", code="probe.py")
    client.upload_file(shutil.make_archive(code, "gztar", code), "models", "old.tar.gz")
    with Server(["s3://models/llm/tiny", "s3://models/old.tar.gz"], variables={"AWS_ENDPOINT_URL": endpoint}) as server:
        assert server.ready().text("a", model="tiny", ignore_eos=True)
        local = tmp_path / server.act("old", "describe").json()["warm_up"]["model_id"]
        assert (local / "config.json").read_bytes() == (tiny_dir / "config.json").read_bytes()
        register(server, "s3://models/absent", 404)
        assert "outside" in register(server, "s3://models/bad", 500)["message"]
    s3.stop()


def wheel(folder, name, version):
    folder.mkdir(exist_ok=True)
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as file:
        file.writestr(f"{name}/__init__.py", f"__version__ = '{version}'")
        info = f"{name}-{version}.dist-info"
        file.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
        file.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        file.writestr(f"{info}/RECORD", "")


def test_each_models_requirements_go_into_an_environment_of_its_own(tmp_path, tiny_dir):
    code = "import numpy, jinja2\nfrom djl_python import Output\nhandle = lambda _: Output().add(jinja2.__version__)"
    for version in ("0.1", "0.2"):
        wheel(model_dir(tmp_path / version, code=code) / "requirements", "jinja2", version)
        (tmp_path / version / "requirements.txt").write_bytes(f"\ufeffnumpy\r\nJinja2=={version} # old\r\n".encode())
    wheel(model_dir(tmp_path / "built-in", f"option.model_id={tiny_dir}") / "requirements", "transformers", "0.1")
    (tmp_path / "built-in/requirements.txt").write_text("transformers==0.1")
    (model_dir(tmp_path / ".broken", code=code) / "requirements.txt").write_text("no-such-package==1")
    variables = {"DJL_OFFLINE": "true", "XDG_CACHE_HOME": own_cache(tmp_path / ".cache")}
    with Server(["-s", tmp_path], variables=variables) as server:
        assert [server.ready().http.get(f"/predictions/{name}").text for name in ("0.1", "0.2")] == ["0.1", "0.2"]
        assert server.text("a", model="built-in", ignore_eos=True)
        register(server, tmp_path / "0.1", model_name="again")
        assert server.log.count("Installing") == 3
        assert "no-such-package" in register(server, tmp_path / ".broken", 500)["message"]
