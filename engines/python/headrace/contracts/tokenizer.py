"""What a backend's tokenizer must do."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Protocol

Message = Mapping[str, Any]


class Tokenizer(Hashable, Protocol):
    end_token_ids: frozenset[int]
    special_token_ids: frozenset[int]
    control_tokens: Mapping[str, int]  # Text to id, for the special tokens that give a chat its structure.
    num_ids: int
    max_token_chars: int
    chat_template: str  # The Jinja source. Empty if the model has no template.
    response_template: Mapping[str, Any] | None  # How `transformers` parses the output, if the checkpoint says.
    prompt_prefix: str  # T5's task prefix. Empty for other models.

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        """Parses special tokens: text that spells a control token becomes that token."""
        ...

    def encode_pieces(self, pieces: Sequence[str | int]) -> list[int]:
        """Each piece is a control token's id, or plain text. Text never becomes a control token, whatever it spells."""
        ...

    def token_bytes(self, token_id: int, previous_id: int | None) -> bytes:
        """The bytes that the token adds to a text that ends in `previous_id`. They may be part of a character."""
        ...

    def render_chat(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        """Applies the chat template. Raises InvalidRequestError if the template is missing or rejects the chat."""
        ...
