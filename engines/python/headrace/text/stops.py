"""Finds stop strings in text that arrives in pieces."""

from collections.abc import Sequence


class StopFinder:
    """Holds back text that may become a stop string, unless stop strings are kept in the output anyway."""

    def __init__(self, stops: Sequence[str], keeps_stop: bool = False) -> None:
        self._stops = [stop for stop in stops if stop]
        self._keeps_stop = keeps_stop
        self._held = ""
        self.found: str | None = None

    def push(self, text: str, *, may_stop: bool = True, is_last: bool = False) -> str:
        """Returns the text that is now certain to be part of the answer."""
        text = self._held + text
        # A match must end in the new text. Any earlier match came while stopping was not yet allowed.
        starts = ((text.find(stop, max(0, len(self._held) - len(stop) + 1)), stop) for stop in self._stops)
        old = len(self._held)
        if may_stop and (matches := [(start, stop) for start, stop in starts if start >= 0]):
            start, self.found = min(matches)
            return text[old : start + len(self.found)] if self._keeps_stop else text[:start]
        unsure = (start for start in range(len(text)) if any(stop.startswith(text[start:]) for stop in self._stops))
        cut = len(text) if is_last else next(unsure, len(text))
        self._held = text[cut:]
        return text[old:] if self._keeps_stop else text[:cut]
