"""What public DJL deployments send, configure and import."""

import gzip
import json
import shutil
import subprocess
import sys

import pytest

from harness import CHAT, Server, assert_refused, model_dir, user
from tiny_models import save_adapter, save_bert

SESSION = "X-Amzn-SageMaker-Session-Id"
GIVEN_FORMATTER = """
from djl_python.huggingface import HuggingFaceService

service = HuggingFaceService()

def count(token, first_token, last_token, details, generated_text):
    return f"{details['finish_reason']} {details}" if last_token else "."

def handle(inputs):
    if not service.initialized:
        service.initialize({**inputs.get_properties(), "output_formatter": count})
    return None if inputs.is_empty() else service.inference(inputs)
"""
OWN_CHATS = """
from djl_python.chat_completions.chat_utils import is_chat_completions_request, parse_chat_completions_request
from djl_python.huggingface import HuggingFaceService

service = HuggingFaceService()

def parse(inputs):
    body, configs = inputs.get_as_json(), service.input_format_configs
    if not is_chat_completions_request(body):
        return [body["inputs"]], [1], [body["parameters"] | {"output_formatter": configs.output_formatter}], {}
    prompt, parameters = parse_chat_completions_request(body, configs.is_rolling_batch, configs.tokenizer)
    return [prompt + body.get("tail", "")], [1], [parameters], {}

def handle(inputs):
    if not service.initialized:
        service.initialize(inputs.get_properties())
        service.parse_input = parse
    return None if inputs.is_empty() else service.inference(inputs)
"""
OLDER = """
import os
from djl_python import Output, SessionManager
from djl_python.async_utils import create_non_stream_output, handle_streaming_response
from transformers import AutoModelForCausalLM, AutoTokenizer

async def words():
    for word in ("a", "b", "c"):
        yield word

def so_far(chunk, history, glue):
    return {"text": glue.join([*history, chunk])}, chunk == "b", [*history, chunk]

async def handle(inputs):
    global tokenizer, sessions
    if inputs.is_empty():
        tokenizer = AutoTokenizer.from_pretrained(inputs.get_property("model_id"))
        AutoModelForCausalLM.from_pretrained(inputs.get_property("model_id"), load_in_8bit=True, llm_int8_threshold=5.0)
        sessions = SessionManager(inputs.get_properties())
        return None
    order = inputs.get_as_json()
    if "texts" in order:
        same = tokenizer.batch_encode_plus(order["texts"]) == tokenizer(order["texts"])
        return create_non_stream_output({"same": same})
    if "stream" in order:
        return handle_streaming_response(words(), so_far, accumulate_chunks=True, glue="-")
    if "gone" in order:
        from transformers import AutoModelWithLMHead
    if "internal" in order:
        import djl_python.rolling_batch.rolling_batch
    if "requestType" in order:
        return Output().add(sessions.create_session().session_id)
    session = sessions.get_session(inputs.get_property("X-Amzn-SageMaker-Session-Id"))
    session.put("../n", session.get("../n", 0) + 1)
    return Output().add_as_json(session.get("../n"))
"""
MODELS_FORMATTER = """
from djl_python.input_parser import input_formatter

@input_formatter
def read(self, body):
    return {"inputs": body["question"], "parameters": {"max_new_tokens": 4, "ignore_eos": True}}
"""
ADAPTERS_FORMATTER = """
from djl_python.output_formatter import output_formatter

@output_formatter
def write(answer):
    return {"mine": answer["generated_text"]}
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory, tiny_dir):
    root, weights = tmp_path_factory.mktemp("deployments"), f"option.model_id={tiny_dir}"
    sessions = f"option.sessions_path={root}/.sessions"
    plain = model_dir(root / "plain", weights, "option.max_model_len=2k", "option.enable_prefix_caching=0", sessions)
    with (plain / "serving.properties").open("ab") as file:
        file.write("\n# Modèle\noption.max_rolling_batch_prefill_tokens=auto".encode("latin-1"))
    model_dir(root / "pipeline", weights, "option.rolling_batch=disable")
    model_dir(root / "lines", weights, "option.rolling_batch=auto", "option.output_formatter=outputs")
    model_dir(root / "given", weights, "option.rolling_batch=auto", code=GIVEN_FORMATTER)
    model_dir(root / "chats", weights, "option.rolling_batch=auto", code=OWN_CHATS)
    (model_dir(root / "older", weights, sessions, code=OLDER) / ".#model.py").symlink_to("an editor's lock")
    save_bert(model_dir(root / "rust", "engine=Rust", "option.task=text_embedding"), "BertModel")
    tuned = model_dir(root / "tuned", weights, code=MODELS_FORMATTER)
    save_adapter(tiny_dir, tuned / "adapters/bare", target_modules="all-linear")
    (shutil.copytree(tuned / "adapters/bare", tuned / "adapters/own") / "model.py").write_text(ADAPTERS_FORMATTER)
    with Server(["--model-store", root]) as server:
        assert {each["status"] for each in server.ready().http.get("/ping").json().values()} == {"Healthy"}
        yield server


def generate(server, model="plain", inputs="a", **parameters):
    return server.json(f"/predictions/{model}", inputs=inputs, parameters={"ignore_eos_token": True, **parameters})


def test_numbers_and_flags_may_come_as_text(server):
    typed = generate(server, do_sample=True, max_new_tokens=2, temperature=0.5, seed=1, details=True)
    assert typed["details"]["generated_tokens"] == 2
    assert generate(server, do_sample="true", max_new_tokens="2", temperature="0.5", seed="1", details="True") == typed
    assert generate(server, do_sample="false", max_new_tokens=2.0, temperature=9) == generate(server, max_new_tokens=2)
    for bad in ({"max_new_tokens": 2.5}, {"do_sample": "maybe"}, {"temperature": "nan"}):
        assert_refused(server.post("/predictions/plain", inputs="a", parameters=bad), *bad, status=424)


def test_parameters_beside_messages_are_honoured(server):
    def answer(route, **fields):
        return server.json(route, model="plain", messages=user("a"), ignore_eos=True, **fields)["choices"]

    expected = answer(CHAT, max_tokens=3, temperature=0)
    assert answer("/invocations", parameters={"max_new_tokens": "3", "do_sample": False, "details": True}) == expected
    assert answer(CHAT, max_tokens=3, parameters={"max_new_tokens": 9, "temperature": 0}) == expected
    assert_refused(server.post(CHAT, model="plain", messages=user("a"), parameters={"num_beams": 4}), "num_beams")


def test_a_pipeline_answers_a_list_whole_although_it_is_asked_to_stream(server):
    whole = server.json("/predictions/pipeline", inputs=["a", "b"])
    assert (server.json("/predictions/pipeline", inputs=["a", "b"], stream=True), len(whole)) == (whole, 2)


def test_the_lines_of_lmi_0_23(server):
    lines = server.post("/predictions/lines", inputs="a", parameters={"ignore_eos_token": True}).text.splitlines()
    assert "".join(json.loads(line)["outputs"][0] for line in lines) == generate(server)["generated_text"]


def test_settings_as_people_write_them(server):
    assert server.openai.models.retrieve("plain").max_model_len == 2000
    assert len(server.json("/predictions/rust", inputs=["a", "b"])) == 2


@pytest.mark.parametrize(
    ("body", "charset"),
    [
        ('id;Inputs\r\n1;"é; b"\r\n2;c, d\r\n;\r\n;\r\n'.encode("cp1252"), "; charset=windows-1252"),
        ("id\tinputs\n1\té; b\n2\tc, d\n\t\n".encode("utf-16"), '; charset="UTF-16"'),
        ('sep=;\ninputs\n"é; b"\nc, d\n\n'.encode("utf-8-sig"), ""),
        (gzip.compress('inputs,id\né; b,1\n"c, d",2\n,\n'.encode()), ""),
    ],
    ids=["semicolons", "tabs", "stated", "gzip"],
)
@pytest.mark.parametrize("model", ["pipeline", "rust"])
def test_csv_as_spreadsheets_save_it(server, model, body, charset):
    answer = server.http.post(f"/predictions/{model}", content=body, headers={"content-type": f"text/csv{charset}"})
    assert answer.json() == server.json(f"/predictions/{model}", inputs=["é; b", "c, d"])


def test_a_gzip_body_names_its_model_and_is_read_within_a_limit(server):
    def send(prompt, cut=None):
        body = json.dumps({"model": "plain", "prompt": prompt, "temperature": 0}).encode()
        return server.http.post("/v1/completions?model_name=" + "plain" * bool(cut), content=gzip.compress(body)[:cut])

    assert send("a").json()["choices"][0]["text"] == server.text("a", model="plain")
    assert_refused(send("a" * 2_000_000), "unpacks to more")
    assert_refused(send("a", cut=-9), "gzip is damaged")


def test_a_session_is_opened_used_and_closed(server):
    opened = server.post("/predictions/plain", requestType="NEW_SESSION").headers
    assert opened[SESSION] == opened["X-Amzn-SageMaker-New-Session-Id"]
    session_id, _, expiry = opened[SESSION].partition("; Expires=")

    def send(session=session_id, **body):
        return server.http.post("/predictions/plain", json=body, headers={SESSION: session})

    assert (send(inputs="a").status_code, expiry[-1]) == (200, "Z")
    assert send(requestType="CLOSE").headers["X-Amzn-SageMaker-Closed-Session-Id"] == session_id
    for answer in (send(inputs="a"), send(requestType="CLOSE"), send("..", requestType="CLOSE")):
        assert_refused(answer, "is not open", status=424)


def test_a_handler_keeps_each_sessions_state_apart(server):
    one, other = (server.post("/predictions/older", requestType="NEW_SESSION").text for _ in range(2))
    answers = [server.http.post("/predictions/older", json={}, headers={SESSION: each}) for each in (one, one, other)]
    assert [answer.json() for answer in answers] == [1, 2, 1]


def test_a_function_as_the_output_formatter(server):
    body = {"inputs": "a", "parameters": {"max_new_tokens": 3, "ignore_eos_token": True}}
    assert server.post("/predictions/given", **body).text == "..length {}"


def test_a_parse_input_renders_chats_itself(server):
    body = {"messages": user("a"), "max_tokens": 3, "temperature": 0, "ignore_eos": True}
    own, usual = (server.json(f"/predictions/{model}", **body, logprobs=True) for model in ("chats", "plain"))
    assert own["choices"] == usual["choices"]
    longer = server.json("/predictions/chats", **body, tail="bc")
    assert longer["usage"]["prompt_tokens"] == usual["usage"]["prompt_tokens"] + 2
    lines = server.post("/predictions/chats", **body, stream=True).text.splitlines()
    text = "".join(json.loads(line)["choices"][0]["delta"]["content"] for line in lines)
    assert text == usual["choices"][0]["message"]["content"]
    assert generate(server, "chats") == generate(server)


def test_an_import_of_djls_internals_says_what_to_do(server):
    assert_refused(server.post("/predictions/older", internal=1), "Remove that import", status=424)


def test_a_stream_goes_through_handle_streaming_response(server):
    assert server.post("/predictions/older", stream=True).text == '{"text": "a"}\n{"text": "a-b"}\n'


def test_a_handler_for_transformers_4_works_or_is_told_its_line(server):
    assert server.json("/predictions/older", texts=["a", "bcd"]) == {"same": True}
    assert_refused(server.post("/predictions/older", gone=1), "requirements.txt: transformers<5", status=424)


def test_a_pin_without_a_wheel_is_named_with_its_mend(server, tmp_path):
    (model_dir(tmp_path, code="handle = None\n") / "requirements.txt").write_text("--no-index\nTorch==1.9.0 # Old\n")
    assert server.post("/models", url=str(tmp_path)).json()["message"].endswith("Change that line to: Torch")


def test_an_adapters_own_formatter_joins_the_models(server):
    base, bare, own = (server.json(f"/predictions/tuned?adapter={name}", question="a") for name in ("", "bare", "own"))
    assert own == {"mine": bare["generated_text"]} != {"mine": base["generated_text"]}
    assert server.json("/predictions/tuned", question="a", adapters="own") == own


def test_a_test_handler_reads_option_variables_below_the_file(tmp_path):
    code = "def handle(inputs):\n    print(inputs.get_property('colour'), inputs.get_property('size'))\n"
    command = [
        sys.executable,
        "-m",
        "djl_python.test_model",
        "--model-dir",
        model_dir(tmp_path, "option.size=2", code=code),
    ]
    assert subprocess.check_output(command, env={"OPTION_COLOUR": "red", "OPTION_SIZE": "1"}) == b"red 2\n"
