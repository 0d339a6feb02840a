"""The Tokenizer of a model in Hugging Face's layout."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property, lru_cache, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from transformers import AutoTokenizer

from headrace.checkpoints.control_tokens import PieceEncoder, encode_apart, find_control_tokens
from headrace.checkpoints.files import read_config
from headrace.checkpoints.gguf.header import read_header
from headrace.checkpoints.gguf.vocabulary import build_tokenizer, end_token_ids
from headrace.contracts.errors import ConfigError, InvalidRequestError
from headrace.contracts.settings import Settings
from headrace.contracts.tokenizer import Message

_BYTE_PIECE = re.compile(r"<0x([0-9A-F]{2})>")
# Byte-level BPE spells printable bytes as themselves, and the others, in order, from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF_LETTER = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + number): byte for number, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


def load_tokenizer(directory: str, config: Any, settings: Settings) -> "PretrainedTokenizer":
    if Path(directory).is_file():
        return _load_from_gguf(Path(directory), settings)
    options = {"trust_remote_code": settings["option.trust_remote_code"]}
    if read_config(Path(directory)).get("model_type") == "mistral3":
        options["fix_mistral_regex"] = True  # Its published tokenizer.json splits words otherwise than in training.
    try:
        tokenizer = AutoTokenizer.from_pretrained(directory, **options)
    except ValueError as error:
        raise ValueError(f"the tokenizer's files, such as tokenizer.json, are missing or unusable: {error}") from error
    # This first call also clears any stored truncation or padding, after which threads can share the tokenizer.
    if not tokenizer.encode("a", add_special_tokens=False):
        raise ConfigError(f"{directory}: there is no tokenizer; expected tokenizer.json or similar files")
    of_processor = read_config(Path(directory), "chat_template.json").get("chat_template")
    is_text_only = not settings["option.chat_template"] and "image" not in str(tokenizer.chat_template)
    tokenizer.chat_template = configured_template(settings) or tokenizer.chat_template or of_processor
    # Not through GenerationConfig, which warns that it would ignore sampling values that Headrace does use.
    generation = read_config(Path(directory), "generation_config.json")
    # T5 needs a task prefix before the text.
    prefix = (getattr(config, "task_specific_params", None) or {}).get(settings["option.task"], {}).get("prefix", "")
    ends = listed_end_tokens(SimpleNamespace(**generation) if generation else config)
    return PretrainedTokenizer(tokenizer, ends, prefix, of_processor if is_text_only else None)


def _load_from_gguf(file: Path, settings: Settings) -> "PretrainedTokenizer":
    metadata = read_header(file).metadata
    try:
        tokenizer, ends = build_tokenizer(metadata), end_token_ids(metadata)
    except Exception as error:  # `tokenizers` raises plain exceptions.
        raise ConfigError(f"{file}: its tokenizer is unusable: {error!r:.200}") from error
    tokenizer.chat_template = configured_template(settings) or tokenizer.chat_template
    return PretrainedTokenizer(tokenizer, ends)


def configured_template(settings: Settings) -> str | None:
    given: str | None = settings["option.chat_template"]
    if not given or "{" in given:
        return given
    try:
        text = Path(given).read_text(encoding="utf-8-sig")
        return json.loads(text).get("chat_template") if given.lower().endswith(".json") else text
    except (OSError, ValueError, AttributeError) as error:
        raise settings.error("option.chat_template", f"that file cannot be read: {error}") from error


@contextmanager
def rendering(template: object) -> Iterator[None]:
    if not template:
        raise InvalidRequestError("This model has no chat template: send a prompt, not `messages`.", "messages")
    try:
        yield
    except Exception as error:  # A template is a program, and may raise anything.
        raise InvalidRequestError(f"The chat template refused `messages`: {error}", "messages") from error


def listed_end_tokens(config: Any) -> tuple[int, ...]:
    listed = getattr(config, "eos_token_id", None)
    return tuple(token for token in (listed if isinstance(listed, list) else [listed]) if token is not None)


def _in_parts(message: Message) -> Message:
    content = message["content"]
    return {**message, "content": [{"type": "text", "text": content}]} if isinstance(content, str) else message


def _unknown_id(tokenizer: Any) -> int | None:
    """The id of the unknown token, which ordinary text can produce. None if `unk_token` is really a control token."""
    return tokenizer.unk_token_id if re.search("(?i)unk", str(tokenizer.unk_token)) else None


class PretrainedTokenizer:
    def __init__(
        self, tokenizer: Any, end_token_ids: Sequence[int], prefix: str = "", image_template: str | None = None
    ) -> None:
        """`image_template` is for chats with images, if the tokenizer's own template has no place for them."""
        self.pretrained, self._image_template = tokenizer, image_template
        self.end_token_ids = frozenset(token for token in (tokenizer.eos_token_id, *end_token_ids) if token is not None)
        added = getattr(tokenizer, "added_tokens_decoder", {})  # A handler may install an older `transformers`.
        special = (number for number, token in added.items() if getattr(token, "special", False))
        self.special_token_ids = frozenset([*tokenizer.all_special_ids, *special])
        vocabulary = tokenizer.get_vocab()
        self.num_ids, self.max_token_chars = max(vocabulary.values()) + 1, max(map(len, vocabulary))
        self.chat_template = str(getattr(tokenizer, "chat_template", None) or "")
        self.response_template: Mapping[str, Any] | None = getattr(tokenizer, "response_template", None)
        unknown_id = _unknown_id(tokenizer)
        by_text = {str(token): token_id for token_id, token in added.items() if token_id != unknown_id}
        self.control_tokens: Mapping[str, int] = find_control_tokens(
            by_text, self.special_token_ids, self.chat_template
        )
        self.prompt_prefix = prefix
        self._decode = lru_cache(maxsize=8192)(self._decode_uncached)
        self._token_bytes = lru_cache(maxsize=65536)(self._token_bytes_uncached)
        decoder = getattr(getattr(tokenizer, "backend_tokenizer", None), "decoder", None)
        self._is_byte_level = type(decoder).__name__ == "ByteLevel"  # Then a token decodes the same in any context.

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        return list(self.pretrained.encode(text, add_special_tokens=add_special_tokens, verbose=False))

    def encode_pieces(self, pieces: Sequence[str | int]) -> list[int]:
        return self._piece_encoder(pieces)

    def token_bytes(self, token_id: int, previous_id: int | None) -> bytes:
        return self._token_bytes(token_id, None if self._is_byte_level else previous_id)

    def _token_bytes_uncached(self, token_id: int, previous_id: int | None) -> bytes:
        piece = self.pretrained.convert_ids_to_tokens(token_id) or ""  # A model may have more rows than tokens.
        if byte := _BYTE_PIECE.fullmatch(piece):
            return bytes.fromhex(byte[1])
        alone = self._decode(token_id)
        if "\ufffd" in alone and set(piece) <= _BYTE_OF_LETTER.keys():
            return bytes(_BYTE_OF_LETTER[letter] for letter in piece)
        if previous_id is None:
            return alone.encode()
        # Decoders drop or add a space at the start of a text, so the token has to be seen after another.
        return self._decode(previous_id, token_id)[len(self._decode(previous_id)) :].encode()

    def render_chat(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        with rendering(self.pretrained.chat_template):
            if self._image_template and any(isinstance(message["content"], list) for message in messages):
                return self._render([*map(_in_parts, messages)], {**variables, "chat_template": self._image_template})
            return self._render([*map(_in_parts, messages)] if self._takes_only_parts else messages, variables)

    def _render(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        return str(self.pretrained.apply_chat_template(list(messages), tokenize=False, **variables))

    @cached_property
    def _takes_only_parts(self) -> bool:
        """Some vision-language models' templates show nothing of a content that is a string."""

        def shows(message: Message) -> bool:
            with suppress(Exception):
                return "\ue000" in self._render([message], {})
            return False

        plain = {"role": "user", "content": "\ue000"}
        return "image" in self.chat_template and not shows(plain) and shows(_in_parts(plain))

    @cached_property
    def _piece_encoder(self) -> Callable[[Sequence[str | int]], list[int]]:
        if backend := getattr(self.pretrained, "backend_tokenizer", None):
            return PieceEncoder(backend, self.control_tokens)
        encode = partial(self.encode, add_special_tokens=False)
        return partial(encode_apart, encode=encode, control_tokens=self.control_tokens)

    def _decode_uncached(self, *token_ids: int) -> str:
        return str(self.pretrained.decode(list(token_ids), clean_up_tokenization_spaces=False))
