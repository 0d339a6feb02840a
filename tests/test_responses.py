import json

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from harness import CHAT, user

QUESTION = "What is the capital of France?"
TOOL = {
    "type": "function",
    "name": "book_table",
    "parameters": {"type": "object", "properties": {"guests": {"enum": [2, 4]}}, "required": ["guests"]},
}
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


def both_ways(smol, **body):
    """Every object is checked against the client's own types, which it would not do itself."""
    body = {"model": "any", "temperature": 0, **body}
    whole = Response.model_validate(smol.openai.responses.create(**body).to_dict())
    events = [EVENT.validate_python(each.to_dict()) for each in smol.openai.responses.create(**body, stream=True)]
    assert [each.sequence_number for each in events] == list(range(len(events)))
    texts = "".join(each.delta for each in events if each.type.endswith(".delta"))
    assert texts == whole.output_text + "".join(getattr(each, "arguments", "") for each in whole.output)
    assert (events[-1].type, events[-1].response.output_text) == (f"response.{whole.status}", whole.output_text)
    return whole


def test_a_response_is_the_chats_answer(smol):
    chat = smol.json(CHAT, messages=[{"role": "system", "content": "Be brief."}, *user(QUESTION)], temperature=0)
    answer = both_ways(smol, input=QUESTION, instructions="Be brief.")
    assert (answer.output_text, answer.usage.total_tokens) == (
        chat["choices"][0]["message"]["content"],
        chat["usage"]["total_tokens"],
    )
    with smol.openai.responses.stream(
        model="any", input=user(QUESTION), instructions="Be brief.", temperature=0
    ) as stream:
        assert stream.get_final_response().output_text == answer.output_text


def test_a_response_that_is_cut_short_says_so(smol):
    answer = both_ways(smol, input=QUESTION, max_output_tokens=2, top_logprobs=2)
    assert (answer.status, answer.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert [len(each.top_logprobs) for each in answer.output[0].content[0].logprobs] == [2, 2]


def test_a_tool_is_called_and_its_output_goes_back(smol):
    (call,) = both_ways(
        smol, input="Book for four.", tools=[TOOL], tool_choice={"type": "function", "name": "book_table"}
    ).output
    assert (call.name, json.loads(call.arguments)["guests"] in (2, 4)) == ("book_table", True)

    def count(output):
        items = [
            *user("Book for four."),
            call,
            {"type": "function_call_output", "call_id": call.call_id, "output": output},
        ]
        return smol.openai.responses.create(
            model="any", input=items, tools=[TOOL], max_output_tokens=1
        ).usage.input_tokens

    assert count("done and done") == count("done") + 2


def test_the_client_parses_a_typed_answer(smol):
    class Verdict(pydantic.BaseModel):
        ok: bool

    assert isinstance(
        smol.openai.responses.parse(model="any", input=QUESTION, text_format=Verdict).output_parsed, Verdict
    )


@pytest.mark.parametrize(
    ("body", "word"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"background": True}, "background"),
        ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "tool_choice"),
        ({"input": user([{"type": "input_image", "image_url": "x"}])}, "takes only text"),
    ],
)
def test_what_needs_state_or_images_is_refused_by_name(smol, body, word):
    with pytest.raises(openai.BadRequestError, match=word):
        smol.openai.responses.create(**{"model": "any", "input": QUESTION, **body})
