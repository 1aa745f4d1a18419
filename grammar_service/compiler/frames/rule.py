"""The interface of a grammar rule, and the combinators: concatenation, alternation, repetition."""

import sys
from collections.abc import Iterable, Sequence
from itertools import count
from typing import Any, NamedTuple

from replique.grammar_service.compiler.cache import Memo
from replique.grammar_service.compiler.digests import HasDigest
from replique.grammar_service.compiler.limits import Limits
from replique.grammar_service.compiler.tokens.sets import TokenSet
from replique.grammar_service.compiler.tokens.trie import Nodes, Trie

Frame = tuple["Rule", Any]
"""A rule and a position in it. No frame is a dead end: its rule can always be finished."""

Frames = tuple[Frame, ...]
"""Frames to be matched in order."""

Continuations = Sequence[tuple[Frames, bytes]]
"""Each way to continue: the frames that come next, and the text or frontier left for them."""

INFINITE = sys.maxsize
"""The minimum length of a symbol that matches nothing."""

FRAME_BYTES = 130

_serials = count()


class Scope(NamedTuple):
    trie: Trie
    limits: Limits
    memo: Memo


class Symbol:
    """A grammar symbol: a start frame, and the `distance` from there, which may be INFINITE."""

    start: Frame
    min_length: int = INFINITE
    work = 0
    """The steps that one `update_min_length` takes, beyond one for each of `symbols`."""

    def symbols(self) -> Iterable["Symbol"]:
        """The symbols that this one's minimum length depends on."""
        return ()

    def update_min_length(self) -> int:
        """Recompute the minimum length from those of `symbols`. The last call sees final ones."""
        return self.min_length


class Terminal(Symbol):
    def __init__(self, start: Frame) -> None:
        self.start = start
        self.min_length = start[0].distance(start[1])


class Rule(HasDigest):
    """A terminal rule overrides `feed` and `scan`. A nonterminal only gives its `expansions`."""

    caches_feeds = True

    def __init__(self, scope: Scope, name: object) -> None:
        """`name` must be the same in every process, and unique within a grammar."""
        self.scope = scope
        self.memo = scope.memo
        self.name = name
        self.serial = next(_serials)
        """Stands for the rule in cache keys, so that the garbage collector need not track them."""

    def digest_key(self) -> object:
        return self.name

    def expansions(self, position: Any) -> Sequence[Frames]:
        raise NotImplementedError

    def feed(self, position: Any, text: bytes) -> Continuations:
        return [(frames, text) for frames in self.expansions(position)]

    def loops_on(self, position: Any, text: bytes) -> bool:
        """A fast check that `text` leads back to `position`. False may mean "unknown"."""
        return False

    def scan(self, position: Any, frontier: Nodes) -> tuple[Sequence[TokenSet], Continuations]:
        """The tokens that end within this rule's own bytes, and where longer tokens continue."""
        return (), [(frames, frontier) for frames in self.expansions(position)]

    def simplify(self, position: Any) -> Any:
        """A canonical position with the same mask, for cache keys. It clamps large counts."""
        return position

    def distance(self, position: Any) -> int:
        """An upper bound on the bytes needed to finish. Unless it is 0, some byte lowers it."""
        return min(map(distance_of, self.expansions(position)))

    def walk_at(self, position: Any, frontier: Nodes, is_steered: bool) -> dict[object, int]:
        """Its own trie walks for a mask here, each with its steps when nothing is cached."""
        return {}

    def continuations(self, position: Any, frontier: Nodes) -> Continuations:
        """The continuations of `scan`, without the shortcuts that would change distances."""
        return self.scan(position, frontier)[1]

    def max_distance(self, position: Any, frontier: Nodes) -> int:
        """An upper bound on the distance after any token of `scan`."""
        return 0

    def tokens_within(self, position: Any, frontier: Nodes, budget: int) -> Sequence[TokenSet]:
        """The tokens of `scan` after which the distance is at most `budget`."""
        return ()

    def forced_prefixes(self, position: Any) -> Continuations:
        """Each continuation, with the bytes that it must begin with. Empty if nothing is forced."""
        return [(frames, b"") for frames in self.expansions(position)]


def distance_of(frames: Frames) -> int:
    return sum([rule.distance(position) for rule, position in frames])


class Concatenation(Rule, Symbol):
    """Each symbol in order."""

    def __init__(self, scope: Scope, name: object, symbols: Sequence[Symbol]) -> None:
        super().__init__(scope, name)
        self.start = self, None
        self._symbols = symbols

    def symbols(self) -> Iterable[Symbol]:
        return self._symbols

    def update_min_length(self) -> int:
        return min(sum(symbol.min_length for symbol in self._symbols), INFINITE)

    def expansions(self, position: None) -> Sequence[Frames]:
        return [tuple([symbol.start for symbol in self._symbols])]

    def distance(self, position: None) -> int:
        return self.min_length


class Alternation(Rule, Symbol):
    """Any one of the symbols. `choices` may be set later, since they can refer back to it."""

    def __init__(self, scope: Scope, name: object, symbols: Sequence[Symbol] = ()) -> None:
        super().__init__(scope, name)
        self.start = self, None
        self.choices = symbols

    def symbols(self) -> Iterable[Symbol]:
        return self.choices

    def update_min_length(self) -> int:
        if len(self.choices) == 1 and self.choices[0].min_length < INFINITE:
            self.start = self.choices[0].start
        return min((symbol.min_length for symbol in self.choices), default=INFINITE)

    def expansions(self, position: None) -> Sequence[Frames]:
        return [(symbol.start,) for symbol in self.choices if symbol.min_length < INFINITE]

    def distance(self, position: None) -> int:
        return self.min_length


class Repetition(Rule, Symbol):
    """The Kleene star of a symbol that is never empty."""

    def __init__(self, scope: Scope, name: object, symbol: Symbol) -> None:
        super().__init__(scope, name)
        self.start, self.min_length = (self, None), 0
        self._symbol = symbol

    def expansions(self, position: None) -> Sequence[Frames]:
        return [(), (self._symbol.start, self.start)]

    def distance(self, position: None) -> int:
        return 0
