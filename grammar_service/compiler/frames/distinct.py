"""Strings that must differ from some others: an object's unlisted keys, or unique items.

The excluded strings are subtracted from a shared lexeme's masks, so no grammar needs an automaton
of its own.
"""

import heapq
from collections import Counter
from collections.abc import Sequence
from itertools import count
from typing import Any, NamedTuple, Protocol

from replique.grammar_service.compiler.automata.automaton import CHARACTER
from replique.grammar_service.compiler.cache import Memo
from replique.grammar_service.compiler.frames import lexeme as lexemes
from replique.grammar_service.compiler.frames.literals import with_prefix
from replique.grammar_service.compiler.frames.rule import (
    Continuations,
    Frames,
    Rule,
    Scope,
    distance_of,
)
from replique.grammar_service.compiler.tokens.encoding import CANONICAL, encode
from replique.grammar_service.compiler.tokens.sets import TokenSet, without
from replique.grammar_service.compiler.tokens.trie import Nodes, pack, unpack
from replique.grammar_service.compiler.work import Meter, checkpoint

Position = tuple[lexemes.Position, bytes, Any]
"""The lexeme's position, the bytes since the opening quote, and the owner's progress."""

Seen = frozenset[bytes] | tuple[bytes, ...]

_LIKELIEST_FIRST = [bytes([byte]) for byte in (*range(0x23, 0xF5), *b" !")]
_SEEN_BYTES = 100


class Owner(Protocol):
    separators: bytes
    """Bytes that come, in this order, between one of its strings and the next."""

    def seen(self, progress: Any) -> Seen:
        """The texts that may not come again. A string has its closing quote only."""

    def remembers(self, progress: Any) -> bool:
        """Whether the next string will be added to `seen`."""

    def after_text(self, progress: Any, number: int, text: bytes) -> Frames:
        """The frames that follow `text`, which came from the pool with this number."""


def charge_seen(seen: Seen, memo: Memo) -> None:
    """Charge a set's memory to the memo once, however many entries hold it."""
    if seen and memo.get(("seen", seen)) is None:
        memo.put(("seen", seen), True, _SEEN_BYTES * len(seen))


class Pool(NamedTuple):
    """The strings or integers to choose from."""

    lexeme: lexemes.Lexeme
    start: lexemes.Position
    excluded: Sequence[bytes]
    """Sorted, each with its closing quote."""
    available: int
    size: int
    """There are `available` of them with at most `size` bytes, quotes included."""
    after_quote: Frames = ()
    """The rest of a marker whose first byte closes a raw string."""


def count_texts(
    text: lexemes.Lexeme,
    start: lexemes.Position,
    excluded: Sequence[bytes],
    needed: int,
    meter: Meter,
) -> Pool:
    """Count the lexeme's texts, shortest first, until there are `needed` of them or no more."""
    if needed <= 1 and text.is_quoted:
        weight = _shortest_ending(text, start, b"", excluded, meter)
        return Pool(text, start, excluded, weight is not None, (weight or 0) % CHARACTER + 1)
    automaton, (state, _, chars_left) = text.automaton, start
    needed, quotes = max(needed, 1), 2 * text.is_quoted
    lengths = _encoded_lengths(text)
    order = count()
    ways = Counter({(state, 0): 1})
    pending = [(state.weight, 0, next(order), state)]
    available, size = -len(excluded), 0
    while pending and available < needed:
        _, weight, _, state = heapq.heappop(pending)
        number = ways.pop((state, weight))
        if state.accepting:
            available, size = available + number, max(size, weight % CHARACTER + quotes)
        row = automaton.row(state)
        meter.spend(row.work + len(lengths))
        for (found, length), members in lengths.items():
            target, after = row.targets[found], weight + CHARACTER + length
            if target and (
                chars_left is None or (after + target.weight) // CHARACTER <= chars_left
            ):
                if (target, after) not in ways:
                    heapq.heappush(pending, (after + target.weight, after, next(order), target))
                ways[target, after] += number * members
    return Pool(text, start, excluded, min(max(available, 0), needed), size)


def _encoded_lengths(text: lexemes.Lexeme) -> Counter[tuple[int, int]]:
    """How many characters of each class take each number of bytes."""
    partition, counts = text.automaton.partition, Counter[tuple[int, int]]()
    for start, stop, found in zip(
        partition.starts, partition.starts[1:], partition.classes, strict=False
    ):
        for edge in (0x800, 0x10000, stop):
            if found and start < min(edge, stop):
                counts[found, len(encode(chr(start), CANONICAL))] += min(edge, stop) - start
                start = min(edge, stop)
    return counts


def _shortest_ending(
    text: lexemes.Lexeme,
    position: lexemes.Position,
    prefix: bytes,
    excluded: Sequence[bytes],
    meter: Meter,
) -> int | None:
    """A* search for the shortest ending that is not in `excluded`. Returns its weight or None."""
    order = count(0, -1)  # Among equals, the newest first.
    pending = [(text.weight(position), 0, next(order), 0, prefix, position)]
    while pending:
        total, tried, _, weight, prefix, position = heapq.heappop(pending)
        if not with_prefix(excluded, prefix):
            return total
        meter.spend(2)
        if tried < len(_LIKELIEST_FIRST):
            total = max(total, weight + CHARACTER + 2)  # The quote is tried first.
            heapq.heappush(pending, (total, tried + 1, next(order), weight, prefix, position))
        byte = _LIKELIEST_FIRST[tried - 1] if tried else text.closing_quote
        for frames, _ in text.feed(position, byte):
            if not frames:
                if not with_prefix(excluded, prefix + byte):
                    return weight + 1
                continue
            after = frames[0][1]
            spent = weight + 1 + (0 if after[1] else CHARACTER)
            entry = spent + text.weight(after), 0, next(order), spent, prefix + byte, after
            heapq.heappush(pending, entry)
    return None


class DistinctString(Rule):
    """A string, from after its opening quote.

    It becomes the plain lexeme as soon as the text can no longer equal an excluded string, unless
    the owner needs to remember it.
    """

    caches_feeds = False  # Positions hold the text so far, so few recur.

    def __init__(self, scope: Scope, name: object, owner: Owner, number: int, pool: Pool) -> None:
        super().__init__(scope, (name, number))
        self._owner = owner
        self._number = number
        self._pool = pool
        self._separators = owner.separators.removeprefix(pool.lexeme.closing_quote)
        self.lexeme = pool.lexeme
        self._is_unbounded = pool.start == (pool.lexeme.any_text_state, 0, None)

    def begin(self, progress: Any) -> Frames:
        return self._frames((self._pool.start, b"", progress))

    def feed(self, position: Position, text: bytes) -> Continuations:
        inside, prefix, progress = position
        for frames, rest in self.lexeme.feed(inside, text):
            if frames:
                frames = self._frames((frames[0][1], prefix + text, progress))
                return [(frames, b"")] if frames else []
            whole = prefix + text[: len(text) - len(rest)]
            if not self._excluded(whole, self._owner.seen(progress)):
                return [(self._after(progress, whole), rest)]
        return []

    def scan(self, position: Position, frontier: Nodes) -> tuple[Sequence[TokenSet], Continuations]:
        if self._is_unbounded:
            # The excluded strings are the same at most of the owner's positions.
            key = self.serial, position[1], frontier, self._owner.seen(position[2])
            if (token_sets := self.memo.get(key)) is None:
                token_sets = self._split_unbounded(position, frontier)
                self.memo.put(key, token_sets, 0, (*token_sets, frontier))
            # This string's text matters only to a token that also closes the next string.
            separators = self._separators + 2 * self.lexeme.closing_quote
            return token_sets, self._continuations(position, frontier, token_sets[1], separators)
        body, ends, passed = self._split(position, frontier)
        dead = [node for node, text in passed if self._ending(position, text) is None]
        body = without(self.scope.trie, body, pack(dead))
        return (body, ends), self._continuations(position, frontier, ends, self._separators)

    def continuations(self, position: Position, frontier: Nodes) -> Continuations:
        ends = self._split(position, frontier)[1]
        return self._continuations(position, frontier, ends, self._separators)

    def distance(self, position: Position) -> int:
        return (self._ending(position, position[1]) or 0) + self._distance_after(position[2])

    def max_distance(self, position: Position, frontier: Nodes) -> int:
        inside, _, progress = position
        passed = self._split(position, frontier)[2]
        endings = [self._ending(position, text) or 0 for _, text in passed]
        return max([self.lexeme.max_distance(inside, frontier), *endings]) + self._distance_after(
            progress
        )

    def tokens_within(self, position: Position, frontier: Nodes, budget: int) -> Sequence[TokenSet]:
        if (budget := budget - self._distance_after(position[2])) < 0:
            return ()
        _, ends, passed = self._split(position, frontier)
        endings = [(node, self._ending(position, text)) for node, text in passed]
        near = [node for node, ending in endings if ending is not None and ending <= budget]
        body = self.lexeme.body_within(position[0], frontier, budget)
        return without(self.scope.trie, body, pack(dict(endings))), pack(near), ends

    def forced_prefixes(self, position: Position) -> Continuations:
        return []

    def _continuations(
        self, position: Position, frontier: Nodes, ends: Nodes, separators: bytes
    ) -> Continuations:
        """Only tokens that continue through `separators` depend on this string's text.

        Each of those gets a continuation of its own. All others share one.
        """
        _, prefix, progress = position
        trie = self.scope.trie
        if not self._owner.remembers(progress):
            return [(self._after(progress, b""), ends)] if ends else []
        if (known := self.lexeme.memo.get((ends, separators))) is None:
            dependent = [node for node in unpack(ends) if trie.leads_to(node, separators)]
            known = dependent, pack(sorted(set(unpack(ends)).difference(dependent)))
            self.lexeme.memo.put((ends, separators), known, 40 * len(dependent), (ends, known[1]))
        dependent, ends = known
        return [(self._after_any(progress), ends)] * bool(ends) + [
            (self._after(progress, prefix + trie.text_between(frontier, node)), pack([node]))
            for node in dependent
        ]

    def _frames(self, position: Position) -> Frames:
        """The frames for `position`. Empty at a dead end."""
        inside, prefix, progress = position
        if not self._owner.remembers(progress) and not self._excluded(
            prefix, self._owner.seen(progress)
        ):
            return (self.lexeme, inside), *self._after_any(progress)
        return ((self, position),) if self._is_unbounded or self._ending(position, prefix) else ()

    def _split(
        self, position: Position, frontier: Nodes
    ) -> tuple[TokenSet, Nodes, list[tuple[int, bytes]]]:
        """The lexeme's tokens, its allowed ends, and the tokens that begin an excluded string."""
        inside, prefix, progress = position
        body, ends = self.lexeme.split(self.lexeme.simplify(inside), frontier)
        passed, closed = self.scope.trie.follow(
            self._excluded(prefix, self._owner.seen(progress)), len(prefix), frontier
        )
        if not closed:
            return body, ends, passed
        banned = frozenset([node for node, _ in closed])
        return body, self._without(ends, banned), [each for each in passed if each[0] not in banned]

    def _split_unbounded(self, position: Position, frontier: Nodes) -> tuple[TokenSet, Nodes]:
        """No token is a dead end here, so only the few that close the string are looked at."""
        inside, prefix, progress = position
        memo, trie = self.lexeme.memo, self.scope.trie
        if (known := memo.get(key := (inside, frontier, "closers"))) is None:
            body, ends = self.lexeme.split(inside, frontier)
            by_text: dict[bytes, list[int]] = {}
            for node in unpack(ends):
                by_text.setdefault(trie.text_between(frontier, node), []).append(node)
            memo.put(key, known := (body, ends, by_text), 40 * len(ends), (body, frontier))
        body, ends, by_text = known
        banned: list[int] = []
        for word in self._excluded(prefix, self._owner.seen(progress)):
            banned += by_text.get(word[len(prefix) :], ())
        return body, self._without(ends, frozenset(banned)) if banned else ends

    def _without(self, ends: Nodes, banned: frozenset[int]) -> Nodes:
        if (kept := self.lexeme.memo.get((ends, banned))) is None:
            kept = pack([node for node in unpack(ends) if node not in banned])
            self.lexeme.memo.put((ends, banned), kept, 300, (ends, kept))
        return kept

    def _ending(self, position: Position, text: bytes) -> int | None:
        """How many bytes finish the string after `text`, or None at a dead end."""
        inside, prefix, progress = position
        if len(text) > len(prefix):
            if not (continuations := self.lexeme.feed(inside, text[len(prefix) :])):
                return None
            inside = continuations[0][0][0][1]
        ending, seen = self._search(inside, text, ()), self._owner.seen(progress)
        # Only an earlier string of this very length can take the shortest ending away.
        if ending and any(len(each) == len(text) + ending for each in seen):
            return self._search(inside, text, seen)
        return ending

    def _search(self, inside: lexemes.Position, text: bytes, seen: Seen) -> int | None:
        if not (excluded := self._excluded(text, seen)):
            return self.lexeme.distance(inside)
        if (known := self.memo.get(key := (self.serial, text, seen, "ending"))) is None:
            checkpoint()
            meter = Meter("mask_work", self.scope.limits.mask_work)
            known = _shortest_ending(self.lexeme, inside, text, excluded, meter) or 0
            self.memo.put(key, known, len(text))
        return known % CHARACTER or None

    def _excluded(self, prefix: bytes, seen: Seen) -> Sequence[bytes]:
        words = with_prefix(self._pool.excluded, prefix)
        quote = self.lexeme.closing_quote
        earlier = [text for text in seen if text.startswith(prefix) and text.endswith(quote)]
        return sorted([*words, *earlier]) if earlier else words

    def _after(self, progress: Any, text: bytes) -> Frames:
        return *self._pool.after_quote, *self._owner.after_text(progress, self._number, text)

    def _after_any(self, progress: Any) -> Frames:
        """The frames after a placeholder. It has no closing quote, so no real string equals it."""
        return self._after(progress, b"#%d" % len(self._owner.seen(progress)))

    def _distance_after(self, progress: Any) -> int:
        return distance_of(self._after_any(progress))
