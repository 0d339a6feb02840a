"""Picks the dialect of an HTTP request, and the LoRA adapters that it names."""

from collections.abc import Callable, Container
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import parse_qsl

from msgspec import Struct

from headrace.contracts.errors import HeadraceError, InvalidRequestError
from headrace.contracts.settings import Settings
from headrace.contracts.tasks import RANKING, ROUTES, SPEECH
from headrace.dialects import infill, kserve, tei, tgi, tokenizing
from headrace.dialects.anthropic import answer as anthropic
from headrace.dialects.call import Answer, HttpCall
from headrace.dialects.djl import lmi, older_forms
from headrace.dialects.openai import answer as openai
from headrace.dialects.openai.chat import ChatAnswer
from headrace.dialects.openai.completions import TextAnswer
from headrace.dialects.openai.responses import ResponsesAnswer
from headrace.dialects.parameters import listed
from headrace.dialects.parsing import read_fields

ADAPTER_HEADER = "x-amzn-sagemaker-adapter-identifier"  # The frontend sets it too, if `model` names an adapter.


@dataclass(frozen=True, slots=True)
class Dialect:
    describe_error: Callable[[HeadraceError], tuple[int, dict[str, Any]]]  # The status and the body.
    parse: Callable[[HttpCall, Settings], Answer] | None = None  # None on the routes of other tasks.
    look_up: Callable[[HttpCall, tokenizing.TokenCounter], Any] | None = None  # The whole answer, if none is generated.


class _Adapters(Struct):
    adapters: str | list[str | None] = []
    adapter_id: str = ""


_LMI = Dialect(lmi.describe_error, older_forms.answer_in_expected_format)
_TGI = Dialect(tgi.describe_error, tgi.TgiAnswer)
_TEI = Dialect(tei.describe_error)
_TEXT = Dialect(openai.describe_error, TextAnswer)
_CHAT = Dialect(openai.describe_error, ChatAnswer)
_BY_ROUTE = {
    **dict.fromkeys(("/", "/generate", "/generate_stream"), _TGI),
    "/tokenize": Dialect(tgi.describe_error, look_up=tokenizing.tokenize),
    "/detokenize": Dialect(openai.describe_error, look_up=tokenizing.detokenize),
    "/embed": _TEI,
    "/chat_tokenize": Dialect(tgi.describe_error, look_up=tokenizing.tokenize_chat),
    "/infill": Dialect(openai.describe_error, infill.InfillAnswer),
    "/v1/completions": _TEXT,
    "/v1/chat/completions": _CHAT,
    "/v1/responses": Dialect(openai.describe_error, ResponsesAnswer),
    **dict.fromkeys(("/v1/embeddings", *ROUTES[RANKING], *ROUTES[SPEECH]), Dialect(openai.describe_error)),
    "/v1/messages": Dialect(anthropic.describe_error, anthropic.AnthropicAnswer),
    "/v1/messages/count_tokens": Dialect(anthropic.describe_error, look_up=tokenizing.count_tokens),
    kserve.ROUTE: Dialect(kserve.describe_error),
}
_BY_KEY = {"messages": _CHAT, "prompt": _TEXT}


def dialect_of(call: HttpCall, settings: Settings | None = None) -> Dialect:
    """SageMaker has only /invocations, so there the body decides. A setting says if `inputs` means TGI or LMI."""
    with suppress(InvalidRequestError):
        if call.route == "/rerank" and "texts" in call.fields:
            return _TEI
    if call.route in _BY_ROUTE:
        return _BY_ROUTE[call.route]
    default = _TGI if settings and settings["option.tgi_compat"] == "full" else _LMI
    with suppress(InvalidRequestError):
        return next((dialect for key, dialect in _BY_KEY.items() if call.fields.get(key) is not None), default)
    return default


def adapters_of(call: HttpCall, known: Container[str]) -> list[str]:
    if named := call.header(ADAPTER_HEADER) or dict(parse_qsl(call.query)).get("adapter"):
        return [named]
    nested = call.fields.get("parameters")
    for fields in (call.fields, nested if isinstance(nested, dict) else {}):
        given = read_fields(fields, _Adapters)
        if names := given.adapters or given.adapter_id:
            return ["" if name in (None, "__base_model__") else name for name in listed(names)]
    # The frontend cannot tell that `model` names an adapter if the request came before the model's files were read.
    model = call.fields.get("model")
    return [model] if isinstance(model, str) and model in known and model != call.model_name else []
