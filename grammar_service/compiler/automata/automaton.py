"""The interface of a lazy DFA whose states know their shortest distance to acceptance."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from replique.grammar_service.compiler.automata.characters import Partition
from replique.grammar_service.compiler.cache import Memo
from replique.grammar_service.compiler.digests import HasDigest
from replique.grammar_service.compiler.tokens.encoding import (
    bytes_to_finish,
    encode,
    interval_of,
    possible_intervals,
)
from replique.grammar_service.compiler.work import Meter

CHARACTER = 1 << 64
"""A text weighs CHARACTER for each character plus 1 for each byte. `divmod` gives both counts."""

STEP_BYTES = 200
"""The memory charged to the cache for each step of work."""


class State(HasDigest):
    __slots__ = ("__weakref__", "accepting", "weight")
    accepting: bool
    weight: int
    """The weight of the shortest text from here to acceptance. Dead states are never handed out."""


class Row(NamedTuple):
    """One state's row of the transition table."""

    targets: tuple[State | None, ...]
    """For each class of characters, the next state, or None if that is dead."""
    work: int


class Bracket(NamedTuple):
    """Two states that many counts have in common, on either side of one that has counts."""

    narrow: State
    """A token that it allows, without ending the text, is allowed."""
    wide: State
    """A token that it forbids is forbidden."""
    max_bytes: int
    """The weight after any character is at most so many bytes."""


class Automaton(HasDigest, ABC):
    """A state stays valid while it is referenced. Its row may be evicted and built again."""

    start: State | None
    """None if no text is accepted."""
    partition: Partition
    most: int | None = None
    """A limit on the text's characters. The states do not count them, so the caller must."""
    row_work = sys.maxsize
    """The limit on a row that is built outside any walk or compilation."""

    def __init__(self, name: object, encoding: int, memo: Memo) -> None:
        self.name = name
        self.encoding = encoding
        self.memo = memo
        self.work = 0
        """The steps that its construction took, charged again to each grammar that reuses it."""

    def digest_key(self) -> object:
        return self.name

    @abstractmethod
    def targets(self, state: State, meter: Meter) -> Sequence[State | None]:
        """Build a row. What it charges to `meter` must not depend on what is cached."""

    def row(self, state: State, meter: Meter | None = None) -> Row:
        """`meter` is charged the row's work, whether or not the row is cached."""
        row: Row | None = self.memo.get(state)
        if row is None:
            meter = meter or Meter("mask_work", self.row_work)
            before = meter.spent
            row = Row(tuple(self.targets(state, meter)), meter.spent - before)
            self.memo.put(state, row, row.work * STEP_BYTES + 8 * len(row.targets))
        elif meter:
            meter.spend(row.work)
        return row

    def simplify(
        self, state: State, room: int | None, keep_weight: bool
    ) -> tuple[State, int | None]:
        """A canonical state and length limit that allow the same tokens, to share cached masks.

        With `keep_weight`, the weights after any token differ by what the two states' weights do.
        """
        return state, room

    def fallback(self, state: State) -> State | None:
        """For a state that no text can kill, as in a search: the heaviest state that it can reach.

        None if that is not evident from the state.
        """
        return None

    def bracket(self, state: State, cap: int, meter: Meter) -> Bracket | None:
        """None unless the state has large counts. The narrow side counts no higher than `cap`."""
        return None

    def step(self, state: State, character: int) -> State | None:
        partition = self.partition
        return self.row(state).targets[partition.classes[interval_of(partition.starts, character)]]

    def only_next(self, state: State) -> bytes:
        """The bytes of the one character that leads on from `state`, if there is just one."""
        live = [number for number, target in enumerate(self.row(state).targets) if target]
        only = self.partition.singles.get(live[0]) if len(live) == 1 else None
        return b"" if only is None else encode(chr(only), self.encoding)

    def accepts(self, text: str, meter: Meter, met: set[State]) -> bool:
        """Charges `meter` for the row of each state that is not yet in `met`, and adds it there."""
        state = self.start if self.most is None or len(text) <= self.most else None
        for character in text:
            if state is None:
                return False
            if state not in met:
                met.add(state)
                self.row(state, meter)
            state = self.step(state, ord(character))
        return state is not None and state.accepting

    def lightest_ending(self, state: State, pending: int) -> int | None:
        """The state's weight when a character may be half written, or None at a dead end."""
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
