"""The hooks through which the built-in services apply a user's input and output formatters."""

from collections.abc import Callable
from typing import Any

from headrace.dialects.call import Answer, HttpCall


class Formatting:
    """Transforms one request and its response. This base class changes nothing."""

    def __init__(self, call: HttpCall) -> None:
        self.call = call

    def answer(self, answer: Answer) -> Answer:
        """Wraps the answer of a model that generates text."""
        return answer

    def value(self, value: Any) -> Any:
        """Transforms the JSON result of any other model. Bytes are sent as they are."""
        return value


Formatter = Callable[[HttpCall, Any], Formatting]
"""Takes an HTTP request, and the model's `transformers` tokenizer."""


def unformatted(call: HttpCall, tokenizer: Any) -> Formatting:
    return Formatting(call)
