"""Compiles grammars with llguidance, which then gives each step's mask of allowed tokens."""

import os
import re
import threading
import time
from collections.abc import Callable, Hashable
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from headrace.contracts.errors import GenerationError, InvalidRequestError
from headrace.contracts.runner import Runner
from headrace.contracts.turns import standing_aside

MAX_GRAMMAR_CHARACTERS = 1 << 20
MAX_COMPILE_SECONDS = 30
_QUICK_SECONDS = 0.25
_MAX_SLOW_COMPILES = 8
_MAX_ALTERNATIVES = 8192  # At one place: enough for each spelling of each tool's name.
_MASK_SECONDS, _MAX_CREDIT_SECONDS = 0.01, 1.0  # Time allowed per mask (most take under 1 ms), and the most saved up.
# Cut from errors: positions and lines of our wrapper grammar, and advice on an option that users cannot set.
_OF_OUR_OWN_TEXT = re.compile(r"at \d+\(\d+\): |^ *\d* *\|.*|^ *\^+ *$|Enable 'coerce_one_of'.*", re.MULTILINE)
_CAUSES = {  # For llguidance's errors that name only its own internals.
    "Regex is empty": "no string fits its `pattern`, `format`, `minLength` and `maxLength` at once",
    "NoExtension": "nothing may follow the text so far. Do `pattern`, `format`, `multipleOf` and the bounds agree?",
}
_STACK_BYTES = 1 << 29  # The compiler recurses for each rule of a chain. Only touched pages take memory.
# Otherwise llguidance would tokenise forced text itself, through a tokenizer that may not round-trip bytes.
_OPTIONS = '%llguidance {"no_forcing": true}\n'


@dataclass(slots=True)
class _Credit:
    """The time that a request's masks may still take. Masks are computed inside the step, so every stream waits."""

    seconds: float = _MAX_CREDIT_SECONDS


class Matcher:
    """Implements `Grammar` with an llguidance matcher."""

    def __init__(self, matcher: Any, field: str, credit: _Credit) -> None:
        self._matcher = matcher
        self._field = field
        self._credit = credit

    def copy(self) -> "Matcher":
        return Matcher(self._matcher.deep_copy(), self._field, self._credit)

    def allowed(self) -> bytes:
        credit, begun = self._credit, time.thread_time()
        bits: bytes = self._matcher.compute_bitmask()
        credit.seconds = min(credit.seconds + _MASK_SECONDS, _MAX_CREDIT_SECONDS) - (time.thread_time() - begun)
        _check(self._matcher, self._field)
        if credit.seconds < 0:
            raise _refusal(self._field, "each token takes too long to check. Is the grammar ambiguous?")
        return bits

    def advance(self, token_id: int) -> None:
        self._matcher.consume_token(token_id)


class Grammars:
    """Compiles and caches grammars. Call from any thread but the engine's: compiling releases the GIL."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._vocabulary: Any = None
        self._lock = threading.Lock()
        self._slow: set[Future[Any]] = set()
        self._started = lru_cache(maxsize=32)(self._start)

    def compile(self, lark: str, field: str, owner: Hashable = None) -> Matcher:
        """Errors name `field`. The cache is per `owner`, or timing would reveal which grammars other clients sent."""
        if len(lark) > MAX_GRAMMAR_CHARACTERS:
            raise _refusal(field, f"it has more than {MAX_GRAMMAR_CHARACTERS} characters")
        if not self._runner.tokenizer.end_token_ids:
            raise _refusal(field, "this model has no end token")
        with self._lock:
            thread_id, built, deadline = self._started(lark, owner)
        with standing_aside():
            if not wait([built], _QUICK_SECONDS).done:  # A slow compile cannot be stopped, so lower its priority.
                self._slow.add(built)
                built.add_done_callback(self._slow.discard)
                with suppress(OSError):
                    os.setpriority(os.PRIO_PROCESS, thread_id, 19)
            if not wait([built], max(0, deadline - time.monotonic())).done:
                raise _refusal(field, f"it did not compile within {MAX_COMPILE_SECONDS} s")
        _check(built.result(), field)
        return Matcher(built.result(), field, _Credit())

    def _start(self, lark: str, owner: Hashable) -> tuple[int, Future[Any], float]:
        from llguidance import LLMatcher, LLParserLimits

        def build() -> Any:
            limits = LLParserLimits(max_items_in_row=_MAX_ALTERNATIVES, verbose_errors=False)
            matcher = LLMatcher(self._vocabulary, _OPTIONS + lark, log_level=0, limits=limits)
            matcher.compute_bitmask()
            return matcher

        if len(self._slow) >= _MAX_SLOW_COMPILES:
            raise GenerationError(f"{len(self._slow)} slow grammars are still compiling. Try a new one later.")
        self._vocabulary = self._vocabulary or _read_vocabulary(self._runner)
        return *_start_with_deep_stack(build), time.monotonic() + MAX_COMPILE_SECONDS


def _check(matcher: Any, field: str) -> None:
    if matcher.is_error():
        error = " ".join(_OF_OUR_OWN_TEXT.sub("", matcher.get_error()).split())[:400]
        raise _refusal(field, next((cause for sign, cause in _CAUSES.items() if sign in error), error))


def _refusal(field: str, cause: str) -> InvalidRequestError:
    return InvalidRequestError(f"`{field}` cannot be enforced: {cause}", field)


def _start_with_deep_stack(build: Callable[[], Any]) -> tuple[int, Future[Any]]:
    built: Future[Any] = Future()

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
    """Built from the same token bytes as the output text, so that any backend's tokenizer works."""
    from llguidance import LLTokenizer, TokenizerWrapper

    tokenizer, size = runner.tokenizer, runner.vocab_size
    ends = sorted(token_id for token_id in tokenizer.end_token_ids if token_id < size)
    letter = tokenizer.encode("a", add_special_tokens=False)[-1]

    class Vocabulary:
        eos_token_id, bos_token_id = ends[0], None
        tokens = [tokenizer.token_bytes(token_id, letter) for token_id in range(size)]
        special_token_ids = [token_id for token_id in {*tokenizer.special_token_ids, *ends} if token_id < size]

        def __call__(self, text: str) -> list[int]:
            return tokenizer.encode(text, add_special_tokens=False)

    return LLTokenizer(TokenizerWrapper(Vocabulary()), n_vocab=size, eos_token=ends)
