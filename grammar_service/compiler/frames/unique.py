"""Arrays whose items must all differ."""

from collections.abc import Iterable, Mapping, Sequence

from replique.grammar_service.compiler.frames.containers import Container
from replique.grammar_service.compiler.frames.distinct import Distinct, Stock, charge_for
from replique.grammar_service.compiler.frames.lexicon import Punctuation
from replique.grammar_service.compiler.frames.rule import NEVER, Frames, Scope
from replique.grammar_service.compiler.frames.words import Words, beginning_with

Seen = frozenset[bytes]
"""The items so far, each in its first spelling, less any opening quote."""


class UniqueArray(Container):
    """Items are listed scalars, or strings from stocks that are too large to list."""

    def __init__(
        self,
        scope: Scope,
        name: object,
        marks: Punctuation,
        values: Sequence[Sequence[bytes]],
        stocks: Sequence[Stock],
        counts: tuple[int, int | None],
    ) -> None:
        """Each value is given by its spellings."""
        super().__init__(scope, name, marks.brackets, marks.comma, frozenset())
        self.work = len(values) // 4
        self._quote = marks.quote
        self._least, self._most = counts
        names = {word: words[0].removeprefix(b'"') for words in values for word in words}
        self._listed = _Unseen(self, names)
        self._strings = [Distinct(scope, name, self, *each) for each in enumerate(stocks)]
        costs = [(min(map(len, words)) + 1, names[words[0]]) for words in values]
        self._cheapest = sorted(costs)[: self._least]
        enough = [stock.size + 1 for stock in stocks if stock.supply >= self._least]
        enough += [cost for cost, _ in self._cheapest[self._least - 1 :]]
        self._cost = min(enough, default=NEVER)
        """At most, of each of the items that are due."""

    def weigh(self) -> int:
        return self.empty_weight()

    def entries(self, seen: Seen) -> Sequence[Frames]:
        if len(seen) == self._most:
            return []
        charge_for(seen, self.memo)
        begun = [rule.begin(seen) for rule in self._strings]
        entries = [(self._quote, *frames) for frames in begun if frames]
        return [*entries, *self._listed.begin(seen)]

    def may_close(self, seen: Seen) -> bool:
        return len(seen) >= self._least

    def owed(self, seen: Seen) -> int:
        due = max(self._least - len(seen), 0)
        if self._strings or self._cost == NEVER:
            return due * self._cost
        return sum([cost for cost, name in self._cheapest if name not in seen][:due])

    def owed_after(self, seen: Seen, names: Iterable[bytes]) -> list[int]:
        """What `owed` gives once each of these has joined `seen`."""
        due = max(self._least - len(seen), 0)
        if self._strings or not due:
            return [max(due - 1, 0) * self._cost for _ in names]
        costs = dict([(name, cost) for cost, name in self._cheapest if name not in seen][:due])
        total, dearest = sum(costs.values()), max(costs.values())
        return [total - costs.get(name, dearest) for name in names]

    def seen(self, progress: Seen) -> Seen:
        return progress

    def remembers(self, progress: Seen) -> bool:
        return True

    def after_string(self, progress: Seen, number: int, text: bytes) -> Frames:
        return (self.after_entry(progress | {text}),)


class _Unseen(Words):
    def __init__(self, array: UniqueArray, names: Mapping[bytes, bytes]) -> None:
        super().__init__(array.scope, (array.name, "item"))
        self._array = array
        self._names = names
        self._words = sorted(names)

    def begin(self, seen: Seen) -> list[Frames]:
        return [((self, (seen, b"")),)] * any(name not in seen for name in self._names.values())

    def words(self, seen: Seen, typed: bytes) -> Sequence[bytes]:
        words = beginning_with(self._words, typed)
        return [word for word in words if self._names[word] not in seen]

    def after(self, seen: Seen, word: bytes) -> Frames:
        return self._array.after_string(seen, 0, self._names[word])

    def _distances(self, seen: Seen, typed: bytes) -> Iterable[int]:
        words = self.words(seen, typed)
        owed = self._array.owed_after(seen, map(self._names.__getitem__, words))
        return [len(word) - len(typed) + rest + 1 for word, rest in zip(words, owed, strict=True)]
