"""What the rest of the compiler needs of an automaton."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from replique.grammar_service.compiler.automata.characters import Partition
from replique.grammar_service.compiler.cache import Memo
from replique.grammar_service.compiler.digests import Digestible
from replique.grammar_service.compiler.tokens.spelling import (
    bytes_to_finish,
    interval_of,
    possible_intervals,
    spell,
)
from replique.grammar_service.compiler.work import Meter

CHARACTER = 1 << 64
"""A text's weight is CHARACTER for each character plus 1 for each byte: `divmod` parts them."""

STEP_BYTES = 200
"""The memory that one step of building leaves behind."""


class State(Digestible):
    __slots__ = ("__weakref__", "accepting", "weight")
    accepting: bool
    weight: int
    """Of the lightest text that leads from here to acceptance. There always is one."""


class Row(NamedTuple):
    targets: tuple[State | None, ...]
    """For each class of characters, the next state, if it can still reach acceptance."""
    work: int


class Automaton(Digestible, ABC):
    """States stay valid for as long as someone holds them. Rows may be forgotten at any time."""

    start: State | None
    """None if no text is accepted."""
    partition: Partition
    most: int | None = None
    """A bound on characters that is not in the states: whoever steps through them keeps it."""

    def __init__(self, name: object, spelling: int, memo: Memo) -> None:
        self.name = name
        self.spelling = spelling
        self.memo = memo
        self.work = 0
        """The steps that it took to construct, noted by whoever shares it."""

    def describe(self) -> object:
        return self.name

    @abstractmethod
    def build_row(self, state: State) -> Row: ...

    def row(self, state: State) -> Row:
        row = self.memo.get(state)
        if row is None:
            row = self.build_row(state)
            self.memo.put(state, row, row.work * STEP_BYTES + 8 * len(row.targets))
        return row

    def simplify(
        self, state: State, room: int | None, keep_weight: bool
    ) -> tuple[State, int | None]:
        """A commoner state and bound on characters, which no one token can tell from these.

        With `keep_weight`, the weight after every token falls by as much as the state's does.
        """
        return state, room

    def fallback(self, state: State) -> State | None:
        """If plainly no text leads from `state` to a dead end: a state as heavy as any it meets."""
        return None

    def step(self, state: State, character: int) -> State | None:
        partition = self.partition
        return self.row(state).targets[partition.classes[interval_of(partition.starts, character)]]

    def only_next(self, state: State) -> bytes:
        """The spelling of the one character that leads on from `state`, if there is just one."""
        live = [number for number, target in enumerate(self.row(state).targets) if target]
        only = self.partition.singles.get(live[0]) if len(live) == 1 else None
        return b"" if only is None else spell(chr(only), self.spelling)

    def accepts(self, text: str, meter: Meter, met: set[State]) -> bool:
        """Spends the work of each row once, unless its state is among those `met` before."""
        state = self.start if self.most is None or len(text) <= self.most else None
        for character in text:
            if state is None:
                return False
            if state not in met:
                met.add(state)
                meter.spend(self.row(state).work)
            state = self.step(state, ord(character))
        return state is not None and state.accepting

    def lightest_ending(self, state: State, pending: int) -> int | None:
        """The state's weight, given that a character may be under way; None at a dead end."""
        if not pending:
            return state.weight
        targets, classes = self.row(state).targets, self.partition.classes
        endings = (
            CHARACTER + extra + target.weight
            for interval in range(*possible_intervals(self.partition.starts, pending))
            if (target := targets[classes[interval]])
            and (extra := bytes_to_finish(pending, interval))
        )
        return min(endings, default=None)
