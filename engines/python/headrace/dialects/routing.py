"""Picks the dialect that a call speaks."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from headrace.contracts.errors import HeadraceError, InvalidRequestError
from headrace.contracts.settings import Settings
from headrace.dialects import kserve, lmi, lmi_older, openai
from headrace.dialects.call import Answer, Call
from headrace.dialects.openai_chat import ChatAnswer
from headrace.dialects.openai_text import TextAnswer


@dataclass(frozen=True, slots=True)
class Dialect:
    parse: Callable[[Call, Settings], Answer]
    describe_error: Callable[[HeadraceError], tuple[int, dict[str, Any]]]  # The status and the body.


def _refuse(call: Call, settings: Settings) -> Answer:
    raise InvalidRequestError(
        f"{call.model_name} generates text. Use /v1/completions, /v1/chat/completions or /invocations."
    )


_LMI = Dialect(lmi_older.answer_in_expected_form, lmi.describe_error)
_TEXT = Dialect(TextAnswer, openai.describe_error)
_CHAT = Dialect(ChatAnswer, openai.describe_error)
_BY_ROUTE = {
    "/v1/completions": _TEXT,
    "/v1/chat/completions": _CHAT,
    "/v1/embeddings": Dialect(_refuse, openai.describe_error),
    kserve.ROUTE: Dialect(_refuse, kserve.describe_error),
}
_BY_KEY = {"messages": _CHAT, "prompt": _TEXT}


def dialect_of(call: Call) -> Dialect:
    """SageMaker has only /invocations, so outside /v1 the body decides."""
    if call.route in _BY_ROUTE:
        return _BY_ROUTE[call.route]
    with suppress(InvalidRequestError):
        return next((dialect for key, dialect in _BY_KEY.items() if call.fields.get(key) is not None), _LMI)
    return _LMI
