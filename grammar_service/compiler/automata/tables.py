"""A breadth-first walk of a lazy DFA over the token trie, building rows as the walk needs them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, cast

import numpy as np

from replique.grammar_service.compiler.automata.automaton import CHARACTER, Automaton, State
from replique.grammar_service.compiler.tokens import walks
from replique.grammar_service.compiler.tokens.groups import as_words
from replique.grammar_service.compiler.tokens.sets import TokenSet
from replique.grammar_service.compiler.tokens.trie import ROOT, Int32Array, Nodes, Trie
from replique.grammar_service.compiler.work import Meter, checkpoint

NO_WORDS = np.zeros(0, np.int32)

_NODES_PER_STEP = 128
_STRIDE = 1 << 15
"""The nodes that a walk may queue between checkpoints."""


class WalkResult(NamedTuple):
    """The result of one walk, before any length limit is applied."""

    body: TokenSet
    """The tokens that end inside the text."""
    ends: Nodes
    """The trie nodes at which the text may end."""
    needs: Int32Array
    """For each of those nodes, the characters read on the way to it."""
    most_need: int
    most_distance: int
    work: int


class Table:
    """The transition table of the states that one walk has reached, numbered from 0."""

    def __init__(
        self,
        automaton: Automaton,
        start: State,
        meter: Meter,
        skips: bool = False,
        around: Sequence[State] = (),
    ) -> None:
        self.rows = np.zeros((16, walks.TARGETS + len(automaton.partition.signatures)), np.int32)
        self.meter = meter
        self.heaviest = max((state.weight // CHARACTER for state in around), default=0)
        """The most characters still needed after any skipped token."""
        self.automaton = automaton
        self._is_safe = bool(around)
        self._seeks_fallbacks = skips and not around
        self.states: list[State] = []
        self._numbers: dict[State | None, int] = {None: -1}
        self._add([start])

    def build(self, wanted: list[int]) -> None:
        numbers = self._numbers
        for number in wanted:
            row = self.automaton.row(self.states[number], self.meter)
            new = [each for each in dict.fromkeys(row.targets) if each and each not in numbers]
            if new:
                self._add(new)
            self.rows[number, walks.TARGETS :] = [numbers[target] for target in row.targets]
            self.rows[number, walks.STATUS] = walks.BUILT

    def _add(self, states: list[State]) -> None:
        start = len(self.states)
        self.states += states
        while len(self.states) > len(self.rows):
            self.rows = np.concatenate([self.rows, np.zeros_like(self.rows)])
        facts = []
        for number, state in enumerate(states, start):
            self._numbers[state] = number
            characters, size = (min(each, walks.FAR) for each in divmod(state.weight, CHARACTER))
            if fallback := self._seeks_fallbacks and self.automaton.fallback(state):
                self.heaviest = max(self.heaviest, fallback.weight // CHARACTER)
            facts.append((state.accepting, characters, size, self._is_safe or bool(fallback)))
        self.rows[start : len(self.states), walks.ACCEPTING : walks.TARGETS] = facts


@contextmanager
def search(
    trie: Trie,
    table: Table,
    is_last: bool,
    arrays: tuple[Any, ...],
    frontier: Nodes = ROOT,
    pending: int = 0,
    safe: int = 0,
    skipped: Int32Array = NO_WORDS,
) -> Iterator[tuple[Int32Array, WalkResult]]:
    """The tokens found, which are valid within the block, and a result without its body."""
    reading = (table.automaton.encoding, *table.automaton.partition.arrays)
    skipping = as_words(safe), skipped
    queue, head = trie.acquire_queue(), 0
    tail = origins = len(frontier) // 4
    queue[:tail] = 0, 0, 0, pending
    queue[:tail, walks.NODE] = np.frombuffer(frontier, np.int32)
    table.build([0])
    while True:
        head, tail = walks.walk_text(
            arrays, reading, table.rows, *skipping, queue[: tail + _STRIDE], head, tail
        )
        if head == tail:
            break
        checkpoint()
        table.build((table.rows[:, walks.STATUS] == walks.WANTED).nonzero()[0].tolist())
        if tail + 256 > len(queue):  # Frontier nodes may have descendants in common.
            table.meter.spend(len(queue) // 64)
            queue = np.concatenate([queue, queue])

    may_end = table.rows[0, walks.ACCEPTING]
    exits = np.empty((may_end if is_last else tail, 2), np.int32)
    count, ends, need, distance = walks.collect(
        arrays, reading, table.rows, queue[:tail], origins, exits
    )
    work = table.meter.spent + tail // _NODES_PER_STEP
    nodes, needs = exits[:ends, 0].tobytes(), exits[:ends, 1].copy()
    yield queue[:count], WalkResult(b"", nodes, needs, need, distance, work)
    trie.release_queue(queue)


class Recording:
    """A finished walk. It gives the same tokens from any state with an isomorphic table."""

    def __init__(self, table: Table, result: WalkResult) -> None:
        rows = table.rows[: len(table.states)]
        built = (rows[:, walks.STATUS] == walks.BUILT).nonzero()[0].tolist()
        self._targets = {number: rows[number, walks.TARGETS :].tolist() for number in built}
        self._accepting = [state.accepting for state in table.states]
        self._result = result._replace(work=result.work - table.meter.spent)
        self.size = 3 * rows.nbytes + 100 * len(rows)

    def replay(
        self, automaton: Automaton, start: State, meter: Meter
    ) -> tuple[WalkResult, list[State]] | None:
        """The result from `start` and the states reached, or None if its table differs."""
        numbers: dict[State | None, int] = {None: -1, start: 0}
        known: dict[int, State | None] = {-1: None, 0: start}
        for number, expected in self._targets.items():
            row = automaton.row(cast(State, known[number]), meter)
            for target, its_number in zip(row.targets, expected, strict=True):
                if numbers.setdefault(target, its_number) != its_number:
                    return None
                if known.setdefault(its_number, target) is not target:
                    return None
        states = [cast(State, known[number]) for number in range(len(self._accepting))]
        if [state.accepting for state in states] != self._accepting:
            return None
        return self._result._replace(work=self._result.work + meter.spent), states
