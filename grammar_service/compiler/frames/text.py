"""Rules that read what an automaton accepts: strings, numbers and patterns."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from replique.grammar_service.compiler.automata.automaton import CHARACTER, Automaton, State
from replique.grammar_service.compiler.automata.tables import Walker, WalkResult
from replique.grammar_service.compiler.frames.rule import NEVER, Frames, Onward, Rule, Scope
from replique.grammar_service.compiler.tokens.sets import Graded, Piece
from replique.grammar_service.compiler.tokens.spelling import (
    CLOSED,
    INVALID,
    NO_CHARACTER,
    RAW,
    read_byte,
)
from replique.grammar_service.compiler.tokens.trie import Nodes
from replique.grammar_service.compiler.tokens.walks import DISTANCE, NEED

Place = tuple[State, int, int | None]
"""The state, the character under way, and how many more characters there may be."""

_PLAIN = bytes(range(0x20, 0x7F)).translate(None, b'"\\')


class Text(Rule):
    """A JSON string's text ends with the closing quote. Other text ends wherever it is accepted."""

    remembers_feeds = False  # There are too many tokens, and each is quickly read.

    def __init__(
        self, scope: Scope, automaton: Automaton, free: State | None = None, is_last: bool = False
    ) -> None:
        """`free` is the state that every character leads back to. `is_last` is for the walker."""
        super().__init__(scope, automaton.name)
        self.automaton = automaton
        self.free = free
        self._walker = Walker(scope.trie, automaton, scope.limits.mask_work, is_last)
        self._idle = (free, 0, None) if is_last or automaton.spelling != RAW else None
        self._quoted = automaton.spelling != RAW

    def begin(self, room: int | None = None) -> Place | None:
        """The first place, unless nothing of at most `room` characters is accepted."""
        start, most = self.automaton.start, self.automaton.most
        room = room if most is None else most if room is None else min(room, most)
        fits = start is not None and (room is None or start.weight // CHARACTER <= room)
        return (start, 0, room) if start is not None and fits else None

    def ignores(self, place: Place, text: bytes) -> bool:
        return place == self._idle and not text.lstrip(_PLAIN)

    def feed(self, place: Place, text: bytes) -> Onward:
        state, pending, room = place
        automaton = self.automaton
        onward: list[tuple[Frames, bytes]] = []
        position = 0
        if state is self.free and self._quoted and not pending:
            position = len(text) - len(text.lstrip(_PLAIN))
            if room is not None and (room := room - position) < 0:
                return onward
        for byte in text[position:]:
            if state.accepting and not (pending or self._quoted):
                onward.append(((), text[position:]))
            position += 1
            pending, character = read_byte(automaton.spelling, pending, byte)
            if character != NO_CHARACTER:
                target = automaton.step(state, character)
                if target is None or room == 0:
                    return onward
                state, room = target, room and room - 1
            elif pending == CLOSED:
                return [((), text[position:])] if state.accepting else onward
            elif pending == INVALID:
                return onward
        weight = automaton.lightest_ending(state, pending) if pending else state.weight
        if weight is not None and (room is None or weight // CHARACTER <= room):
            onward.append((((self, (state, pending, room)),), b""))
        return onward

    def simplify(self, place: Place) -> Place:
        state, room = self.automaton.simplify(place[0], place[2], False)
        return place if state is place[0] and room == place[2] else (state, place[1], room)

    def scan(self, place: Place, frontier: Nodes) -> tuple[Sequence[Piece], Onward]:
        body, ends = self.split(self.simplify(place), frontier)
        return (body, ends) if self._quoted else (body,), [((), ends)] if ends else []

    def split(self, place: Place, frontier: Nodes) -> tuple[Piece, Nodes]:
        """The tokens that end inside the text, and the nodes at which the text may end."""
        state, pending, room = place
        found = self._found(state, pending, frontier, self._columns(room))
        if room is None or room >= found.most_need:
            return found.body, found.ends
        body = self._graded(state, pending, frontier, (NEED,)).up_to(room)
        return body, np.frombuffer(found.ends, np.int32)[found.needs <= room].tobytes()

    def walk_at(self, place: Place, frontier: Nodes, is_steered: bool) -> dict[object, int]:
        """The walk that a mask needs here, with the steps that it takes when nothing is cached."""
        state, room = self.automaton.simplify(place[0], place[2], is_steered)
        walk = state, place[1], frontier, (NEED, DISTANCE) if is_steered else self._columns(room)
        if (work := self.memo.get(key := (*walk, "work"))) is None:
            self.memo.put(key, work := self._walk(*walk)[0].work, 0, [frontier])
        return {walk: work}

    def weight(self, place: Place) -> int:
        """Of the lightest ending, with its quote."""
        return (self.automaton.lightest_ending(place[0], place[1]) or 0) + self._quoted

    def distance(self, place: Place) -> int:
        return min(self.weight(place) % CHARACTER, NEVER)

    def farthest(self, place: Place, frontier: Nodes) -> int:
        (state, pending, _), extra = self._simplify_for_steering(place)
        return self._found(state, pending, frontier, ()).most_distance + extra

    def within(self, place: Place, frontier: Nodes, allowance: int) -> Sequence[Piece]:
        body = self.body_within(place, frontier, allowance)
        return (body, self.split(self.simplify(place), frontier)[1]) if self._quoted else (body,)

    def body_within(self, place: Place, frontier: Nodes, allowance: int) -> Piece:
        (state, pending, room), extra = self._simplify_for_steering(place)
        graded = self._graded(state, pending, frontier, (NEED, DISTANCE))
        return graded.up_to(NEVER if room is None else room, allowance - extra)

    def lead(self, place: Place) -> Onward:
        state, pending, room = place
        text = b"" if pending or room == 0 else self.automaton.only_next(state)
        if not state.accepting or pending:
            return [((), text)] if text else []
        is_over = room == 0 or not any(self.automaton.row(state).targets)
        return [((), b'"' if self._quoted else b"")] if is_over else []

    def _columns(self, room: int | None) -> tuple[int, ...]:
        return (NEED,) if room is not None and room < self.scope.trie.reach else ()

    def _simplify_for_steering(self, place: Place) -> tuple[Place, int]:
        """A simpler place, and how many bytes nearer to the end it is."""
        state, room = self.automaton.simplify(place[0], place[2], True)
        return (state, place[1], room), (place[0].weight - state.weight) % CHARACTER

    def _found(
        self, state: State, pending: int, nodes: Nodes, columns: tuple[int, ...]
    ) -> WalkResult:
        """If it takes a walk, grade that by `columns` as well, to save another."""
        known = self.memo.get((state, pending, nodes, ()))
        return known or self._walk(state, pending, nodes, columns)[0]

    def _graded(self, state: State, pending: int, nodes: Nodes, columns: tuple[int, ...]) -> Graded:
        known = self.memo.get((state, pending, nodes, columns))
        return known or self._walk(state, pending, nodes, columns)[1]

    def _walk(
        self, state: State, pending: int, frontier: Nodes, columns: tuple[int, ...]
    ) -> tuple[WalkResult, Any]:
        found, graded = self._walker.walk(state, pending, frontier, columns)
        held = found.body, found.ends, frontier
        self.memo.put((state, pending, frontier, ()), found, found.needs.nbytes + 300, held)
        if graded:
            self.memo.put((state, pending, frontier, columns), graded, graded.size + 400)
        return found, graded


class Numeral(Text):
    remembers_feeds = True

    def simplify(self, place: Place) -> Place:
        return place
