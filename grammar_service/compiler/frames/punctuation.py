"""JSON's punctuation, and the whitespace around it."""

from collections.abc import Sequence

from replique.grammar_service.compiler.automata.automaton import Automaton
from replique.grammar_service.compiler.frames.lexeme import Lexeme, Position
from replique.grammar_service.compiler.frames.literals import Literals
from replique.grammar_service.compiler.frames.rule import Continuations, Frame, Frames, Rule, Scope
from replique.grammar_service.compiler.tokens.sets import TokenSet
from replique.grammar_service.compiler.tokens.trie import Nodes

WHITESPACE = b" \t\n\r"


class Whitespace(Lexeme):
    """A bounded run of whitespace. It is greedy, since what follows never begins with more."""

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

    def simplify(self, position: Position) -> Position:
        return position

    def scan(self, position: Position, frontier: Nodes) -> tuple[Sequence[TokenSet], Continuations]:
        body, ends = self.split(super().simplify(position), frontier)
        # Few tokens continue after long whitespace, so runs of most lengths share one frontier.
        if (continuations := self.memo.get(key := (ends, "onward"))) is None:
            continuations = self.scope.trie.leading_beyond(ends, WHITESPACE)
            self.memo.put(key, continuations, 0, (ends, continuations))
        return (body,), [((), continuations)] if continuations else []

    def forced_prefixes(self, position: Position) -> Continuations:
        """Nothing is forced here, but a draft guesses the usual spacing."""
        return [((), self._usual if position[0] is self.automaton.start else b"")]


class Punctuator(Rule):
    """One byte with optional whitespace around it, fused so that a mask needs one look-up.

    The position counts the whitespace before the byte, and then the whitespace after it.
    """

    caches_feeds = False

    def __init__(
        self, scope: Scope, before: Whitespace | None, byte: bytes, after: Whitespace | None
    ) -> None:
        super().__init__(scope, (before, byte, after))
        self.start = self, 0
        self._byte = byte[0]
        rest = Literals(scope, byte, [byte]).start, *(after.frames[:1] if after else ())
        self._parts = [(frame, *rest) for frame in before.frames] if before else [rest]
        self._past = len(self._parts)
        """The position just after the byte."""
        self._parts += [(frame,) for frame in after.frames] if after else []
        self._successors = [((((self, position),), b""),) for position in range(len(self._parts))]

    def expansions(self, position: int) -> Sequence[Frames]:
        return [self._parts[position]]

    def feed(self, position: int, text: bytes) -> Continuations:
        rest = text.lstrip(WHITESPACE)
        reached = position + len(text) - len(rest)
        if position < self._past:
            if reached >= self._past or (rest and rest[0] != self._byte):
                return ()
            if rest and self._past == len(self._successors):
                return (((), rest[1:]),)
            if rest:
                return self.feed(self._past, rest[1:])
        if reached >= len(self._successors):
            return ()
        return (((), rest),) if rest else self._successors[reached]

    def distance(self, position: int) -> int:
        return int(position < self._past)
