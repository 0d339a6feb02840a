"""What a backend's tokenizer must do."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Protocol

Message = Mapping[str, Any]


class Tokenizer(Hashable, Protocol):
    end_token_ids: frozenset[int]
    special_token_ids: frozenset[int]
    control_tokens: Mapping[str, int]  # The ids, by their text, of the tokens that give a chat its structure.
    max_token_chars: int
    chat_template: str  # Its source. Empty if there is none.
    prompt_prefix: str  # The words that tell T5 its task. Otherwise empty.

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        """A control token's text becomes that token."""
        ...

    def encode_pieces(self, pieces: Sequence[str | int]) -> list[int]:
        """Each piece is a control token's id, or plain text. Text never becomes a control token, whatever it spells."""
        ...

    def token_bytes(self, token_id: int, previous_id: int | None) -> bytes:
        """What the token adds to a text that ends in `previous_id`. It may be part of a character."""
        ...

    def render_chat(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        """Applies the chat template. Raises InvalidRequestError if there is none, or if it objects."""
        ...
