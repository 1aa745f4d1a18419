"""Rules that read one of some fixed words."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from typing import Any

from replique.grammar_service.compiler.frames.rule import (
    NEVER,
    Frames,
    Onward,
    Part,
    Rule,
    Scope,
    distance_of,
)
from replique.grammar_service.compiler.tokens.sets import Piece
from replique.grammar_service.compiler.tokens.trie import END, PAST_TEXT, Nodes, pack
from replique.grammar_service.compiler.work import checkpoint

Place = tuple[Any, bytes]
"""Whatever decides which words are on offer, and the bytes read so far."""

_FEW = 8


def beginning_with(words: Sequence[bytes], text: bytes) -> Sequence[bytes]:
    """Of sorted words."""
    if not text:
        return words
    low = bisect_left(words, text)
    return words[low : bisect_left(words, text + PAST_TEXT, low)]


def shared_beginning(first: bytes, last: bytes) -> bytes:
    """Of all the words that sort between these."""
    if last.startswith(first):
        return first
    return first[: next(index for index, byte in enumerate(first) if byte != last[index])]


class Words(Rule):
    def words(self, context: Any, typed: bytes) -> Sequence[bytes]:
        """Those on offer that begin with `typed`, sorted."""
        raise NotImplementedError

    def after(self, context: Any, word: bytes) -> Frames:
        return ()

    def feed(self, place: Place, text: bytes) -> Onward:
        context, typed = place
        whole = typed + text
        words = self.words(context, typed)
        if len(words) > _FEW:
            beginnings = (whole[:length] for length in range(len(typed), len(whole) + 1))
            nearest = {bisect_left(words, each) for each in (*beginnings, whole + b"\0")}
            words = [words[index] for index in sorted(nearest) if index < len(words)]
        onward = []
        for word in words:
            if whole.startswith(word):
                onward.append((self.after(context, word), whole[len(word) :]))
            elif word.startswith(whole):
                onward.append((((self, (context, whole)),), b""))
                break
        return onward

    def scan(self, place: Place, frontier: Nodes) -> tuple[Sequence[Piece], Onward]:
        context, typed = place
        trie = self.scope.trie
        passed, ends = trie.follow(self.words(context, typed), len(typed), frontier)
        exits: dict[Frames, list[int]] = {}
        for node, word in ends:
            if not trie.is_leaf(node):
                exits.setdefault(self.after(context, word), []).append(node)
        onward = [(frames, pack(nodes)) for frames, nodes in exits.items()]
        return [pack([node for node, _ in passed])], onward

    def distance(self, place: Place) -> int:
        return min(self._distances(*place), default=NEVER)

    def farthest(self, place: Place, frontier: Nodes) -> int:
        return max(self._distances(*place))

    def within(self, place: Place, frontier: Nodes, allowance: int) -> Sequence[Piece]:
        context, typed = place
        words = self.words(context, typed)
        passed, _ = self.scope.trie.follow(words, len(typed), frontier)
        totals = dict(zip(words, self._distances(context, typed), strict=True))
        nearest = (min(map(totals.__getitem__, beginning_with(words, text))) for _, text in passed)
        pairs = zip(passed, nearest, strict=True)
        return [
            pack(
                node for (node, text), total in pairs if total - len(text) + len(typed) <= allowance
            )
        ]

    def lead(self, place: Place) -> Onward:
        context, typed = place
        words = self.words(context, typed)
        shared = shared_beginning(words[0], words[-1])[len(typed) :]
        return [((), shared)] if shared or words[-1] == typed else []

    def _distances(self, context: Any, typed: bytes) -> Iterable[int]:
        for word in self.words(context, typed):
            checkpoint()
            yield len(word) - len(typed) + distance_of(self.after(context, word))


class Literals(Words, Part):
    """The same words everywhere, with nothing after them."""

    def __init__(self, scope: Scope, name: object, words: Iterable[bytes]) -> None:
        super().__init__(scope, name)
        self._words = sorted(set(words))
        self.start = self, (None, b"")
        self.weight = self.distance(self.start[1])

    def words(self, context: None, typed: bytes) -> Sequence[bytes]:
        return beginning_with(self._words, typed)

    def distance(self, place: Place) -> int:
        return min(map(len, self.words(*place)), default=NEVER) - len(place[1])


class Control(Literals):
    """One token that spells no text. It is never read in part."""

    def distance(self, place: Place) -> int:
        return 0 if place[1] else 1

    def lead(self, place: Place) -> Onward:
        return []


class Ending(Control):
    """The bottom of every stack: an end token, any number of times."""

    def __init__(self, scope: Scope) -> None:
        super().__init__(scope, "ending", [END])

    def after(self, context: None, word: bytes) -> Frames:
        return (self.start,)

    def distance(self, place: Place) -> int:
        return 0
