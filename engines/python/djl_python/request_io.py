"""What formatters take and give."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Token:
    id: int
    text: str
    log_prob: float | None = None
    special_token: bool | None = None

    def as_dict(self) -> dict[str, Any]:
        plain = {"id": self.id, "text": self.text, "log_prob": self.log_prob}
        return plain | ({"special_token": True} if self.special_token else {})

    def as_tgi_dict(self) -> dict[str, Any]:
        return {"id": self.id, "text": self.text, "logprob": self.log_prob, "special": bool(self.special_token)}


@dataclass
class Sequence:
    tokens: list[Token] = field(default_factory=list)
    top_tokens: list[list[Token]] = field(default_factory=list)
    finish_reason: str | None = None
    cumulative_log_prob: float = 0.0
    stop_reason: str | None = None
    _num_read: int = 0
    _num_top_read: int = 0
    _gives_index: bool = True  # Formatters for DJL's earlier releases unpack three values.

    def has_next_token(self) -> bool:
        return self._num_read < len(self.tokens)

    def get_next_token(self) -> tuple[Any, ...]:
        """The token, its index, and whether it is the first and the last."""
        index, token = self._num_read, self.tokens[self._num_read] if self.has_next_token() else None
        self._num_read += token is not None
        is_last = token is not None and self.finish_reason is not None and not self.has_next_token()
        return (token, *([index] if self._gives_index else []), index == 0, is_last)

    def has_next_top_tokens(self) -> bool:
        return self._num_top_read < len(self.top_tokens)

    def get_next_top_tokens(self) -> list[Token] | None:
        if not self.has_next_top_tokens():
            return None
        self._num_top_read += 1
        return self.top_tokens[self._num_top_read - 1]

    def get_last_token(self) -> Token | None:
        return self.tokens[-1] if self.finish_reason and self.tokens else None


@dataclass
class RequestInput:
    request_id: Any = None
    parameters: dict[str, Any] = field(default_factory=dict)
    server_parameters: dict[str, Any] = field(default_factory=dict)
    tgi_compat: bool = False


@dataclass
class TextInput(RequestInput):
    input_text: Any = None
    input_ids: list[int] = field(default_factory=list)
    adapters: Any = None
    tokenizer: Any = None


@dataclass
class RequestOutput:
    request_id: Any = None
    input: Any = None
    finished: bool = False


@dataclass
class TextGenerationOutput(RequestOutput):
    sequences: dict[int, Sequence] = field(default_factory=dict)
    best_sequence_index: int = 0
    prompt_tokens_details: list[Token] = field(default_factory=list)
    other_sequences_indices: list[int] = field(default_factory=list)

    def get_tokens_as_dict(self, sequence_index: int = 0) -> list[dict[str, Any]]:
        return [token.as_dict() for token in self.sequences[sequence_index].tokens]

    def get_top_tokens_as_dict(self, sequence_index: int = 0) -> list[list[dict[str, Any]]]:
        return [[token.as_dict() for token in best] for best in self.sequences[sequence_index].top_tokens]

    def get_prompt_tokens_as_dict(self) -> list[dict[str, Any]]:
        return [token.as_dict() for token in self.prompt_tokens_details]
