"""A user's model.py, through the real server."""

from functools import partial

import numpy as np
import pytest
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from harness import CHAT, Server, at_once, model_dir, saying, strict_json, user, wait_until

ATTRIBUTES = "X-Amzn-SageMaker-Custom-Attributes"


@pytest.fixture(scope="module")
def store(tmp_path_factory, tiny_dir):
    root = tmp_path_factory.mktemp("handlers")
    options = ["option.Colour=rouge é", "option.dtype='my own' # why", "option.s3url=here", "option.env=A=1, B=x=y"]
    model_dir(root / "probe", "engine=Python", "minWorkers=1", *options, code="probe.py")
    model_dir(root / "ranked", "engine=DeepSpeed", "option.tensor_parallel_degree=max", code="probe.py")
    model_dir(root / "batched", "batch_size=3", "max_batch_delay=240000", code="batched.py")
    model_dir(root / "lonely", "batch_size=3", "max_batch_delay=1", code="batched.py")
    model_dir(root / "async", "option.async_mode=true", code="asynchronous.py")
    model_dir(root / "rolling", "option.rolling_batch=scheduler", code="rolling.py")
    model_dir(root / "wrapper", f"option.model_id={tiny_dir}", "option.rolling_batch=auto", code="wrapper.py")
    named = model_dir(root / "named", "option.entryPoint=code/main.py", "option.handler=run", code=saying("wrong"))
    (named / "code").mkdir()
    (named / "code/main.py").write_text("from sibling import handle as run")
    (named / "code/sibling.py").write_text(saying("sibling"))
    return root


@pytest.fixture(scope="module")
def server(store, tiny_dir):
    with Server([tiny_dir, "-s", store]) as server:
        yield server.ready()
        assert server.metric("worker_restarts_total") == 0
        assert server.log.count("Loading probe") == 1  # Whatever it wrote into its directory.


def describe(server, model="probe", **options):
    return server.act(model, "describe", **options).json()


def test_only_the_warm_up_call_carries_the_settings(server, store):
    seen = describe(server, headers={"X-Mine": "a", "x-request-id": "r1", ATTRIBUTES: "one=1; two = 2=2;stray"})
    shared = {"model_dir": str(store / "probe"), "device_id": "-1"}
    options = {"Colour": "rouge é", "dtype": "my own", "s3url": "here", "model_id": "here"}
    assert seen["warm_up"] == {"engine": "Python", "minWorkers": "1", **options, **shared}
    expected = {"X-Mine": "a", "requestId": "r1", "handler": "handle", "one": "1", "two": "2=2", **shared}
    assert seen["properties"].items() >= expected.items()
    assert not seen["properties"].keys() & options.keys()
    assert (seen["cwd"], seen["environment"]["A"], seen["environment"]["B"]) == (shared["model_dir"], "1", "x=y")
    assert "HEADRACE_LAUNCH" not in seen["environment"]


def test_a_client_cannot_set_the_servers_properties(server, store):
    seen = describe(
        server, headers={"batch_size": "9", "model_dir": "/", "MODEL_DIR": "/", ATTRIBUTES: "device_id=3;batch_000.x=1"}
    )
    assert not {"batch_size", "batch_000.x", "MODEL_DIR"} & seen["properties"].keys()
    assert (seen["properties"]["model_dir"], seen["properties"]["device_id"]) == (str(store / "probe"), "-1")
    for headers in ({"handler": "describe"}, {ATTRIBUTES: "handler=describe"}):
        assert server.act("probe", "describe", headers=headers).status_code == 400


def test_a_handler_written_for_ranks_is_the_only_rank(server):
    seen = describe(server, "ranked")
    assert seen["warm_up"]["tensor_parallel_degree"] == seen["properties"]["tensor_parallel_degree"] == 1
    assert [seen["environment"][name] for name in ("LOCAL_RANK", "WORLD_SIZE", "OMPI_COMM_WORLD_RANK")] == [
        "0",
        "1",
        "0",
    ]


EVERY_BYTE = b"\r\n--\n\r" + bytes(range(256)) + b"\r\n"
FORM = {"content-type": "application/x-www-form-urlencoded"}


@pytest.mark.parametrize(
    ("options", "content"),
    [
        ({}, [("data", b"")]),
        ({"params": [("Q", "é"), ("Q", "")], "content": b"\xff"}, [("Q", "é".encode()), ("Q", b""), ("data", b"\xff")]),
        ({"data": {"a": "1 &", "b": "é"}}, [("a", b"1 &"), ("b", "é".encode())]),
        ({"content": '{"a": "b=c"}', "headers": FORM}, [("data", b'{"a": "b=c"}')]),
        ({"data": {"né": "é"}, "files": {"data": ("x.bin", EVERY_BYTE)}}, [("né", "é".encode()), ("data", EVERY_BYTE)]),
    ],
)
def test_queries_forms_and_bodies_become_content(server, options, content):
    assert [(key, value.encode("latin-1")) for key, value in describe(server, **options)["content"]] == content


@pytest.mark.parametrize("rest", ["", "; a*", "; " + "(" * 600])
def test_a_broken_form_is_refused(server, rest):
    response = server.act(
        "probe", "describe", content="a", headers={"content-type": f"multipart/form-data; boundary=x{rest}"}
    )
    assert (response.status_code, response.json()["type"]) == (400, "BadRequestException")


def test_a_form_may_name_the_model(server):
    for options in ({"data": {"model_name": "named"}}, {"data": {"model_name": "named"}, "files": {"data": b"a"}}):
        assert server.http.post("/invocations", **options).text == "sibling"


def test_an_outputs_code_message_and_properties_are_the_responses(server):
    response = server.act(
        "probe", "obey", json={"code": 418, "message": "No tea", "headers": {"X-A": "é", "Content-Length": 1}}
    )
    assert (response.status_code, response.reason_phrase, response.text) == (418, "No tea", "body")
    assert (response.headers["x-a"], "content-type" in response.headers) == ("é", False)


def test_text_in_a_header_or_a_reason_stays_in_its_line(server):
    response = server.act("probe", "obey", json={"message": "a\r\nX-B: 1", "headers": {"X-A": "a\r\nX-B: 1"}})
    assert (response.reason_phrase, response.headers["x-a"], "x-b" in response.headers) == (
        "a  X-B: 1",
        "a  X-B: 1",
        False,
    )
    for order in ({"headers": {"X-B: 1\r\nX-A": "a"}}, {"code": 101}, {"code": "many"}):
        assert server.act("probe", "obey", json=order).status_code == 424


@pytest.mark.parametrize(
    ("expression", "status", "error"),
    [
        ("fail(KeyError('é'))", 424, "'é'"),
        ("fail(ValueError('\\ud800'))", 424, "\ud800"),
        ("fail(MemoryError())", 507, "MemoryError"),
        ("fail(RuntimeError('CUDA out of memory.'))", 507, "CUDA out of memory."),
        ("Output().add('lost').error('Sorry', 400)", 400, "Sorry"),
        ("{'a': 1}", 424, "The handler must return an Output or None, not dict."),
        ("Output().add_stream_content(failing_stream())", 424, "It broke"),
    ],
)
def test_a_failure_is_reported_and_the_worker_lives_on(server, expression, status, error):
    response = server.act("probe", "evaluate", content=expression)
    assert (response.status_code, response.json()) == (
        status,
        {"code": status, "message": "invoke handler failure", "error": error},
    )


@pytest.mark.parametrize(
    ("expression", "status", "body"),
    [
        ("None", 204, ""),
        ("Output().add_stream_content([['é', 'b'], 'c'])", 200, '{"outputs": ["\\u00e9", "b"]}\n{"outputs": "c"}\n'),
        ("Output(201).add_stream_content(iter(['é', b'b', 3]), None)", 201, "éb3"),
        ("Output().add_stream_content('ab', lambda item: item * 2)", 200, "aabb"),
        ("Output().add_stream_content([])", 200, ""),
        ("Output().add_stream_content(failing_stream(1))", 200, '{"outputs": 1}\n{"code":424,"error":"It broke"}\n'),
    ],
)
def test_streams_and_empty_answers(server, expression, status, body):
    response = server.act("probe", "evaluate", content=expression)
    assert (response.status_code, response.text) == (status, body)


def test_a_fast_stream_waits_for_its_reader(server):
    expression = "Output().add_stream_content((bytes(1 << 20) for _ in range(100)), None)"
    with server.http.stream("POST", "/predictions/probe", content=expression, headers={"x-do": "evaluate"}) as response:
        for _ in range(50):  # Meanwhile nothing is read.
            assert server.http.post("/predictions/named").text == "sibling"
        assert sum(map(len, response.iter_bytes())) == 100 << 20


def test_the_generator_is_closed_when_the_client_leaves(server, store):
    with server.http.stream("POST", "/predictions/probe", headers={"x-do": "endless"}) as response:
        assert next(response.iter_lines()) == '{"outputs": 0}'
    wait_until((store / "probe/closed").exists)
    assert describe(server)["content"] == [["data", ""]]


def test_what_a_handler_prints_or_logs_reaches_the_log_and_not_the_answer(server):
    assert server.act("probe", "chatter", content="it").text == "quiet"
    server.wait_for_log("printed it\n.*bytes\n.* INFO  probe: logged it\nfinalized it")


def ask(server, model, text, **headers):
    return server.http.post(f"/predictions/{model}", content=text, headers=headers)


def test_each_request_of_a_dynamic_batch_has_its_own_headers_and_answer(server):
    answers = at_once(*(partial(ask, server, "batched", text, **{"x-own": text}) for text in ("a", "b", "by key")))
    assert [(each.text, each.headers["x-size"]) for each in answers] == [("A a", "3"), ("B b", "3"), ("BY KEY", "3")]
    assert ask(server, "lonely", "a").text == "A None"


def test_a_batch_with_an_answer_missing_fails_as_in_djl(server):
    answers = at_once(*(partial(ask, server, "batched", text) for text in ("a", "skip", "c")))
    assert {(each.status_code, each.json()["type"]) for each in answers} == {(400, "TranslateException")}


def test_an_async_handler_serves_requests_together(server):
    answers = at_once(*(partial(server.post, "/predictions/async", text=text, meet=1) for text in "abc"))
    assert [each.text for each in answers] == [f'{{"echo": "{text}"}}\n' for text in "abc"]
    assert (answers[0].headers["content-type"], answers[0].headers["x-mine"]) == ("application/json", "1")


def test_an_async_handler_streams_fails_and_is_cancelled(server, store):
    response = server.post("/predictions/async", count=2)
    assert (response.headers["content-type"], response.text) == ("application/jsonlines", '{"n": 0}\n{"n": 1}\n')
    refused = server.post("/predictions/async", text="", error="No", code=429)
    assert (refused.status_code, refused.json()) == (429, {"code": 429, "error": "No"})
    assert server.post("/predictions/async").json()["error"] == "'text'"
    with server.http.stream("POST", "/predictions/async", json={"count": 10**9}) as response:
        next(response.iter_lines())
    wait_until((store / f"async/closed-{10**9}").exists)
    server.wait_until_idle()


def test_a_rolling_batch_handler_is_called_for_each_step_with_all_its_requests(server):
    answers = at_once(*(partial(ask, server, "rolling", text) for text in ("short", "rather longer")))
    assert [(each.text, each.headers["content-type"]) for each in answers] == [
        ("SHORT", "text/plain"),
        ("RATHER LONGER", "text/plain"),
    ]


@pytest.mark.parametrize("stream", [False, True])
def test_a_wrapped_service_answers_as_the_built_in_one_even_beside_another_request(server, stream):
    body = {"inputs": "a", "stream": stream, "parameters": {"ignore_eos_token": True}}
    endless = {"inputs": "b", "parameters": {"max_new_tokens": 99_000, "ignore_eos_token": True}}
    with server.open_request("/predictions/wrapper", **endless):
        wait_until(lambda: server.metric("running_requests", model="wrapper"))
        wrapped, own = (server.post(f"/predictions/{name}", **body) for name in ("wrapper", "tiny"))
        assert server.metric("running_requests", model="wrapper") == 1
    assert (wrapped.text, wrapped.headers["content-type"]) == (own.text, own.headers["content-type"])
    assert wrapped.headers["x-vocabulary"] == "258"
    server.wait_until_idle()


def test_a_wrapper_may_edit_the_answer_and_passes_on_refusals_and_chats(server):
    shouted = server.http.post("/predictions/wrapper", json={"inputs": "a"}, headers={"x-shout": "1"})
    assert shouted.text == server.post("/predictions/tiny", inputs="a").text.upper()
    assert server.post("/predictions/wrapper", inputs="").status_code == 424
    assert (
        server.events(CHAT, model="wrapper", messages=user("a"), max_tokens=2)[0]["object"] == "chat.completion.chunk"
    )


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(server.url.removeprefix("http://")) as client:
        yield client


def test_tritons_client_sees_health_and_metadata(client):
    assert (client.is_server_live(), client.is_server_ready(), client.is_model_ready("probe")) == (True, True, True)
    assert (client.is_model_ready("absent"), client.is_model_ready("probe", "7")) == (False, False)
    assert (client.get_server_metadata()["name"], client.get_model_metadata("probe")["name"]) == ("headrace", "probe")
    with pytest.raises(InferenceServerException, match="There is no model 'absent'"):
        client.get_model_metadata("absent")


@pytest.mark.parametrize("is_binary", [True, False])
def test_tritons_client_infers(client, is_binary):
    arrays = [np.arange(6, dtype=np.float32).reshape(2, 3) / 3, np.array([2**61, -1]), np.array([[True, False]])]
    inputs = [triton.InferInput(f"in{n}", each.shape, np_to_triton_dtype(each.dtype)) for n, each in enumerate(arrays)]
    inputs = [each.set_data_from_numpy(array, is_binary) for each, array in zip(inputs, arrays, strict=True)]
    named = client.infer(
        "probe", inputs, outputs=[triton.InferRequestedOutput(n, is_binary) for n in "abc"], request_id="7"
    )
    unnamed = client.infer("probe", inputs)
    assert named.get_response()["id"] == "7"
    for number, array in enumerate(arrays):
        np.testing.assert_array_equal(named.as_numpy("abc"[number]), array + array, strict=True)
        np.testing.assert_array_equal(unnamed.as_numpy(f"output{number}"), array + array, strict=True)


@pytest.mark.parametrize(
    ("change", "word"),
    [
        ({"shape": [3]}, "reshape"),
        ({"datatype": "BYTES"}, "datatype"),
        ({"data": [1.5, 2]}, "INT8"),
        ({"data": [300, 1]}, "300"),
    ],
)
def test_a_tensor_that_cannot_be_read_is_refused(server, change, word):
    response = server.post(
        "/v2/models/probe/infer", inputs=[{"name": "a", "shape": [2], "datatype": "INT8", "data": [1, 2]} | change]
    )
    assert (response.status_code, word in strict_json(response.content)["error"]) == (400, True)


@pytest.mark.parametrize(
    "answer", ["Output().add('PKx')", "Output().add_as_npz([['cat']])", "Output().add_stream_content('a')"]
)
def test_an_answer_that_is_no_list_of_tensors_is_an_error(server, answer):
    tensor = {"name": "a", "shape": [1], "datatype": "INT8", "data": [1]}
    response = server.http.post(
        "/v2/models/probe/infer", json={"inputs": [tensor]}, headers={"x-do": "evaluate", "x-code": answer}
    )
    assert (response.status_code, list(response.json())) == (424, ["error"])


@pytest.mark.parametrize(
    ("options", "word"),
    [
        ({"headers": {"x-synchronous": "False"}}, "Paginated"),
        ({"headers": {ATTRIBUTES: "x-starting-token=1"}}, "Paginated"),
    ],
)
def test_what_is_left_out_is_refused_by_name(server, options, word):
    response = server.http.post("/predictions/named", **options)
    assert (response.status_code, word in response.json()["message"]) == (400, True)
