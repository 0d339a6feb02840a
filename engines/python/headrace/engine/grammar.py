"""Compiles grammars with llguidance, which then says at each step which tokens may come."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import lru_cache
from typing import Any

from headrace.contracts.errors import InvalidRequestError
from headrace.contracts.runner import Runner

MAX_GRAMMAR_CHARACTERS = 1 << 18
MAX_COMPILE_SECONDS = 30
_QUICK_SECONDS = 0.25
_STACK_BYTES = 1 << 29  # The compiler recurses for each rule of a chain. Only what it touches takes memory.
# Without this the library would pick the tokens of fixed text itself, through a tokenizer that may not keep bytes.
_OPTIONS = '%llguidance {"no_forcing": true}\n'


class Matcher:
    """A `Grammar`."""

    def __init__(self, matcher: Any, field: str) -> None:
        self._matcher = matcher
        self._field = field

    def copy(self) -> "Matcher":
        return Matcher(self._matcher.deep_copy(), self._field)

    def allowed(self) -> bytes:
        bits: bytes = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            raise _refusal(self._field, self._matcher.get_error().partition("\n")[0][:300])
        return bits

    def advance(self, token_id: int) -> None:
        self._matcher.consume_token(token_id)


class Grammars:
    """For any thread but the engine's. Compiling releases the GIL."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._vocabulary: Any = None
        self._lock = threading.Lock()
        self.compile = lru_cache(maxsize=32)(self._compile)

    def _compile(self, lark: str, field: str) -> Matcher:
        """`field` is the one that errors name."""
        from llguidance import LLMatcher, LLParserLimits

        if len(lark) > MAX_GRAMMAR_CHARACTERS:
            raise _refusal(field, f"it has more than {MAX_GRAMMAR_CHARACTERS} characters")
        if not self._runner.tokenizer.end_token_ids:
            raise _refusal(field, "this model has no end token")

        def build() -> Matcher:
            limits = LLParserLimits(verbose_errors=False)
            matcher = LLMatcher(self._vocabulary, _OPTIONS + lark, log_level=0, limits=limits)
            (start := Matcher(matcher, field)).allowed()
            return start

        with self._lock:
            self._vocabulary = self._vocabulary or _read_vocabulary(self._runner)
            thread_id, built = _start_with_deep_stack(build)
        if not wait([built], _QUICK_SECONDS).done:  # It cannot be stopped, but it can give way to the model's threads.
            with suppress(OSError):
                os.setpriority(os.PRIO_PROCESS, thread_id, 19)
        if not wait([built], MAX_COMPILE_SECONDS).done:
            raise _refusal(field, f"it did not compile within {MAX_COMPILE_SECONDS} s")
        return built.result()


def _refusal(field: str, cause: str) -> InvalidRequestError:
    return InvalidRequestError(f"`{field}` cannot be enforced: {cause}", field)


def _start_with_deep_stack(build: Callable[[], Matcher]) -> tuple[int, Future[Matcher]]:
    built: Future[Matcher] = Future()

    def run() -> None:
        try:
            built.set_result(build())
        except BaseException as error:  # A panic in Rust is no Exception.
            built.set_exception(error if isinstance(error, Exception) else RuntimeError(error))

    thread, usual = threading.Thread(target=run, name="grammar", daemon=True), threading.stack_size(_STACK_BYTES)
    try:
        thread.start()
    finally:
        threading.stack_size(usual)
    assert thread.native_id
    return thread.native_id, built


def _read_vocabulary(runner: Runner) -> Any:
    """From the very bytes that answers are made of, so that any backend's tokenizer will do."""
    from llguidance import LLTokenizer, TokenizerWrapper

    tokenizer, size = runner.tokenizer, runner.vocab_size
    ends = sorted(each for each in tokenizer.end_token_ids if each < size)
    letter = tokenizer.encode("a", add_special_tokens=False)[-1]

    class Vocabulary:
        eos_token_id, bos_token_id = ends[0], None
        tokens = [tokenizer.token_bytes(each, letter) for each in range(size)]
        special_token_ids = [each for each in {*tokenizer.special_token_ids, *ends} if each < size]

        def __call__(self, text: str) -> list[int]:
            return tokenizer.encode(text, add_special_tokens=False)

    return LLTokenizer(TokenizerWrapper(Vocabulary()), n_vocab=size, eos_token=ends)
