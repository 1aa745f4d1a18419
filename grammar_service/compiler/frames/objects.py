"""JSON objects. A bitset in the position tracks the listed keys, so any order builds no states."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from replique.grammar_service.compiler.frames.containers import Container
from replique.grammar_service.compiler.frames.distinct import (
    DistinctString,
    Pool,
    charge_seen,
)
from replique.grammar_service.compiler.frames.lexicon import Punctuation
from replique.grammar_service.compiler.frames.literals import LiteralChoice, with_prefix
from replique.grammar_service.compiler.frames.rule import (
    INFINITE,
    Frames,
    Scope,
    Symbol,
    distance_of,
)

Progress = tuple[int, int, bool, tuple[bytes, ...]]
"""(closed, count, needs_unlisted, seen).

`closed` has a bit for each listed key that was written or skipped. `count` is the number of keys,
as far as a bound depends on it. `seen` holds the unlisted keys that may not be repeated.
"""


class Property(NamedTuple):
    word: bytes
    """The key, with its quotes."""
    value: Symbol
    required: bool


class KeyOptions(NamedTuple):
    min_count: int = 0
    max_count: int | None = None
    needs_unlisted: bool = False
    """At least one key is unlisted."""
    required_first: bool = False
    """Unlisted keys come only after all the required ones."""
    any_order: bool = False
    """Listed keys come in any order, and no unlisted key is repeated either."""


class Object(Container):
    separators = b":,"

    def __init__(
        self,
        scope: Scope,
        name: object,
        punctuation: Punctuation,
        properties: Sequence[Property],
        others: Sequence[tuple[Pool, Symbol]],
        options: KeyOptions,
    ) -> None:
        """`others` pairs each set of unlisted keys with their value."""
        start = 0, 0, options.needs_unlisted, ()
        super().__init__(scope, name, punctuation.braces, punctuation.comma, start)
        self._colon, self._quote = punctuation.colon, punctuation.quote
        self._all_properties = properties
        self._min_count, self._max_count, _, self._required_first, self._any_order = options
        self._is_counted = self._min_count > 0 or self._max_count is not None
        self._listed = _ListedKeys(self)
        self._others = others
        self._unlisted = [
            (DistinctString(scope, name, self, number, pool), value)
            for number, (pool, value) in enumerate(others)
        ]

    def symbols(self) -> Iterable[Symbol]:
        return [each.value for each in self._all_properties] + [value for _, value in self._others]

    def update_min_length(self) -> int:
        self._properties = [
            each
            for each in self._all_properties
            if each.required or each.value.min_length < INFINITE
        ]
        self._words = [each.word for each in self._properties]
        self._indices = {word: index for index, word in enumerate(self._words)}
        separators = distance_of((self._colon, self._comma))
        # For each length of an entry, the keys that have it, as bits.
        required: defaultdict[int, int] = defaultdict(int)
        optional: defaultdict[int, int] = defaultdict(int)
        for index, (word, value, is_required) in enumerate(self._properties):
            by_length = required if is_required else optional
            by_length[len(word) + value.min_length + separators] |= 1 << index
        self._required = sum(required.values())
        self._required_lengths = list(required.items())
        self._optional_lengths = sorted(optional.items())

        # How many distinct unlisted keys exist, counted up to the need, and the longest of those.
        self._available = self._unlisted_length = 0
        for length, available in sorted(
            (pool.size + value.min_length + separators, pool.available)
            for pool, value in self._others
        ):
            if available and length < INFINITE and self._available < max(self._min_count, 1):
                self._available, self._unlisted_length = self._available + available, length
        return self.min_total_length() if self._fits(self.start[1][1]) else INFINITE

    def entries(self, progress: Progress) -> Sequence[Frames]:
        entries: list[Frames] = []
        if next(self.next_words(progress), None) is not None:
            entries.append(((self._listed, (progress, b"")),))
        must_wait = self._required_first and self._required & ~progress[0]
        if self._others and not must_wait and self._fits(self._after_unlisted(progress, b"any")):
            charge_seen(progress[3], self.memo)
            for rule, value in self._unlisted:
                if value.min_length < INFINITE and (frames := rule.begin(progress)):
                    entries.append((self._quote, *frames))
        return entries

    def may_close(self, progress: Progress) -> bool:
        closed, count, needs_unlisted, _ = progress
        return not self._required & ~closed and count >= self._min_count and not needs_unlisted

    def min_remaining(self, progress: Progress) -> int:
        closed, count, needs_unlisted, seen = progress
        missing = self._required & ~closed
        total = self._unlisted_length * needs_unlisted
        for length, keys in self._required_lengths if missing else ():
            total += length * (keys & missing).bit_count()
        # Make up `minProperties` from the shortest keys, listed or not.
        if (short := self._min_count - count - missing.bit_count() - needs_unlisted) > 0:
            spare = max(self._available - len(seen) - needs_unlisted, 0)
            for length, keys in self._optional_lengths:
                if (needed := short if length < self._unlisted_length else short - spare) <= 0:
                    break
                taken = min(needed, (keys & ~closed).bit_count())
                total, short = total + taken * length, short - taken
            total += short * self._unlisted_length
        return total

    def next_words(self, progress: Progress) -> Iterator[bytes]:
        """The listed keys that may come next."""
        closed, words = progress[0], self._words
        indices: Iterable[int]
        if self._any_order:
            indices = (index for index in range(len(words)) if not closed >> index & 1)
        else:  # Up to the next required key, which is the lowest bit.
            missing = self._required & ~closed
            indices = range(closed.bit_length(), (missing & -missing).bit_length() or len(words))
        if self._is_counted:
            indices = (each for each in indices if self._fits(self._after_listed(progress, each)))
        return map(words.__getitem__, indices)

    def after_word(self, progress: Progress, word: bytes) -> Frames:
        index = self._indices[word]
        after = self.after_entry(self._after_listed(progress, index))
        return self._colon, self._properties[index].value.start, after

    def after_text(self, progress: Progress, number: int, text: bytes) -> Frames:
        after = self.after_entry(self._after_unlisted(progress, text))
        return self._colon, self._others[number][1].start, after

    def seen(self, progress: Progress) -> tuple[bytes, ...]:
        return progress[3]

    def remembers(self, progress: Progress) -> bool:
        # In the schema's order a repeat is harmless, unless it would count towards the minimum.
        return self._any_order or progress[1] + 1 < self._min_count

    def _after_listed(self, progress: Progress, index: int) -> Progress:
        closed, count, needs_unlisted, seen = progress
        closed = closed | 1 << index if self._any_order else (2 << index) - 1
        seen = seen if self.remembers(progress) else ()
        return closed, self._plus_one(count), needs_unlisted, seen

    def _after_unlisted(self, progress: Progress, key: bytes) -> Progress:
        closed, count, _, seen = progress
        seen = (*seen, key) if self.remembers(progress) else ()
        return closed, self._plus_one(count), False, seen

    def _plus_one(self, count: int) -> int:
        return count + (self._max_count is not None or count < self._min_count)

    def _fits(self, progress: Progress) -> bool:
        """Whether the object can still be finished within its bounds on the number of keys."""
        closed, count, needs_unlisted, seen = progress
        missing = (self._required & ~closed).bit_count()
        fewest = max(count + missing + needs_unlisted, self._min_count)
        spare = max(self._available - len(seen), 0)
        if spare < needs_unlisted or (self._max_count is not None and fewest > self._max_count):
            return False
        return count + len(self._words) - closed.bit_count() + spare >= self._min_count


class _ListedKeys(LiteralChoice):
    def __init__(self, owner: Object) -> None:
        super().__init__(owner.scope, (owner.name, "key"))
        self._owner = owner

    def words(self, progress: Progress, prefix: bytes) -> Sequence[bytes]:
        if (words := self.memo.get(key := (self.serial, progress))) is None:
            words = tuple(sorted(self._owner.next_words(progress)))
            self.memo.put(key, words, 8 * len(words) + progress[0].bit_length() // 8)
        return with_prefix(words, prefix)

    def after(self, progress: Progress, word: bytes) -> Frames:
        return self._owner.after_word(progress, word)
