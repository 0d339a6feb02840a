"""Tokenises a request, and refuses it if this model cannot run it."""

from collections.abc import Iterable

from headrace.contracts.errors import ContextLengthError, InvalidRequestError
from headrace.contracts.request import Request
from headrace.contracts.runner import Runner
from headrace.text.chat import render_chat
from headrace.text.request import Chat, Prompt, TextRequest

MAX_CHOICES = 1024
MAX_PROMPT_LOGPROBS = 1_000_000

_Rows = tuple[tuple[int, ...], ...]


def admit(text: TextRequest, runner: Runner, request_id: int, default_seed: int) -> Request:
    """Safe to call from any thread."""
    if not text.prompts:
        raise InvalidRequestError(f"`{text.prompt_field}` is empty.", text.prompt_field)
    if (num_choices := len(text.prompts) * text.num_samples) > MAX_CHOICES:
        message = f"`{text.prompt_field}` and `n` ask for {num_choices} answers; the limit is {MAX_CHOICES}."
        raise InvalidRequestError(message, text.prompt_field)
    _check_ids(text.sampling.logit_bias, runner, "logit_bias")
    _check_ids(text.stop_token_ids, runner, "stop_token_ids")
    model_ends = (
        () if text.ignores_eos else (each for each in runner.tokenizer.end_token_ids if each < runner.vocab_size)
    )
    end_token_ids = frozenset([*model_ends, *text.stop_token_ids])
    if (text.min_tokens or text.min_length) and len(end_token_ids) == runner.vocab_size:
        raise InvalidRequestError("`stop_token_ids` leave no token for `min_tokens`.", "stop_token_ids")
    if text.scores_prompt and not runner.capabilities.scores_prompts:
        raise InvalidRequestError(f"This model gives no log-probabilities of `{text.prompt_field}`.", text.prompt_field)
    sources, prompts = _read_prompts(text, runner)
    num_scores = sum(map(len, prompts)) * text.num_samples * (1 + (text.num_alternatives or 0))
    if text.scores_prompt and num_scores > MAX_PROMPT_LOGPROBS:
        message = f"Scoring `{text.prompt_field}` takes {num_scores} logprobs; the limit is {MAX_PROMPT_LOGPROBS}."
        raise InvalidRequestError(message, text.prompt_field)
    max_tokens = tuple(_max_tokens(len(prompt), text, runner.capabilities.max_model_len) for prompt in prompts)
    return Request(
        id=request_id,
        prompts=prompts,
        sources=sources,
        max_tokens=max_tokens,
        sampling=text.sampling,
        seed=default_seed if text.seed is None else text.seed,
        num_samples=text.num_samples,
        min_tokens=max(text.min_tokens, text.min_length - max(map(len, prompts))),
        end_token_ids=end_token_ids,
        num_alternatives=text.num_alternatives,
        scores_prompt=text.scores_prompt,
    )


def _read_prompts(text: TextRequest, runner: Runner) -> tuple[_Rows, _Rows]:
    """What the encoder reads, if there is one, and what the decoder continues."""
    rows = tuple(_tokenise(prompt, text, runner) for prompt in text.prompts)
    start, limit, field = runner.capabilities.decoder_prompt, runner.capabilities.max_model_len, text.prompt_field
    if not start:
        return (), rows
    if (longest := max(map(len, rows))) > limit:
        raise ContextLengthError(f"The {longest} tokens in `{field}` exceed context limit {limit}.", field)
    return rows, (start,) * len(rows)


def _tokenise(prompt: Prompt, text: TextRequest, runner: Runner) -> tuple[int, ...]:
    field, tokenizer, limit = text.prompt_field, runner.tokenizer, runner.capabilities.max_model_len
    adds_special = not isinstance(prompt, Chat) if text.adds_special_tokens is None else text.adds_special_tokens
    if isinstance(prompt, Chat):
        prompt = render_chat(tokenizer, prompt)
    if isinstance(prompt, str) and prompt:
        if len(prompt) > limit * tokenizer.max_token_chars:  # Known without the seconds that tokenising would take.
            raise ContextLengthError(f"The {len(prompt)} characters in `{field}` exceed context limit {limit}.", field)
        prompt = tokenizer.encode(prompt, add_special_tokens=adds_special)
    if isinstance(prompt, str) or not prompt:
        raise InvalidRequestError(f"`{field}` is empty.", field)
    _check_ids(prompt, runner, field)
    return tuple(prompt)


def _max_tokens(num_prompt_tokens: int, text: TextRequest, limit: int) -> int:
    room = limit - num_prompt_tokens
    # Gateways know an overlong request by the words "exceed context limit".
    prompt = f"The {num_prompt_tokens} tokens in `{text.prompt_field}`"
    if room < (0 if text.max_tokens == 0 else 1):
        raise ContextLengthError(f"{prompt} and an answer exceed context limit {limit}.", text.prompt_field)
    if text.max_tokens is not None and text.max_tokens > room:
        message = f"{prompt} and the {text.max_tokens} of `{text.max_tokens_field}` exceed context limit {limit}."
        raise ContextLengthError(message, text.max_tokens_field)
    default = min(room, max(text.default_max_tokens or room, text.min_tokens, text.min_length - num_prompt_tokens))
    if text.max_tokens is None and text.max_length is not None:
        default = min(room, text.max_length - num_prompt_tokens)
        if default < 1:
            raise InvalidRequestError(f"{prompt} leave no room within `max_length` {text.max_length}.", "max_length")
    max_tokens = default if text.max_tokens is None else text.max_tokens
    if text.min_tokens > max_tokens:
        raise InvalidRequestError(
            f"`min_tokens` is {text.min_tokens}, but at most {max_tokens} may come.", "min_tokens"
        )
    return max_tokens


def _check_ids(token_ids: Iterable[int], runner: Runner, field: str) -> None:
    for token_id in token_ids:
        if not 0 <= token_id < runner.vocab_size:
            message = f"`{field}` has the token id {token_id}; this model's ids are 0 to {runner.vocab_size - 1}."
            raise InvalidRequestError(message, field)
