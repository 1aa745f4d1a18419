"""Objects: the listed keys in their order, with unlisted ones among or after them."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from itertools import accumulate, islice
from typing import NamedTuple

from replique.grammar_service.compiler.frames.containers import Container
from replique.grammar_service.compiler.frames.distinct import Distinct, Stock, charge_for
from replique.grammar_service.compiler.frames.lexicon import Punctuation
from replique.grammar_service.compiler.frames.rule import NEVER, Frames, Part, Scope
from replique.grammar_service.compiler.frames.words import Words, beginning_with

Progress = tuple[int, int, bool, tuple[bytes, ...]]
"""The next listed key, the count of keys, whether an unlisted one is due, and those written.

Unlisted keys are remembered only until there are enough, since a repeat would not add to the count.
"""


class Member(NamedTuple):
    word: bytes
    """The key, with its quotes."""
    value: Part
    required: bool


class Object(Container):
    def __init__(
        self,
        scope: Scope,
        name: object,
        marks: Punctuation,
        members: Sequence[Member],
        others: Sequence[tuple[Stock, Part]],
        counts: tuple[int, int | None],
        needs_unlisted: bool,
        required_first: bool,
    ) -> None:
        """With `required_first`, no unlisted key comes while a required one is due."""
        super().__init__(scope, name, marks.braces, marks.comma, (0, 0, needs_unlisted, ()))
        self._colon, self._quote = marks.colon, marks.quote
        self._all_members = members
        self._required_first = required_first
        self._least, self._most = counts
        self._listed = _Listed(self)
        self._others = others
        self._unlisted = [
            (Distinct(scope, name, self, number, stock), value)
            for number, (stock, value) in enumerate(others)
        ]

    def parts(self) -> Iterable[Part]:
        return [each.value for each in self._all_members] + [value for _, value in self._others]

    def weigh(self) -> int:
        members = [each for each in self._all_members if each.required or each.value.weight < NEVER]
        self._members = members
        self._places = {member.word: index for index, member in enumerate(members)}
        costs = [len(member.word) + member.value.weight + 2 for member in members]
        optional: dict[int, list[int]] = {}
        for index, member in enumerate(members if self._least else ()):
            if not member.required:
                optional.setdefault(costs[index], []).append(index)
        self._optional = sorted(optional.items())  # Each cost, with the indices that have it.
        # From each index on: how many keys are required, and what they cost.
        due = [cost * each.required for cost, each in zip(costs, members, strict=True)][::-1]
        self._due_costs = [0, *accumulate(due)][::-1]
        self._words = [member.word for member in members]
        self._stops = [len(members)] * (len(members) + 1)  # Just past the next required key.
        for index in reversed(range(len(members))):
            self._stops[index] = index + 1 if members[index].required else self._stops[index + 1]
        self._due_counts = [0, *accumulate(map(bool, due))][::-1]

        # So many distinct unlisted keys, as far as they are needed, cost at most so much each.
        self._supply = self._other_cost = 0
        offers = [(stock.size + value.weight + 2, stock.supply) for stock, value in self._others]
        for cost, supply in sorted(offers):
            if supply and cost < NEVER and self._supply < max(self._least, 1):
                self._supply, self._other_cost = self._supply + supply, cost
        return self.empty_weight() if self._fits(self.start[1][1]) else NEVER

    def entries(self, progress: Progress) -> Sequence[Frames]:
        entries: list[Frames] = []
        if self.next_words(progress, limit=1):
            entries.append(((self._listed, (progress, b"")),))
        must_wait = self._required_first and self._due_counts[progress[0]]
        if self._others and not must_wait and self._fits(self._past(progress, b"any")):
            charge_for(progress[3], self.memo)
            begun = [rule.begin(progress) for rule, value in self._unlisted if value.weight < NEVER]
            entries += [(self._quote, *frames) for frames in begun if frames]
        return entries

    def may_close(self, progress: Progress) -> bool:
        index, count, needs_unlisted, _ = progress
        return not self._due_counts[index] and count >= self._least and not needs_unlisted

    def owed(self, progress: Progress) -> int:
        index, count, needs_unlisted, seen = progress
        total = self._due_costs[index] + self._other_cost * needs_unlisted
        if (short := self._least - count - self._due_counts[index] - needs_unlisted) > 0:
            spare = max(self._supply - len(seen) - needs_unlisted, 0)
            for cost, indices in self._optional:
                if (wanted := short if cost < self._other_cost else short - spare) <= 0:
                    break
                taken = min(wanted, len(indices) - bisect_left(indices, index))
                total, short = total + taken * cost, short - taken
            total += short * self._other_cost
        return total

    def next_words(self, progress: Progress, limit: int = NEVER) -> list[bytes]:
        """The listed keys that may come next."""
        start = progress[0]
        if not self._least and self._most is None:
            return self._words[start : min(self._stops[start], start + limit)]
        indices = range(start, self._stops[start])
        fitting = (index for index in indices if self._fits(self._moved(progress, index + 1)))
        return [self._words[index] for index in islice(fitting, limit)]

    def after_listed(self, progress: Progress, word: bytes) -> Frames:
        index = self._places[word]
        after = self.after_entry(self._moved(progress, index + 1))
        return self._colon, self._members[index].value.start, after

    def after_string(self, progress: Progress, number: int, text: bytes) -> Frames:
        after = self.after_entry(self._past(progress, text))
        return self._colon, self._others[number][1].start, after

    def seen(self, progress: Progress) -> tuple[bytes, ...]:
        return progress[3]

    def remembers(self, progress: Progress) -> bool:
        return progress[1] + 1 < self._least

    def _past(self, progress: Progress, key: bytes) -> Progress:
        index, count, _, seen = self._moved(progress, progress[0])
        return index, count, False, (*seen, key) if count < self._least else ()

    def _moved(self, progress: Progress, index: int) -> Progress:
        _, count, needs_unlisted, seen = progress
        count += self._most is not None or count < self._least
        return index, count, needs_unlisted, seen if count < self._least else ()

    def _fits(self, progress: Progress) -> bool:
        index, count, needs_unlisted, seen = progress
        fewest = max(count + self._due_counts[index] + needs_unlisted, self._least)
        spare = max(self._supply - len(seen), 0)
        if spare < needs_unlisted or (self._most is not None and fewest > self._most):
            return False
        return count + len(self._members) - index + spare >= self._least


class _Listed(Words):
    def __init__(self, owner: Object) -> None:
        super().__init__(owner.scope, (owner.name, "key"))
        self._owner = owner

    def words(self, progress: Progress, typed: bytes) -> Sequence[bytes]:
        if (words := self.memo.get(key := (self.serial, progress))) is None:
            words = tuple(sorted(self._owner.next_words(progress)))
            self.memo.put(key, words, 8 * len(words))
        return beginning_with(words, typed)

    def after(self, progress: Progress, word: bytes) -> Frames:
        return self._owner.after_listed(progress, word)
