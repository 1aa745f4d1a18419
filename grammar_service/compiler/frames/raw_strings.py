"""Strings that are written unescaped, and so end at a marker rather than at a quote."""

from collections.abc import Sequence
from functools import reduce

import numpy as np
from numpy.typing import NDArray

from replique.grammar_service.compiler.automata.automaton import Automaton, State
from replique.grammar_service.compiler.automata.tables import WalkResult
from replique.grammar_service.compiler.automata.walker import Walker
from replique.grammar_service.compiler.frames.lexeme import Lexeme, Position
from replique.grammar_service.compiler.frames.rule import Continuations, Scope
from replique.grammar_service.compiler.tokens.sets import ScoredTokens, TokenSet
from replique.grammar_service.compiler.tokens.trie import Nodes, Trie, pack, unpack


class RawString(Lexeme):
    """Text that a marker follows. `follower` is the marker's first byte, or its control token."""

    def __init__(self, scope: Scope, automaton: Automaton, follower: bytes) -> None:
        super().__init__(scope, automaton)
        self._follower = follower
        self._walker = _FollowerWalker(scope, automaton, follower, self.takes_follower)

    takes_follower = False

    def feed(self, position: Position, text: bytes) -> Continuations:
        continuations = super().feed(position, text)
        return [each for each in continuations if each[0] or each[1].startswith(self._follower)]


class ClosedString(RawString):
    """Text that cannot hold its follower, which ends it as a closing quote ends a JSON string.

    That lets `DistinctString` keep such strings apart.
    """

    takes_follower = True

    def __init__(self, scope: Scope, automaton: Automaton, follower: bytes) -> None:
        super().__init__(scope, automaton, follower)
        self.is_quoted, self.closing_quote = True, follower

    def feed(self, position: Position, text: bytes) -> Continuations:
        inside, found, rest = text.partition(self._follower)
        continuations = super().feed(position, inside)
        if not (found and continuations):
            return continuations
        state, pending, _ = continuations[0][0][0][1]
        return [((), rest)] if state.accepting and not pending else []

    def max_distance(self, position: Position, frontier: Nodes) -> int:
        return super().max_distance(position, frontier) + 1

    def body_within(self, position: Position, frontier: Nodes, budget: int) -> TokenSet:
        return super().body_within(position, frontier, budget - 1)


class _FollowerWalker(Walker):
    """Keeps only the ends at which a token goes on with the follower. Nearly every node is one."""

    def __init__(
        self, scope: Scope, automaton: Automaton, follower: bytes, takes_follower: bool
    ) -> None:
        is_control = len(follower) > 1
        super().__init__(scope.trie, automaton, scope.limits.mask_work, is_last=is_control)
        self._follower = follower
        self._takes_follower = takes_follower

    def walk(
        self, state: State, pending: int, frontier: Nodes, columns: Sequence[int]
    ) -> tuple[WalkResult, ScoredTokens | None]:
        found, scored = super().walk(state, pending, frontier, columns)
        trie, ends = self._trie, np.frombuffer(found.ends, np.int32)
        kept = _has_child(trie, self._follower[0])[ends]
        nodes = ends[kept].tobytes()
        if self._takes_follower:
            nodes = pack(reduce(trie.child, self._follower, node) for node in unpack(nodes))
        return found._replace(ends=nodes, needs=found.needs[kept]), scored


def _has_child(trie: Trie, label: int) -> NDArray[np.bool_]:
    """For each node, whether it has a child with this label."""
    if (marks := trie.memo.get(key := ("has child", label))) is None:
        children = np.flatnonzero(trie.labels[1:] == label) + 1
        marks = np.zeros(len(trie.labels), np.bool_)
        marks[np.searchsorted(trie.first_child, children, side="right") - 1] = True
        trie.memo.put(key, marks, marks.nbytes)
    return marks
