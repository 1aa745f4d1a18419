"""JSON objects: the listed keys in the schema's order, with unlisted keys among or after them."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from itertools import accumulate, islice
from typing import NamedTuple

from replique.grammar_service.compiler.frames.containers import Container
from replique.grammar_service.compiler.frames.distinct import (
    DistinctString,
    StringPool,
    charge_seen,
)
from replique.grammar_service.compiler.frames.lexicon import Punctuation
from replique.grammar_service.compiler.frames.literals import LiteralChoice, with_prefix
from replique.grammar_service.compiler.frames.rule import INFINITE, Frames, Scope, Symbol

Progress = tuple[int, int, bool, tuple[bytes, ...]]
"""The next listed key's index, the key count, whether an unlisted key is owed, and those seen.

Unlisted keys are remembered only until `minProperties` is met, since a repeat does not count.
"""


class Property(NamedTuple):
    word: bytes
    """The key, with its quotes."""
    value: Symbol
    required: bool


class Object(Container):
    def __init__(
        self,
        scope: Scope,
        name: object,
        punctuation: Punctuation,
        properties: Sequence[Property],
        others: Sequence[tuple[StringPool, Symbol]],
        counts: tuple[int, int | None],
        needs_unlisted: bool,
        required_first: bool,
    ) -> None:
        """With `required_first`, unlisted keys come only after all the required ones."""
        super().__init__(
            scope, name, punctuation.braces, punctuation.comma, (0, 0, needs_unlisted, ())
        )
        self._colon, self._quote = punctuation.colon, punctuation.quote
        self._all_properties = properties
        self._required_first = required_first
        self._min_count, self._max_count = counts
        self._listed = _ListedKeys(self)
        self._others = others
        self._unlisted = [
            (DistinctString(scope, name, self, number, pool), value)
            for number, (pool, value) in enumerate(others)
        ]

    def symbols(self) -> Iterable[Symbol]:
        return [each.value for each in self._all_properties] + [value for _, value in self._others]

    def update_min_length(self) -> int:
        properties = [
            each
            for each in self._all_properties
            if each.required or each.value.min_length < INFINITE
        ]
        self._properties = properties
        self._indices = {prop.word: index for index, prop in enumerate(properties)}
        costs = [len(prop.word) + prop.value.min_length + 2 for prop in properties]
        optional: dict[int, list[int]] = {}
        for index, prop in enumerate(properties if self._min_count else ()):
            if not prop.required:
                optional.setdefault(costs[index], []).append(index)
        self._optional = sorted(optional.items())  # Each cost, with the indices that have it.
        # From each index on: how many keys are required, and what they cost.
        due = [cost * each.required for cost, each in zip(costs, properties, strict=True)][::-1]
        self._due_costs = [0, *accumulate(due)][::-1]
        self._words = [prop.word for prop in properties]
        self._stops = [len(properties)] * (len(properties) + 1)  # Just past the next required key.
        for index in reversed(range(len(properties))):
            self._stops[index] = index + 1 if properties[index].required else self._stops[index + 1]
        self._due_counts = [0, *accumulate(map(bool, due))][::-1]

        # How many distinct unlisted keys exist, counted up to the need, and the dearest one's cost.
        self._available = self._other_cost = 0
        offers = [
            (pool.size + value.min_length + 2, pool.available) for pool, value in self._others
        ]
        for cost, available in sorted(offers):
            if available and cost < INFINITE and self._available < max(self._min_count, 1):
                self._available, self._other_cost = self._available + available, cost
        return self.min_total_length() if self._fits(self.start[1][1]) else INFINITE

    def entries(self, progress: Progress) -> Sequence[Frames]:
        entries: list[Frames] = []
        if self.next_words(progress, limit=1):
            entries.append(((self._listed, (progress, b"")),))
        must_wait = self._required_first and self._due_counts[progress[0]]
        if self._others and not must_wait and self._fits(self._past(progress, b"any")):
            charge_seen(progress[3], self.memo)
            begun = [
                rule.begin(progress)
                for rule, value in self._unlisted
                if value.min_length < INFINITE
            ]
            entries += [(self._quote, *frames) for frames in begun if frames]
        return entries

    def may_close(self, progress: Progress) -> bool:
        index, count, needs_unlisted, _ = progress
        return not self._due_counts[index] and count >= self._min_count and not needs_unlisted

    def min_remaining(self, progress: Progress) -> int:
        index, count, needs_unlisted, seen = progress
        total = self._due_costs[index] + self._other_cost * needs_unlisted
        if (short := self._min_count - count - self._due_counts[index] - needs_unlisted) > 0:
            spare = max(self._available - len(seen) - needs_unlisted, 0)
            for cost, indices in self._optional:
                if (needed := short if cost < self._other_cost else short - spare) <= 0:
                    break
                taken = min(needed, len(indices) - bisect_left(indices, index))
                total, short = total + taken * cost, short - taken
            total += short * self._other_cost
        return total

    def next_words(self, progress: Progress, limit: int = INFINITE) -> list[bytes]:
        """The listed keys that may come next."""
        start = progress[0]
        if not self._min_count and self._max_count is None:
            return self._words[start : min(self._stops[start], start + limit)]
        indices = range(start, self._stops[start])
        fitting = (index for index in indices if self._fits(self._moved(progress, index + 1)))
        return [self._words[index] for index in islice(fitting, limit)]

    def after_listed(self, progress: Progress, word: bytes) -> Frames:
        index = self._indices[word]
        after = self.after_entry(self._moved(progress, index + 1))
        return self._colon, self._properties[index].value.start, after

    def after_string(self, progress: Progress, number: int, text: bytes) -> Frames:
        after = self.after_entry(self._past(progress, text))
        return self._colon, self._others[number][1].start, after

    def seen(self, progress: Progress) -> tuple[bytes, ...]:
        return progress[3]

    def remembers(self, progress: Progress) -> bool:
        return progress[1] + 1 < self._min_count

    def _past(self, progress: Progress, key: bytes) -> Progress:
        index, count, _, seen = self._moved(progress, progress[0])
        return index, count, False, (*seen, key) if count < self._min_count else ()

    def _moved(self, progress: Progress, index: int) -> Progress:
        _, count, needs_unlisted, seen = progress
        count += self._max_count is not None or count < self._min_count
        return index, count, needs_unlisted, seen if count < self._min_count else ()

    def _fits(self, progress: Progress) -> bool:
        index, count, needs_unlisted, seen = progress
        fewest = max(count + self._due_counts[index] + needs_unlisted, self._min_count)
        spare = max(self._available - len(seen), 0)
        if spare < needs_unlisted or (self._max_count is not None and fewest > self._max_count):
            return False
        return count + len(self._properties) - index + spare >= self._min_count


class _ListedKeys(LiteralChoice):
    def __init__(self, owner: Object) -> None:
        super().__init__(owner.scope, (owner.name, "key"))
        self._owner = owner

    def words(self, progress: Progress, prefix: bytes) -> Sequence[bytes]:
        if (words := self.memo.get(key := (self.serial, progress))) is None:
            words = tuple(sorted(self._owner.next_words(progress)))
            self.memo.put(key, words, 8 * len(words))
        return with_prefix(words, prefix)

    def after(self, progress: Progress, word: bytes) -> Frames:
        return self._owner.after_listed(progress, word)
