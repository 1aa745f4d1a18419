"""Strings that must differ from some words: an object's unlisted keys, or an array's unique items.

The words are taken out of an automaton's shared masks, so no grammar needs an automaton of its own.
"""

import heapq
from collections import Counter
from collections.abc import Sequence
from itertools import count
from typing import Any, NamedTuple, Protocol

from replique.grammar_service.compiler.automata.automaton import CHARACTER
from replique.grammar_service.compiler.cache import Memo
from replique.grammar_service.compiler.frames import text as texts
from replique.grammar_service.compiler.frames.rule import Frames, Onward, Rule, Scope, distance_of
from replique.grammar_service.compiler.frames.words import beginning_with
from replique.grammar_service.compiler.tokens.sets import Piece, without
from replique.grammar_service.compiler.tokens.spelling import CANONICAL, spell
from replique.grammar_service.compiler.tokens.trie import Nodes, pack, unpack
from replique.grammar_service.compiler.work import Meter, checkpoint

Place = tuple[texts.Place, bytes, Any]
"""The place in the text, the bytes since the opening quote, and the owner's progress."""

Seen = frozenset[bytes] | tuple[bytes, ...]

_LIKELIEST_FIRST = [bytes([byte]) for byte in (*b'"', *range(0x23, 0xF5), *b" !")]
_QUOTE = ord('"')
_SEEN_BYTES = 100


class Owner(Protocol):
    def seen(self, progress: Any) -> Seen:
        """The strings written so far that may not come again, each with its closing quote."""

    def remembers(self, progress: Any) -> bool:
        """Whether the next string will join those."""

    def after_string(self, progress: Any, number: int, text: bytes) -> Frames:
        """What follows a string of the stock with this number."""


def charge_for(seen: Seen, memo: Memo) -> None:
    """Count a set once, however many entries come to hold it."""
    if seen and memo.get(("seen", seen)) is None:
        memo.put(("seen", seen), True, _SEEN_BYTES * len(seen))


class Stock(NamedTuple):
    """The strings to choose from."""

    text: texts.Text
    start: texts.Place
    excluded: Sequence[bytes]
    """Sorted, each with its closing quote."""
    supply: int
    size: int
    """There are `supply` strings of at most `size` bytes, quotes included."""


def take_stock(
    text: texts.Text, start: texts.Place, excluded: Sequence[bytes], wanted: int, meter: Meter
) -> Stock:
    """Count the lightest strings, until there are as many as `wanted` or no more."""
    if wanted <= 1:
        weight = _lightest(text, start, b"", excluded, meter)
        return Stock(text, start, excluded, weight is not None, (weight or 0) % CHARACTER + 1)
    automaton, (state, _, room) = text.automaton, start
    spellings = _spellings_by_class(text)
    order = count()
    ways = Counter({(state, 0): 1})
    pending = [(state.weight, 0, next(order), state)]
    supply, size = -len(excluded), 0
    while pending and supply < wanted:
        _, weight, _, state = heapq.heappop(pending)
        number = ways.pop((state, weight))
        if state.accepting:
            supply, size = supply + number, max(size, weight % CHARACTER + 2)
        row = automaton.row(state)
        meter.spend(row.work + len(spellings))
        for (found, length), members in spellings.items():
            target, after = row.targets[found], weight + CHARACTER + length
            if target and (room is None or (after + target.weight) // CHARACTER <= room):
                if (target, after) not in ways:
                    heapq.heappush(pending, (after + target.weight, after, next(order), target))
                ways[target, after] += number * members
    return Stock(text, start, excluded, min(max(supply, 0), wanted), size)


def _spellings_by_class(text: texts.Text) -> Counter[tuple[int, int]]:
    """How many characters of each class are spelled at each length."""
    partition, counts = text.automaton.partition, Counter[tuple[int, int]]()
    for start, stop, found in zip(
        partition.starts, partition.starts[1:], partition.classes, strict=False
    ):
        for edge in (0x800, 0x10000, stop):
            if found and start < min(edge, stop):
                counts[found, len(spell(chr(start), CANONICAL))] += min(edge, stop) - start
                start = min(edge, stop)
    return counts


def _lightest(
    text: texts.Text, place: texts.Place, typed: bytes, excluded: Sequence[bytes], meter: Meter
) -> int | None:
    """The weight of the lightest ending that spells none of `excluded`, if there is one."""
    order = count(0, -1)  # Among equals, the newest first.
    pending = [(text.weight(place), 0, next(order), 0, typed, place)]
    while pending:
        total, tried, _, weight, typed, place = heapq.heappop(pending)
        if not beginning_with(excluded, typed):
            return total
        meter.spend(2)
        if tried + 1 < len(_LIKELIEST_FIRST):
            total = max(total, weight + CHARACTER + 2)  # The quote is tried first.
            heapq.heappush(pending, (total, tried + 1, next(order), weight, typed, place))
        byte = _LIKELIEST_FIRST[tried]
        for frames, _ in text.feed(place, byte):
            if not frames:
                if not beginning_with(excluded, typed + byte):
                    return weight + 1
                continue
            after = frames[0][1]
            spent = weight + 1 + (0 if after[1] else CHARACTER)
            entry = spent + text.weight(after), 0, next(order), spent, typed + byte, after
            heapq.heappush(pending, entry)
    return None


class Distinct(Rule):
    """One string, from after its opening quote. It hands over to the text's rule once it can."""

    def __init__(self, scope: Scope, name: object, owner: Owner, number: int, stock: Stock) -> None:
        super().__init__(scope, (name, number))
        self._owner = owner
        self._number = number
        self._stock = stock
        self.text = stock.text
        self._is_endless = stock.start == (stock.text.free, 0, None)

    def begin(self, progress: Any) -> Frames:
        return self._frames((self._stock.start, b"", progress))

    def feed(self, place: Place, text: bytes) -> Onward:
        inside, typed, progress = place
        for frames, rest in self.text.feed(inside, text):
            if frames:
                frames = self._frames((frames[0][1], typed + text, progress))
                return [(frames, b"")] if frames else []
            whole = typed + text[: len(text) - len(rest)]
            if not self._excluded(whole, progress):
                return [(self._after(progress, whole), rest)]
        return []

    def scan(self, place: Place, frontier: Nodes) -> tuple[Sequence[Piece], Onward]:
        if self._is_endless:
            # The words to avoid are the same at most of the owner's places.
            key = self.serial, place[1], frontier, self._owner.seen(place[2])
            if (pieces := self.memo.get(key)) is None:
                pieces = self._split(place, frontier)[:2]
                self.memo.put(key, pieces, 0, (*pieces, frontier))
            # Only by closing another string can a token tell what this one was.
            return pieces, self._onward(place, frontier, pieces[1], b'""')
        body, ends, passed = self._split(place, frontier)
        dead = [node for node, text in passed if self._ending(place, text) is None]
        body = without(self.scope.trie, body, pack(dead))
        return (body, ends), self._onward(place, frontier, ends, b",")

    def onward(self, place: Place, frontier: Nodes) -> Onward:
        return self._onward(place, frontier, self._split(place, frontier)[1], b",")

    def distance(self, place: Place) -> int:
        return (self._ending(place, place[1]) or 0) + self._later(place[2])

    def farthest(self, place: Place, frontier: Nodes) -> int:
        endings = [self._ending(place, text) or 0 for _, text in self._split(place, frontier)[2]]
        return max([self.text.farthest(place[0], frontier), *endings]) + self._later(place[2])

    def within(self, place: Place, frontier: Nodes, allowance: int) -> Sequence[Piece]:
        if (allowance := allowance - self._later(place[2])) < 0:
            return ()
        _, ends, passed = self._split(place, frontier)
        endings = [(node, self._ending(place, text)) for node, text in passed]
        near = [node for node, ending in endings if ending is not None and ending <= allowance]
        body = self.text.body_within(place[0], frontier, allowance)
        return without(self.scope.trie, body, pack(dict(endings))), pack(near), ends

    def lead(self, place: Place) -> Onward:
        return []

    def _onward(self, place: Place, frontier: Nodes, ends: Nodes, marks: bytes) -> Onward:
        """Tokens that go on through `marks` do so knowing the text, and the rest without."""
        _, typed, progress = place
        trie = self.scope.trie
        if not self._owner.remembers(progress):
            return [(self._after(progress, b""), ends)] if ends else []
        if (known := self.text.memo.get((ends, marks))) is None:
            telling = [node for node in unpack(ends) if trie.leads_to(node, marks)]
            known = telling, pack(sorted(set(unpack(ends)).difference(telling)))
            self.text.memo.put((ends, marks), known, 40 * len(telling), (ends, known[1]))
        telling, ends = known
        return [(self._after_any(progress), ends)] * bool(ends) + [
            (self._after(progress, typed + trie.text_between(frontier, node)), pack([node]))
            for node in telling
        ]

    def _frames(self, place: Place) -> Frames:
        """What stands for `place`: nothing at a dead end."""
        inside, typed, progress = place
        if not self._excluded(typed, progress) and not self._owner.remembers(progress):
            return (self.text, inside), *self._after_any(progress)
        return ((self, place),) if self._is_endless or self._ending(place, typed) else ()

    def _split(self, place: Place, frontier: Nodes) -> tuple[Piece, Nodes, list[tuple[int, bytes]]]:
        """The text's tokens, its ends less the excluded ones, and the tokens inside those words."""
        inside, typed, progress = place
        body, ends = self.text.split(self.text.simplify(inside), frontier)
        passed, closed = self.scope.trie.follow(
            self._excluded(typed, progress), len(typed), frontier
        )
        if not closed:
            return body, ends, passed
        banned = frozenset([node for node, _ in closed])
        if (kept := self.text.memo.get((ends, banned))) is None:
            kept = pack([node for node in unpack(ends) if node not in banned])
            self.text.memo.put((ends, banned), kept, 300, (ends, kept))
        return body, kept, [(node, text) for node, text in passed if node not in banned]

    def _ending(self, place: Place, text: bytes) -> int | None:
        """The bytes that finish the string once it has grown to `text`, if it can be finished."""
        inside, typed, progress = place
        if len(text) > len(typed):
            if not (onward := self.text.feed(inside, text[len(typed) :])):
                return None
            inside = onward[0][0][0][1]
        key = self, text, self._owner.seen(progress), "ending"
        if (known := self.memo.get(key)) is None:
            checkpoint()
            meter = Meter("mask_work", self.scope.limits.mask_work)
            known = _lightest(self.text, inside, text, self._excluded(text, progress), meter) or 0
            self.memo.put(key, known, len(text))
        return known % CHARACTER or None

    def _excluded(self, typed: bytes, progress: Any) -> Sequence[bytes]:
        words = beginning_with(self._stock.excluded, typed)
        seen = [
            text
            for text in self._owner.seen(progress)
            if text.startswith(typed) and text[-1] == _QUOTE
        ]
        return sorted([*words, *seen]) if seen else words

    def _after(self, progress: Any, text: bytes) -> Frames:
        return self._owner.after_string(progress, self._number, text)

    def _after_any(self, progress: Any) -> Frames:
        """After a string whose text makes no difference yet. With no quote, it is like no other."""
        return self._after(progress, b"#%d" % len(self._owner.seen(progress)))

    def _later(self, progress: Any) -> int:
        return distance_of(self._after_any(progress))
