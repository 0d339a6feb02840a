import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace.checkpoints.pretrained_tokenizer import load_tokenizer
from headrace.contracts.errors import InvalidRequestError
from headrace.contracts.events import ScoredToken
from headrace.contracts.settings import Settings
from headrace.text.chat import render_chat
from headrace.text.detokenizer import Detokenizer
from headrace.text.request import Chat
from headrace.text.stops import StopFinder
from tiny_models import SMOLLM2, byte_tokenizer, save_sentencepiece_model

SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=200)
TURNS = "{% for m in messages %}BODY[{{ m.role }}]{{ m.content }}{% endfor %}"


def tokenizer_of(source):
    return load_tokenizer(str(source), None, Settings())


@pytest.fixture(scope="module", params=["byte-level", "sentencepiece"])
def source(request, tmp_path_factory):
    return SMOLLM2 if request.param == "byte-level" else save_sentencepiece_model(tmp_path_factory.mktemp("sp"))


@pytest.fixture(scope="module")
def tokenizer(source):
    return tokenizer_of(source)


def decode_singly(tokenizer, token_ids, previous_id):
    decoder = Detokenizer(tokenizer, previous_id)
    pieces = [decoder.text(decoder.spell(ScoredToken(token_id)).raw) for token_id in token_ids]
    return "".join(pieces) + decoder.text(b"", is_last=True)


@SEEDED
@given(
    text=st.lists(st.sampled_from(["🦒", "森", " ", "  ", "\n", "é", "the", " name", " .", "'s", "\ufffd"])).map(
        "".join
    )
)
def test_tokens_decoded_singly_give_back_the_text_after_a_prompt(tokenizer, text):
    prompt = tokenizer.encode("0", add_special_tokens=False)
    token_ids = tokenizer.encode("0" + text, add_special_tokens=False)
    assert decode_singly(tokenizer, token_ids[len(prompt) :], prompt[-1]) == text


def test_a_stray_byte_spoils_only_itself(tokenizer):
    prompt = tokenizer.encode("0", add_special_tokens=False)
    giraffe = tokenizer.encode("0🦒", add_special_tokens=False)[len(prompt) :]
    assert decode_singly(tokenizer, [giraffe[-1], *giraffe, giraffe[0]], prompt[-1]) == "\ufffd🦒\ufffd"


@SEEDED
@given(pieces=st.lists(st.text("abc", max_size=3), min_size=1), stop=st.text("abc", min_size=1, max_size=4))
def test_text_ends_just_before_a_stop_string_however_it_is_cut(pieces, stop):
    finder, released = StopFinder([stop]), ""
    for number, piece in enumerate(pieces, 1):
        if not finder.found:
            released += finder.push(piece, is_last=number == len(pieces))
    assert (released, bool(finder.found)) == ("".join(pieces).partition(stop)[0], stop in "".join(pieces))


def test_only_what_may_become_a_stop_string_is_held_back():
    finder = StopFinder(["five, six", "zz"])
    assert [finder.push(text) for text in ("four, fi", "ve, s", "even z", "z!")] == ["four, ", "", "five, seven ", ""]


def test_a_stop_string_that_came_too_early_does_not_count_later():
    finder = StopFinder(["ab"])
    assert finder.push("ab", may_stop=False) + finder.push("c") == "abc"


def render(tmp_path, template, *turns):
    built = byte_tokenizer()
    built.chat_template = template
    built.save_pretrained(tmp_path)
    return render_chat(tokenizer_of(tmp_path), Chat([{"role": role, "content": text} for role, text in turns], {}))


@pytest.mark.parametrize(
    "body",
    [
        "{% if m.role == 'system' %}{{ raise_exception('No system') }}{% endif %}",
        "{% if m.role == 'system' %}{% continue %}{% endif %}",
    ],
)
def test_system_text_goes_into_the_first_user_turn_where_the_template_has_no_place(body, tmp_path):
    turns = [("system", "Be brief."), ("user", "Hi"), ("assistant", "Yes"), ("user", "Bye")]
    assert render(tmp_path, TURNS.replace("BODY", body), *turns) == "[user]Be brief.\n\nHi[assistant]Yes[user]Bye"
    assert render(tmp_path, TURNS.replace("BODY", body), turns[0]) == "[user]Be brief."


def test_a_template_with_a_system_role_keeps_it(tmp_path):
    assert render(tmp_path, TURNS.replace("BODY", ""), ("system", "S"), ("user", "U")) == "[system]S[user]U"


def test_a_later_system_message_is_not_lost(tmp_path):
    template = TURNS.replace("BODY", "{% if m.role == 'system' and not loop.first %}{% continue %}{% endif %}")
    assert render(tmp_path, template, ("system", "A"), ("user", "U"), ("system", "B")) == "[system]A[user]U\n\nB"


def test_a_templates_own_objection_is_quoted(tmp_path):
    with pytest.raises(InvalidRequestError, match="Roles must alternate"):
        render(tmp_path, "{{ raise_exception('Roles must alternate') }}", ("system", "S"), ("user", "U"))
