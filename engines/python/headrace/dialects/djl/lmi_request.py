"""Reads `{"inputs": ..., "parameters": ...}`, which all of DJL's response formats share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from headrace.dialects.parameters import UNSUPPORTED, Count, NumTopLogprobs, Parameters, Samples, Stops, listed
from headrace.dialects.parsing import read_fields, refuse_misplaced, refuse_unsupported

_UNSUPPORTED = {
    **UNSUPPORTED,
    **dict.fromkeys(("forced_bos_token_id", "prompt_logprobs"), ()),
    **dict.fromkeys(("return_token_ids", "return_tokens_as_token_ids"), (False,)),
    **dict.fromkeys(("logprobs", "penalty_alpha"), (0,)),
}
_SYNONYMS = {
    "max_tokens": "max_new_tokens",
    "min_new_tokens": "min_tokens",
    "ignore_eos_token": "ignore_eos",
    "num_return_sequences": "n",
    "manual_seed": "seed",
    "random_seed": "seed",
    "bad_sequences": "bad_words",
    "max_seq_len": "max_length",
    "stop_strings": "stop_sequences",
}
_OPENAI_NAMES = {"max_new_tokens": "max_tokens", "stop_sequences": "stop", "eos_token_id": "stop_token_ids"}


@dataclass(frozen=True, slots=True)
class Defaults:
    """The defaults that differ among DJL's response formats."""

    max_tokens: int
    sampling_names: tuple[str, ...]  # Without `do_sample`, a request samples if it gives one of these.


class Body(Struct):
    inputs: str | list[str]
    parameters: dict[str, Any] = {}
    stream: bool = False
    adapters: str | list[str | None] = []


class LmiParameters(Parameters):
    max_new_tokens: Annotated[int, Meta(ge=1)] | None = None
    max_length: Count | None = None
    min_length: Count = 0
    do_sample: bool | None = None
    stop_sequences: Stops = []
    eos_token_id: int | list[int] = []
    n: Samples = 1
    best_of: Samples = 1
    return_full_text: bool | None = None
    details: bool | None = None
    decoder_input_details: bool = False
    top_n_tokens: NumTopLogprobs = 0
    output_formatter: Annotated[str, Meta(pattern=r"^(json|jsonlines|sse)\Z")] | None = None
    stream: bool = False


_PARAMETER_NAMES = [name for name in (*LmiParameters.__struct_fields__, *_SYNONYMS) if name != "stream"]


class LmiRequest:
    def __init__(self, body: Mapping[str, Any], defaults: Defaults, stops: Sequence[str] = ()) -> None:
        given = read_fields(body, Body, is_strict=False)
        refuse_unsupported({**body, **given.parameters}, _UNSUPPORTED)
        refuse_misplaced(body, _PARAMETER_NAMES, "put it inside `parameters`")
        self.inputs = given.inputs
        self.parameters = fields = _read_parameters(given.parameters, defaults, stops)
        fields.stream |= given.stream
        self.text = fields.text_request(
            listed(given.inputs),
            prompt_field="inputs",
            max_tokens_field="max_new_tokens",
            max_tokens=fields.max_new_tokens,
            default_max_tokens=defaults.max_tokens,
            max_length=fields.max_length,
            min_length=fields.min_length,
            num_samples=max(fields.n, fields.best_of),
            num_top_logprobs=fields.top_n_tokens,
            scores_prompt=fields.decoder_input_details,
        )


def with_parameters_lifted(body: dict[str, Any]) -> dict[str, Any]:
    """An OpenAI body, from one that has LMI's `parameters` beside its `messages`. Its own fields win."""
    if not isinstance(parameters := body.get("parameters"), dict):
        return body
    refuse_unsupported(parameters, _UNSUPPORTED)
    given = _under_usual_names(parameters)
    typed = msgspec.structs.asdict(read_fields(given, LmiParameters, is_strict=False))
    typed = {name: value for name, value in typed.items() if isinstance(value, int | float)}
    refuse_misplaced(given, ("max_length", "min_length"), "use `max_new_tokens` and `min_new_tokens`")
    lifted = {_OPENAI_NAMES.get(name, name): typed.get(name, value) for name, value in given.items()}
    lifted |= {"temperature": 0} if lifted.get("do_sample") is False else {}
    lifted |= {"stop_token_ids": listed(lifted["stop_token_ids"])} if "stop_token_ids" in lifted else {}
    return lifted | {name: value for name, value in body.items() if name != "parameters" and value is not None}


def _under_usual_names(parameters: dict[str, Any]) -> dict[str, Any]:
    return {_SYNONYMS.get(name, name): value for name, value in parameters.items() if value is not None}


def _read_parameters(parameters: dict[str, Any], defaults: Defaults, stops: Sequence[str]) -> LmiParameters:
    given = _under_usual_names(parameters)
    fields = read_fields(given, LmiParameters, is_strict=False)
    if not (given.keys() & defaults.sampling_names if fields.do_sample is None else fields.do_sample):
        fields.temperature = 0.0
    fields.stop = [*listed(fields.stop), *listed(fields.stop_sequences), *stops]
    fields.stop_token_ids += listed(fields.eos_token_id)
    return fields
