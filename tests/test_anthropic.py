import anthropic
import pytest

from harness import CHAT, user

QUESTION = user("What is the capital of France?")
TOOL = {
    "name": "book_table",
    "input_schema": {"type": "object", "properties": {"guests": {"enum": [2, 4]}}, "required": ["guests"]},
}
GREEDY = {"model": "claude", "extra_body": {"temperature": 0}}


@pytest.fixture(scope="module")
def messages(smol):
    return anthropic.Anthropic(base_url=smol.url, api_key="unused", max_retries=0).messages


def both_ways(messages, /, **body):
    whole = messages.create(**GREEDY, **body)
    with messages.stream(**GREEDY, **body) as stream:
        streamed = stream.get_final_message()
    shown = {"type", "text", "name", "input"}
    assert [each.model_dump(include=shown) for each in streamed.content] == [
        e.model_dump(include=shown) for e in whole.content
    ]
    assert (streamed.stop_reason, streamed.usage.output_tokens) == (whole.stop_reason, whole.usage.output_tokens)
    return whole


def test_a_message_is_the_chats_answer_and_its_tokens_can_be_counted(smol, messages):
    system = "Be brief, and be right, whatever it is that you may be asked in the course of this conversation."
    blocks = [{"type": "text", "text": system, "cache_control": {"type": "ephemeral"}}]
    chat = smol.json(CHAT, messages=[{"role": "system", "content": system}, *QUESTION], temperature=0, max_tokens=30)
    answer = both_ways(messages, system=blocks, messages=QUESTION, max_tokens=30)
    assert (answer.content[0].text, answer.stop_reason) == (chat["choices"][0]["message"]["content"], "end_turn")
    count = messages.count_tokens(model="claude", system=system, messages=QUESTION).input_tokens
    assert answer.usage.input_tokens + answer.usage.cache_read_input_tokens == count == chat["usage"]["prompt_tokens"]
    assert answer.usage.cache_read_input_tokens > 0


def test_each_way_to_end_has_its_reason(messages):
    assert both_ways(messages, messages=QUESTION, max_tokens=2).stop_reason == "max_tokens"
    stopped = both_ways(messages, messages=QUESTION, max_tokens=30, stop_sequences=[" France"])
    assert (stopped.stop_reason, stopped.stop_sequence, stopped.content[0].text) == (
        "stop_sequence",
        " France",
        "The capital of",
    )


def test_a_last_message_from_the_assistant_is_continued(messages):
    begun = [*QUESTION, {"role": "assistant", "content": "The capital of France is"}]
    assert both_ways(messages, messages=begun, max_tokens=1).content[0].text == " Paris"


@pytest.mark.parametrize(
    "choice", [{"type": "tool", "name": "book_table"}, {"type": "any", "disable_parallel_tool_use": True}]
)
def test_a_tool_is_used_and_its_result_goes_back(messages, choice):
    answer = both_ways(messages, messages=user("Book for four."), max_tokens=60, tools=[TOOL], tool_choice=choice)
    (use,) = answer.content
    assert (answer.stop_reason, use.name, use.input["guests"] in (2, 4)) == ("tool_use", "book_table", True)

    def count(result):
        turns = [
            {"role": "assistant", "content": answer.content},
            *user([{"type": "tool_result", "tool_use_id": use.id, "content": result}]),
        ]
        return messages.count_tokens(
            model="claude", messages=[*user("Book for four."), *turns], tools=[TOOL]
        ).input_tokens

    assert count("done and done") == count("done") + 2


def test_an_output_format_is_enforced(messages):
    wanted = {"format": {"type": "json_schema", "schema": TOOL["input_schema"]}}
    text = both_ways(messages, messages=QUESTION, max_tokens=40, output_config=wanted).content[0].text
    assert "".join(text.split()) in ('{"guests":2}', '{"guests":4}')


@pytest.mark.parametrize("stream", [False, True])
def test_errors_have_anthropics_shape(smol, messages, stream):
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
    for turns, word in ((user([image]), "takes only text"), ([], "messages"), (user("a " * 9000), "context limit")):
        with pytest.raises(anthropic.BadRequestError, match=word) as raised:
            messages.create(model="claude", messages=turns, max_tokens=5, stream=stream)
        assert raised.value.body["error"]["type"] == "invalid_request_error"
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        messages.batches.list()
