"""JSON's punctuation, and the whitespace around it."""

from collections.abc import Sequence

from replique.grammar_service.compiler.automata.automaton import Automaton
from replique.grammar_service.compiler.frames.rule import Frame, Frames, Onward, Rule, Scope
from replique.grammar_service.compiler.frames.text import Place, Text
from replique.grammar_service.compiler.frames.words import Literals
from replique.grammar_service.compiler.tokens.sets import Piece
from replique.grammar_service.compiler.tokens.trie import Nodes

WHITESPACE = b" \t\n\r"


class Gap(Text):
    """A bounded run of whitespace. What follows never begins with more, so it takes it all."""

    def __init__(self, scope: Scope, automaton: Automaton, usual: bytes) -> None:
        super().__init__(scope, automaton)
        self.name = "gap", usual
        self._usual = usual
        self.frames: list[Frame] = []
        """By the number of characters so far."""
        state = automaton.start
        while state is not None:
            self.frames.append((self, (state, 0, None)))
            state = automaton.step(state, WHITESPACE[0])

    def simplify(self, place: Place) -> Place:
        return place

    def scan(self, place: Place, frontier: Nodes) -> tuple[Sequence[Piece], Onward]:
        body, ends = self.split(super().simplify(place), frontier)
        # Few tokens go on after much whitespace, so gaps of most lengths share one frontier.
        if (onward := self.memo.get(key := (ends, "onward"))) is None:
            onward = self.scope.trie.leading_beyond(ends, WHITESPACE)
            self.memo.put(key, onward, 0, (ends, onward))
        return (body,), [((), onward)] if onward else []

    def lead(self, place: Place) -> Onward:
        """Nothing is forced here, but a draft may as well guess the usual layout."""
        return [((), self._usual if place[0] is self.automaton.start else b"")]


class Mark(Rule):
    """One byte, with or without a gap on each side. As one frame, they cost a mask one look-up.

    Places count the whitespace before the byte, and then go on to count that after it.
    """

    remembers_feeds = False

    def __init__(self, scope: Scope, before: Gap | None, byte: bytes, after: Gap | None) -> None:
        super().__init__(scope, (before, byte, after))
        self.start = self, 0
        self._byte = byte[0]
        rest = Literals(scope, byte, [byte]).start, *(after.frames[:1] if after else ())
        self._parts = [(frame, *rest) for frame in before.frames] if before else [rest]
        self._past = len(self._parts)
        """The place just after the byte."""
        self._parts += [(frame,) for frame in after.frames] if after else []
        self._stays = [((((self, place),), b""),) for place in range(len(self._parts))]

    def options(self, place: int) -> Sequence[Frames]:
        return [self._parts[place]]

    def feed(self, place: int, text: bytes) -> Onward:
        rest = text.lstrip(WHITESPACE)
        reached = place + len(text) - len(rest)
        if place < self._past:
            if reached >= self._past or (rest and rest[0] != self._byte):
                return ()
            if rest and self._past == len(self._stays):
                return (((), rest[1:]),)
            if rest:
                return self.feed(self._past, rest[1:])
        if reached >= len(self._stays):
            return ()
        return (((), rest),) if rest else self._stays[reached]

    def distance(self, place: int) -> int:
        return int(place < self._past)
