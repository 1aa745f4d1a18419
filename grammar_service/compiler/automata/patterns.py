"""The lazy DFA of a pattern, with Dijkstra's search to find dead ends and distances."""

import heapq
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from itertools import count

from replique.grammar_service.compiler.automata.automaton import (
    CHARACTER,
    STEP_BYTES,
    Automaton,
    Bracket,
    State,
)
from replique.grammar_service.compiler.automata.characters import Partition
from replique.grammar_service.compiler.automata.counters import (
    clamp_counts,
    narrow_counts,
    widen_counts,
)
from replique.grammar_service.compiler.automata.derivatives import (
    Derivation,
    Derivatives,
    start_state,
)
from replique.grammar_service.compiler.automata.terms import (
    ASSERTS,
    COUNTS_FAR,
    COUNTS_MANY,
    CharSet,
    Concat,
    Lookahead,
    Repeat,
    Term,
    Terms,
    Union,
)
from replique.grammar_service.compiler.cache import Memo
from replique.grammar_service.compiler.work import Meter


class PatternAutomaton(Automaton):
    """Each state is a term. How dead ends are found depends on the term:

    - Without assertions, a term is never dead and knows its own weight.
    - With assertions, which also express intersection and negation, it takes a search. All states
      with open assertions are explored up front, so a costly pattern is refused when it compiles.
    - Text that only has to avoid some patterns can nearly always end soon, so a short search runs
      from each state when it is first reached.
    """

    def __init__(
        self,
        name: object,
        encoding: int,
        memo: Memo,
        terms: Terms,
        term: Term,
        meter: Meter,
        row_work: int,
        most: int | None,
    ) -> None:
        super().__init__(name, encoding, memo)
        self.terms, self.most = terms, most
        meter.spend(120 + len(terms.sets) ** 2 // 2048)
        self.partition = Partition(list(terms.sets))
        meter.spend(len(self.partition.starts) // 8)
        self.row_work = row_work
        self._explored: dict[State, tuple[State | None, ...]] = {}
        start = start_state(terms, term)
        self.start = None if start is terms.nothing else start
        if _only_avoids(terms, start):
            self.start = self._with_weight(start, meter)
        elif start.traits & ASSERTS:
            self._explore(start, meter)
            self.start = start if start in self._explored else None

    def targets(self, state: State, meter: Meter) -> Sequence[State | None]:
        assert isinstance(state, Term)
        if (explored := self._explored.get(state)) is not None:
            meter.spend(1 + len(explored) // 32)
            return explored
        targets = Derivation(self.terms, state, meter).targets(self.partition.signatures)
        if not state.traits & ASSERTS:
            return targets
        live = {each: self._with_weight(each, meter) for each in dict.fromkeys(targets) if each}
        return [target and live[target] for target in targets]

    def simplify(
        self, state: State, room: int | None, keep_weight: bool
    ) -> tuple[State, int | None]:
        assert isinstance(state, Term)
        reach = self.terms.reach
        if isinstance(state, Repeat) and isinstance(state.parts[0], CharSet):
            # Treat a final `[...]{m,n}` as a maxLength, so that all its counts share one walk.
            char_set, least, most = state.parts
            if most is not None or least > reach:
                room = most if room is None else room if most is None else min(room, most)
                state = self.terms.repeat(char_set, min(least, reach), None)
            return state, room if room is not None and room < reach else None
        if state.traits & (ASSERTS | COUNTS_FAR) == COUNTS_FAR:
            key = state, keep_weight or room is not None
            if (clamped := self.memo.get(key)) is None:
                meter = Meter("mask_work", self.row_work)
                clamped = clamp_counts(self.terms, *key, meter)
                self.memo.put(key, clamped, meter.spent * STEP_BYTES)
            return clamped, room
        return state, room

    def fallback(self, state: State) -> State | None:
        assert isinstance(state, Term)
        options = state.parts[0] if isinstance(state, Union) else [state]
        searches = []
        for term in () if state.traits & ASSERTS else options:
            head = term
            while isinstance(head, Concat):
                head = head.parts[0]
            if head is self.terms.any_text:
                searches.append(term)
        return min(searches, key=lambda term: term.weight, default=None)

    def bracket(self, state: State, cap: int, meter: Meter) -> Bracket | None:
        assert isinstance(state, Term)
        if state.traits & (ASSERTS | COUNTS_MANY) != COUNTS_MANY or self.fallback(state):
            return None
        narrow = narrow_counts(self.terms, state, cap, meter)
        wide = widen_counts(self.terms, state, meter)
        return None if wide is state else Bracket(narrow, wide, state.max_bytes)

    @cached_property
    def steps(self) -> list[int]:
        """The weight of each class's lightest character."""
        members = self.partition.members()[1:]
        return [0] + [CHARACTER + self.terms.fewest_bytes(each) for each in members]

    def _with_weight(self, start: Term, meter: Meter) -> Term | None:
        """Set the weight of `start` by Dijkstra's search forwards. None if it is a dead end."""
        order, seen = count(), set()
        pending = [(0, 0, start)] if start.traits & ASSERTS else []
        while pending:
            weight, _, state = heapq.heappop(pending)
            if state in seen:
                continue
            seen.add(state)
            derivation = Derivation(self.terms, state, meter)
            if not state.traits & ASSERTS or derivation.accepts():
                start.weight, start.accepting = weight, weight == 0
                return start
            targets = derivation.targets(self.partition.signatures)
            for target, step in zip(targets, self.steps, strict=True):
                if target is not None:
                    rest = 0 if target.traits & ASSERTS else target.weight
                    heapq.heappush(pending, (weight + step + rest, next(order), target))
        return None if seen else start

    def _explore(self, start: Term, meter: Meter) -> None:
        partition, steps = self.partition, self.steps
        rows: dict[Term, list[Term | None]] = {}
        sources: defaultdict[Term, list[tuple[Term, int]]] = defaultdict(list, {start: []})
        endings: list[tuple[int, int, Term]] = []
        order = count()
        found, plain_trackers = [(start, 0)], Derivatives()
        for state, depth in found:
            if self.most is not None and depth > self.most:
                break
            if not state.traits & ASSERTS:
                endings.append((state.weight, next(order), state))
                continue
            derivation = Derivation(self.terms, state, meter, plain_trackers)
            rows[state] = derivation.targets(partition.signatures)
            if derivation.accepts():
                endings.append((0, next(order), state))
            for target, step in zip(rows[state], steps, strict=True):
                if target is not None:
                    if target not in sources:
                        found.append((target, depth + 1))
                    sources[target].append((state, step))

        # Dijkstra's search, backwards from the endings. What it does not reach is a dead end.
        weights: dict[Term, int] = {}
        heapq.heapify(endings)
        while endings:
            weight, _, state = heapq.heappop(endings)
            if state not in weights:
                weights[state] = weight
                for source, step in sources[state]:
                    heapq.heappush(endings, (weight + step, next(order), source))
        for state in rows.keys() & weights.keys():
            state.weight, state.accepting = weights[state], weights[state] == 0
            targets = tuple(target if target in weights else None for target in rows[state])
            self._explored[state] = targets


def _only_avoids(terms: Terms, term: Term) -> bool:
    if not isinstance(term, Concat) or term.parts[1] is not terms.any_text:
        return False
    head = term.parts[0]
    return isinstance(head, Lookahead) and not any(wanted for _, wanted in head.parts[0])
