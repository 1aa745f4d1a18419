"""The base of arrays and objects: brackets, commas and the entries between them."""

from collections.abc import Sequence
from typing import Any

from replique.grammar_service.compiler.frames.lexicon import Brackets
from replique.grammar_service.compiler.frames.rule import (
    FRAME_BYTES,
    INFINITE,
    Frame,
    Frames,
    Rule,
    Scope,
    Symbol,
    distance_of,
)

_OUTSIDE, _OPENED, _AFTER_ENTRY = range(3)


class Container(Rule, Symbol):
    """A position is a phase and a `progress`, which each subclass defines."""

    caches_feeds = False  # Few tokens recur at one position, so `expansions` is cached instead.

    def __init__(
        self, scope: Scope, name: object, brackets: Brackets, comma: Frame, progress: Any
    ) -> None:
        super().__init__(scope, name)
        self.start = self, (_OUTSIDE, progress)
        self._brackets = brackets
        self._comma = comma
        self._opening_length = distance_of((brackets.opening,))
        self._closing_length = distance_of((brackets.closing,))

    def entries(self, progress: Any) -> Sequence[Frames]:
        """The ways to write one more entry. Each ends with an `after_entry` frame."""
        raise NotImplementedError

    def may_close(self, progress: Any) -> bool:
        raise NotImplementedError

    def min_remaining(self, progress: Any) -> int:
        """Bytes for the entries still required, with a comma each. INFINITE or more if none fit."""
        raise NotImplementedError

    def after_entry(self, progress: Any) -> Frame:
        return self, (_AFTER_ENTRY, progress)

    def min_total_length(self) -> int:
        """Two brackets, and one comma fewer than there are entries."""
        entries = max(self.min_remaining(self.start[1][1]) - distance_of((self._comma,)), 0)
        return min(self._opening_length + entries + self._closing_length, INFINITE)

    def expansions(self, position: tuple[int, Any]) -> Sequence[Frames]:
        if (expansions := self.memo.get(key := (self.serial, position, "options"))) is None:
            expansions = self._expansions(position)
            if self.simplify(position) is position:
                self.memo.put(key, expansions, FRAME_BYTES * sum(map(len, expansions)))
        return expansions

    def _expansions(self, position: tuple[int, Any]) -> Sequence[Frames]:
        phase, progress = position
        if phase == _OUTSIDE:
            return [(self._brackets.opening, (self, (_OPENED, progress)))]
        if phase == _OPENED:
            expansions, closing = list(self.entries(progress)), self._brackets.closing
        else:
            expansions = [(self._comma, *entry) for entry in self.entries(progress)]
            closing = self._brackets.spaced_closing
        if self.may_close(progress):
            expansions.append((closing,))
        return expansions

    def distance(self, position: tuple[int, Any]) -> int:
        phase, progress = position
        if phase == _AFTER_ENTRY:
            return self.min_remaining(progress) + self._closing_length
        return self.min_length - self._opening_length * (phase == _OPENED)
