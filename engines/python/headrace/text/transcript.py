"""Builds the text of a request's answers from the engine's events."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from headrace.contracts.events import Finish, PrefillDone, ScoredToken, TokenSampled
from headrace.contracts.request import Request
from headrace.contracts.tokenizer import Tokenizer
from headrace.text.detokenizer import Detokenizer, Token
from headrace.text.request import Prompt, TextRequest
from headrace.text.stops import StopFinder
from headrace.text.tool_calls.markup import Markup
from headrace.text.tool_calls.parser import Delta, Kind, Part, Splitter


@dataclass(frozen=True, slots=True)
class Piece:
    """One token of a text."""

    token: Token
    text: str  # What it lets out: nothing while a character or a possible stop string is incomplete.
    offset: int  # Characters before the token's own.
    deltas: tuple[Delta, ...] = ()  # In a chat: what that does to the answer's parts.


class PromptText:
    """A prompt as an answer shows it. Its samples share one, because decoding a long prompt is slow."""

    def __init__(self, given: Prompt, token_ids: Sequence[int], tokenizer: Tokenizer, skips_special: bool) -> None:
        self.token_ids = token_ids
        self._given = given
        self._tokenizer = tokenizer
        self._skips_special = skips_special
        self._pieces: list[Piece] = []
        self.scores: Sequence[ScoredToken] = ()  # If the request asks for them, they are set before `pieces` is read.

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
        markup: Markup | None,
    ) -> None:
        self.index = index
        self.prompt = prompt
        self.continues_prompt = continues  # An encoder-decoder's answer is a text of its own.
        self.pieces: list[Piece] = []
        self.is_prefilled = False
        self.finish: Finish | None = None
        self.stop_reason: str | int | None = None  # The stop string or stop token of the request that ended it.
        self.num_cached_tokens = self.num_reasoning_tokens = 0
        self._request = text
        self._decoder = Detokenizer(tokenizer, prompt.token_ids[-1] if continues else None)
        self._stops = StopFinder(text.stop_strings, text.keeps_stop)
        self._num_characters = 0
        self._splitter = Splitter(markup) if markup else None
        self._marks = {each.encode() for each in markup.marks} if markup else set()

    @property
    def parts(self) -> list[Part]:
        """Of the answer to a chat."""
        return self._splitter.parts if self._splitter else []

    @property
    def calls(self) -> list[Part]:
        return [each for each in self.parts if each.kind is Kind.CALL]

    def text_of(self, kind: Kind) -> str:
        return "".join(each.text for each in self.parts if each.kind is kind)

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
        is_hidden = token.is_special and self._request.skips_special_tokens and token.raw.strip() not in self._marks
        is_hidden |= event.finish is Finish.END_TOKEN and not self._request.keeps_stop
        text = self._decoder.text(b"" if is_hidden else token.raw, is_last=is_last)
        released = self._stops.push(text, may_stop=len(self.pieces) + 1 >= self._request.min_tokens, is_last=is_last)
        if self._stops.found:
            self.finish, self.stop_reason = Finish.STOP_STRING, self._stops.found
        elif self.finish is Finish.END_TOKEN and token.id in self._request.stop_token_ids:
            self.stop_reason = token.id
        self.pieces.append(Piece(token, released, self._num_characters, self._split(released)))
        self._num_characters += len(text)

    def _split(self, text: str) -> tuple[Delta, ...]:
        if not (splitter := self._splitter):
            return ()
        deltas = splitter.push(text, is_last=self.finish is not None)
        self.num_reasoning_tokens += splitter.is_thinking or any(e.part.kind is Kind.REASONING for e in deltas)
        if splitter.is_done:
            self.finish = Finish.END_TOKEN
        return deltas


class Transcript:
    """Every choice of one request."""

    def __init__(self, text: TextRequest, request: Request, tokenizer: Tokenizer, markup: Markup | None = None) -> None:
        self.request = request
        pairs = zip(text.prompts, request.sources or request.prompts, strict=True)
        prompts = [PromptText(given, token_ids, tokenizer, text.skips_special_tokens) for given, token_ids in pairs]
        self.choices = [
            Choice(n, prompts[n // request.num_samples], text, tokenizer, not request.sources, markup)
            for n in range(request.num_choices)
        ]

    def record(self, event: PrefillDone | TokenSampled) -> Choice | None:
        """None if its choice has ended at a stop string or a last call, which the engine does not see."""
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
        """The most that a whole answer may have to describe, with the prompts and the top logprobs."""
        request = self.request
        num_tokens = self.num_prompt_tokens * request.num_samples + self.num_generated_tokens
        return num_tokens * (1 + (request.num_top_logprobs or 0))

    def completed_steps(self, changed: Choice) -> Iterator[list[str]]:
        """The texts, one for each choice, of the positions that every choice has passed since `changed` grew."""
        others = [len(each.pieces) for each in self.choices if not each.finish and each is not changed]
        longest, length = max(len(each.pieces) for each in self.choices), len(changed.pieces)
        for step in range(min([*others, max(0, length - 1)]), min([*others, longest if changed.finish else length])):
            yield [each.pieces[step].text if step < len(each.pieces) else "" for each in self.choices]

    def by_prompt(self) -> list[list[Choice]]:
        size = self.request.num_samples
        return [self.choices[first : first + size] for first in range(0, len(self.choices), size)]
