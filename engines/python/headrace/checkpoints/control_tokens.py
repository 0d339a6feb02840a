"""Finds the control tokens, which give a chat its structure, and tokenises text so that it cannot produce them."""

import re
import secrets
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import Any

from tokenizers import AddedToken, Tokenizer

Encode = Callable[[str], list[int]]


def find_control_tokens(added: Mapping[str, int], special_ids: Container[int], template: str) -> dict[str, int]:
    """Not only special tokens (DeepSeek's `<｜User｜>` is none), nor every added token (Gemma has `<table>`)."""  # noqa: RUF002
    return {
        text: token_id
        for text, token_id in added.items()
        if len(text) > 1
        and re.search(r"[^\w\s\u2581]", text)
        and (token_id in special_ids or text in template or text.startswith(("<|", "<\uff5c")))
    }


def encode_apart(pieces: Iterable[str | int], encode: Encode, control_tokens: Mapping[str, int]) -> list[int]:
    """`Tokenizer.encode_pieces`, for a tokenizer that treats the text after a control token like a text of its own."""
    texts = {token_id: text for text, token_id in control_tokens.items()}
    rows = ([piece] if isinstance(piece, int) else _spelled_out(encode(piece), encode, texts) for piece in pieces)
    return [token_id for row in rows for token_id in row]


class PieceEncoder:
    """`Tokenizer.encode_pieces` in one pass, so that spaces beside a control token are treated as usual.

    It uses a copy of a `tokenizers.Tokenizer`, with the same model, whose control tokens have secret spellings.
    """

    def __init__(self, original: Any, control_tokens: Mapping[str, int]) -> None:
        self._twin = twin = Tokenizer(original.model)
        twin.normalizer, twin.pre_tokenizer = original.normalizer, original.pre_tokenizer
        self._texts = {token_id: text for text, token_id in control_tokens.items()}
        secret = secrets.token_hex(16)
        self._spellings = {token_id: f"\U000f0000{secret}{token_id}\U000f0001" for token_id in self._texts}
        added = {
            token_id: AddedToken(self._spellings[token_id], lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)
            if token_id in self._spellings
            else token
            for token_id, token in original.get_added_tokens_decoder().items()
        }
        twin.add_tokens([*added.values()])
        self._original_ids = {twin.token_to_id(token.content): token_id for token_id, token in added.items()}
        self._texts = {key: text for key, text in self._texts.items() if twin.token_to_id(text) == key}

    def __call__(self, pieces: Sequence[str | int]) -> list[int]:
        text = "".join(self._spellings[piece] if isinstance(piece, int) else piece for piece in pieces)
        twins = _spelled_out(self._encode(text), self._encode, self._texts)
        return [self._original_ids.get(token_id, token_id) for token_id in twins]

    def _encode(self, text: str) -> list[int]:
        return list(self._twin.encode_batch_fast([text], add_special_tokens=False)[0].ids)


def _spelled_out(token_ids: Iterable[int], encode: Encode, texts: Mapping[int, str]) -> Iterator[int]:
    """Splits each token of `texts` into smaller tokens. A Unigram vocabulary, for example, has `</s>` as a piece."""
    halves: dict[int, list[int]] = {}
    for token_id in token_ids:
        if text := texts.get(token_id):
            if token_id not in halves:
                halves[token_id] = [part for part in (*encode(text[0]), *encode(text[1:])) if part not in texts]
            yield from halves[token_id]
        else:
            yield token_id
