"""The left-corner transform, applied lazily. It has no left recursion, so a stack can parse it.

A frame is either the rest of a production, or a goal of which a left corner has been read: after
`1` in `sum: sum "+" INT | INT`, the goal is `sum` and the corner is `INT`. One such frame stands
for every level of precedence between the two.
"""

import heapq
from collections import defaultdict
from collections.abc import Collection, Mapping

from replique.grammar_service.compiler.digests import HasDigest
from replique.grammar_service.compiler.ebnf.bnf import Bnf, Production
from replique.grammar_service.compiler.work import Meter


class Frame(HasDigest):
    __slots__ = ("distance", "expected", "goal", "place")

    def __init__(self, goal: int | None, place: int, expected: int, distance: int) -> None:
        self.goal = goal
        self.place = place
        """With a goal, the corner. Without, a dot: the number of a place in a production."""
        self.expected = expected
        """The terminals that it can begin with. The terminal t is bit `~t`."""
        self.distance = distance
        """The length of a short text for it, which is 0 only if it can be empty."""

    def digest_key(self) -> object:
        return self.goal, self.place


Frames = tuple[Frame, ...]


class LeftCorners:
    def __init__(
        self, bnf: Bnf, lengths: Mapping[int, int], nullable: Collection[int], meter: Meter
    ) -> None:
        """`lengths` has each terminal that matches some text that is not empty."""
        self._lengths = _min_lengths(bnf, {**lengths, **dict.fromkeys(nullable, 0)}, meter)
        self._first = defaultdict(int, {terminal: 1 << ~terminal for terminal in lengths})
        self._symbols: list[int | None] = []
        """By dot: the symbol that comes next, if any."""
        self._rests: list[Frame] = []
        self._begun_by: dict[int, list[tuple[int, int]]] = {}
        """The productions that a symbol can begin, each as its head and the dot after that."""
        self._corners: dict[int, dict[int, int]] = {}
        """The nonterminals that can begin a goal, each with the length of what must follow."""
        self._climbs: dict[tuple[int, int], Frame] = {}

        whole: list[Production] = [(bnf.start,)]
        productions = [
            (head, production)
            for head, options in enumerate([*bnf.productions, whole])
            for production in options
            if all(symbol in self._lengths for symbol in production)
        ]
        children: dict[int, list[tuple[int, int]]] = defaultdict(list)
        for head, production in productions:
            meter.spend(1 + len(production))
            children[head] += self._add(head, production)
        # The symbol at the beginning of a production is always a corner, and never a goal.
        for goal in {bnf.start}.union(*(production[1:] for _, production in productions)):
            if goal >= 0:
                self._find_corners(goal, children, meter)
        for dot in reversed(range(len(self._symbols))):
            if (symbol := self._symbols[dot]) is not None:
                later = 0 if self._lengths[symbol] else self._rests[dot + 1].expected
                self._rests[dot].expected = self._first[symbol] | later
        self.start = self._rests[-2] if bnf.start in self._lengths else None
        """None if the grammar matches no text."""

    def shift(self, frame: Frame, terminal: int, meter: Meter) -> list[Frames]:
        """The frames that may replace this one when it begins with the terminal."""
        goal, bit = frame.goal, 1 << ~terminal
        items = [(0, frame.place)] if goal is None else self._items(goal, frame.place, meter)
        found = []
        for head, dot in items:
            while self._rests[dot].expected & bit:
                meter.spend()
                symbol, dot = self._symbols[dot], dot + 1
                assert symbol is not None
                if self._first[symbol] & bit:
                    inner = [self._climb(symbol, terminal, meter)] if symbol >= 0 else []
                    outer = [] if goal is None else [self._climb(goal, head, meter)]
                    frames = *inner, self._rests[dot], *outer
                    found.append(tuple([each for each in frames if each.expected]))
                if self._lengths[symbol]:
                    break
        return found

    def _climb(self, goal: int, corner: int, meter: Meter) -> Frame:
        corners = self._corners[goal]
        # Pass over productions of one symbol, so that equal frames are the same.
        while corner != goal and len(parents := self._parents(goal, corner, meter)) == 1:
            if self._symbols[parents[0][1]] is not None:
                break
            corner = parents[0][0]
        expected = 0
        for _, dot in self._items(goal, corner, meter):
            expected |= self._rests[dot].expected
        parents = [] if corner == goal else self._parents(goal, corner, meter)
        distance = min((self._rests[dot].distance + corners[up] for up, dot in parents), default=0)
        return self._climbs.setdefault((goal, corner), Frame(goal, corner, expected, distance))

    def _items(self, goal: int, corner: int, meter: Meter) -> list[tuple[int, int]]:
        """The productions that can go on after the corner, or after one that it completes."""
        items, completed, seen = [], [corner], {corner}
        for symbol in completed:
            for head, dot in self._parents(goal, symbol, meter):
                items.append((head, dot))
                if not self._rests[dot].distance and head not in seen:
                    seen.add(head)
                    completed.append(head)
        return items

    def _parents(self, goal: int, corner: int, meter: Meter) -> list[tuple[int, int]]:
        parents, corners = self._begun_by.get(corner, ()), self._corners[goal]
        meter.spend(1 + len(parents) // 8)
        return [parent for parent in parents if parent[0] in corners]

    def _add(self, head: int, production: Production) -> list[tuple[int, int]]:
        """Returns the symbols that can begin it, each with the length of the rest."""
        length, corners = sum(self._lengths[symbol] for symbol in production), []
        whole = length
        for symbol in (*production, None):
            self._rests.append(Frame(None, len(self._symbols), 0, length))
            self._symbols.append(symbol)
            if symbol is not None:
                if length == whole:
                    self._begun_by.setdefault(symbol, []).append((head, len(self._symbols)))
                    corners.append((symbol, length - self._lengths[symbol]))
                length -= self._lengths[symbol]
        return corners

    def _find_corners(
        self, goal: int, children: Mapping[int, list[tuple[int, int]]], meter: Meter
    ) -> None:
        """Dijkstra's search down the left edges of the productions."""
        corners = self._corners[goal] = {}
        first, pending = 0, [(0, goal)]
        while pending:
            length, symbol = heapq.heappop(pending)
            if symbol not in corners:
                meter.spend(1 + len(children[symbol]) // 4)
                corners[symbol] = length
                for child, rest in children[symbol]:
                    if child < 0:
                        first |= self._first[child]
                    else:
                        heapq.heappush(pending, (length + rest, child))
        self._first[goal] = first


def _min_lengths(bnf: Bnf, terminals: Mapping[int, int], meter: Meter) -> dict[int, int]:
    """Knuth's generalisation of Dijkstra's algorithm to grammars."""
    ready = [(length, symbol) for symbol, length in terminals.items()]
    users = defaultdict(list)
    for head, productions in enumerate(bnf.productions):
        for production in productions:
            meter.spend(1 + len(production) // 2)
            progress = [head, len(production), 0]
            ready += [] if production else [(0, head)]
            for symbol in production:
                users[symbol].append(progress)
    heapq.heapify(ready)
    lengths: dict[int, int] = {}
    while ready:
        length, symbol = heapq.heappop(ready)
        if symbol not in lengths:
            meter.spend()
            lengths[symbol] = length
            for progress in users[symbol]:
                progress[1:] = progress[1] - 1, progress[2] + length
                if not progress[1]:
                    heapq.heappush(ready, (progress[2], progress[0]))
    return lengths
