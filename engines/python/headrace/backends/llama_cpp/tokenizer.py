"""The Tokenizer and the chat template that a GGUF file carries."""

import ctypes
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

import llama_cpp as llama
from transformers.utils.chat_template_utils import render_jinja_template

from headrace.checkpoints.control_tokens import encode_apart, find_control_tokens
from headrace.checkpoints.pretrained_tokenizer import configured_template, rendering
from headrace.contracts.errors import InvalidRequestError
from headrace.contracts.settings import Settings
from headrace.contracts.tokenizer import Message

# Some of llama.cpp's pre-tokenizers recurse once for each character of an unbroken run, until the stack overflows.
_RUN = re.compile(r"[^\W\d_]+|\s+|(?:[^\w\s]|_)+")
_MAX_RUN = 8192


class GgufTokenizer:
    prompt_prefix = ""

    def __init__(self, model: Any, settings: Settings) -> None:
        self._vocab = vocab = llama.llama_model_get_vocab(model)
        token_ids = range(llama.llama_vocab_n_tokens(vocab))
        self.vocab_size = self.num_ids = len(token_ids)
        self.end_token_ids = frozenset(token for token in token_ids if llama.llama_vocab_is_eog(vocab, token))
        self.special_token_ids = frozenset(token for token in token_ids if llama.llama_vocab_is_control(vocab, token))
        self.max_token_chars = max(len(llama.llama_vocab_get_text(vocab, token)) for token in token_ids)
        self.response_template: Mapping[str, Any] | None = None
        self.chat_template = (
            configured_template(settings) or (llama.llama_model_chat_template(model, None) or b"").decode()
        )
        self._piece = lru_cache(maxsize=8192)(self._piece_uncached)
        kinds = llama.LLAMA_TOKEN_ATTR_CONTROL | llama.LLAMA_TOKEN_ATTR_USER_DEFINED
        added_ids = (token_id for token_id in token_ids if llama.llama_vocab_get_attr(vocab, token_id) & kinds)
        added = {llama.llama_vocab_get_text(vocab, number).decode(errors="replace"): number for number in added_ids}
        self.control_tokens: Mapping[str, int] = find_control_tokens(added, self.special_token_ids, self.chat_template)
        marks = {"bos_token": llama.llama_vocab_bos(vocab), "eos_token": llama.llama_vocab_eos(vocab)}
        self._marks = {name: self._piece(token).decode() if token >= 0 else "" for name, token in marks.items()}
        self._adds_space = b"".join(map(self._piece, self.encode("a", add_special_tokens=False))) == b" a"

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        return self._encode(text, add_special_tokens, parses_special=True)

    def encode_pieces(self, pieces: Sequence[str | int]) -> list[int]:
        encode = partial(self._encode, adds_special=False, parses_special=False)
        return encode_apart(pieces, encode, self.control_tokens)

    def _encode(self, text: str, adds_special: bool, parses_special: bool) -> list[int]:
        if max(map(len, _RUN.findall(text)), default=0) > _MAX_RUN:
            raise InvalidRequestError(f"The text has more than {_MAX_RUN} letters, spaces or symbols without a break.")
        data = text.encode()
        tokens = (llama.llama_token * (3 * len(data) + 8))()  # A space may become three byte tokens.
        count = llama.llama_tokenize(self._vocab, data, len(data), tokens, len(tokens), adds_special, parses_special)
        return list(tokens[:count])

    def token_bytes(self, token_id: int, previous_id: int | None) -> bytes:
        piece = self._piece(token_id)
        return piece.removeprefix(b" ") if self._adds_space and previous_id is None else piece

    def render_chat(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        with rendering(self.chat_template):
            texts, _ = render_jinja_template(
                [list(messages)], chat_template=self.chat_template, **self._marks | {**variables}
            )
            return str(texts[0])

    def _piece_uncached(self, token_id: int) -> bytes:
        buffer = ctypes.create_string_buffer(self.max_token_chars + 8)
        length = llama.llama_token_to_piece(self._vocab, token_id, buffer, len(buffer), 0, True)
        return buffer.raw[:length]
