"""Arrays. A count is a place rather than a state, so a bound on it costs nothing."""

from collections.abc import Iterable, Sequence
from itertools import accumulate, product
from typing import Any, NamedTuple

from replique.grammar_service.compiler.frames.containers import Container
from replique.grammar_service.compiler.frames.lexicon import Punctuation
from replique.grammar_service.compiler.frames.rule import NEVER, Frames, Part, Scope


class Array(Container):
    """Progress is the number of items, as far as it matters."""

    def __init__(
        self,
        scope: Scope,
        name: object,
        marks: Punctuation,
        items: Sequence[Part],
        least: int,
        most: int | None,
    ) -> None:
        """The last of `items` stands for all later ones."""
        super().__init__(scope, name, marks.brackets, marks.comma, 0)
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
        marks: Punctuation,
        kinds: Sequence[Sequence[Kind]],
        counts: tuple[int, int | None],
        bounds: Sequence[tuple[int, int | None]],
    ) -> None:
        """`kinds` is by position, and the last stands for all later ones."""
        super().__init__(scope, name, marks.brackets, marks.comma, (0, (0,) * len(bounds)))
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
