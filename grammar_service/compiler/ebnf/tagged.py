"""A grammar's text as the unescaped argument of a call, which ends at the first closing tag."""

from collections.abc import Sequence

import numpy as np

from replique.grammar_service.compiler.ebnf.rule import ContextFree
from replique.grammar_service.compiler.ebnf.rule import Position as Parse
from replique.grammar_service.compiler.frames.rule import Continuations, Frames, Rule, Scope, Symbol
from replique.grammar_service.compiler.tokens.markers import begun_length, descendants, marker_ends
from replique.grammar_service.compiler.tokens.sets import Bitset, TokenSet, union_of
from replique.grammar_service.compiler.tokens.trie import ROOT, Nodes, pack, unpack
from replique.grammar_service.compiler.work import Refusal

Position = tuple[Parse, int]
"""The parse, and how many of the tag's bytes end the text so far."""


class WithoutTag(Rule, Symbol):
    """The grammar's texts that do not hold the tag, even across terminals."""

    def __init__(self, scope: Scope, name: object, grammar: ContextFree, tag: bytes) -> None:
        super().__init__(scope, name)
        self._grammar, self._tag = grammar, tag
        # A tag that begins with a line break may share the one before the text.
        self.start = self, (grammar.start[1], begun_length(tag, b"\n"))
        self.min_length = grammar.min_length

    def feed(self, position: Position, text: bytes) -> Continuations:
        parse, matched = position
        seen = self._tag[:matched] + text
        continuations: list[tuple[Frames, bytes]] = []
        for frames, rest in self._grammar.feed(parse, text):
            if self._tag not in seen[: len(seen) - len(rest)]:
                after = [(self, (inner, begun_length(self._tag, seen))) for _, inner in frames]
                continuations.append((tuple(after), rest))
        return continuations

    def scan(self, position: Position, frontier: Nodes) -> tuple[Sequence[TokenSet], Continuations]:
        parse, matched = position
        token_sets, continuations = self._grammar.scan(parse, frontier)
        if not (banned := self._banned(matched, frontier)):
            return token_sets, continuations
        past = {node for _, nodes in continuations for node in unpack(nodes)} - {*unpack(banned)}
        tokens = self._less(token_sets, banned)
        if frontier == ROOT and not past and not tokens.words.any():
            tag = self._tag.decode().strip()
            raise Refusal(f"needs the text {tag}, which ends an argument in this model's calls")
        return [tokens], [((), pack(sorted(past)))] if past else []

    def walk_at(self, position: Position, frontier: Nodes, is_steered: bool) -> dict[object, int]:
        return self._grammar.walk_at(position[0], frontier, is_steered)

    def distance(self, position: Position) -> int:
        return self._grammar.distance(position[0])

    def max_distance(self, position: Position, frontier: Nodes) -> int:
        return self._grammar.max_distance(position[0], frontier)

    def tokens_within(self, position: Position, frontier: Nodes, budget: int) -> Sequence[TokenSet]:
        parse, matched = position
        token_sets = self._grammar.tokens_within(parse, frontier, budget)
        return [self._less(token_sets, self._banned(matched, frontier))]

    def forced_prefixes(self, position: Position) -> Continuations:
        return self._grammar.forced_prefixes(position[0])

    def _less(self, token_sets: Sequence[TokenSet], banned: Nodes) -> Bitset:
        words = union_of(self.scope.trie, token_sets)
        return Bitset(words & ~union_of(self.scope.trie, [banned]))

    def _banned(self, matched: int, frontier: Nodes) -> Nodes:
        """The nodes at or past the end of the tag. In the trie's memo, all grammars share them."""
        trie, key = self.scope.trie, ("past a tag", self._tag, matched, frontier)
        if (known := trie.memo.get(key)) is None:
            is_below = descendants(trie, unpack(frontier))
            ends = marker_ends(trie, self._tag, matched, frontier, is_below)
            known = pack([*ends, *np.flatnonzero(descendants(trie, ends)).tolist()])
            trie.memo.put(key, known, 0, (known, frontier))
        return known
