"""Ends a model's reasoning when it has used its budget of tokens."""

from codecs import getincrementaldecoder

from headrace.contracts.request import Grammar
from headrace.contracts.runner import Runner
from headrace.text.tool_calls.reasoning import ReasoningParser
from headrace.text.tool_calls.syntax import OutputSyntax


class ReasoningBudget:
    """A `Grammar` that then allows only the end marker. At all other times `inner` decides, if there is one."""

    def __init__(self, num_tokens: int, syntax: OutputSyntax, runner: Runner, inner: Grammar | None) -> None:
        self._num_left, self._syntax, self._runner, self._inner = num_tokens, syntax, runner, inner
        self._parser = ReasoningParser(syntax, emit=lambda _: None)
        self._decoder = getincrementaldecoder("utf-8")("replace")
        self._previous_id: int | None = None
        self._forced: list[int] = []

    def copy(self) -> "ReasoningBudget":
        return ReasoningBudget(self._num_left, self._syntax, self._runner, self._inner and self._inner.copy())

    def allowed(self) -> bytes | None:
        is_within_character = bool(self._decoder.getstate()[0])
        if self._parser.is_reasoning and self._num_left <= 0 and not (self._forced or is_within_character):
            marker = self._syntax.form.reasoning_end.write()
            self._forced = self._runner.tokenizer.encode(marker, add_special_tokens=False)
        if self._forced:
            return (1 << self._forced[0]).to_bytes(-(-self._runner.vocab_size // 32) * 4, "little")
        return self._inner.allowed() if self._inner else None

    def advance(self, token_id: int) -> None:
        if self._inner:
            self._inner.advance(token_id)
        if not self._parser.is_over:
            self._parser.push(self._decoder.decode(self._runner.tokenizer.token_bytes(token_id, self._previous_id)))
            self._num_left -= self._parser.is_reasoning
            self._previous_id, self._forced = token_id, self._forced[1:]
