"""Runs a lazy automaton over the vocabulary, giving the compiled walk each row when it asks."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from replique.grammar_service.compiler.automata.automaton import CHARACTER, Automaton, State
from replique.grammar_service.compiler.tokens import walks
from replique.grammar_service.compiler.tokens.trie import Integers, Nodes, Trie
from replique.grammar_service.compiler.work import Meter


class Walk(NamedTuple):
    found: Integers
    """A row for each token: NODE, NEED and DISTANCE. Valid only inside `walking`."""
    exits: Integers
    """(node, need) wherever the text may end."""
    most_need: int
    most_distance: int


@contextmanager
def walking(
    trie: Trie, automaton: Automaton, state: State, pending: int, frontier: Nodes, meter: Meter
) -> Iterator[Walk]:
    table = _Table(automaton, state, meter)
    reading = (automaton.spelling, *automaton.partition.arrays)
    with trie.queue() as queue:
        head, tail = 0, len(frontier) // 4
        queue[:tail] = 0, 0, 0, pending
        queue[:tail, walks.NODE] = np.frombuffer(frontier, np.int32)
        table.build([0])
        while True:
            head, tail = walks.walk_text(
                trie.first, trie.labels, *reading, table.rows, queue, head, tail
            )
            if head == tail:
                break
            table.build((table.rows[:, walks.STATUS] == walks.WANTED).nonzero()[0].tolist())
            if tail + 256 > len(queue):  # Nodes of the frontier lie below one another.
                meter.spend(len(queue) // 64)
                queue = np.concatenate([queue, queue])
        found, *rest = walks.collect(trie.first, trie.tokens, *reading, table.rows, queue[:tail])
        yield Walk(queue[:found], *rest)


class _Table:
    """The states that one walk has met, numbered from 0."""

    def __init__(self, automaton: Automaton, start: State, meter: Meter) -> None:
        self.rows = np.zeros((16, walks.TARGETS + len(automaton.partition.signatures)), np.int32)
        self._automaton = automaton
        self._meter = meter
        self._states: list[State] = []
        self._numbers: dict[State | None, int] = {None: -1}
        self._add([start])

    def build(self, wanted: list[int]) -> None:
        numbers = self._numbers
        for number in wanted:
            row = self._automaton.row(self._states[number])
            self._meter.spend(row.work)
            new = [each for each in dict.fromkeys(row.targets) if each and each not in numbers]
            if new:
                self._add(new)
            self.rows[number, walks.TARGETS :] = [numbers[target] for target in row.targets]
            self.rows[number, walks.STATUS] = walks.BUILT

    def _add(self, states: list[State]) -> None:
        start = len(self._states)
        self._states += states
        while len(self._states) > len(self.rows):
            self.rows = np.concatenate([self.rows, np.zeros_like(self.rows)])
        facts = []
        for number, state in enumerate(states, start):
            self._numbers[state] = number
            characters, size = divmod(state.weight, CHARACTER)
            facts.append((state.accepting, min(characters, walks.FAR), min(size, walks.FAR)))
        self.rows[start : len(self._states), walks.ACCEPTING : walks.TARGETS] = facts
