"""A model's reasoning: any tokens up to a marker.

No automaton runs over the trie. A mask is every token, less those that go on past the marker.
"""

from collections.abc import Sequence

import numpy as np

from replique.grammar_service.compiler.frames.literals import Literals, Position
from replique.grammar_service.compiler.frames.rule import Continuations, Frame, Rule, Scope, Symbol
from replique.grammar_service.compiler.tokens.markers import begun_length, descendants, marker_ends
from replique.grammar_service.compiler.tokens.sets import TokenSet, token_set_of
from replique.grammar_service.compiler.tokens.trie import EOS, Int32Array, Nodes, Trie, pack, unpack

SHORTEST_MARKER = 3
"""In bytes. A shorter one could be found in the bytes that stand for a control token."""

_FIRST_NON_TEXT_BYTE = 0xF5


class StartMarker(Literals):
    """Words that may hold control tokens, whose bytes cannot be drafted as text."""

    def forced_prefixes(self, position: Position) -> Continuations:
        return []


class AnyTokens(Rule, Symbol):
    """Any tokens, up to the end of a marker. A position is how many of its bytes have matched.

    Its distance is always 1: `ThinkingMatcher` keeps room for the marker, and forces it in time.
    """

    caches_feeds = False

    def __init__(self, scope: Scope, name: object, marker: bytes, ending: Frame | None) -> None:
        """An empty marker is never found. With `ending`, the end tokens' frame, output may end."""
        super().__init__(scope, name)
        self._marker = marker
        self._first_byte = marker[:1] or EOS
        self._ending = ending
        self.start, self.min_length = (self, 0), self.distance(0)

    def loops_on(self, matched: int, text: bytes) -> bool:
        return not matched and self._first_byte not in text and text != EOS

    def feed(self, matched: int, text: bytes) -> Continuations:
        if text == EOS:
            return [((self._ending,), text)] if self._ending else []
        marker = self._marker
        seen = marker[:matched] + text
        if marker and (start := seen.find(marker)) >= 0:
            return [((), seen[start + len(marker) :])]
        # The bytes that stand for a control token match whole or not at all.
        shortest = len(text) if text[0] >= _FIRST_NON_TEXT_BYTE else 1
        return [(((self, begun_length(marker, seen, shortest)),), b"")]

    def scan(self, matched: int, frontier: Nodes) -> tuple[Sequence[TokenSet], Continuations]:
        trie, key = self.scope.trie, (self._marker, matched, frontier, self._ending is None)
        if (known := trie.memo.get(key)) is None:  # In the trie's memo, all grammars share it.
            known = self._walk(trie, matched, frontier)
            trie.memo.put(key, known, 0, (*known, frontier))
        tokens, exits = known
        return [tokens], [((), exits)] if exits else []

    def distance(self, matched: int) -> int:
        return 1 if self._marker else 0

    def max_distance(self, matched: int, frontier: Nodes) -> int:
        return self.distance(matched)

    def tokens_within(self, matched: int, frontier: Nodes, budget: int) -> Sequence[TokenSet]:
        return self.scan(matched, frontier)[0] if budget >= self.distance(matched) else ()

    def forced_prefixes(self, matched: int) -> Continuations:
        return []

    def _walk(self, trie: Trie, matched: int, frontier: Nodes) -> tuple[TokenSet, Nodes]:
        """The tokens that end by the end of the marker, and the nodes at which it ends."""
        is_allowed = descendants(trie, unpack(frontier))
        exits: list[int] = []
        if self._marker:
            exits = marker_ends(trie, self._marker, matched, frontier, is_allowed)
            is_allowed &= ~descendants(trie, exits)
        if self._ending is None:
            is_allowed[list(unpack(trie.eos_nodes))] = False
        nodes: Int32Array = np.flatnonzero(is_allowed & (trie.tokens >= 0)).astype(np.int32)
        onward = [node for node in exits if is_allowed[node] and not trie.is_leaf(node)]
        return token_set_of(trie, nodes, None), pack(onward)
