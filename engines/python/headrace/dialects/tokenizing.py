"""The routes that only count or list tokens."""

from typing import Any

from msgspec import Struct

from headrace.contracts.errors import InvalidRequestError
from headrace.contracts.runner import Runner
from headrace.contracts.tokenizer import Tokenizer
from headrace.dialects import anthropic_request
from headrace.dialects.call import Call
from headrace.dialects.messages import read_chat
from headrace.dialects.parsing import read_fields
from headrace.text.chat import render_chat
from headrace.text.prompts import spans

MAX_CHARACTERS = 1 << 21


class Text(Struct):
    """The key says whose answer is expected. With none of the three it is vLLM's, for `messages`."""

    inputs: str | None = None  # TGI's.
    prompt: str | None = None  # vLLM's.
    content: str | None = None  # llama.cpp's.
    add_special_tokens: bool | None = None
    add_special: bool = False  # llama.cpp's.
    return_token_strs: bool = False


def tokenize(call: Call, runner: Runner) -> Any:
    given, tokenizer = read_fields(call.fields, Text), runner.tokenizer
    if given.inputs is not None:
        return _listed(given.inputs, tokenizer, given.add_special_tokens is not False)
    if given.content is not None:
        return {"tokens": _encode(given.content, tokenizer, given.add_special)}
    if given.prompt is not None:
        ids = _encode(given.prompt, tokenizer, given.add_special_tokens is not False)
    elif "messages" in call.fields:
        ids = _encode(render_chat(tokenizer, read_chat(call.fields)), tokenizer, bool(given.add_special_tokens))
    else:
        raise InvalidRequestError("The body needs `inputs`, `prompt`, `messages` or `content`.", "inputs")
    spelled = (tokenizer.token_bytes(each, each).decode(errors="replace") for each in ids)
    texts = list(spelled) if given.return_token_strs else None
    return {"count": len(ids), "max_model_len": runner.capabilities.max_model_len, "tokens": ids, "token_strs": texts}


def tokenize_chat(call: Call, runner: Runner) -> Any:
    text = render_chat(runner.tokenizer, read_chat(call.fields))
    return {"tokenize_response": _listed(text, runner.tokenizer, adds_special=False), "templated_text": text}


def count_tokens(call: Call, runner: Runner) -> Any:
    chat = read_fields(call.fields, anthropic_request.Conversation).chat()
    return {"input_tokens": len(_encode(render_chat(runner.tokenizer, chat), runner.tokenizer, adds_special=False))}


def _encode(text: str, tokenizer: Tokenizer, adds_special: bool) -> list[int]:
    if len(text) > MAX_CHARACTERS:
        raise InvalidRequestError(f"The text has {len(text)} characters; the limit is {MAX_CHARACTERS}.")
    return tokenizer.encode(text, add_special_tokens=adds_special)


def _listed(text: str, tokenizer: Tokenizer, adds_special: bool) -> list[dict[str, Any]]:
    ids, data = _encode(text, tokenizer, adds_special), text.encode()
    places = zip(ids, spans(text, ids, tokenizer), strict=True)
    return [
        {"id": each, "text": data[start:stop].decode(), "start": start, "stop": stop} for each, (start, stop) in places
    ]
