"""The place where a user's formatters step into the built-in services."""

from collections.abc import Callable
from typing import Any

from headrace.dialects.call import Answer, HttpCall


class Formatting:
    """What is done to one request, on its way in and out. This class does nothing."""

    def __init__(self, call: HttpCall) -> None:
        self.call = call

    def answer(self, answer: Answer) -> Answer:
        """For a model that generates."""
        return answer

    def value(self, value: Any) -> Any:
        """For any other model's JSON value. Bytes are sent as they are."""
        return value


Formatter = Callable[[HttpCall, Any], Formatting]
"""Takes a call, and the model's `transformers` tokenizer."""


def unformatted(call: HttpCall, tokenizer: Any) -> Formatting:
    return Formatting(call)
