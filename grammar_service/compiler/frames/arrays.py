"""JSON arrays. The item count is a counter in the position, so a large bound builds nothing."""

from collections.abc import Iterable, Sequence
from itertools import accumulate, product
from typing import Any, NamedTuple

from replique.grammar_service.compiler.frames.containers import Container
from replique.grammar_service.compiler.frames.lexicon import Punctuation
from replique.grammar_service.compiler.frames.rule import INFINITE, Frames, Scope, Symbol


class Array(Container):
    """Progress is the number of items. It stops rising once no bound depends on it."""

    def __init__(
        self,
        scope: Scope,
        name: object,
        punctuation: Punctuation,
        items: Sequence[Symbol],
        min_count: int,
        max_count: int | None,
    ) -> None:
        """The last of `items` stands for all later ones."""
        super().__init__(scope, name, punctuation.brackets, punctuation.comma, 0)
        self._items = items
        self._last = len(items) - 1
        self._min_count = min_count
        self._max_count = self._limit = max_count

    def symbols(self) -> Iterable[Symbol]:
        return self._items

    def update_min_length(self) -> int:
        ends = [index for index, item in enumerate(self._items) if item.min_length == INFINITE]
        self._max_count = min(ends if self._limit is None else [*ends, self._limit], default=None)
        self._sums = [0, *accumulate(item.min_length + 1 for item in self._items)]
        return self.min_total_length()

    def entries(self, count: int) -> Sequence[Frames]:
        if count == self._max_count:
            return []
        matters = self._max_count is not None or count < max(self._min_count, self._last)
        return [(self._items[min(count, self._last)].start, self.after_entry(count + matters))]

    def may_close(self, count: int) -> bool:
        return count >= self._min_count

    def min_remaining(self, count: int) -> int:
        if self._max_count is not None and self._max_count < self._min_count:
            return INFINITE
        return (
            self._sum_up_to(self._min_count) - self._sum_up_to(count)
            if count < self._min_count
            else 0
        )

    def simplify(self, position: tuple[int, int]) -> tuple[int, int]:
        phase, count = position
        below = count < self._min_count
        bound = self._min_count if below else self._max_count
        plain = self._last if below else max(self._min_count, self._last)
        is_far = bound is not None and bound - count > self.scope.trie.lookahead
        return (phase, plain) if is_far and count > plain else position

    def _sum_up_to(self, count: int) -> int:
        return self._sums[min(count, self._last)] + max(count - self._last, 0) * (
            self._items[-1].min_length + 1
        )


class ItemCase(NamedTuple):
    """Items that match the same `contains` subschemas."""

    item: Symbol
    counted: tuple[bool, ...]


class ContainsArray(Container):
    """An array with `contains`. Progress is the item count, and a counter for each `contains`."""

    def __init__(
        self,
        scope: Scope,
        name: object,
        punctuation: Punctuation,
        cases: Sequence[Sequence[ItemCase]],
        counts: tuple[int, int | None],
        bounds: Sequence[tuple[int, int | None]],
    ) -> None:
        """`cases` is by item index, and the last entry stands for all later items."""
        super().__init__(
            scope, name, punctuation.brackets, punctuation.comma, (0, (0,) * len(bounds))
        )
        self._cases = cases
        self._min_count, self._max_count = counts
        self._bounds = bounds
        self._horizon = (
            max(self._min_count, len(cases) - 1) if self._max_count is None else self._max_count
        )
        self._ranges = [
            range(min_count if max_count is None else max_count, -1, -1)
            for min_count, max_count in bounds
        ]
        self.work = (self._horizon + 1) * max(1, *map(len, cases))
        for counters in self._ranges:
            self.work *= counters.start + 1

    def symbols(self) -> Iterable[Symbol]:
        return [case.item for cases in self._cases for case in cases]

    def update_min_length(self) -> int:
        # Dynamic programming, from the highest counts down.
        self._min_remaining: dict[Any, int] = {}
        for progress in product(range(self._horizon, -1, -1), product(*self._ranges)):
            costs = (
                item.min_length + 1 + self.min_remaining(after)
                for item, after in self._moves(progress)
            )
            self._min_remaining[progress] = (
                0 if self.may_close(progress) else min(costs, default=INFINITE)
            )
        return self.min_total_length()

    def entries(self, progress: Any) -> Sequence[Frames]:
        return [(item.start, self.after_entry(after)) for item, after in self._moves(progress)]

    def may_close(self, progress: Any) -> bool:
        count, counters = progress
        pairs = zip(counters, self._bounds, strict=True)
        return count >= self._min_count and all(
            counter >= min_count for counter, (min_count, _) in pairs
        )

    def min_remaining(self, progress: Any) -> int:
        return self._min_remaining.get(progress, INFINITE)

    def _moves(self, progress: Any) -> Iterable[tuple[Symbol, Any]]:
        count, counters = progress
        if count == self._max_count:
            return
        for item, counted in self._cases[min(count, len(self._cases) - 1)]:
            raised = tuple(
                min(counter + step, min_count) if max_count is None else counter + step
                for counter, step, (min_count, max_count) in zip(
                    counters, counted, self._bounds, strict=True
                )
            )
            after = min(count + 1, self._horizon), raised
            if item.min_length < INFINITE and self.min_remaining(after) < INFINITE:
                yield item, after
