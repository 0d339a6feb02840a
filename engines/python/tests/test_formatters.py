"""Formatters as they are written for each of DJL's contracts."""

import json
from types import SimpleNamespace

import pytest

from djl_python.encode_decode import decode
from djl_python.hosting.formatters import find_formatters
from djl_python.input_parser import input_formatter
from djl_python.output_formatter import TextGenerationOutput, output_formatter
from djl_python.request_io import TextInput
from driving import load, respond, settings_of

THREE_AS = {"max_new_tokens": 3, "logit_bias": {"66": 100}}
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3, "logit_bias": {"66": 100}}


@pytest.fixture(scope="module")
def ask(tiny_llama):
    runner = load(tiny_llama)

    def ask(*functions, body=None, status=200, stream=False):
        formatter = find_formatters(
            SimpleNamespace(**{function.__name__: function for function in functions}), settings_of(colour="red")
        )
        actual, data = respond(
            runner, settings_of(), {**(body or {"inputs": "Hi", "parameters": THREE_AS}), "stream": stream}, formatter
        )
        assert actual == status, data
        return data.decode()

    return ask


def test_an_input_formatter_takes_the_body_or_the_input(ask):
    @input_formatter
    def of_async_mode(payload, tokenizer=None):
        return {"inputs": payload.pop("ask") + tokenizer.eos_token, "parameters": THREE_AS | {"return_full_text": True}}

    @input_formatter
    def of_rolling_batch(item, **kwargs):
        text = decode(item, item.get_property("Content-Type"))["ask"] + kwargs["configs"].colour
        return TextInput(input_text=text, parameters=THREE_AS | {"return_full_text": True})

    assert ask(of_async_mode, body={"ask": "Hi"}) == '{"generated_text":"Hi</s>aaa"}'
    assert ask(of_rolling_batch, body={"ask": "Hi"}) == '{"generated_text":"Hiredaaa"}'
    assert "The input formatter failed: KeyError: 'ask'" in ask(of_async_mode, status=424)


def test_an_error_may_quote_half_a_surrogate_pair(ask, caplog):
    caplog.set_level("CRITICAL", "headrace.handler")  # pytest-xdist could not pass the captured text on.

    def refuse(request):
        raise ValueError(request.get_as_json()["language"])

    assert "ud83d" in ask(input_formatter(refuse), body={"language": "\ud83d"}, status=424)


def test_a_per_token_formatter_may_unpack_four_values_or_three_or_take_six(ask):
    @output_formatter
    def four(output: TextGenerationOutput):
        token, index, is_first, is_last = output.sequences[output.best_sequence_index].get_next_token()
        ending = output.sequences[0].finish_reason if is_last else ""
        return f"{output.input.input_text * is_first}{token.text}{index}{ending}"

    def custom_output_formatter(request_output):
        token, is_first, is_last = request_output.sequences[0].get_next_token()
        return "[" * is_first + token.text + "]" * is_last

    @output_formatter
    def six(token, is_first, is_last, details, generated_text, request_id):
        return generated_text if is_last else str(token.log_prob < 0)

    assert [ask(formatter) for formatter in (four, custom_output_formatter, six)] == [
        "Hia0a1a2length",
        "[aaa]",
        "TrueTrueaaa",
    ]


def test_what_an_input_formatter_keeps_reaches_the_output_formatter(ask):
    @input_formatter
    def read(item):
        given = TextInput(input_text="Hi", parameters=THREE_AS)
        given.trace = "t1"
        return given

    @output_formatter
    def write(request_output):
        return {"reply": request_output.input.trace} if request_output.finished else ""

    assert ask(read, write) == '{"reply":"t1"}\n'


@pytest.mark.parametrize(
    "text_of",
    [lambda r: r["generated_text"], lambda r: r.choices[0].text, lambda r: r.model_dump()["choices"][0]["text"]],
)
def test_a_response_formatters_output_is_the_whole_body(ask, text_of):
    assert ask(output_formatter(lambda response: {"reply": text_of(response)})) == '{"reply":"aaa"}'


def test_a_response_formatter_gets_each_event_of_a_stream(ask):
    @output_formatter
    def reply(event):
        return {"reply": json.loads(event.removeprefix("data: "))["choices"][0]["text"]}

    assert ask(reply, stream=True) == '{"reply":"a"}\n' * 3


@pytest.mark.parametrize("body", [None, CHAT])
@pytest.mark.parametrize("stream", [False, True])
def test_a_formatter_that_changes_nothing_changes_nothing(ask, body, stream):
    unchanged = ask(input_formatter(lambda payload: payload), body=body, stream=stream)
    assert ask(output_formatter(lambda response: response), body=body, stream=stream) == unchanged


def test_a_response_may_be_edited_in_place(ask):
    @output_formatter
    def edit(response):
        response.by = "me"
        if hasattr(response.choices[0], "message"):
            response.choices[0].message.content += "!"
        else:
            response.choices[0].text += "!"
        return response

    assert json.loads(ask(edit)) == {"generated_text": "aaa!", "by": "me"}
    assert json.loads(ask(edit, body=CHAT))["choices"][0]["message"]["content"] == "aaa!"


@pytest.mark.parametrize("stream", [False, True])
def test_an_output_formatter_that_fails_gives_an_error_status(ask, stream):
    for broken in (lambda response: 1 / 0, lambda request_output: 1 / 0):
        assert "The output formatter failed: ZeroDivisionError" in ask(
            output_formatter(broken), status=424, stream=stream
        )
