"""Arrays, and what they have in common with objects. A count is a place, so a bound costs nothing."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, product
from typing import Any, NamedTuple

from replique.grammar_service.compiler.frames.lexicon import Brackets, Lexicon
from replique.grammar_service.compiler.frames.rule import NEVER, Frame, Frames, Part, Rule, Scope
from replique.grammar_service.compiler.frames.words import Words, beginning_with

_OUTSIDE, _OPENED, _AFTER_ENTRY = range(3)


class Container(Rule, Part):
    """Entries between brackets. A place is a phase and a *progress*, which subclasses define."""

    def __init__(
        self, scope: Scope, name: object, brackets: Brackets, comma: Frame, progress: Any
    ) -> None:
        super().__init__(scope, name)
        self.start = self, (_OUTSIDE, progress)
        self._brackets = brackets
        self._comma = comma

    def entries(self, progress: Any) -> Sequence[Frames]:
        """The ways to go on with an entry. Each leads to `after_entry`."""
        raise NotImplementedError

    def may_close(self, progress: Any) -> bool:
        raise NotImplementedError

    def owed(self, progress: Any) -> int:
        """Bytes enough for the entries still due, with a comma each; NEVER or more if none are."""
        raise NotImplementedError

    def after_entry(self, progress: Any) -> Frame:
        return self, (_AFTER_ENTRY, progress)

    def empty_weight(self) -> int:
        """Two brackets, and one comma fewer than there are entries."""
        return min(max(self.owed(self.start[1][1]), 1) + 1, NEVER)

    def options(self, place: tuple[int, Any]) -> Sequence[Frames]:
        phase, progress = place
        if phase == _OUTSIDE:
            return [(self._brackets.opening, (self, (_OPENED, progress)))]
        if phase == _OPENED:
            options, closing = list(self.entries(progress)), self._brackets.closing
        else:
            options = [(self._comma, *entry) for entry in self.entries(progress)]
            closing = self._brackets.gap_and_closing
        if self.may_close(progress):
            options.append((closing,))
        return options

    def distance(self, place: tuple[int, Any]) -> int:
        phase, progress = place
        if phase == _AFTER_ENTRY:
            return self.owed(progress) + 1
        return self.weight - (phase == _OPENED)


class Array(Container):
    """Progress is the number of items, as far as it matters."""

    def __init__(
        self,
        scope: Scope,
        name: object,
        lexicon: Lexicon,
        items: Sequence[Part],
        least: int,
        most: int | None,
    ) -> None:
        """The last of `items` stands for all later ones."""
        super().__init__(scope, name, lexicon.brackets, lexicon.comma, 0)
        self._items = items
        self._last = len(items) - 1
        self._least = least
        self._most = self._limit = most

    def parts(self) -> Iterable[Part]:
        return self._items

    def weigh(self) -> int:
        ends = [index for index, item in enumerate(self._items) if item.weight == NEVER]
        self._most = min(ends if self._limit is None else [*ends, self._limit], default=None)
        self._sums = [0, *accumulate(item.weight + 1 for item in self._items)]
        return self.empty_weight()

    def entries(self, count: int) -> Sequence[Frames]:
        if count == self._most:
            return []
        matters = self._most is not None or count < max(self._least, self._last)
        return [(self._items[min(count, self._last)].start, self.after_entry(count + matters))]

    def may_close(self, count: int) -> bool:
        return count >= self._least

    def owed(self, count: int) -> int:
        if self._most is not None and self._most < self._least:
            return NEVER
        return self._sum_up_to(self._least) - self._sum_up_to(count) if count < self._least else 0

    def simplify(self, place: tuple[int, int]) -> tuple[int, int]:
        phase, count = place
        below = count < self._least
        bound = self._least if below else self._most
        plain = self._last if below else max(self._least, self._last)
        is_far = bound is not None and bound - count > self.scope.trie.reach
        return (phase, plain) if is_far and count > plain else place

    def _sum_up_to(self, count: int) -> int:
        return self._sums[min(count, self._last)] + max(count - self._last, 0) * (
            self._items[-1].weight + 1
        )


class Kind(NamedTuple):
    """Items that count towards the same tallies."""

    item: Part
    counted: tuple[bool, ...]


class TalliedArray(Container):
    """An array with `contains`. Progress is the number of items and each tally."""

    def __init__(
        self,
        scope: Scope,
        name: object,
        lexicon: Lexicon,
        kinds: Sequence[Sequence[Kind]],
        counts: tuple[int, int | None],
        bounds: Sequence[tuple[int, int | None]],
    ) -> None:
        """`kinds` is by position, and the last stands for all later ones."""
        super().__init__(scope, name, lexicon.brackets, lexicon.comma, (0, (0,) * len(bounds)))
        self._kinds = kinds
        self._least, self._most = counts
        self._bounds = bounds
        self._horizon = max(self._least, len(kinds) - 1) if self._most is None else self._most
        self._ranges = [range(least if most is None else most, -1, -1) for least, most in bounds]
        self.work = (self._horizon + 1) * max(1, *map(len, kinds))
        for tallies in self._ranges:
            self.work *= tallies.start + 1

    def parts(self) -> Iterable[Part]:
        return [kind.item for kinds in self._kinds for kind in kinds]

    def weigh(self) -> int:
        # Backwards, so that every progress comes after those it can lead to, other than itself.
        self._owed: dict[Any, int] = {}
        for progress in product(range(self._horizon, -1, -1), product(*self._ranges)):
            costs = (item.weight + 1 + self.owed(after) for item, after in self._moves(progress))
            self._owed[progress] = 0 if self.may_close(progress) else min(costs, default=NEVER)
        return self.empty_weight()

    def entries(self, progress: Any) -> Sequence[Frames]:
        return [(item.start, self.after_entry(after)) for item, after in self._moves(progress)]

    def may_close(self, progress: Any) -> bool:
        count, tallies = progress
        pairs = zip(tallies, self._bounds, strict=True)
        return count >= self._least and all(tally >= least for tally, (least, _) in pairs)

    def owed(self, progress: Any) -> int:
        return self._owed.get(progress, NEVER)

    def _moves(self, progress: Any) -> Iterable[tuple[Part, Any]]:
        count, tallies = progress
        if count == self._most:
            return
        for item, counted in self._kinds[min(count, len(self._kinds) - 1)]:
            raised = tuple(
                min(tally + step, least) if most is None else tally + step
                for tally, step, (least, most) in zip(tallies, counted, self._bounds, strict=True)
            )
            after = min(count + 1, self._horizon), raised
            if item.weight < NEVER and self.owed(after) < NEVER:
                yield item, after


class UniqueArray(Container):
    """Distinct items out of some scalars. Progress has a bit for each value used."""

    def __init__(
        self,
        scope: Scope,
        name: object,
        lexicon: Lexicon,
        values: Sequence[Sequence[bytes]],
        least: int,
        most: int | None,
    ) -> None:
        """Each value is given by its spellings."""
        super().__init__(scope, name, lexicon.brackets, lexicon.comma, 0)
        values = sorted(values, key=lambda words: min(map(len, words)))
        self._costs = [min(map(len, words)) + 1 for words in values]
        self._least = least
        self._most = len(values) if most is None else min(most, len(values))
        numbers = {word: number for number, words in enumerate(values) for word in words}
        self._unused = _Unused(self, numbers)

    def weigh(self) -> int:
        return self.empty_weight() if self._least <= self._most else NEVER

    def entries(self, used: int) -> Sequence[Frames]:
        return [((self._unused, (used, b"")),)] if used.bit_count() < self._most else []

    def may_close(self, used: int) -> bool:
        return used.bit_count() >= self._least

    def owed(self, used: int) -> int:
        if (due := self._least - used.bit_count()) <= 0:
            return 0
        cheapest = enumerate(self._costs[: self._least])
        return sum([cost for number, cost in cheapest if not used >> number & 1][:due])


class _Unused(Words):
    def __init__(self, array: UniqueArray, numbers: Mapping[bytes, int]) -> None:
        super().__init__(array.scope, (array.name, "item"))
        self._array = array
        self._numbers = numbers
        self._words = sorted(numbers)

    def words(self, used: int, typed: bytes) -> Sequence[bytes]:
        words = beginning_with(self._words, typed)
        return [word for word in words if not used >> self._numbers[word] & 1]

    def after(self, used: int, word: bytes) -> Frames:
        return (self._array.after_entry(used | 1 << self._numbers[word]),)
