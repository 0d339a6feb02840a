"""Streams from a model that a handler has loaded, through Headrace's own engine."""

from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

import torch

from headrace.backends.transformers.cohort_runner import CohortRunner, unwrapped
from headrace.checkpoints.pretrained_tokenizer import PretrainedTokenizer, listed_end_tokens
from headrace.contracts.events import RequestFailed
from headrace.dialects.djl.lmi_request import Defaults
from headrace.dialects.djl.older_forms import GENERATE_DEFAULTS, STEP_DEFAULTS, step_request
from headrace.text.generator import Generator

_ENGINES = ("DeepSpeed", "Accelerate", "transformers-neuronx")
_UNLIMITED_CONTEXT = 1 << 20
_SAMPLING_NAMES = ("do_sample", "temperature", "top_p", "top_k", "typical_p", "repetition_penalty")
_CONFIG_NAMES = (*_SAMPLING_NAMES, "max_new_tokens", "min_new_tokens", "eos_token_id", "no_repeat_ngram_size")


class StreamingUtils:
    DEFAULT_MAX_NEW_TOKENS = STEP_DEFAULTS.max_tokens

    @staticmethod
    def get_stream_generator(execution_engine: str) -> Callable[..., Iterator[list[str]]]:
        """One function serves every engine: the model itself shows whether it keeps its own cache."""
        if execution_engine not in _ENGINES:
            raise ValueError(f"{execution_engine!r} cannot stream: expected one of {', '.join(_ENGINES)}")
        return _stream

    @staticmethod
    def use_hf_default_streamer(
        model: Any, tokenizer: Any, inputs: Any, device: Any = None, **kwargs: Any
    ) -> Iterator[list[str]]:
        """Yields the prompts first. As in `generate`, the model's generation config supplies the defaults."""
        config = kwargs.pop("generation_config", None) or getattr(model, "generation_config", None)
        defaults = {name: getattr(config, name, None) for name in _CONFIG_NAMES}
        if "max_length" in kwargs:
            del defaults["max_new_tokens"]
        steps = _start(model, tokenizer, inputs, device, defaults | kwargs, GENERATE_DEFAULTS)
        yield [inputs] if isinstance(inputs, str) else list(inputs)
        yield from steps


def _stream(model: Any, tokenizer: Any, inputs: Any, device: Any = None, **kwargs: Any) -> Iterator[list[str]]:
    """Yields, for each step, the text that it adds to each prompt's answer."""
    yield from _start(model, tokenizer, inputs, device, kwargs, STEP_DEFAULTS)


def _start(
    model: Any, tokenizer: Any, inputs: Any, device: Any, parameters: dict[str, Any], defaults: Defaults
) -> Iterator[list[str]]:
    text = step_request({"inputs": inputs, "parameters": parameters}, defaults, [])
    config = unwrapped(model).config
    vocab_size = getattr(config, "vocab_size", None) or len(tokenizer)
    max_len = getattr(config, "max_position_embeddings", None) or _UNLIMITED_CONTEXT
    ours = _wrap(tokenizer, len(tokenizer), _end_tokens(model))
    generator = Generator(CohortRunner(model, ours, vocab_size, max_len, len(text.prompts), _device(model, device)))
    transcript = generator.prepare(text, 0, int(torch.randint(2**62, ())))  # So that torch.manual_seed counts too.
    generator.start(transcript)

    def steps() -> Iterator[list[str]]:
        while not transcript.is_finished:
            for _, change in generator.step():
                if isinstance(change, RequestFailed):
                    raise change.error
                yield from transcript.completed_steps(change)

    return steps()


@lru_cache(maxsize=4)
def _wrap(tokenizer: Any, size: int, end_token_ids: tuple[int, ...]) -> PretrainedTokenizer:
    """Reading the vocabulary is slow. `size` is in the key because handlers add tokens."""
    return PretrainedTokenizer(tokenizer, end_token_ids)


def _end_tokens(model: Any) -> tuple[int, ...]:
    return listed_end_tokens(getattr(unwrapped(model), "generation_config", None) or unwrapped(model).config)


def _device(model: Any, named: Any) -> Any:
    """Handlers pass -1, 0, "cpu" or None. The model's own device wins, if it has one."""
    own = getattr(unwrapped(model), "device", None)
    if own is not None and torch.device(own).type != "meta":
        return own
    return "cpu" if named in (None, -1, "-1") else named
