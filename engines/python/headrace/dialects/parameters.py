"""The generation parameters that every dialect and the Python API share."""

import sys
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from msgspec import Meta

from headrace.contracts.errors import InvalidRequestError
from headrace.contracts.request import MODELS_DEFAULTS, Sampling
from headrace.dialects.formats import StructuredOutputFields
from headrace.dialects.parsing import quote
from headrace.text.request import Constraint, Prompt, TextRequest, Truncation

MAX_SAMPLES, MAX_TOP_LOGPROBS, MAX_STOPS = 128, 20, 64

Count = Annotated[int, Meta(ge=0)]
Positive = Annotated[int, Meta(ge=1)]
Samples = Annotated[int, Meta(ge=1, le=MAX_SAMPLES)]
NumTopLogprobs = Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)]
Temperature = Annotated[float, Meta(ge=0, le=sys.float_info.max)]
_Share = Annotated[float, Meta(ge=0, le=1)]
_Penalty = Annotated[float, Meta(ge=-2, le=2)]
_Factor = Annotated[float, Meta(gt=0, le=sys.float_info.max)]
_Stop = Annotated[str, Meta(max_length=1024)]
Stops = _Stop | Annotated[list[_Stop], Meta(max_length=MAX_STOPS)]
BadWords = Annotated[list[_Stop], Meta(max_length=256)]

UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("num_beams", "beam_size", "beam_width", "length_penalty"), (1,)),
    "use_beam_search": (False,),
    "guided_whitespace_pattern": (),
}
"""Other servers' parameters that Headrace refuses, each with the no-op values that it still accepts."""


class Parameters(StructuredOutputFields, kw_only=True):
    temperature: Temperature | None = None  # For these six, None is the model's default.
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    top_p: _Share | None = None
    min_p: _Share | None = None
    typical_p: _Share | None = None
    repetition_penalty: _Factor | None = None
    repeat_penalty: _Factor | None = None  # llama.cpp's name for it.
    frequency_penalty: _Penalty = 0.0
    presence_penalty: _Penalty = 0.0
    logit_bias: dict[Any, Annotated[float, Meta(ge=-100, le=100)]] = {}
    no_repeat_ngram_size: Count = 0
    bad_words: BadWords = []
    bad_words_ids: Annotated[list[Annotated[list[int], Meta(max_length=1024)]], Meta(max_length=256)] = []
    allowed_token_ids: list[int] = []
    watermark: bool = False
    seed: int | None = None
    stop: Stops = []
    stop_token_ids: list[int] = []
    include_stop_str_in_output: bool = False
    min_tokens: Count = 0
    thinking_token_budget: Count | None = None
    ignore_eos: bool = False
    add_special_tokens: bool | None = None
    skip_special_tokens: bool = True
    truncate: Positive | None = None
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1)] | None = None
    truncation_side: Literal["left", "right"] = "left"
    priority: int = 0
    cache_salt: Annotated[str, Meta(max_length=1024)] = ""

    def text_request(self, prompts: Sequence[Prompt], constraint: Constraint | None = None, **rest: Any) -> TextRequest:
        """`rest` gives the fields of TextRequest that dialects spell differently."""
        own = self.constraint()
        if own and constraint:
            raise InvalidRequestError(f"`{constraint.field}` and `{own.field}` both constrain the answer.", own.field)
        given = self.given_sampling()
        sampling = Sampling(
            logit_bias={_token_id(key): bias for key, bias in self.logit_bias.items()},
            frequency_penalty=self.frequency_penalty,
            presence_penalty=self.presence_penalty,
            no_repeat_ngram_size=self.no_repeat_ngram_size,
            bad_word_ids=self.bad_words_ids,
            allowed_token_ids=self.allowed_token_ids,
            **given,
        )
        return TextRequest(
            prompts,
            truncation=self._truncation(),
            sampling=sampling,
            unset_sampling={*MODELS_DEFAULTS} - given.keys(),
            has_watermark=self.watermark,
            bad_words=self.bad_words,
            constraint=constraint or own,
            seed=None if self.seed in (None, -1) else self.seed % 2**64,  # -1 is llama.cpp's word for "random".
            min_tokens=self.min_tokens,
            max_reasoning_tokens=self.thinking_token_budget,
            ignores_eos=self.ignore_eos,
            stop_strings=listed(self.stop),
            stop_token_ids=self.stop_token_ids,
            keeps_stop=self.include_stop_str_in_output,
            adds_special_tokens=self.add_special_tokens,
            skips_special_tokens=self.skip_special_tokens,
            priority=self.priority,
            cache_salt=self.cache_salt,
            **rest,
        )

    def given_sampling(self) -> dict[str, Any]:
        """The parameters in MODELS_DEFAULTS that the client set, as fields of Sampling."""
        given = {name: value for name in MODELS_DEFAULTS if (value := getattr(self, name)) is not None}
        given |= {"repetition_penalty": self.repeat_penalty} if self.repeat_penalty else {}
        return given | ({"top_k": None} if given.get("top_k", 1) < 1 else {})

    def _truncation(self) -> Truncation | None:
        name = "truncate" if self.truncate else "truncate_prompt_tokens"
        if (count := getattr(self, name)) == 0:
            raise InvalidRequestError(f"`{name}` must be 1 or more, or -1 for as many as fit.", name)
        return None if count is None else Truncation(None if count < 0 else count, name, self.truncation_side == "left")


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _token_id(key: Any) -> int:
    try:
        return int(key)
    except (ValueError, TypeError):
        raise InvalidRequestError(f"The keys of `logit_bias` are token ids, not {quote(key)}.", "logit_bias") from None
