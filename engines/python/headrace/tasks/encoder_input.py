"""Turns a text, or a pair of texts, into the token ids that sentence-transformers would give the model."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from itertools import takewhile
from typing import Any

from tokenizers import normalizers
from transformers import AutoTokenizer

from headrace.checkpoints.files import read_config
from headrace.checkpoints.pretrained_tokenizer import PretrainedTokenizer, configured_template
from headrace.checkpoints.sentence_transformers import Recipe
from headrace.contracts.errors import ConfigError, ContextLengthError, InvalidRequestError
from headrace.contracts.settings import Settings
from headrace.contracts.turns import checkpoint
from headrace.dialects.parsing import quote
from headrace.engine.encoding import Tokens
from headrace.text.escaping import added_ends, escaping_for, with_breaks_restored
from headrace.text.lengths import clip
from headrace.text.prompts import counting_encoder, encode_prompt
from headrace.text.request import Truncation

_LENGTH_IF_UNSTATED = 8192
# How sentence-transformers tells whether a template takes a message's content in parts.
_FLAT_MODELS = ("apertus", "deepseek_v3", "gpt_oss", "minicpm3", "seed_oss")
_SIGNS_OF_PARTS = ("content[0]", ".type", "'type'", '"type"')


class EncoderInput:
    def __init__(self, recipe: Recipe, settings: Settings) -> None:
        folder, trusted = recipe.transformer_dir, settings["option.trust_remote_code"]
        self.pretrained = AutoTokenizer.from_pretrained(folder, trust_remote_code=trusted, **recipe.tokenizer_options)
        if recipe.lowers_case:
            _lower_case(self.pretrained)
        if given := configured_template(settings):
            self.pretrained.chat_template = given
        self.tokenizer, self._recipe, config = PretrainedTokenizer(self.pretrained, ()), recipe, read_config(folder)
        template = self.tokenizer.chat_template
        uses_template = recipe.uses_chat_template
        self.is_chat = bool(template) if given or uses_template is None else uses_template
        if self.is_chat and not template:
            raise ConfigError(f"{folder}: modality_config asks for the chat template, and the tokenizer has none")
        has_parts = config.get("model_type") not in _FLAT_MODELS and any(sign in template for sign in _SIGNS_OF_PARTS)
        self._has_parts = has_parts if recipe.message_format == "auto" else recipe.message_format == "structured"
        self.max_tokens: int = settings["option.max_model_len"] or recipe.max_tokens or self._stated_length(config)
        self.keeps_end: bool = self.pretrained.truncation_side == "left"

    @cached_property
    def renders_pairs(self) -> bool:
        """Whether the chat template shows messages with the roles `query` and `document`."""
        with suppress(InvalidRequestError):
            pairs = ("0", "0"), ("1", "0"), ("0", "1")
            return self.is_chat and len({tuple(self._rendered(pair, "")) for pair in pairs}) == len(pairs)
        return False

    def prompt_named(self, name: str | None) -> str:
        if name is not None and name not in (prompts := self._recipe.prompts):
            known = f"This model's are: {', '.join(prompts)}." if prompts else "This model has none."
            raise InvalidRequestError(f"There is no prompt named {quote(name)}. {known}", "prompt_name")
        return self._recipe.prompt if name is None else self._recipe.prompts[name]

    def num_prompt_tokens(self, prompt: str) -> int:
        """The tokens before the text, which a pooling may leave out."""
        if self.is_chat or not prompt:
            return 0
        token_ids = self.token_ids("", prompt, "prompts", Truncation(None, ""))
        return len(token_ids) - (token_ids[-1] in self.pretrained.all_special_ids)

    def token_ids(self, given: Any, prompt: str, field: str, cut: Truncation | None) -> list[int]:
        """`given` is a text, or token ids. A long input is truncated as `cut` says, or refused if `cut` is None."""
        limit = self._limit(cut, num_added=sum(map(len, self._ends)))
        if isinstance(given, str):
            token_ids = self._encode([self._clipped(given, limit, field, cut)], prompt, limit, field, cut)
        elif isinstance(given, list) and all(
            type(token) is int and 0 <= token < self.tokenizer.num_ids for token in given
        ):
            token_ids = self._fitted(given, limit, field, cut)
        else:
            raise InvalidRequestError(f"`{field}` takes texts, or this model's token ids, not {quote(given)}.", field)
        if not token_ids:
            raise InvalidRequestError(f"`{field}` is empty, or has an empty part.", field)
        return token_ids

    def for_classifier(self, texts: Sequence[str], prompt: str, field: str, cut: Truncation | None) -> Tokens:
        """One text or two. Without a chat template, the longer of two is cut first."""
        is_chat = len(texts) == 2 and self.renders_pairs
        limit = self._limit(cut, 0 if is_chat else self.pretrained.num_special_tokens_to_add(pair=len(texts) == 2))
        first, *second = (self._clipped(text, limit, field, cut) for text in texts)
        if is_chat:
            return Tokens(self._encode([first, *second], prompt, limit, field, cut))
        self.pretrained.truncation_side = "left" if cut and cut.keeps_end else "right"
        options = {"truncation": True, "max_length": limit} if cut else {"verbose": False}
        encoded = self.pretrained(prompt + first, *second, return_attention_mask=False, **options)
        if not encoded.input_ids:
            raise InvalidRequestError(f"`{field}` is empty, or has an empty part.", field)
        return Tokens(self._fitted(encoded.input_ids, limit, field, cut), encoded.get("token_type_ids", ()))

    def first_tokens(self, text: str, num_tokens: int) -> str:
        """The start of a text that has that many tokens."""
        text = clip(text, min(num_tokens, self.max_tokens), counting_encoder(self.tokenizer))
        encoded = self.pretrained(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        return text[: encoded.offset_mapping[num_tokens - 1][1]] if len(encoded.input_ids) > num_tokens else text

    @cached_property
    def _ends(self) -> tuple[list[int], list[int]]:
        return added_ends(self.tokenizer) if self._recipe.adds_special_tokens and not self.is_chat else ([], [])

    def _limit(self, cut: Truncation | None, num_added: int) -> int:
        checkpoint()
        limit = self.max_tokens if cut is None or cut.num_tokens is None else cut.num_tokens
        if cut and not num_added < limit <= self.max_tokens:
            raise InvalidRequestError(f"`{cut.field}` must be {num_added + 1} to {self.max_tokens}.", cut.field)
        return limit

    def _clipped(self, text: str, limit: int, field: str, cut: Truncation | None) -> str:
        clipped = clip(text, limit, counting_encoder(self.tokenizer), keeps_end=bool(cut and cut.keeps_end))
        if len(clipped) < len(text) and not cut:
            raise self._too_long(field)
        return clipped

    def _encode(self, texts: list[str], prompt: str, limit: int, field: str, cut: Truncation | None) -> list[int]:
        before, after = self._ends
        if not self.is_chat:
            token_ids = self.tokenizer.encode(prompt + texts[0], add_special_tokens=False)
            return [*before, *self._fitted(token_ids, limit - len(before + after), field, cut), *after]
        kept = self._fitted(token_ids := self._rendered(texts, prompt), limit, field, cut)
        if self._recipe.keeps_template_end and len(kept) < len(token_ids):
            one, other = (self._rendered([filler] * len(texts), prompt)[::-1] for filler in ("0", "1 2 3 4"))
            shared = takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))
            ending = [token_id for token_id, _ in shared][: len(kept)][::-1]  # The template's suffix.
            kept[len(kept) - len(ending) :] = ending
        return kept

    def _rendered(self, texts: Sequence[str], prompt: str) -> list[int]:
        tokenizer, roles = self.tokenizer, ("query", "document") if texts[1:] else ("user",)
        escape = escaping_for(tokenizer).escape_text
        system = prompt if prompt in self._recipe.prompts.values() else escape(prompt)  # A client may give its own.
        turns = [*([("system", system)] if prompt else []), *zip(roles, map(escape, texts), strict=True)]
        messages = [
            {"role": role, "content": [{"type": "text", "text": content}] if self._has_parts else content}
            for role, content in turns
        ]
        rendered = with_breaks_restored(tokenizer.render_chat(messages, self._recipe.template_variables))
        return encode_prompt(rendered, tokenizer, adds_special=False, is_chat=True)

    def _fitted(self, token_ids: list[int], room: int, field: str, cut: Truncation | None) -> list[int]:
        if len(token_ids) > room and not cut:
            raise self._too_long(field)
        return token_ids[-room:] if cut and cut.keeps_end else token_ids[:room]

    def _too_long(self, field: str) -> ContextLengthError:
        advice = "Shorten it, or ask for truncation."
        return ContextLengthError(
            f"The tokens of a text in `{field}` exceed context limit {self.max_tokens}. {advice}", field
        )

    def _stated_length(self, config: dict[str, Any]) -> int:
        limits = self.pretrained.model_max_length, config.get("max_position_embeddings") if config else 512
        return int(min((limit for limit in limits if limit and 0 < limit < 10**9), default=_LENGTH_IF_UNSTATED))


def _lower_case(tokenizer: Any) -> None:
    """Lower-cases in the normaliser, so that special tokens are still recognised."""
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *filter(None, [backend.normalizer])])
    else:
        tokenizer.do_lower_case = True
