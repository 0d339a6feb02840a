"""Guesses how a sequence goes on, from where its last tokens have been seen before."""

_MIN_MATCH, _MAX_MATCH = 3, 24


class NgramProposer:
    """The longer the match, the longer the draft. After drafts that missed it wants longer matches."""

    def __init__(self) -> None:
        self._text = ""  # A character for each token, so that searching is one call.
        self._least_match = _MIN_MATCH

    def propose(self, token_ids: list[int], limit: int) -> list[int]:
        """`token_ids` only ever grows."""
        self._text += "".join(map(chr, token_ids[len(self._text) :]))
        length, end = self._longest_match()
        if not length:
            return []
        seen = token_ids[end : end + limit]  # If that reaches the present, the text is going round in a circle.
        return [seen[i % len(seen)] for i in range(min(limit, 2 * (length - self._least_match + 1)))]

    def learn(self, is_hit: bool) -> None:
        """With whether a draft's first token was right."""
        self._least_match = min(_MAX_MATCH, max(_MIN_MATCH, self._least_match + (-1 if is_hit else 1)))

    def _longest_match(self) -> tuple[int, int]:
        """Its length and its end. Of equal ones, the latest."""
        text, found, length = self._text, (0, 0), self._least_match
        end = len(text) - 1
        while length <= _MAX_MATCH and (start := text.rfind(text[-length:], 0, end)) >= 0:
            found = length, (end := start + length)
            length += 1
        return found
