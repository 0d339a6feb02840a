"""Turns prompts into token ids that fit the model."""

from collections.abc import Iterable, Iterator, Sequence

from headrace.contracts.errors import ContextLengthError, InvalidRequestError
from headrace.contracts.runner import Runner
from headrace.contracts.tokenizer import Tokenizer
from headrace.text.chat import render_chat
from headrace.text.markup import Markup, markup_of
from headrace.text.request import Chat, Prompt, TextRequest


def read_prompt(prompt: Prompt, text: TextRequest, runner: Runner, limit: int) -> tuple[tuple[int, ...], Markup | None]:
    """`limit` is the most tokens that a prompt may have. The markup is a chat's."""
    field, tokenizer, markup = text.prompt_field, runner.tokenizer, None
    adds_special = not isinstance(prompt, Chat) if text.adds_special_tokens is None else text.adds_special_tokens
    if isinstance(chat := prompt, Chat):
        prompt = render_chat(tokenizer, chat)
        markup = markup_of(chat, prompt, tokenizer.chat_template)
    assert not isinstance(prompt, Chat)
    if isinstance(prompt, str) and prompt:
        most = limit * tokenizer.max_token_chars  # Known without the seconds that tokenising would take.
        if text.truncation:
            prompt = prompt[-2 * most :] if text.truncation.keeps_end else prompt[: 2 * most]
        elif len(prompt) > most:
            raise ContextLengthError(f"The {len(prompt)} characters in `{field}` exceed context limit {limit}.", field)
        prompt = tokenizer.encode(prompt, add_special_tokens=adds_special)
    if isinstance(prompt, str) or not prompt:
        raise InvalidRequestError(f"`{field}` is empty.", field)
    check_ids(prompt, runner, field)
    return tuple(_truncated(prompt, text, runner, limit)), markup


def check_ids(token_ids: Iterable[int], runner: Runner, field: str) -> None:
    for token_id in token_ids:
        if not 0 <= token_id < runner.vocab_size:
            message = f"`{field}` has the token id {token_id}; this model's ids are 0 to {runner.vocab_size - 1}."
            raise InvalidRequestError(message, field)


def spans(text: str, token_ids: Sequence[int], tokenizer: Tokenizer) -> Iterator[tuple[int, int]]:
    """Where in the text's UTF-8 each token lies, in whole characters. One that is not there has (0, 0)."""
    data, place, previous = text.encode(), 0, None
    for token_id in token_ids:
        raw, previous = tokenizer.token_bytes(token_id, previous), token_id
        raw = raw if data.startswith(raw, place) else raw.lstrip(b" ")
        slack = 0 if token_id in tokenizer.special_token_ids else tokenizer.max_token_chars  # For what is normalised.
        if (start := data.find(raw, place, place + len(raw) + slack)) < 0:
            yield 0, 0
            continue
        stop = place = start + len(raw)
        while start < len(data) and data[start] >> 6 == 2:
            start -= 1
        while stop < len(data) and data[stop] >> 6 == 2:
            stop += 1
        yield start, stop


def _truncated(token_ids: Sequence[int], text: TextRequest, runner: Runner, limit: int) -> Sequence[int]:
    if not (cut := text.truncation):
        return token_ids
    context = runner.capabilities.max_model_len
    num_reserved = 0 if runner.capabilities.decoder_prompt else 1 if text.max_tokens is None else text.max_tokens
    count = cut.num_tokens or max(1, min(limit, context - num_reserved))
    if count > limit:
        raise InvalidRequestError(f"`{cut.field}` is {count}, but a prompt may have at most {limit} tokens.", cut.field)
    return token_ids[-count:] if cut.keeps_end else token_ids[:count]
