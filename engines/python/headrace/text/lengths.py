"""Bounds the work of tokenising, which takes about a microsecond, and a hundred bytes, for each character."""

from collections.abc import Callable, Sized

from headrace.contracts.errors import ContextLengthError, InvalidRequestError
from headrace.contracts.turns import checkpoint

MAX_MESSAGES = 10_000
MAX_CHAT_CHARACTERS = 1 << 22  # Counted before truncation, and before the template, which may drop text.
MAX_REQUEST_TOKENS = 1 << 21  # Over all of a request's prompts or inputs.

_WINDOW_CHARACTERS = 8192
_TOKENS_OF_A_CUT = 24  # An upper bound on the tokens added by cutting through a word or a control token.


def max_characters(num_tokens: int) -> int:
    """The character limit for a text of up to `num_tokens` tokens. Real text has 3 to 6 characters per token."""
    return max(1 << 19, 10 * num_tokens)


def clip(text: str, num_tokens: int, encode: Callable[[str], Sized], keeps_end: bool = False) -> str:
    """Cuts the text to a start or end of over `num_tokens` tokens. If anything is cut, the text was too long.

    Tokens are counted in windows, so the cost follows `num_tokens` and not the text's length.
    """
    count, most = 0, max_characters(num_tokens)
    for done in range(0, min(len(text), most) - _WINDOW_CHARACTERS, _WINDOW_CHARACTERS):
        checkpoint()
        end = done + _WINDOW_CHARACTERS
        count += len(encode(text[-end : len(text) - done] if keeps_end else text[done:end])) - _TOKENS_OF_A_CUT
        if count > num_tokens:
            return text[-end:] if keeps_end else text[:end]
    return text[-most:] if keeps_end else text[:most]


def check_characters(count: int, limit: int, field: str) -> None:
    if count > limit:
        raise ContextLengthError(f"`{field}` has more than the limit of {limit} characters.", field)


def check_request_tokens(count: int, field: str) -> None:
    if count > MAX_REQUEST_TOKENS:
        raise InvalidRequestError(f"`{field}` comes to more than the limit of {MAX_REQUEST_TOKENS} tokens.", field)
