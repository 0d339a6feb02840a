"""Builds the text of a request's answers from the engine's events."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from headrace.contracts.events import Finish, PrefillDone, ScoredToken, TokenSampled
from headrace.contracts.request import Request
from headrace.contracts.tokenizer import Tokenizer
from headrace.text.detokenizer import Detokenizer, Token
from headrace.text.request import Prompt, TextRequest
from headrace.text.stops import StopFinder
from headrace.text.tool_calls.parser import AnswerParser
from headrace.text.tool_calls.reasoning import ReasoningParser
from headrace.text.tool_calls.segments import Delta, Kind, Segment, Segments
from headrace.text.tool_calls.shipped_parser import ShippedParser
from headrace.text.tool_calls.syntax import OutputSyntax


@dataclass(frozen=True, slots=True)
class Piece:
    """One token of a text."""

    token: Token
    text: str  # The text that this token releases: empty while a character or a possible stop string is incomplete.
    offset: int  # The token's position in the text, in characters.
    deltas: tuple[Delta, ...] = ()  # In a chat: what the released text adds to the reasoning, content and tool calls.


class PromptText:
    """A prompt's text and tokens, for echoing. Its samples share this object, because detokenising is slow."""

    def __init__(self, given: Prompt, token_ids: Sequence[int], tokenizer: Tokenizer, skips_special: bool) -> None:
        self.token_ids = token_ids
        self._given = given
        self._tokenizer = tokenizer
        self._skips_special = skips_special
        self._pieces: list[Piece] = []
        self.scores: Sequence[ScoredToken] = ()  # Prompt logprobs, if requested. Set before `pieces` is first read.

    # Not `cached_property`, whose lock, in Python 3.11, would make every request wait for the longest prompt.
    @property
    def text(self) -> str:
        if not isinstance(self._given, str):
            self._given = "".join(piece.text for piece in self.pieces)
        return self._given

    @property
    def pieces(self) -> list[Piece]:
        self._pieces = self._pieces or self._spell()
        return self._pieces

    def _spell(self) -> list[Piece]:
        first, *rest = (ScoredToken(token_id) for token_id in self.token_ids)
        decoder, offset, pieces = Detokenizer(self._tokenizer), 0, []
        for number, scored in enumerate((first, *(self.scores or rest)), start=1):
            token = decoder.spell(scored)
            raw = b"" if token.is_special and self._skips_special else token.raw
            pieces.append(Piece(token, decoder.text(raw, is_last=number == len(self.token_ids)), offset))
            offset += len(pieces[-1].text)
        return pieces


class Choice:
    """One answer so far."""

    last_event: PrefillDone | TokenSampled

    def __init__(
        self,
        index: int,
        prompt: PromptText,
        text: TextRequest,
        tokenizer: Tokenizer,
        continues: bool,
        syntax: OutputSyntax | None,
    ) -> None:
        self.index = index
        self.prompt = prompt
        self.continues_prompt = continues  # An encoder-decoder's answer is a text of its own.
        self.pieces: list[Piece] = []
        self.is_prefilled = False
        self.finish: Finish | None = None
        self.stop_reason: str | int | None = None  # The request's stop string or stop token that ended this choice.
        self.num_cached_tokens = self.num_reasoning_tokens = 0
        self._request = text
        self._decoder = Detokenizer(tokenizer, prompt.token_ids[-1] if continues else None)
        self._stops = StopFinder(text.stop_strings, text.keeps_stop)
        self._num_characters = 0
        self._syntax, self._segments = syntax, Segments()
        self._reasoning = syntax and ReasoningParser(syntax, partial(self._segments.add, Kind.REASONING))
        self._parser = syntax and (ShippedParser if syntax.response_template else AnswerParser)(syntax, self._segments)

    @property
    def segments(self) -> list[Segment]:
        """The reasoning, content and tool calls, in order. Empty unless the prompt is a chat."""
        return self._segments.all

    @property
    def tool_calls(self) -> list[Segment]:
        return [segment for segment in self.segments if segment.kind is Kind.TOOL_CALL]

    def text_of(self, kind: Kind) -> str:
        return "".join(segment.text for segment in self.segments if segment.kind is kind)

    @property
    def text(self) -> str:
        return "".join(piece.text for piece in self.pieces)

    @property
    def mean_logprob(self) -> float:
        return sum(piece.token.logprob or 0.0 for piece in self.pieces) / max(1, len(self.pieces))

    def record(self, event: PrefillDone | TokenSampled) -> None:
        self.finish, self.last_event = event.finish, event
        if isinstance(event, PrefillDone):
            self.is_prefilled = True
            self.num_cached_tokens = event.num_cached_tokens
            self.prompt.scores = self.prompt.scores or event.scores
            return
        token, is_last = self._decoder.spell(event.token), event.finish is not None
        is_hidden = token.is_special and self._request.skips_special_tokens and not self._is_marker(token)
        is_hidden |= event.finish is Finish.END_TOKEN and not self._request.keeps_stop
        text = self._decoder.text(b"" if is_hidden else token.raw, is_last=is_last)
        thought, answer = self._reasoning.push(text, is_last=is_last) if self._reasoning else ("", text)
        may_stop = len(self.pieces) + 1 >= self._request.min_tokens and not self._is_reasoning
        may_stop &= not (self._parser and self._parser.is_calling)
        released = self._stops.push(answer, may_stop=may_stop, is_last=is_last)
        if self._stops.found:
            self.finish, self.stop_reason = Finish.STOP_STRING, self._stops.found
        elif self.finish is Finish.END_TOKEN and token.id in self._request.stop_token_ids:
            self.stop_reason = token.id
        self.pieces.append(Piece(token, thought + released, self._num_characters, self._parse(released)))
        self._num_characters += len(text)

    @property
    def _is_reasoning(self) -> bool:
        return any(parser and parser.is_reasoning for parser in (self._reasoning, self._parser))

    def _is_marker(self, token: Token) -> bool:
        syntax = self._syntax
        return bool(
            syntax and (syntax.response_template or token.raw.strip().decode(errors="replace") in syntax.markers)
        )

    def _parse(self, text: str) -> tuple[Delta, ...]:
        if not (parser := self._parser):
            return ()
        parser.push(text, is_last=self.finish is not None)
        deltas = self._segments.take_deltas()
        self.num_reasoning_tokens += self._is_reasoning or Kind.REASONING in (delta.segment.kind for delta in deltas)
        if parser.is_done and not self.finish:
            self.finish = Finish.END_TOKEN
        return deltas


class Transcript:
    """Every choice of one request."""

    def __init__(
        self, text: TextRequest, request: Request, tokenizer: Tokenizer, syntax: OutputSyntax | None = None
    ) -> None:
        self.request = request
        pairs = zip(text.prompts, request.sources or request.prompts, strict=True)
        prompts = [PromptText(given, token_ids, tokenizer, text.skips_special_tokens) for given, token_ids in pairs]
        self.choices = [
            Choice(n, prompts[n // request.num_samples], text, tokenizer, not request.sources, syntax)
            for n in range(request.num_choices)
        ]

    def record(self, event: PrefillDone | TokenSampled) -> Choice | None:
        """None if the choice already ended at a stop string or a final tool call, which the engine does not see."""
        if (choice := self.choices[event.choice]).finish:
            return None
        choice.record(event)
        return choice

    @property
    def is_finished(self) -> bool:
        return all(choice.finish for choice in self.choices)

    @property
    def num_prompt_tokens(self) -> int:
        return sum(map(len, self.request.sources or self.request.prompts))

    @property
    def num_cached_tokens(self) -> int:
        return sum(samples[0].num_cached_tokens for samples in self.by_prompt())

    @property
    def num_reasoning_tokens(self) -> int:
        return sum(choice.num_reasoning_tokens for choice in self.choices)

    @property
    def num_generated_tokens(self) -> int:
        return sum(len(choice.pieces) for choice in self.choices)

    @property
    def num_reported_tokens(self) -> int:
        """An upper bound on the tokens that a whole answer describes, counting prompts and top logprobs."""
        request = self.request
        num_tokens = self.num_prompt_tokens * request.num_samples + self.num_generated_tokens
        return num_tokens * (1 + (request.num_top_logprobs or 0))

    def completed_steps(self, changed: Choice) -> Iterator[list[str]]:
        """For each position that all choices have passed now that `changed` grew, yields every choice's text there."""
        others = [len(choice.pieces) for choice in self.choices if not choice.finish and choice is not changed]
        longest, length = max(len(choice.pieces) for choice in self.choices), len(changed.pieces)
        for step in range(min([*others, max(0, length - 1)]), min([*others, longest if changed.finish else length])):
            yield [choice.pieces[step].text if step < len(choice.pieces) else "" for choice in self.choices]

    def by_prompt(self) -> list[list[Choice]]:
        size = self.request.num_samples
        return [self.choices[first : first + size] for first in range(0, len(self.choices), size)]
