"""Writes a prompt for fill-in-the-middle, with the control tokens that a code model was trained on."""

from collections.abc import Callable
from typing import NamedTuple

from headrace.contracts.errors import InvalidRequestError
from headrace.contracts.tokenizer import Tokenizer
from headrace.text.escaping import added_ends
from headrace.text.request import Infill


class _Markers(NamedTuple):
    prefix: str
    suffix: str
    middle: str  # If empty, the suffix comes first, and the answer follows the prefix directly.


_KNOWN = (
    _Markers("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, Granite 4, CodeGemma
    _Markers("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite 3
    _Markers("<\uff5cfim\u2581begin\uff5c>", "<\uff5cfim\u2581hole\uff5c>", "<\uff5cfim\u2581end\uff5c>"),  # DeepSeek
    _Markers("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
    _Markers("\u2581<PRE>", "\u2581<SUF>", "\u2581<MID>"),  # Code Llama
    _Markers("[PREFIX]", "[SUFFIX]", ""),  # Codestral
)
_FILE_SEPARATORS = ("<|file_sep|>", "<file_sep>", "<|file_separator|>")
_ENDS = ("<|endoftext|>", "<|fim_pad|>", "<fim_pad>", "<|repo_name|>", "\u2581<EOT>", *_FILE_SEPARATORS)


def encode_infill(infill: Infill, tokenizer: Tokenizer, limit: int, check_length: Callable[[str], object]) -> list[int]:
    """Other files come first, as many of the last ones as fit in `limit` tokens. All the client's text stays text."""
    ids, markers = tokenizer.control_tokens, _markers_of(tokenizer, infill.field)
    check_length(infill.prefix + infill.suffix)
    before: list[str | int] = [ids[markers.prefix], infill.prefix]
    after: list[str | int] = [ids[markers.suffix], infill.suffix]
    own = [*before, *after, ids[markers.middle]] if markers.middle else [*after, *before]
    separator = [ids[text] for text in _FILE_SEPARATORS if text in ids][:1]
    start = added_ends(tokenizer)[0]
    token_ids = tokenizer.encode_pieces([*separator, "current\n", *own] if infill.files and separator else own)
    rows, room = [token_ids], limit - len(start) - len(token_ids)
    for name, text in reversed(infill.files):
        if len(name) + len(text) > room * tokenizer.max_token_chars:
            break
        row = tokenizer.encode_pieces([*separator, f"{name}\n{text}\n"])
        if (room := room - len(row)) >= 0:
            rows.append(row)
    return start + [token_id for row in reversed(rows) for token_id in row]


def infill_end_ids(tokenizer: Tokenizer) -> list[int]:
    """A chat model ends a middle with other tokens than a turn."""
    texts = (*_ENDS, *(text for markers in _KNOWN for text in markers))
    return [tokenizer.control_tokens[text] for text in texts if text in tokenizer.control_tokens]


def _markers_of(tokenizer: Tokenizer, field: str) -> _Markers:
    for markers in _KNOWN:
        if all(text in tokenizer.control_tokens for text in markers if text):
            return markers
    raise InvalidRequestError(f"`{field}` needs a model with fill-in-the-middle tokens, and this one has none.", field)
