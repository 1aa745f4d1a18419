"""What arrays and objects have in common."""

from collections.abc import Sequence
from typing import Any

from replique.grammar_service.compiler.frames.lexicon import Brackets
from replique.grammar_service.compiler.frames.rule import (
    FRAME_BYTES,
    NEVER,
    Frame,
    Frames,
    Part,
    Rule,
    Scope,
)

_OUTSIDE, _OPENED, _AFTER_ENTRY = range(3)


class Container(Rule, Part):
    """Entries between brackets. A place is a phase and a *progress*, which subclasses define."""

    remembers_feeds = False  # Few tokens come twice at one place. Its options are kept instead.

    def __init__(
        self, scope: Scope, name: object, brackets: Brackets, comma: Frame, progress: Any
    ) -> None:
        super().__init__(scope, name)
        self.start = self, (_OUTSIDE, progress)
        self._brackets = brackets
        self._comma = comma

    def entries(self, progress: Any) -> Sequence[Frames]:
        """The ways to go on with an entry. Each leads to `after_entry`."""
        raise NotImplementedError

    def may_close(self, progress: Any) -> bool:
        raise NotImplementedError

    def owed(self, progress: Any) -> int:
        """Bytes enough for the entries still due, with a comma each; NEVER or more if none are."""
        raise NotImplementedError

    def after_entry(self, progress: Any) -> Frame:
        return self, (_AFTER_ENTRY, progress)

    def empty_weight(self) -> int:
        """Two brackets, and one comma fewer than there are entries."""
        return min(max(self.owed(self.start[1][1]), 1) + 1, NEVER)

    def options(self, place: tuple[int, Any]) -> Sequence[Frames]:
        if (options := self.memo.get(key := (self.serial, place, "options"))) is None:
            options = self._options(place)
            if self.simplify(place) is place:
                self.memo.put(key, options, FRAME_BYTES * sum(map(len, options)))
        return options

    def _options(self, place: tuple[int, Any]) -> Sequence[Frames]:
        phase, progress = place
        if phase == _OUTSIDE:
            return [(self._brackets.opening, (self, (_OPENED, progress)))]
        if phase == _OPENED:
            options, closing = list(self.entries(progress)), self._brackets.closing
        else:
            options = [(self._comma, *entry) for entry in self.entries(progress)]
            closing = self._brackets.gap_and_closing
        if self.may_close(progress):
            options.append((closing,))
        return options

    def distance(self, place: tuple[int, Any]) -> int:
        phase, progress = place
        if phase == _AFTER_ENTRY:
            return self.owed(progress) + 1
        return self.weight - (phase == _OPENED)
