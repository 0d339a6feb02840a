"""What a backend's tokenizer must do."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Protocol

Message = Mapping[str, Any]


class Tokenizer(Hashable, Protocol):
    end_token_ids: frozenset[int]
    special_token_ids: frozenset[int]
    max_token_chars: int
    chat_template: str  # Its source. Empty if there is none.

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]: ...

    def token_bytes(self, token_id: int, previous_id: int | None) -> bytes:
        """What the token adds to a text that ends in `previous_id`. It may be part of a character."""
        ...

    def render_chat(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        """Applies the chat template. Raises InvalidRequestError if there is none, or if it objects."""
        ...
