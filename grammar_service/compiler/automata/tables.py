"""Runs a lazy automaton over the vocabulary, giving the compiled walk each row when it asks."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from replique.grammar_service.compiler.automata.automaton import CHARACTER, Automaton, State
from replique.grammar_service.compiler.tokens import walks
from replique.grammar_service.compiler.tokens.groups import EVERY_GROUP, as_words, groups_of
from replique.grammar_service.compiler.tokens.spelling import RAW
from replique.grammar_service.compiler.tokens.trie import Integers, Nodes, Trie
from replique.grammar_service.compiler.work import Meter

_ESCAPED = groups_of('"\\' + "".join(map(chr, range(0x20))))
_LETTERS = groups_of("etaoinshr")
_MOST_SAFE_STATES = 48


class Walk(NamedTuple):
    found: Integers
    """A row for each token: NODE, NEED and DISTANCE. Valid only inside `walking`."""
    exits: Integers
    """(node, need) wherever the text may end."""
    most_need: int
    most_distance: int


def safe_groups(automaton: Automaton, start: State) -> tuple[int, list[State]]:
    """Groups of characters on any run of which `start` stays alive, and where such runs lead.

    None are given unless they are likely to make up many tokens.
    """
    safe = EVERY_GROUP if automaton.spelling == RAW else EVERY_GROUP & ~_ESCAPED
    states, by_class = [start], None
    for state in states:
        if len(states) > _MOST_SAFE_STATES or automaton.step(state, ord("e")) is None:
            return 0, []
        by_class = by_class or automaton.partition.groups
        pairs = list(zip(automaton.row(state).targets, by_class, strict=True))
        for target, groups in pairs:
            safe &= -1 if target else ~groups
        if _LETTERS & ~safe:
            return 0, []
        states += dict.fromkeys(t for t, groups in pairs if groups & safe and t and t not in states)
    return safe, states


@contextmanager
def walking(
    trie: Trie,
    automaton: Automaton,
    start: tuple[State, int],
    frontier: Nodes,
    meter: Meter,
    skipped: int,
    most_exits: int | None,
) -> Iterator[Walk]:
    """From a state and its pending character. Tokens of `skipped` groups may be left out."""
    table = _Table(automaton, start[0], meter)
    reading, skips = (automaton.spelling, *automaton.partition.arrays), as_words(skipped)
    with trie.queue() as queue:
        head = 0
        tail = origins = len(frontier) // 4
        queue[:tail] = 0, 0, 0, start[1]
        queue[:tail, walks.NODE] = np.frombuffer(frontier, np.int32)
        table.build([0])
        while True:
            head, tail = walks.walk_text(trie.arrays, reading, table.rows, skips, queue, head, tail)
            if head == tail:
                break
            table.build((table.rows[:, walks.STATUS] == walks.WANTED).nonzero()[0].tolist())
            if tail + 256 > len(queue):  # Nodes of the frontier lie below one another.
                meter.spend(len(queue) // 64)
                queue = np.concatenate([queue, queue])
        exits = np.empty((tail if most_exits is None else most_exits, 2), np.int32)
        found, ends, *highest = walks.collect(
            trie.arrays, reading, table.rows, queue[:tail], origins, exits
        )
        yield Walk(queue[:found], exits[:ends].copy(), *highest)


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
