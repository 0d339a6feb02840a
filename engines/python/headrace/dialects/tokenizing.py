"""The routes that only count or list tokens."""

from typing import Any

from msgspec import Struct

from headrace.contracts.errors import InvalidRequestError
from headrace.contracts.runner import Runner
from headrace.contracts.tokenizer import Tokenizer
from headrace.dialects.anthropic.request import AnthropicConversation
from headrace.dialects.call import HttpCall
from headrace.dialects.messages import read_chat
from headrace.dialects.parsing import read_fields
from headrace.text.chat import render_chat
from headrace.text.escaping import unescaped
from headrace.text.lengths import clip, max_characters
from headrace.text.prompts import counting_encoder, encode_prompt, spans

MAX_TOKENS = 1 << 16  # Or twice the context, if that is more.


class Text(Struct):
    """The field that holds the text picks the response schema. A body with only `messages` gets vLLM's."""

    inputs: str | None = None  # TGI's.
    prompt: str | None = None  # vLLM's.
    content: str | None = None  # llama.cpp's.
    add_special_tokens: bool | None = None
    add_special: bool = False  # llama.cpp's.
    return_token_strs: bool = False


class _Token(Struct, gc=False):
    id: int
    text: str
    start: int
    stop: int


def tokenize(call: HttpCall, runner: Runner) -> Any:
    given, tokenizer = read_fields(call.fields, Text), runner.tokenizer
    if given.inputs is not None:
        return _listed(given.inputs, _encode(given.inputs, runner, given.add_special_tokens is not False), tokenizer)
    if given.content is not None:
        return {"tokens": _encode(given.content, runner, given.add_special)}
    if given.prompt is not None:
        ids = _encode(given.prompt, runner, given.add_special_tokens is not False)
    elif "messages" in call.fields:
        text = render_chat(tokenizer, read_chat(call.fields))
        ids = _encode(text, runner, bool(given.add_special_tokens), is_chat=True)
    else:
        raise InvalidRequestError("The body needs `inputs`, `prompt`, `messages` or `content`.", "inputs")
    spelled = (tokenizer.token_bytes(token_id, token_id).decode(errors="replace") for token_id in ids)
    texts = list(spelled) if given.return_token_strs else None
    return {"count": len(ids), "max_model_len": runner.capabilities.max_model_len, "tokens": ids, "token_strs": texts}


def tokenize_chat(call: HttpCall, runner: Runner) -> Any:
    escaped = render_chat(runner.tokenizer, read_chat(call.fields))
    text, ids = unescaped(escaped), _encode(escaped, runner, adds_special=False, is_chat=True)
    return {"tokenize_response": _listed(text, ids, runner.tokenizer), "templated_text": text}


def count_tokens(call: HttpCall, runner: Runner) -> Any:
    text = render_chat(runner.tokenizer, read_fields(call.fields, AnthropicConversation).chat())
    return {"input_tokens": len(_encode(text, runner, adds_special=False, is_chat=True))}


def _encode(text: str, runner: Runner, adds_special: bool, is_chat: bool = False) -> list[int]:
    """Clients count a text to learn that it is too long, so the limit lies beyond the context."""
    limit = max(MAX_TOKENS, 2 * runner.capabilities.max_model_len)
    if len(clip(text, limit, counting_encoder(runner.tokenizer))) < len(text):
        raise InvalidRequestError(
            f"The text is over the limit of {limit} tokens or {max_characters(limit)} characters."
        )
    return encode_prompt(text, runner.tokenizer, adds_special, is_chat)


def _listed(text: str, ids: list[int], tokenizer: Tokenizer) -> list[_Token]:
    data, places = text.encode(), zip(ids, spans(text, ids, tokenizer), strict=True)
    return [_Token(token_id, data[start:stop].decode(), start, stop) for token_id, (start, stop) in places]
