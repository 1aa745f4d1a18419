"""`uniqueItems`: arrays that remember their items, and leave those out of later masks."""

from collections.abc import Iterable, Mapping, Sequence

from replique.grammar_service.compiler.frames.containers import Container
from replique.grammar_service.compiler.frames.distinct import (
    DistinctString,
    Pool,
    charge_seen,
)
from replique.grammar_service.compiler.frames.distinct_integers import DistinctInteger
from replique.grammar_service.compiler.frames.lexicon import Punctuation
from replique.grammar_service.compiler.frames.literals import LiteralChoice, with_prefix
from replique.grammar_service.compiler.frames.rule import INFINITE, Frames, Scope

Seen = frozenset[bytes]
"""The items so far, each in its first encoding, without a string's opening quote."""


class UniqueArray(Container):
    """Items are listed scalars, or strings and integers from pools that are too large to list."""

    separators = b","

    def __init__(
        self,
        scope: Scope,
        name: object,
        punctuation: Punctuation,
        values: Sequence[Sequence[bytes]],
        strings: Sequence[Pool | None],
        integers: Sequence[Pool | None],
        counts: tuple[int, int | None],
    ) -> None:
        """Each value is a list of its encodings, such as `1` and `1.0`."""
        super().__init__(scope, name, punctuation.brackets, punctuation.comma, frozenset())
        self.work = len(values) // 4
        self._quote = punctuation.quote
        self._min_count, self._max_count = counts
        names = {word: words[0].removeprefix(b'"') for words in values for word in words}
        self._listed = _UnseenItems(self, names)
        pools = [pool for pool in (*strings, *integers) if pool]
        self._pools = [
            (DistinctString if pool.lexeme.is_quoted else DistinctInteger)(
                scope, name, self, number, pool
            )
            for number, pool in enumerate(pools)
        ]
        costs = [(min(map(len, words)) + 1, names[words[0]]) for words in values]
        self._cheapest = sorted(costs)[: self._min_count]
        enough = [pool.size + 1 for pool in pools if pool.available >= self._min_count]
        enough += [cost for cost, _ in self._cheapest[self._min_count - 1 :]]
        self._cost = min(enough, default=INFINITE)
        """An upper bound on the bytes of each item that `minItems` still requires."""

    def update_min_length(self) -> int:
        return self.min_total_length()

    def entries(self, seen: Seen) -> Sequence[Frames]:
        if len(seen) == self._max_count:
            return []
        charge_seen(seen, self.memo)
        entries = self._listed.begin(seen)
        for rule in self._pools:
            if frames := rule.begin(seen):
                entries.append((self._quote, *frames) if rule.lexeme.is_quoted else frames)
        return entries

    def may_close(self, seen: Seen) -> bool:
        return len(seen) >= self._min_count

    def min_remaining(self, seen: Seen) -> int:
        due = max(self._min_count - len(seen), 0)
        if self._pools or self._cost == INFINITE:
            return due * self._cost
        return sum([cost for cost, name in self._cheapest if name not in seen][:due])

    def min_remaining_after(self, seen: Seen, names: Iterable[bytes]) -> list[int]:
        """For each of `names`, the `min_remaining` after that item."""
        due = max(self._min_count - len(seen), 0)
        if self._pools or not due:
            return [max(due - 1, 0) * self._cost for _ in names]
        costs = dict([(name, cost) for cost, name in self._cheapest if name not in seen][:due])
        total, dearest = sum(costs.values()), max(costs.values())
        return [total - costs.get(name, dearest) for name in names]

    def seen(self, progress: Seen) -> Seen:
        return progress

    def remembers(self, progress: Seen) -> bool:
        return True

    def after_text(self, progress: Seen, number: int, text: bytes) -> Frames:
        return (self.after_entry(progress | {text}),)


class _UnseenItems(LiteralChoice):
    def __init__(self, array: UniqueArray, names: Mapping[bytes, bytes]) -> None:
        super().__init__(array.scope, (array.name, "item"))
        self._array = array
        self._names = names
        self._words = sorted(names)

    def begin(self, seen: Seen) -> list[Frames]:
        return [((self, (seen, b"")),)] * any(name not in seen for name in self._names.values())

    def words(self, seen: Seen, prefix: bytes) -> Sequence[bytes]:
        words = with_prefix(self._words, prefix)
        return [word for word in words if self._names[word] not in seen]

    def after(self, seen: Seen, word: bytes) -> Frames:
        return self._array.after_text(seen, 0, self._names[word])

    def _distances(self, seen: Seen, prefix: bytes) -> Iterable[int]:
        words = self.words(seen, prefix)
        min_remaining = self._array.min_remaining_after(seen, map(self._names.__getitem__, words))
        return [
            len(word) - len(prefix) + rest + 1
            for word, rest in zip(words, min_remaining, strict=True)
        ]
