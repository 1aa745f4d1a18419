"""A breadth-first walk of a lazy DFA over the token trie, building rows as the walk needs them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from replique.grammar_service.compiler.automata.automaton import CHARACTER, Automaton, State
from replique.grammar_service.compiler.tokens import walks
from replique.grammar_service.compiler.tokens.encoding import RAW, is_quoted
from replique.grammar_service.compiler.tokens.groups import EVERY_GROUP, as_words, groups_of
from replique.grammar_service.compiler.tokens.sets import ScoredTokens, TokenSet, token_set_of
from replique.grammar_service.compiler.tokens.trie import ROOT, Int32Array, Nodes, Trie
from replique.grammar_service.compiler.work import Meter, checkpoint

_ESCAPED = groups_of('"\\' + "".join(map(chr, range(0x20))))
_LETTERS = groups_of("etaoinshr")
_MAX_SAFE_STATES = 24
_MAX_CHARACTER_BYTES = 6
_NODES_PER_STEP = 128
_STRIDE = 1 << 15
"""The nodes that a walk may queue between checkpoints."""
_NO_WORDS = np.zeros(0, np.int32)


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


class Walker:
    def __init__(self, trie: Trie, automaton: Automaton, max_work: int, is_last: bool) -> None:
        """With `is_last`, no text follows this one, so it never ends inside a token."""
        self._trie = trie
        self._automaton = automaton
        self._max_work = max_work
        self._is_last = is_last

    def walk(
        self, state: State, pending: int, frontier: Nodes, columns: Sequence[int]
    ) -> tuple[WalkResult, ScoredTokens | None]:
        """With `columns`, it also records those numbers for each token."""
        trie, automaton = self._trie, self._automaton
        # A skipped token gets no numbers, and is not followed past the end of the text.
        may_skip = frontier == ROOT and not (pending or columns)
        may_skip &= is_quoted(automaton.encoding) or self._is_last
        safe, around = self._safe_groups(state) if may_skip else (0, [])
        table = _Table(automaton, state, Meter("mask_work", self._max_work), bool(safe), around)
        words = (
            trie.slice_mask(safe)
            if around
            else np.zeros(trie.mask_words, np.int32)
            if safe
            else None
        )
        reading = (automaton.encoding, *automaton.partition.arrays)
        skipping = as_words(safe), _NO_WORDS if around or words is None else words

        queue, head = trie.acquire_queue(), 0
        tail = origins = len(frontier) // 4
        queue[:tail] = 0, 0, 0, pending
        queue[:tail, walks.NODE] = np.frombuffer(frontier, np.int32)
        table.build([0])
        while True:
            head, tail = walks.walk_text(
                trie.arrays, reading, table.rows, *skipping, queue[: tail + _STRIDE], head, tail
            )
            if head == tail:
                break
            checkpoint()
            table.build((table.rows[:, walks.STATUS] == walks.WANTED).nonzero()[0].tolist())
            if tail + 256 > len(queue):  # Frontier nodes may have descendants in common.
                table.meter.spend(len(queue) // 64)
                queue = np.concatenate([queue, queue])

        exits = np.empty((int(state.accepting) if self._is_last else tail, 2), np.int32)
        count, ends, need, distance = walks.collect(
            trie.arrays, reading, table.rows, queue[:tail], origins, exits
        )
        if safe:
            need = max(need, trie.lookahead + table.heaviest)
            distance = max(distance, 1 + _MAX_CHARACTER_BYTES * table.heaviest)
        body = token_set_of(trie, queue[:count, walks.NODE], words)
        graded = ScoredTokens(trie, queue[:count], columns, origins == 1) if columns else None
        trie.release_queue(queue)
        work = table.meter.spent + tail // _NODES_PER_STEP
        nodes, needs = exits[:ends, 0].tobytes(), exits[:ends, 1].copy()
        return WalkResult(body, nodes, needs, need, distance, work), graded

    def _safe_groups(self, start: State) -> tuple[int, list[State]]:
        """Character groups whose tokens are all allowed, and so need no walk (llguidance's slicer).

        It also returns states whose weights bound those that such tokens reach. If that list is
        empty, the groups are safe only from states that have a fallback.
        """
        automaton = self._automaton
        if automaton.step(start, ord("e")) is None:
            return 0, []
        by_class = automaton.partition.groups
        usable = EVERY_GROUP & ~by_class[0] & ~(0 if automaton.encoding == RAW else _ESCAPED)
        if fallback := automaton.fallback(start):
            return usable, [fallback]
        if any(target and automaton.fallback(target) for target in automaton.row(start).targets):
            return usable, []
        safe, states = usable, [start]
        for state in states:
            pairs = list(zip(automaton.row(state).targets, by_class, strict=True))
            for target, groups in pairs:
                safe &= -1 if target else ~groups
            reached = dict.fromkeys(target for target, groups in pairs if groups & safe)
            states += [target for target in reached if target and target not in states]
            if _LETTERS & ~safe or len(states) > _MAX_SAFE_STATES:
                return 0, []
        return safe, states


class _Table:
    """The transition table of the states that one walk has reached, numbered from 0."""

    def __init__(
        self, automaton: Automaton, start: State, meter: Meter, skips: bool, around: list[State]
    ) -> None:
        self.rows = np.zeros((16, walks.TARGETS + len(automaton.partition.signatures)), np.int32)
        self.meter = meter
        self.heaviest = max((state.weight // CHARACTER for state in around), default=0)
        """The most characters still needed after any skipped token."""
        self._automaton = automaton
        self._is_safe = bool(around)
        self._seeks_fallbacks = skips and not around
        self._states: list[State] = []
        self._numbers: dict[State | None, int] = {None: -1}
        self._add([start])

    def build(self, wanted: list[int]) -> None:
        numbers = self._numbers
        for number in wanted:
            row = self._automaton.row(self._states[number])
            self.meter.spend(row.work)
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
            characters, size = (min(each, walks.FAR) for each in divmod(state.weight, CHARACTER))
            if fallback := self._seeks_fallbacks and self._automaton.fallback(state):
                self.heaviest = max(self.heaviest, fallback.weight // CHARACTER)
            facts.append((state.accepting, characters, size, self._is_safe or bool(fallback)))
        self.rows[start : len(self._states), walks.ACCEPTING : walks.TARGETS] = facts
