"""The place where a user's formatters step into the built-in services."""

from collections.abc import Callable
from typing import Any

from headrace.dialects.call import Answer, Call


class Formatting:
    """What is done to one request, on its way in and out. This class does nothing."""

    def __init__(self, call: Call) -> None:
        self.call = call

    def answer(self, answer: Answer) -> Answer:
        """For a model that generates."""
        return answer

    def value(self, value: Any) -> Any:
        """For any other model's JSON value. Bytes are sent as they are."""
        return value


Formatter = Callable[[Call, Any], Formatting]
"""Takes a call, and the model's `transformers` tokenizer."""


def unformatted(call: Call, tokenizer: Any) -> Formatting:
    return Formatting(call)
