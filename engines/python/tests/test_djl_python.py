"""DJL's types and helpers, with no server."""

import datetime
import io
import json
import subprocess
import sys
from importlib import import_module

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from PIL import Image

from djl_python import Input, Output, PairList, test_model
from djl_python.encode_decode import decode, encode
from djl_python.np_util import from_nd_list, to_nd_list
from headrace import InvalidRequestError

NUMBERS = st.one_of(arrays.boolean_dtypes(), arrays.integer_dtypes(), arrays.floating_dtypes())


def request(body, content_type=None):
    inputs = Input()
    inputs.content.add("data", bytearray(body))
    inputs.properties["Content-Type"] = content_type
    return inputs


def test_a_pair_list_keeps_order_and_repeats_and_skips_none():
    pairs = PairList(["a"], [1])
    pairs.add("a", 2)
    pairs.add("b", None)
    pairs.add(pair=(None, 0), index=0)
    pairs.add_all(PairList(pair_map={"c": 3}))
    assert (pairs.get_keys(), pairs.get_values(), pairs.get("a"), pairs.get("b")) == (
        [None, "a", "a", "c"],
        [0, 1, 2, 3],
        1,
        None,
    )


def test_an_input_gives_data_or_else_its_first_entry():
    inputs = Input()
    assert (inputs.is_empty(), inputs.get_as_bytes(), inputs.get_batches()) == (True, None, [inputs])
    inputs.content.add("first", bytearray(b"\xef\xbb\xbfa,b\r\n1,2\r\n"))
    assert inputs.get_as_csv() == [{"a": "1", "b": "2"}]
    inputs.content.add("data", bytearray(b"[1]"))
    assert (inputs.get_as_json(), inputs.get_data(), inputs.contains_key("first")) == ([1], b"[1]", True)
    with pytest.raises(KeyError):
        inputs.get_as_string("absent")


def test_get_data_follows_the_content_type():
    picture = io.BytesIO()
    Image.new("RGB", (3, 2)).save(picture, "PNG")
    assert request(picture.getvalue(), "image/png").get_data().size == (3, 2)
    assert request(b"[1]", "Application/JSON; charset=utf-8").get_data() == [1]
    assert (request(b"[1]", "text/plain").get_data(), request(b"").get_data()) == ("[1]", None)


def test_json_is_written_as_djl_writes_it():
    value = {"é": [np.float32(0.5), np.arange(1)], "when": datetime.datetime(2023, 5, 1)}
    expected = '{\n  "é":[\n    0.5,\n    [\n      0\n    ]\n  ],\n  "when":"2023-05-01 00:00:00"\n}'
    assert Output().add(value).add("é").add_as_json("é").content.values == [
        text.encode() for text in (expected, "é", '"é"')
    ]
    with pytest.raises(ValueError, match="not JSON compliant"):
        Output().add(float("nan"))


def test_an_ndlist_has_djls_layout():
    head = b"\0\0\0\1" + b"\0\4NDAR" + b"\0\0\0\3" + b"\0" + b"\0\7default" + b"\0\5INT16"
    shape = b"\0\0\0\1" + b"\0\0\0\0\0\0\0\2" + b"\0\0\0\1" + b"\0?"
    assert to_nd_list(np.array([1, 2], np.int16)) == head + shape + b"<\0\0\0\4" + b"\1\0\2\0"
    named = head.replace(b"\3\0", b"\3\1\0\1x") + shape + b">\0\0\0\4" + b"\0\1\0\2"
    assert from_nd_list(named)[0].tolist() == [1, 2]


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.lists(arrays.arrays(NUMBERS, arrays.array_shapes(min_dims=0, min_side=0)), max_size=3), st.data())
def test_arrays_survive_both_tensor_forms_and_a_cut_ndlist_is_an_error(given_arrays, data):
    whole = to_nd_list(given_arrays)
    for encoded in (whole, Output().add_as_npz(given_arrays).content.value_at(0)):
        for actual, expected in zip(from_nd_list(encoded), given_arrays, strict=True):
            np.testing.assert_array_equal(actual, expected)
            assert (actual.shape, actual.dtype.name) == (expected.shape, expected.dtype.name)
    with pytest.raises(ValueError):  # noqa: PT011
        from_nd_list(whole[: data.draw(st.integers(0, len(whole) - 1))])


@pytest.mark.parametrize(
    ("body", "content_type", "expected"),
    [
        (b"", None, {"inputs": ""}),
        (b'{"a": 1}', None, {"a": 1}),
        (b'{"a": 1}', "application/x-www-form-urlencoded", {"a": 1}),
        (b"words", "application/x-www-form-urlencoded", {"inputs": "words"}),
        (b"words", "text/plain; charset=utf-8", {"inputs": ["words"]}),
        (b'\xef\xbb\xbfInputs \r\n"a, b"\r\n\r\nc\r\n', "text/csv", {"inputs": ["a, b", "c"]}),
        (b"question,context\nq,c", "text/csv", {"inputs": [{"question": "q", "context": "c"}]}),
        (b"\xff", "audio/wav", {"inputs": b"\xff"}),
    ],
)
def test_decode(body, content_type, expected):
    assert decode(request(body), content_type) == expected


def test_a_csv_needs_a_header_unless_it_is_numbers():
    for text in ("1,2\n3,4\n5,6", "1,2,3", "1\r\n2\r\n\r\n"):
        numbers = decode(request(text.encode()), "text/csv", require_csv_headers=False)
        np.testing.assert_array_equal(numbers, np.genfromtxt(text.splitlines(), delimiter=","), strict=True)
    with pytest.raises(InvalidRequestError, match="first row"):
        decode(request(b"1,2"), "text/csv")


@pytest.mark.parametrize(
    ("accept", "value", "content_type", "start"),
    [
        ("*/*", [1], "application/json", b"[\n  1"),
        ("text/csv", [{"a": 1, "b": "x,y"}], "text/csv", b'a,b\r\n1,"x,y"\r\n'),
        ("tensor/npz", [np.ones(1)], "tensor/npz", b"PK"),
        ("tensor/ndlist", np.ones(1), "tensor/ndlist", b"\0\0\0\1\0\4NDAR"),
    ],
)
def test_encode(accept, value, content_type, start):
    output = Output()
    encode(output, value, accept, key="k")
    assert (output.get_property("Content-Type"), output.content.get("k")[: len(start)]) == (content_type, start)


ECHO = """
from djl_python import Output

def handle(inputs):
    output = Output()
    for number, item in enumerate(inputs.get_batches()):
        output.add([item.get_data(), item.get_property("colour"), item.get_property("size")], batch_index=number)
    return output
"""


def test_the_test_command_calls_a_handler_with_its_settings(tmp_path):
    (tmp_path / "model.py").write_text(ECHO)
    (tmp_path / "serving.properties").write_text("option.colour=red")
    (tmp_path / "in.json").write_text('{"a": "b=c"}')
    command = [sys.executable, "-m", "djl_python.test_model", "--model-dir", tmp_path, "--input", tmp_path / "in.json"]
    printed = subprocess.run([*command, "--parameters", "size=2"], capture_output=True, check=True).stdout
    assert json.loads(printed) == [{"a": "b=c"}, "red", "2"]


def test_a_test_handler_drives_the_built_in_service_alone_and_in_a_batch(tiny_llama, monkeypatch):
    from djl_python import huggingface

    monkeypatch.setattr(huggingface, "_service", service := huggingface.HuggingFaceService())
    handler = test_model.TestHandler(huggingface, str(tiny_llama))
    bodies = [{"inputs": "a"}, {"inputs": 5}, {"inputs": "b", "parameters": {"max_new_tokens": 3}}]
    alone = [handler.inference(test_model.create_json_request(body)) for body in bodies]
    texts = list(map(test_model.extract_output_as_string, alone))
    assert ([output.code for output in alone], "generated_text" in texts[0]) == ([200, 424, 200], True)
    assert [value.decode() for value in handler.inference_batch(bodies).content.values] == texts
    assert handler.inference_rolling_batch(bodies) == dict(enumerate(texts))
    service.parse_input = lambda inputs: ([inputs.get_as_json()["ask"]], [1], [{"max_new_tokens": 3}], {}, None)
    assert (
        test_model.extract_output_as_string(handler.inference(test_model.create_json_request({"ask": "b"}))) == texts[2]
    )
    assert type(service.model).__name__ == "LlamaForCausalLM"


@pytest.mark.parametrize("modules", ["djl_python.hosting, djl_python.encode_decode", "headrace.loading"])
def test_a_workers_imports_bring_no_heavy_library(modules):
    code = f"import sys, {modules}\n"
    code += "print(*{'torch', 'transformers', 'numba'} & {*sys.modules})"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout == b"\n"


@pytest.mark.parametrize("name", ["deepspeed", "fastertransformer", "transformers_neuronx", "tensorrt_llm"])
def test_djls_other_built_in_handlers_are_the_same_service(name):
    assert import_module(f"djl_python.{name}").handle is import_module("djl_python.huggingface").handle


def test_a_csv_row_keeps_the_cells_past_its_header():
    request = Input()
    request.content.add("data", b"a,b\n1\n1,2,3,4\n")
    assert request.get_as_csv() == [{"a": "1", "b": None}, {"a": "1", "b": "2", None: ["3", "4"]}]
