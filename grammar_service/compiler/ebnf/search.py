"""Finds the tokens that a parse allows, one frame at a time.

As in XGrammar, what tokens do inside a frame is found once, whatever lies beneath it. The tokens
that run past its end are handed to the frames beneath, as a frontier of trie nodes.
"""

from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from replique.grammar_service.compiler.ebnf import frontiers
from replique.grammar_service.compiler.ebnf.corners import Frame
from replique.grammar_service.compiler.ebnf.job import Computed
from replique.grammar_service.compiler.ebnf.parse import Parse, Thread
from replique.grammar_service.compiler.ebnf.stacks import BOTTOM, ENDING, Stack
from replique.grammar_service.compiler.ebnf.terminals import Terminal
from replique.grammar_service.compiler.tokens.sets import Bitset, TokenSet, union_of
from replique.grammar_service.compiler.tokens.trie import ROOT, Nodes

Exits = list[tuple[int, Nodes]]
"""Where something can end inside tokens, by the guard that it leaves."""

_FEW_NODES_BYTES = 4096
_WALK_BYTES = 1 << 15
"""A larger frontier is walked in parts. Its branches overlap, and may add up to several tries."""


class Walk(NamedTuple):
    """One terminal, run down the trie from a frontier."""

    terminal: Terminal
    position: Any
    frontier: Nodes
    tokens: TokenSet
    exits: Nodes


class Scored(NamedTuple):
    walk: Walk
    most: int
    """The most bytes of its terminal that a token can leave unread."""
    later: int
    """The bytes needed after the terminal."""


class Search(Parse):
    __slots__ = ()

    def tokens(self, threads: Collection[Thread], frontier: Nodes) -> tuple[list[TokenSet], Nodes]:
        """The tokens that end inside the grammar's text, and the nodes at which that can end."""
        found = [self.once_shared(Search._walk, *thread[:2], frontier).tokens for thread in threads]
        past: set[Nodes] = set()
        found += [tokens for _, _, tokens in self._reached(threads, frontier, past)]
        return found, self.once(Search._joined, frozenset(past)) if past else b""

    def scored(
        self, threads: Collection[Thread], frontier: Nodes
    ) -> list[tuple[list[Scored], int]]:
        """The walks behind `tokens`, in groups, each with the distance of what lies beneath it."""
        groups = []
        for terminal, position, stack in threads:
            if (walk := self.once_shared(Search._walk, terminal, position, frontier)).tokens:
                groups.append(([self._score(walk, stack)], 0))
        for place, beneath, _ in self._reached(threads, frontier, set()):
            groups.append((self.once(Search._frame_scores, *place), beneath.distance))
            self.meter.spend(len(groups[-1][0]) // 4)
        return groups

    def _reached(
        self, threads: Collection[Thread], frontier: Nodes, past: set[Nodes]
    ) -> Iterator[tuple[tuple[Frame, int, Nodes], Stack, TokenSet]]:
        """Each frame that tokens reach, with its guard and frontier, its stack and its tokens."""
        pending = []
        for terminal, position, stack in threads:
            if exits := self.once_shared(Search._walk, terminal, position, frontier).exits:
                pending.append((stack, terminal.guard, exits))
        seen = set()
        for place in pending:
            if place in seen:
                continue
            seen.add(place)
            stack, guard, nodes = place
            if stack is BOTTOM:
                past.add(nodes)
            for frame, beneath in stack.tops:
                tokens, ends = self.once(Search._frame_tokens, frame, guard, nodes)
                self.meter.spend(1 + len(ends))
                yield (frame, guard, nodes), beneath, tokens
                for end in ends:
                    pending.append((beneath, *end))

    def _frame_tokens(
        self, frame: Frame, guard: int, frontier: Nodes
    ) -> Computed[tuple[TokenSet, Exits]]:
        ends: dict[int, set[Nodes]] = {}
        found = {walk.tokens for walk, _ in self._walks_in(frame, guard, frontier, ends)}
        exits = [(guard, self._union(nodes)) for guard, nodes in ends.items()]
        # Kept apart from the others, so that all the frames beneath see the same frontier.
        exits += [] if frame.distance else [(guard, frontier)]
        size = sum(map(len, found))
        self.meter.spend(size // _FEW_NODES_BYTES)
        few = sorted(each for each in found if isinstance(each, bytes))
        is_few = size <= _FEW_NODES_BYTES and len(few) == len(found)
        tokens = b"".join(few) if is_few else Bitset(union_of(self.tables.scope.trie, found))
        return (tokens, exits), [tokens, frontier, *(nodes for _, nodes in exits)]

    def _frame_scores(self, frame: Frame, guard: int, frontier: Nodes) -> Computed[list[Scored]]:
        scores = [
            self._score(walk, self.after(stack, walk.terminal))
            for walk, stack in self._walks_in(frame, guard, frontier, {})
            if walk.tokens
        ]
        return scores, [frontier, *scores, *(part for each in scores for part in each.walk[2:])]

    def _walks_in(
        self, frame: Frame, guard: int, frontier: Nodes, ends: dict[int, set[Nodes]]
    ) -> Iterator[tuple[Walk, Stack]]:
        """A breadth-first search over the terminals in a frame, each with the stack before it."""
        level = {(self.tables.stacks.alone(frame, self.meter), guard): {frontier}}
        visited = frontiers.Visited(self.tables.scope.trie, self.meter)
        while level:
            places: dict[tuple[Nodes, int], list[Stack]] = {}
            for (stack, guard), parts in level.items():
                if nodes := visited.add((stack, guard), self._union(parts)):
                    places.setdefault((nodes, guard), []).append(stack)
            level = {}
            for (nodes, guard), stacks in places.items():
                stack = self.tables.stacks.union(stacks, self.meter)
                for walk in self.once(Search._first_walks, stack.expected, guard, nodes):
                    self.meter.spend()
                    yield walk, stack
                    if walk.exits:
                        terminal, after = walk.terminal, self.after(stack, walk.terminal)
                        level.setdefault((after, terminal.guard), set()).add(walk.exits)
                        # Ignored text belongs to the frame of the terminal that follows it.
                        if not after.distance and (terminal.symbol is not None or frame is ENDING):
                            ends.setdefault(terminal.guard, set()).add(walk.exits)

    def _union(self, parts: Collection[Nodes]) -> Nodes:
        return frontiers.union(parts, self.meter) if len(parts) > 1 else next(iter(parts))

    def _score(self, walk: Walk, stack: Stack) -> Scored:
        most = self.once_shared(Search._max_distance, *walk[:3])
        return Scored(walk, most, self.distance_after(walk.terminal, stack))

    def _first_walks(self, expected: int, guard: int, frontier: Nodes) -> Computed[list[Walk]]:
        trie, (terminals, first_bytes) = self.tables.scope.trie, self.starts(expected, guard)
        nodes, labels = frontiers.leading_to(trie, frontier, first_bytes, self.meter)
        walks = []
        for terminal in terminals:
            if terminal.first_bytes & labels:
                origins, _ = frontiers.leading_to(trie, nodes, terminal.first_bytes, self.meter)
                for start in range(0, len(origins), _WALK_BYTES):
                    part = origins[start : start + _WALK_BYTES]
                    walks.append(self.once_shared(Search._walk, terminal, terminal.start, part))
        return walks, [frontier, *(part for walk in walks for part in walk[2:])]

    def _walk(self, terminal: Terminal, position: Any, frontier: Nodes) -> Computed[Walk]:
        tables = self.tables
        tokens, exits = terminal.walk(position, frontier, self.meter)
        # A name can end inside nearly every word, but few of those go on with anything else.
        labels = tables.lexer.first_bytes[terminal.guard] | tables.followed_by
        exits = exits and frontiers.leading_to(tables.scope.trie, exits, labels, self.meter)[0]
        if len(frontier) > len(ROOT):
            exits = frontiers.union([exits], self.meter)
        return Walk(terminal, position, frontier, tokens, exits), [frontier, tokens, exits]

    def _max_distance(self, terminal: Terminal, position: Any, frontier: Nodes) -> Computed[int]:
        return terminal.max_distance(position, frontier, self.meter), [frontier]

    def _joined(self, parts: frozenset[Nodes]) -> Computed[Nodes]:
        nodes = self._union(parts)
        nodes, _ = frontiers.leading_to(
            self.tables.scope.trie, nodes, self.tables.followed_by, self.meter
        )
        return nodes, [nodes, *parts]
