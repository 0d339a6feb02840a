"""Tokenises a request, and refuses it if this model cannot run it."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import zip_longest
from typing import TYPE_CHECKING, Any

from headrace.contracts.adapter import Adapter
from headrace.contracts.errors import ContextLengthError, GenerationError, InvalidRequestError
from headrace.contracts.image import PromptImage
from headrace.contracts.request import Request, Sampling, Watermark, count_repeats
from headrace.contracts.runner import Runner
from headrace.contracts.settings import Settings
from headrace.engine.images import bidirectional_spans
from headrace.engine.sampling.grammar import Grammars
from headrace.text.grammar.compiling import grammar_of
from headrace.text.images import PromptImages
from headrace.text.infill import infill_end_ids
from headrace.text.lengths import check_request_tokens
from headrace.text.prompts import check_ids, tokenize_prompt
from headrace.text.request import MAX_CHOICES, Infill, TextRequest
from headrace.text.tool_calls.budget import ReasoningBudget
from headrace.text.tool_calls.syntax import OutputSyntax, Reasoning
from headrace.text.transcript import Transcript

if TYPE_CHECKING:
    from headrace.vision.vision import Vision

MAX_PROMPT_LOGPROBS = 1 << 18

_Rows = tuple[tuple[int, ...], ...]


class Admission:
    """Safe to call from any thread."""

    def __init__(
        self, runner: Runner, settings: Settings, sampling_defaults: Mapping[str, Any], vision: "Vision | None"
    ) -> None:
        self._vision = vision
        self.adapters: dict[str, Adapter] = {}
        self._runner = runner
        self._sampling_defaults = sampling_defaults
        self._grammars = Grammars(runner)
        context = runner.capabilities.max_model_len
        self._max_prompt_tokens: int = min(context, settings["option.max_input_tokens"] or context)
        self._watermark = Watermark(settings["option.watermark_gamma"], settings["option.watermark_delta"])
        if self._watermark.share > 1:
            raise settings.error("option.watermark_gamma", "expected a share from 0 to 1")

    def admit(self, text: TextRequest, request_id: int, default_seed: int) -> Transcript:
        runner, field = self._runner, text.prompt_field
        if not text.prompts:
            raise InvalidRequestError(f"`{field}` is empty.", field)
        if (num_choices := len(text.prompts) * text.num_samples) > MAX_CHOICES:
            raise InvalidRequestError(
                f"`{field}` times `n` is {num_choices} answers; the limit is {MAX_CHOICES}.", field
            )
        if text.scores_prompt and not runner.capabilities.scores_prompts:
            raise InvalidRequestError(f"This model gives no log-probabilities of `{field}`.", field)
        sampling, adapters = self._sampling(text), self._adapters(text)
        pictures = PromptImages(self._vision, runner.tokenizer, field, repr((text.key_name, text.cache_salt)))
        sources, prompts, syntax = self._tokenize_prompts(text, pictures)
        num_scores = sum(map(len, prompts)) * text.num_samples * (1 + (text.num_top_logprobs or 0))
        if text.scores_prompt and num_scores > MAX_PROMPT_LOGPROBS:
            message = f"Scoring `{field}` takes {num_scores} logprobs; the limit is {MAX_PROMPT_LOGPROBS}."
            raise InvalidRequestError(message, field)
        max_tokens = tuple(_max_tokens(len(prompt), text, runner.capabilities.max_model_len) for prompt in prompts)
        grammar = grammar_of(text, syntax, runner, self._grammars)
        end_token_ids = self._end_token_ids(text, syntax, has_grammar=bool(grammar))
        if syntax and syntax.reasoning is not Reasoning.UNEXPECTED and text.max_reasoning_tokens is not None:
            grammar = ReasoningBudget(text.max_reasoning_tokens, syntax, runner, grammar)
        repeats = () if text.seed is None else tuple(count_repeats(zip_longest(sources or prompts, adapters)))
        prompts, images = self._encode_images(text, pictures, prompts[0]) if pictures.files else (prompts, ())
        request = Request(
            id=request_id,
            prompts=prompts,
            sources=sources,
            images=images,
            max_tokens=max_tokens,
            sampling=sampling,
            seed=default_seed if text.seed is None else text.seed,
            num_samples=text.num_samples,
            min_tokens=max(text.min_tokens, text.min_length - max(map(len, prompts))),
            end_token_ids=end_token_ids,
            num_top_logprobs=text.num_top_logprobs,
            scores_prompt=text.scores_prompt,
            scores_as_sampled=text.scores_as_sampled,
            adapters=adapters,
            grammar=grammar,
            priority=text.priority,
            cache_salt=text.cache_salt,
            key_name=text.key_name,
            noise_numbers=repeats,
        )
        return Transcript(text, request, runner.tokenizer, syntax)

    def _encode_images(
        self, text: TextRequest, pictures: PromptImages, prompt: tuple[int, ...]
    ) -> tuple[_Rows, tuple[tuple[PromptImage, ...]]]:
        """This is slow, so it comes after the other checks. A prompt with images is always the only one."""
        field, sizes = text.prompt_field, self._runner.capabilities
        if text.scores_prompt:
            raise InvalidRequestError(f"There are no log-probabilities of `{field}` with images.", field)
        prompt, images = pictures.encode(prompt)
        needed = max(map(len, bidirectional_spans(images, 0, len(prompt))), default=0) + sizes.max_sequences
        if sizes.chunks_prefill and needed > sizes.max_step_tokens:
            raise GenerationError(f"This image needs option.max_rolling_batch_prefill_tokens of at least {needed}.")
        return (prompt,), (images,)

    def _sampling(self, text: TextRequest) -> Sampling:
        runner, sampling = self._runner, text.sampling
        if not sampling.is_greedy:
            defaults = self._sampling_defaults
            sampling = replace(sampling, **{name: defaults[name] for name in text.unset_sampling if name in defaults})
        check_ids(sampling.logit_bias, runner, "logit_bias")
        check_ids(sampling.allowed_token_ids, runner, "allowed_token_ids")
        spellings = (space + word.strip() for word in text.bad_words for space in ("", " ") if word.strip())
        runs = [
            *sampling.bad_word_ids,
            *(runner.tokenizer.encode(word, add_special_tokens=False) for word in spellings),
        ]
        check_ids([token_id for run in runs for token_id in run], runner, "bad_words_ids")
        watermark = self._watermark if text.has_watermark else None
        allowed = sorted(set(sampling.allowed_token_ids))
        return replace(sampling, bad_word_ids=list(filter(None, runs)), allowed_token_ids=allowed, watermark=watermark)

    def _end_token_ids(self, text: TextRequest, syntax: OutputSyntax | None, has_grammar: bool) -> frozenset[int]:
        """No token can follow a finished grammar, so `ignore_eos` does not apply under a grammar."""
        runner = self._runner
        check_ids(text.stop_token_ids, runner, "stop_token_ids")
        after_calls = runner.tokenizer.control_tokens.get(syntax.form.end_marker) if syntax else None
        own = [*runner.tokenizer.end_token_ids, *([] if after_calls is None else [after_calls])]
        own += infill_end_ids(runner.tokenizer) if isinstance(text.prompts[0], Infill) else []
        own = [] if text.ignores_eos and not has_grammar else own
        ends = frozenset([*(token_id for token_id in own if token_id < runner.vocab_size), *text.stop_token_ids])
        if (text.min_tokens or text.min_length) and len(ends) == runner.vocab_size:
            raise InvalidRequestError("`stop_token_ids` leave no token for `min_tokens`.", "stop_token_ids")
        return ends

    def _adapters(self, text: TextRequest) -> tuple[Adapter | None, ...]:
        names, known = [*text.adapters] * (1 if text.adapters[1:] else len(text.prompts)), dict(self.adapters)
        if names and len(names) != len(text.prompts):
            raise InvalidRequestError("`adapters` must be one name, or one for each prompt.", "adapters")
        if unknown := [name for name in names if name and name not in known]:
            others = f"The adapters are: {', '.join(known)}." if known else "This model has none."
            raise InvalidRequestError(f"There is no adapter {unknown[0][:200]!r}. {others}", "adapters")
        return tuple(known.get(name) for name in names)

    def _tokenize_prompts(self, text: TextRequest, images: PromptImages) -> tuple[_Rows, _Rows, OutputSyntax | None]:
        """Returns the encoder inputs, the decoder prompts and the output syntax. A chat is always the only prompt."""
        rows, syntax, num_tokens = [], None, 0
        for prompt in text.prompts:
            row, syntax = tokenize_prompt(prompt, text, self._runner, self._max_prompt_tokens, images)
            rows.append(row)
            num_tokens += len(row) * text.num_samples  # Each sample keeps a copy.
            check_request_tokens(num_tokens, text.prompt_field)
        start = self._runner.capabilities.decoder_prompt
        return (tuple(rows), (start,) * len(rows), syntax) if start else ((), tuple(rows), syntax)


def _max_tokens(num_prompt_tokens: int, text: TextRequest, limit: int) -> int:
    room = limit - num_prompt_tokens
    # Gateways recognise an overlong request by the words "exceed context limit".
    prompt = f"The {num_prompt_tokens} tokens in `{text.prompt_field}`"
    if room < (0 if text.max_tokens == 0 else 1):
        raise ContextLengthError(f"{prompt} and an answer exceed context limit {limit}.", text.prompt_field)
    if text.max_tokens is not None and min(text.max_tokens, text.enough_tokens or text.max_tokens) > room:
        message = f"{prompt} and the {text.max_tokens} of `{text.max_tokens_field}` exceed context limit {limit}."
        raise ContextLengthError(message, text.max_tokens_field)
    default = min(room, max(text.default_max_tokens or room, text.min_tokens, text.min_length - num_prompt_tokens))
    if text.max_tokens is None and text.max_length is not None:
        default = min(room, text.max_length - num_prompt_tokens)
        if default < 1:
            raise InvalidRequestError(f"{prompt} leave no room within `max_length` {text.max_length}.", "max_length")
    max_tokens = default if text.max_tokens is None else min(room, text.max_tokens)
    if text.min_tokens > max_tokens:
        raise InvalidRequestError(f"`min_tokens` is {text.min_tokens}, but at most {max_tokens} fit.", "min_tokens")
    return max_tokens
