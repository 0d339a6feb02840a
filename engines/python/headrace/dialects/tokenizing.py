"""The routes that only count or list tokens."""

from collections.abc import Callable
from typing import Any, NamedTuple

from msgspec import Struct

from headrace.contracts.errors import InvalidRequestError
from headrace.contracts.tokenizer import Tokenizer
from headrace.dialects.anthropic.request import AnthropicConversation
from headrace.dialects.call import HttpCall
from headrace.dialects.messages import read_chat
from headrace.dialects.parameters import Count
from headrace.dialects.parsing import read_fields
from headrace.text.escaping import unescaped
from headrace.text.lengths import clip, max_characters
from headrace.text.prompts import counting_encoder, encode_prompt, spans
from headrace.text.request import Chat

MAX_TOKENS = 1 << 16  # Or twice the context, if that is more.


class TokenCounter(NamedTuple):
    tokenizer: Tokenizer
    context: int  # The model's, in tokens.
    render: Callable[[Chat], str]


class Text(Struct):
    """The field that holds the text picks the response schema. A body with only `messages` gets vLLM's."""

    inputs: str | None = None  # TGI's.
    prompt: str | None = None  # vLLM's.
    content: str | None = None  # llama.cpp's.
    add_special_tokens: bool | None = None
    add_special: bool = False  # llama.cpp's.
    return_token_strs: bool = False


class Tokens(Struct):
    tokens: list[Count]


class _Token(Struct, gc=False):
    id: int
    text: str
    start: int
    stop: int


def tokenize(call: HttpCall, counter: TokenCounter) -> Any:
    given = read_fields(call.fields, Text)
    if given.inputs is not None:
        return _listed(
            given.inputs, _encode(given.inputs, counter, given.add_special_tokens is not False), counter.tokenizer
        )
    if given.content is not None:
        return {"tokens": _encode(given.content, counter, given.add_special)}
    if given.prompt is not None:
        ids = _encode(given.prompt, counter, given.add_special_tokens is not False)
    elif "messages" in call.fields:
        text = counter.render(read_chat(call.fields))
        ids = _encode(text, counter, bool(given.add_special_tokens), is_chat=True)
    else:
        raise InvalidRequestError("The body needs `inputs`, `prompt`, `messages` or `content`.", "inputs")
    spelled = (counter.tokenizer.token_bytes(token_id, token_id).decode(errors="replace") for token_id in ids)
    texts = list(spelled) if given.return_token_strs else None
    return {"count": len(ids), "max_model_len": counter.context, "tokens": ids, "token_strs": texts}


def detokenize(call: HttpCall, counter: TokenCounter) -> Any:
    """vLLM's clients read `prompt`, and llama.cpp's `content`."""
    ids, limit = read_fields(call.fields, Tokens).tokens, max(MAX_TOKENS, 2 * counter.context)
    if len(ids) > limit or max(ids, default=0) >= counter.tokenizer.num_ids:
        raise InvalidRequestError(
            f"`tokens` must be up to {limit} ids, from 0 to {counter.tokenizer.num_ids - 1}.", "tokens"
        )
    text = b"".join(map(counter.tokenizer.token_bytes, ids, [None, *ids])).decode(errors="replace")
    return {"prompt": text, "content": text}


def tokenize_chat(call: HttpCall, counter: TokenCounter) -> Any:
    escaped = counter.render(read_chat(call.fields))
    text, ids = unescaped(escaped), _encode(escaped, counter, adds_special=False, is_chat=True)
    return {"tokenize_response": _listed(text, ids, counter.tokenizer), "templated_text": text}


def count_tokens(call: HttpCall, counter: TokenCounter) -> Any:
    text = counter.render(read_fields(call.fields, AnthropicConversation).chat())
    return {"input_tokens": len(_encode(text, counter, adds_special=False, is_chat=True))}


def _encode(text: str, counter: TokenCounter, adds_special: bool, is_chat: bool = False) -> list[int]:
    """Clients count a text to learn that it is too long, so the limit lies beyond the context."""
    limit = max(MAX_TOKENS, 2 * counter.context)
    if len(clip(text, limit, counting_encoder(counter.tokenizer))) < len(text):
        raise InvalidRequestError(
            f"The text is over the limit of {limit} tokens or {max_characters(limit)} characters."
        )
    return encode_prompt(text, counter.tokenizer, adds_special, is_chat)


def _listed(text: str, ids: list[int], tokenizer: Tokenizer) -> list[_Token]:
    data, places = text.encode(), zip(ids, spans(text, ids, tokenizer), strict=True)
    return [_Token(token_id, data[start:stop].decode(), start, stop) for token_id, (start, stop) in places]
