"""Turns a text into the token ids that sentence-transformers would give the model."""

from itertools import takewhile
from typing import Any

from tokenizers import normalizers
from transformers import AutoTokenizer

from headrace.checkpoints.files import read_config
from headrace.checkpoints.pretrained_tokenizer import PretrainedTokenizer
from headrace.checkpoints.sentence_transformers import Recipe
from headrace.contracts.errors import ConfigError, ContextLengthError, InvalidRequestError
from headrace.contracts.settings import Settings
from headrace.contracts.turns import checkpoint
from headrace.dialects.parsing import quote
from headrace.text.escaping import added_ends, escaping_for, with_breaks_restored
from headrace.text.lengths import clip
from headrace.text.prompts import counting_encoder, encode_prompt
from headrace.text.request import Truncation

_LENGTH_IF_UNSTATED = 8192
# How sentence-transformers tells whether a template takes a message's content in parts.
_FLAT_MODELS = ("apertus", "deepseek_v3", "gpt_oss", "minicpm3", "seed_oss")
_SIGNS_OF_PARTS = ("content[0]", ".type", "'type'", '"type"')


class EmbeddingInput:
    def __init__(self, recipe: Recipe, settings: Settings) -> None:
        folder, trusted = recipe.transformer_dir, settings["option.trust_remote_code"]
        self.pretrained = AutoTokenizer.from_pretrained(folder, trust_remote_code=trusted, **recipe.tokenizer_options)
        if recipe.lowers_case:
            _lower_case(self.pretrained)
        self._tokenizer, self._recipe, config = PretrainedTokenizer(self.pretrained, ()), recipe, read_config(folder)
        template = self._tokenizer.chat_template
        self._is_chat = bool(template) if recipe.uses_chat_template is None else recipe.uses_chat_template
        if self._is_chat and not template:
            raise ConfigError(f"{folder}: modality_config asks for the chat template, and the tokenizer has none")
        if any(self.pretrained("a").get("token_type_ids", ())):
            raise ConfigError(f"{folder}: the tokenizer gives token_type_ids other than 0, which is not supported")
        has_parts = config.get("model_type") not in _FLAT_MODELS and any(sign in template for sign in _SIGNS_OF_PARTS)
        self._has_parts = has_parts if recipe.message_format == "auto" else recipe.message_format == "structured"
        self.max_tokens: int = settings["option.max_model_len"] or recipe.max_tokens or self._stated_length(config)
        self.keeps_end: bool = self.pretrained.truncation_side == "left"
        adds_ends = recipe.adds_special_tokens and not self._is_chat
        self._before, self._after = added_ends(self._tokenizer) if adds_ends else ([], [])

    @property
    def num_prompt_tokens(self) -> int:
        """The length of the default prompt, which a pooling may leave out."""
        if self._is_chat or not self._recipe.prompt:
            return 0
        token_ids = self.token_ids("", "prompts", Truncation(None, ""))
        return len(token_ids) - (token_ids[-1] in self.pretrained.all_special_ids)

    def token_ids(self, given: Any, field: str, cut: Truncation | None) -> list[int]:
        """`given` is a text, or token ids. A long input is truncated as `cut` says, or refused if `cut` is None."""
        checkpoint()
        limit = self.max_tokens if cut is None or cut.num_tokens is None else cut.num_tokens
        if cut and not len(self._before + self._after) < limit <= self.max_tokens:
            message = f"`{cut.field}` must be {len(self._before + self._after) + 1} to {self.max_tokens}."
            raise InvalidRequestError(message, cut.field)
        if isinstance(given, str):
            token_ids = self._encode(given, limit, field, cut)
        elif isinstance(given, list) and all(
            type(token_id) is int and 0 <= token_id < len(self.pretrained) for token_id in given
        ):
            token_ids = self._fitted(given, limit, field, cut)
        else:
            raise InvalidRequestError(f"`{field}` takes texts, or this model's token ids, not {quote(given)}.", field)
        if not token_ids:
            raise InvalidRequestError(f"`{field}` is empty, or has an empty part.", field)
        return token_ids

    def _encode(self, text: str, limit: int, field: str, cut: Truncation | None) -> list[int]:
        clipped = clip(text, limit, counting_encoder(self._tokenizer), keeps_end=bool(cut and cut.keeps_end))
        if len(clipped) < len(text) and not cut:
            raise self._too_long(field)
        token_ids = self._encode_whole(clipped)
        kept = self._fitted(token_ids, limit - len(self._before + self._after), field, cut)
        if self._is_chat and self._recipe.keeps_template_end and len(kept) < len(token_ids):
            one, other = (self._encode_whole(filler)[::-1] for filler in ("0", "1 2 3 4"))
            shared = takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))
            ending = [token_id for token_id, _ in shared][: len(kept)][::-1]  # The template's suffix.
            kept[len(kept) - len(ending) :] = ending
        return [*self._before, *kept, *self._after]

    def _encode_whole(self, text: str) -> list[int]:
        prompt, tokenizer = self._recipe.prompt, self._tokenizer
        if not self._is_chat:
            return encode_prompt(prompt + text, tokenizer, adds_special=False, is_chat=False)
        turns = [*([("system", prompt)] if prompt else []), ("user", escaping_for(tokenizer).escape_text(text))]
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
        advice = "Shorten it, or set `truncate_prompt_tokens` to -1."
        return ContextLengthError(f"The tokens of an `{field}` exceed context limit {self.max_tokens}. {advice}", field)

    def _stated_length(self, config: dict[str, Any]) -> int:
        limits = self.pretrained.model_max_length, config.get("max_position_embeddings") if config else 512
        return int(min((limit for limit in limits if limit and 0 < limit < 10**9), default=_LENGTH_IF_UNSTATED))


def _lower_case(tokenizer: Any) -> None:
    """Lower-cases in the normaliser, so that special tokens are still recognised."""
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *filter(None, [backend.normalizer])])
    else:
        tokenizer.do_lower_case = True
