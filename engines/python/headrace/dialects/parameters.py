"""The generation parameters that every dialect and the Python API share."""

import sys
from collections.abc import Sequence
from typing import Annotated, Any

from msgspec import Meta, Struct

from headrace.contracts.errors import InvalidRequestError
from headrace.contracts.request import Sampling
from headrace.dialects.parsing import quote
from headrace.text.request import Prompt, TextRequest

Count = Annotated[int, Meta(ge=0)]
Samples = Annotated[int, Meta(ge=1, le=128)]
Alternatives = Annotated[int, Meta(ge=0, le=20)]
Temperature = Annotated[float, Meta(ge=0, le=sys.float_info.max)]
_Share = Annotated[float, Meta(ge=0, le=1)]
_Penalty = Annotated[float, Meta(ge=-2, le=2)]
_Stop = Annotated[str, Meta(max_length=1024)]
Stops = _Stop | Annotated[list[_Stop], Meta(max_length=64)]

UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("use_beam_search", "return_token_ids", "return_tokens_as_token_ids"), (False,)),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar", "structured_outputs"), ()),
    **dict.fromkeys(("grammar", "json_schema", "truncate_prompt_tokens", "prompt_logprobs", "cache_salt"), ()),
    **dict.fromkeys(("allowed_token_ids", "bad_words"), ([],)),
    "response_format": ({"type": "text"},),
    "length_penalty": (1,),
    "priority": (0,),
}
"""Parameters that other servers know, each with the values that ask for nothing."""


class Parameters(Struct, kw_only=True):
    temperature: Temperature = 1.0
    top_k: Annotated[int, Meta(ge=-1)] = 0
    top_p: _Share = 1.0
    min_p: _Share = 0.0
    typical_p: _Share = 1.0
    repetition_penalty: Annotated[float, Meta(gt=0, le=sys.float_info.max)] = 1.0
    frequency_penalty: _Penalty = 0.0
    presence_penalty: _Penalty = 0.0
    logit_bias: dict[Any, Annotated[float, Meta(ge=-100, le=100)]] = {}
    no_repeat_ngram_size: Count = 0
    seed: int | None = None
    stop: Stops = []
    stop_token_ids: list[int] = []
    include_stop_str_in_output: bool = False
    min_tokens: Count = 0
    ignore_eos: bool = False
    add_special_tokens: bool | None = None
    skip_special_tokens: bool = True

    def text_request(self, prompts: Sequence[Prompt], **rest: Any) -> TextRequest:
        """`rest` gives the fields of TextRequest that dialects spell differently."""
        sampling = Sampling(
            logit_bias={_token_id(key): bias for key, bias in self.logit_bias.items()},
            repetition_penalty=self.repetition_penalty,
            frequency_penalty=self.frequency_penalty,
            presence_penalty=self.presence_penalty,
            no_repeat_ngram_size=self.no_repeat_ngram_size,
            temperature=self.temperature,
            top_k=self.top_k if self.top_k > 0 else None,
            top_p=self.top_p,
            min_p=self.min_p,
            typical_p=self.typical_p,
        )
        return TextRequest(
            prompts,
            sampling=sampling,
            seed=None if self.seed in (None, -1) else self.seed % 2**64,  # -1 is llama.cpp's word for "random".
            min_tokens=self.min_tokens,
            ignores_eos=self.ignore_eos,
            stop_strings=[self.stop] if isinstance(self.stop, str) else self.stop,
            stop_token_ids=self.stop_token_ids,
            keeps_stop=self.include_stop_str_in_output,
            adds_special_tokens=self.add_special_tokens,
            skips_special_tokens=self.skip_special_tokens,
            **rest,
        )


def _token_id(key: Any) -> int:
    try:
        return int(key)
    except (ValueError, TypeError):
        raise InvalidRequestError(f"The keys of `logit_bias` are token ids, not {quote(key)}.", "logit_bias") from None
