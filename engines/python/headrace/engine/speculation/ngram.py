"""N-gram speculation (prompt lookup): drafts the tokens that followed an earlier match of a sequence's suffix."""

from collections import defaultdict
from collections.abc import Mapping

from headrace.engine.sequence import Sequence

_MIN_MATCH, _MAX_MATCH = 3, 24


class NgramProposer:
    def __init__(self) -> None:
        self._matchers: dict[Sequence, NgramMatcher] = defaultdict(NgramMatcher)

    def propose(self, limits: Mapping[Sequence, int]) -> dict[Sequence, list[int]]:
        return {own: self._matchers[own].propose(own.token_ids, limit) for own, limit in limits.items()}

    def learn(self, sequence: Sequence, num_drafted: int, num_accepted: int) -> None:
        self._matchers[sequence].learn(is_hit=num_accepted > 0)

    def forget(self, sequence: Sequence) -> None:
        self._matchers.pop(sequence, None)


class NgramMatcher:
    """For one sequence. The longer the match, the longer the draft. Rejected drafts raise the minimum match length."""

    def __init__(self) -> None:
        self._text = ""  # A character for each token, so that `str.rfind` does the search.
        self._min_match = _MIN_MATCH

    def propose(self, token_ids: list[int], limit: int) -> list[int]:
        """Up to `limit` draft tokens. Between calls `token_ids` may only grow."""
        self._text += "".join(map(chr, token_ids[len(self._text) :]))
        length, end = self._longest_match()
        if not length:
            return []
        seen = token_ids[end : end + limit]  # If this reaches the sequence's end, the text is looping, so repeat it.
        return [seen[i % len(seen)] for i in range(min(limit, 2 * (length - self._min_match + 1)))]

    def learn(self, is_hit: bool) -> None:
        """`is_hit` says whether the last draft's first token was accepted."""
        self._min_match = min(_MAX_MATCH, max(_MIN_MATCH, self._min_match + (-1 if is_hit else 1)))

    def _longest_match(self) -> tuple[int, int]:
        """The length and end position of the suffix's longest earlier match. The latest match wins a tie."""
        text, found, length = self._text, (0, 0), self._min_match
        end = len(text) - 1
        while length <= _MAX_MATCH and (start := text.rfind(text[-length:], 0, end)) >= 0:
            found = length, (end := start + length)
            length += 1
        return found
