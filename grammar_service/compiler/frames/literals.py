"""Terminals that match one of some fixed words, by binary search in a sorted list."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from typing import Any

from replique.grammar_service.compiler.frames.rule import (
    INFINITE,
    Continuations,
    Frames,
    Rule,
    Scope,
    Symbol,
    distance_of,
)
from replique.grammar_service.compiler.tokens.sets import TokenSet
from replique.grammar_service.compiler.tokens.trie import EOS, MAX_BYTE, Nodes, pack
from replique.grammar_service.compiler.work import checkpoint

Position = tuple[Any, bytes]
"""A context that decides which words are allowed, and the bytes read so far."""

_FEW = 8


def with_prefix(words: Sequence[bytes], text: bytes) -> Sequence[bytes]:
    """The words that begin with `text`. `words` must be sorted."""
    if not text:
        return words
    low = bisect_left(words, text)
    return words[low : bisect_left(words, text + MAX_BYTE, low)]


def common_prefix(first: bytes, last: bytes) -> bytes:
    """The common prefix of two words, and so of all that sort between them."""
    if last.startswith(first):
        return first
    return first[: next(index for index, byte in enumerate(first) if byte != last[index])]


class LiteralChoice(Rule):
    def words(self, context: Any, prefix: bytes) -> Sequence[bytes]:
        """The allowed words that begin with `prefix`, sorted."""
        raise NotImplementedError

    def after(self, context: Any, word: bytes) -> Frames:
        return ()

    def feed(self, position: Position, text: bytes) -> Continuations:
        context, prefix = position
        whole = prefix + text
        words = self.words(context, prefix)
        if len(words) > _FEW:
            beginnings = (whole[:length] for length in range(len(prefix), len(whole) + 1))
            nearest = {bisect_left(words, each) for each in (*beginnings, whole + b"\0")}
            words = [words[index] for index in sorted(nearest) if index < len(words)]
        continuations = []
        for word in words:
            if whole.startswith(word):
                continuations.append((self.after(context, word), whole[len(word) :]))
            elif word.startswith(whole):
                continuations.append((((self, (context, whole)),), b""))
                break
        return continuations

    def scan(self, position: Position, frontier: Nodes) -> tuple[Sequence[TokenSet], Continuations]:
        context, prefix = position
        trie = self.scope.trie
        passed, ends = trie.follow(self.words(context, prefix), len(prefix), frontier)
        exits: dict[Frames, list[int]] = {}
        for node, word in ends:
            if not trie.is_leaf(node):
                exits.setdefault(self.after(context, word), []).append(node)
        continuations = [(frames, pack(nodes)) for frames, nodes in exits.items()]
        return [pack([node for node, _ in passed])], continuations

    def distance(self, position: Position) -> int:
        return min(self._distances(*position), default=INFINITE)

    def max_distance(self, position: Position, frontier: Nodes) -> int:
        return max(self._distances(*position))

    def tokens_within(self, position: Position, frontier: Nodes, budget: int) -> Sequence[TokenSet]:
        context, prefix = position
        words = self.words(context, prefix)
        passed, _ = self.scope.trie.follow(words, len(prefix), frontier)
        totals = dict(zip(words, self._distances(context, prefix), strict=True))
        nearest = (min(map(totals.__getitem__, with_prefix(words, text))) for _, text in passed)
        pairs = zip(passed, nearest, strict=True)
        return [
            pack(node for (node, text), total in pairs if total - len(text) + len(prefix) <= budget)
        ]

    def forced_prefixes(self, position: Position) -> Continuations:
        context, prefix = position
        words = self.words(context, prefix)
        shared = common_prefix(words[0], words[-1])[len(prefix) :]
        return [((), shared)] if shared or words[-1] == prefix else []

    def _distances(self, context: Any, prefix: bytes) -> Iterable[int]:
        for word in self.words(context, prefix):
            checkpoint()
            yield len(word) - len(prefix) + distance_of(self.after(context, word))


class Literals(LiteralChoice, Symbol):
    """A fixed set of words."""

    def __init__(self, scope: Scope, name: object, words: Iterable[bytes]) -> None:
        super().__init__(scope, name)
        self._words = sorted(set(words))
        self.start = self, (None, b"")
        self.min_length = self.distance(self.start[1])

    def words(self, context: None, prefix: bytes) -> Sequence[bytes]:
        return with_prefix(self._words, prefix)

    def distance(self, position: Position) -> int:
        return min(map(len, self.words(*position)), default=INFINITE) - len(position[1])


class ControlLiteral(Literals):
    """A control token. It is matched whole, so it counts as one byte."""

    def distance(self, position: Position) -> int:
        return 0 if position[1] else 1

    def forced_prefixes(self, position: Position) -> Continuations:
        return []


class EndOfSequence(ControlLiteral):
    """The bottom of every stack: an end token, any number of times."""

    def __init__(self, scope: Scope) -> None:
        super().__init__(scope, "ending", [EOS])

    def after(self, context: None, word: bytes) -> Frames:
        return (self.start,)

    def distance(self, position: Position) -> int:
        return 0
