"""Lexemes: terminals that run a lazy DFA, for strings, numbers and regular expressions."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from replique.grammar_service.compiler.automata.automaton import CHARACTER, Automaton, State
from replique.grammar_service.compiler.automata.tables import WalkResult
from replique.grammar_service.compiler.automata.walker import Walker
from replique.grammar_service.compiler.frames.rule import (
    INFINITE,
    Continuations,
    Frames,
    Rule,
    Scope,
)
from replique.grammar_service.compiler.tokens.encoding import (
    CLOSED,
    INVALID,
    NO_CHARACTER,
    is_quoted,
    read_byte,
)
from replique.grammar_service.compiler.tokens.sets import ScoredTokens, TokenSet
from replique.grammar_service.compiler.tokens.trie import Nodes
from replique.grammar_service.compiler.tokens.walks import DISTANCE, MIN_CHARACTERS

Position = tuple[State, int, int | None]
"""The DFA's state, the partly read character, and how many more characters are allowed."""

_PLAIN = bytes(range(0x20, 0x7F)).translate(None, b'"\\')


class Lexeme(Rule):
    """A JSON string ends at its closing quote. Other text may end at any accepting state."""

    caches_feeds = False  # There are too many tokens to cache, and each is quick to read.
    closing_quote = b'"'

    def __init__(
        self,
        scope: Scope,
        automaton: Automaton,
        any_text_state: State | None = None,
        is_last: bool = False,
    ) -> None:
        """`any_text_state` accepts any text. `is_last` says that no text follows the lexeme."""
        super().__init__(scope, automaton.name)
        self.automaton = automaton
        self.any_text_state = any_text_state
        self._walker = Walker(scope.trie, automaton, scope.limits.mask_work, is_last)
        self.is_quoted = is_quoted(automaton.encoding)
        self._idle = (any_text_state, 0, None) if is_last or self.is_quoted else None

    def begin(self, chars_left: int | None = None) -> Position | None:
        """The start position, or None if no text of at most `chars_left` is accepted."""
        start, bounds = self.automaton.start, (chars_left, self.automaton.most)
        chars_left = min([bound for bound in bounds if bound is not None], default=None)
        fits = start is not None and (chars_left is None or start.weight // CHARACTER <= chars_left)
        return (start, 0, chars_left) if start is not None and fits else None

    def loops_on(self, position: Position, text: bytes) -> bool:
        return position == self._idle and not text.lstrip(_PLAIN)

    def feed(self, position: Position, text: bytes) -> Continuations:
        state, pending, chars_left = position
        automaton = self.automaton
        continuations: list[tuple[Frames, bytes]] = []
        offset = 0
        if state is self.any_text_state and self.is_quoted and not pending:
            offset = len(text) - len(text.lstrip(_PLAIN))
            if chars_left is not None and (chars_left := chars_left - offset) < 0:
                return continuations
        for byte in text[offset:]:
            if state.accepting and not (pending or self.is_quoted):
                continuations.append(((), text[offset:]))
            offset += 1
            pending, character = read_byte(automaton.encoding, pending, byte)
            if character != NO_CHARACTER:
                target = automaton.step(state, character)
                if target is None or chars_left == 0:
                    return continuations
                state, chars_left = target, chars_left and chars_left - 1
            elif pending == CLOSED:
                return [((), text[offset:])] if state.accepting else continuations
            elif pending == INVALID:
                return continuations
        weight = automaton.lightest_ending(state, pending) if pending else state.weight
        if weight is not None and (chars_left is None or weight // CHARACTER <= chars_left):
            continuations.append((((self, (state, pending, chars_left)),), b""))
        return continuations

    def simplify(self, position: Position) -> Position:
        state, chars_left = self.automaton.simplify(position[0], position[2], False)
        is_same = state is position[0] and chars_left == position[2]
        return position if is_same else (state, position[1], chars_left)

    def scan(self, position: Position, frontier: Nodes) -> tuple[Sequence[TokenSet], Continuations]:
        body, ends = self.split(self.simplify(position), frontier)
        return (body, ends) if self.is_quoted else (body,), [((), ends)] if ends else []

    def split(self, position: Position, frontier: Nodes) -> tuple[TokenSet, Nodes]:
        """The tokens that end inside the text, and the nodes at which the text may end."""
        state, pending, chars_left = position
        found = self._found(state, pending, frontier, self._columns(chars_left))
        if chars_left is None or chars_left >= found.most_need:
            return found.body, found.ends
        body = self._scored(state, pending, frontier, (MIN_CHARACTERS,)).up_to(chars_left)
        return body, np.frombuffer(found.ends, np.int32)[found.needs <= chars_left].tobytes()

    def walk_at(self, position: Position, frontier: Nodes, is_steered: bool) -> dict[object, int]:
        """The trie walk that a mask needs here, with its steps when nothing is cached."""
        state, chars_left = self.automaton.simplify(position[0], position[2], is_steered)
        columns = (MIN_CHARACTERS, DISTANCE) if is_steered else self._columns(chars_left)
        walk = state, position[1], frontier, columns
        if (work := self.memo.get(key := (*walk, "work"))) is None:
            self.memo.put(key, work := self._walk(*walk)[0].work, 0, [frontier])
        return {walk: work}

    def weight(self, position: Position) -> int:
        """The weight of the shortest ending, with its quote."""
        return (self.automaton.lightest_ending(position[0], position[1]) or 0) + self.is_quoted

    def distance(self, position: Position) -> int:
        return min(self.weight(position) % CHARACTER, INFINITE)

    def max_distance(self, position: Position, frontier: Nodes) -> int:
        (state, pending, _), extra = self._simplify_for_steering(position)
        return self._found(state, pending, frontier, ()).most_distance + extra

    def tokens_within(self, position: Position, frontier: Nodes, budget: int) -> Sequence[TokenSet]:
        body = self.body_within(position, frontier, budget)
        return (
            (body, self.split(self.simplify(position), frontier)[1]) if self.is_quoted else (body,)
        )

    def body_within(self, position: Position, frontier: Nodes, budget: int) -> TokenSet:
        (state, pending, chars_left), extra = self._simplify_for_steering(position)
        scored = self._scored(state, pending, frontier, (MIN_CHARACTERS, DISTANCE))
        return scored.up_to(INFINITE if chars_left is None else chars_left, budget - extra)

    def forced_prefixes(self, position: Position) -> Continuations:
        state, pending, chars_left = position
        text = b"" if pending or chars_left == 0 else self.automaton.only_next(state)
        if not state.accepting or pending:
            return [((), text)] if text else []
        is_over = chars_left == 0 or not any(self.automaton.row(state).targets)
        return [((), self.closing_quote * self.is_quoted)] if is_over else []

    def _columns(self, chars_left: int | None) -> tuple[int, ...]:
        is_near = chars_left is not None and chars_left < self.scope.trie.lookahead
        return (MIN_CHARACTERS,) if is_near else ()

    def _simplify_for_steering(self, position: Position) -> tuple[Position, int]:
        """A canonical position, and how many bytes nearer to the end it is."""
        state, chars_left = self.automaton.simplify(position[0], position[2], True)
        return (state, position[1], chars_left), (position[0].weight - state.weight) % CHARACTER

    def _found(
        self, state: State, pending: int, nodes: Nodes, columns: tuple[int, ...]
    ) -> WalkResult:
        """If a walk is needed, it also scores tokens by `columns`, which saves a second walk."""
        known = self.memo.get((state, pending, nodes, ()))
        return known or self._walk(state, pending, nodes, columns)[0]

    def _scored(
        self, state: State, pending: int, nodes: Nodes, columns: tuple[int, ...]
    ) -> ScoredTokens:
        known = self.memo.get((state, pending, nodes, columns))
        return known or self._walk(state, pending, nodes, columns)[1]

    def _walk(
        self, state: State, pending: int, frontier: Nodes, columns: tuple[int, ...]
    ) -> tuple[WalkResult, Any]:
        found, scored = self._walker.walk(state, pending, frontier, columns)
        held = found.body, found.ends, frontier
        self.memo.put((state, pending, frontier, ()), found, found.needs.nbytes + 300, held)
        if scored:
            self.memo.put((state, pending, frontier, columns), scored, scored.size + 400)
        return found, scored


class NumberLexeme(Lexeme):
    caches_feeds = True

    def simplify(self, position: Position) -> Position:
        return position
