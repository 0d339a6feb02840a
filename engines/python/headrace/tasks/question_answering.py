"""Finds the span of a context that answers a question. `transformers` 5 has no pipeline for it."""

from collections.abc import Iterator
from typing import Annotated, Any

import torch
from msgspec import Meta, Struct
from transformers import AutoModelForQuestionAnswering, AutoTokenizer

from headrace.backends.transformers.pretrained import load_pretrained
from headrace.contracts.errors import InvalidRequestError
from headrace.contracts.plan import Share
from headrace.contracts.settings import Settings
from headrace.contracts.tasks import QUESTIONS
from headrace.contracts.turns import checkpoint
from headrace.dialects.call import HttpCall
from headrace.dialects.parsing import read_fields
from headrace.tasks.batching import Work, check_count, limit_text, read_inputs, rows_in_a_pass

_CHARACTERS_AT_ONCE = 50_000
_Text = Annotated[str, Meta(pattern=r"\S")]


class _Question(Struct):
    question: _Text
    context: _Text


class _Parameters(Struct):
    top_k: Annotated[int, Meta(ge=1, le=100)] = 1
    max_answer_len: Annotated[int, Meta(ge=1)] = 15
    max_seq_len: Annotated[int, Meta(ge=16)] = 384
    doc_stride: Annotated[int, Meta(ge=0)] = 128  # Tokens that two windows of a long context share.
    handle_impossible_answer: bool = False


class QuestionAnswering:
    uses_own_threads = True

    def __init__(self, weights_dir: str, settings: Settings, share: Share) -> None:
        self._device = share.device
        trusted = settings["option.trust_remote_code"]
        self.tokenizer = AutoTokenizer.from_pretrained(weights_dir, trust_remote_code=trusted)
        self.model = load_pretrained(AutoModelForQuestionAnswering, weights_dir, settings, share)

    def read(self, call: HttpCall) -> Work:
        inputs, parameters = read_inputs(call, QUESTIONS)
        objects = inputs if isinstance(inputs, list) else [inputs]
        if not all(isinstance(item, dict) for item in objects):
            raise InvalidRequestError('`inputs` must be {"question", "context"}, or a list of those.', "inputs")
        check_count(len(objects))
        items = [read_fields(item, _Question) for item in objects]
        limit_text(text for item in items for text in (item.question, item.context))
        return Work(items, lambda results: results if isinstance(inputs, list) else results[0], parameters)

    @torch.inference_mode()
    def run(self, items: list[Any], parameters: dict[str, Any]) -> list[Any]:
        """Long contexts are tokenised one at a time."""
        options = read_fields(parameters, _Parameters)
        size = max(1, _CHARACTERS_AT_ONCE // max(len(item.question) + len(item.context) for item in items))
        groups = (items[first : first + size] for first in range(0, len(items), size))
        return [answer for group in groups for answer in self._answer(group, options)]

    def _answer(self, items: list[_Question], options: _Parameters) -> list[Any]:
        checkpoint()
        length = min(options.max_seq_len, self.tokenizer.model_max_length)
        questions = [item.question for item in items]
        room = length - max(map(len, self.tokenizer(questions, [""] * len(items), verbose=False).input_ids)) - 1
        if room < length // 4:
            raise InvalidRequestError("`question` leaves too little of `max_seq_len` for the context.", "question")
        windows = self.tokenizer(
            questions,
            [item.context for item in items],
            truncation="only_second",
            max_length=length,
            stride=min(options.doc_stride, room // 2),
            padding=True,
            return_overflowing_tokens=True,
            return_offsets_mapping=True,
            return_tensors="pt",
        )
        found: list[list[tuple[float, int, int]]] = [[] for _ in items]
        for number, logits in enumerate(self._logits(windows)):
            found[windows["overflow_to_sample_mapping"][number]] += _spans(logits, windows, number, options)
        return [_best(spans, item.context, options) for spans, item in zip(found, items, strict=True)]

    def _logits(self, windows: Any) -> Iterator[torch.Tensor]:
        """For each window, [start or end, token]."""
        names, size = self.tokenizer.model_input_names, rows_in_a_pass(windows.input_ids.shape[1], self._device)
        for first in range(0, len(windows.input_ids), size):
            checkpoint()
            output = self.model(**{name: windows[name][first : first + size].to(self.model.device) for name in names})
            yield from torch.stack([output.start_logits, output.end_logits], 1).float().cpu()


def _spans(logits: torch.Tensor, windows: Any, number: int, options: _Parameters) -> list[tuple[float, int, int]]:
    """A window's likeliest spans, as (score, start, end) in characters. The first token stands for "no answer"."""
    in_context = torch.tensor([part == 1 for part in windows.sequence_ids(number)])
    allowed = in_context | (torch.arange(len(in_context)) == 0)
    starts, ends = logits.masked_fill(~allowed, -torch.inf).softmax(-1)
    scores = torch.outer(starts * in_context, ends * in_context).triu().tril(options.max_answer_len - 1)
    best = scores.flatten().topk(min(options.top_k, scores.numel()))
    offsets = windows["offset_mapping"][number].tolist()
    places = (divmod(index, len(scores)) for index in best.indices.tolist())
    spans = [
        (score, offsets[a][0], offsets[b][1])
        for score, (a, b) in zip(best.values.tolist(), places, strict=True)
        if score
    ]
    return [*spans, (float(starts[0] * ends[0]), 0, 0)]


def _best(spans: list[tuple[float, int, int]], context: str, options: _Parameters) -> Any:
    scores = {(start, end): score for score, start, end in sorted(spans) if end}
    if options.handle_impossible_answer or not scores:  # There is no answer only if no window has one.
        scores[0, 0] = min(score for score, _, end in spans if not end)
    ranked = sorted(scores, key=lambda span: -scores[span])[: options.top_k]
    answers = [{"score": scores[a, b], "start": a, "end": b, "answer": context[a:b]} for a, b in ranked]
    return answers if options.top_k > 1 else answers[0]
