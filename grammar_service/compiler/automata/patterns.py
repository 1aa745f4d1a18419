"""A lazy DFA from Antimirov's partial derivatives, with lookaheads carried as conditions."""

import heapq
from collections import defaultdict
from functools import cached_property
from itertools import count

from replique.grammar_service.compiler.automata.automaton import CHARACTER, Automaton, Row, State
from replique.grammar_service.compiler.automata.characters import Partition
from replique.grammar_service.compiler.automata.terms import (
    ASSERTS,
    COUNTS_FAR,
    CharSet,
    Concat,
    Conditions,
    Lookahead,
    Lookbehind,
    Repeat,
    Term,
    Terms,
    Union,
    WithPrevious,
)
from replique.grammar_service.compiler.cache import Memo
from replique.grammar_service.compiler.work import Meter

_ALWAYS: Conditions = frozenset()

_Move = tuple[Conditions, int, Term]
"""(conditions, a character set's bit, the term left after a character of that set)."""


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
        self.partition = Partition(list(terms.sets))
        meter.spend(120 + len(self.partition.starts) // 8 + len(terms.sets) ** 2 // 2048)
        self._row_work = row_work
        self._explored: dict[State, Row] = {}
        start = terms.with_previous(term, 0)
        self.start = None if start is terms.nothing else start
        if _only_avoids(terms, start):
            self.start = self._with_weight(start, meter)
        elif start.traits & ASSERTS:
            self._explore(start, meter)
            self.start = start if start in self._explored else None

    def build_row(self, state: State) -> Row:
        assert isinstance(state, Term)
        if state in self._explored:
            return self._explored[state]
        meter = Meter("mask_work", self._row_work)
        targets = _Derivation(self.terms, state, meter).targets(self.partition.signatures)
        if state.traits & ASSERTS:
            live = {each: self._with_weight(each, meter) for each in dict.fromkeys(targets) if each}
            targets = [target and live[target] for target in targets]
        return Row(tuple(targets), meter.spent)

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
                self.memo.put(key, clamped := self._clamp(*key))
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

    def _clamp(self, term: Term, keep_weight: bool) -> Term:
        """Cut counts down to what one token can reach."""
        terms = self.terms
        heads = []
        while term.traits & COUNTS_FAR and isinstance(term, Concat):
            heads.append(self._clamp(term.parts[0], keep_weight))
            term = term.parts[1]
        if term.traits & COUNTS_FAR and isinstance(term, Union):
            term = terms.union(self._clamp(option, keep_weight) for option in term.parts[0])
        elif term.traits & COUNTS_FAR:
            body, least, most = term.parts
            least = least if keep_weight else min(least, terms.reach)
            most = None if most is None or most > terms.reach else most
            term = terms.repeat(self._clamp(body, keep_weight), least, most)
        return terms.sequence([*heads, term])

    @cached_property
    def steps(self) -> list[int]:
        """The weight of each class's lightest character."""
        members = map(self.partition.members, range(1, len(self.partition.signatures)))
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
            derivation = _Derivation(self.terms, state, meter)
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
        found = [(start, 0)]
        for state, depth in found:
            if self.most is not None and depth > self.most:
                break
            if not state.traits & ASSERTS:
                endings.append((state.weight, next(order), state))
                continue
            derivation = _Derivation(self.terms, state, meter)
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
            self._explored[state] = Row(targets, 1)


def _only_avoids(terms: Terms, term: Term) -> bool:
    if not isinstance(term, Concat) or term.parts[1] is not terms.any_text:
        return False
    head = term.parts[0]
    return isinstance(head, Lookahead) and not any(wanted for _, wanted in head.parts[0])


class _Derivation:
    """The derivatives of one state, by each class of characters."""

    def __init__(self, terms: Terms, state: Term, meter: Meter) -> None:
        self._terms = terms
        self._term, self._previous = state.parts if isinstance(state, WithPrevious) else (state, 0)
        self._meter = meter
        self._linear_forms: dict[Term, tuple[set[_Move], set[Conditions]]] = {}
        self._derivatives: dict[tuple[Term, int], Term] = {}

    def targets(self, signatures: list[int]) -> list[Term | None]:
        terms, term = self._terms, self._term
        self._meter.spend(1 + len(signatures) // 8)
        if not term.traits & ASSERTS:
            # Classes that differ only in sets that no move uses have the same derivative.
            relevant = sum({bit for _, bit, _ in self._linear_form(term)[0]})
            kinds = [signature & relevant for signature in signatures]
            found = {kind: self._derive(term, kind) for kind in dict.fromkeys(kinds)}
            return [None if found[kind] is terms.nothing else found[kind] for kind in kinds]
        targets = [self._derive(term, signature) for signature in signatures]
        return [
            None if target is terms.nothing else terms.with_previous(target, signature)
            for target, signature in zip(targets, signatures, strict=True)
        ]

    def accepts(self, term: Term | None = None) -> bool:
        """Whether the text may end here."""
        # No short circuit, or the work counted would depend on the order of a set.
        return True in [
            False not in [self.accepts(condition) == wanted for condition, wanted in conditions]
            for conditions in self._linear_form(term or self._term)[1]
        ]

    def _derive(self, term: Term, signature: int) -> Term:
        if (known := self._derivatives.get((term, signature))) is not None:
            return known
        terms, moves = self._terms, self._linear_form(term)[0]
        options = []
        for conditions, bit, rest in moves:
            if bit & signature:
                if conditions:
                    later = [(self._derive(one, signature), wanted) for one, wanted in conditions]
                    rest = terms.concat(terms.lookahead(later), rest)
                    self._meter.spend(2 + len(later))
                options.append(rest)
        self._meter.spend(1 + len(moves) // 16 + len(options) // 4)
        derivative = self._derivatives[term, signature] = terms.union(options)
        return derivative

    def _linear_form(self, term: Term) -> tuple[set[_Move], set[Conditions]]:
        """The linear form of `term`: its moves, and the conditions for it to match no text."""
        if term not in self._linear_forms:
            moves, skips = self._linear_forms[term] = self._expand(term)
            self._meter.spend(len(moves) + len(skips))
        return self._linear_forms[term]

    def _expand(self, term: Term) -> tuple[set[_Move], set[Conditions]]:
        terms = self._terms
        if isinstance(term, CharSet):
            return {(_ALWAYS, term.parts[0], terms.empty)}, set()
        if isinstance(term, Lookahead):
            return set(), {term.parts[0]}
        if isinstance(term, Lookbehind):
            bit, wanted = term.parts
            return set(), {_ALWAYS} if bool(bit & self._previous) == wanted else set()
        moves: set[_Move] = set()
        if isinstance(term, Union):
            forms = [self._linear_form(option) for option in term.parts[0]]
            return moves.union(*(form[0] for form in forms)), set().union(*(f[1] for f in forms))
        if isinstance(term, Repeat):
            body, least, most = term.parts
            most = most and most - 1
            moves = self._moves({_ALWAYS}, body, terms.repeat(body, max(least - 1, 0), most))
            if not least:
                return moves, {_ALWAYS}
            skips = self._linear_form(body)[
                1
            ]  # If the body matches no text here, so do all rounds due.
            return moves | self._moves(skips, body, terms.repeat(body, 0, most)), skips
        skips = {_ALWAYS}
        while skips and term is not terms.empty:
            head, term = term.parts if isinstance(term, Concat) else (term, terms.empty)
            moves |= self._moves(skips, head, term)
            self._meter.spend(len(skips) * len(self._linear_form(head)[1]))
            skips = {earlier | later for earlier in skips for later in self._linear_form(head)[1]}
        return moves, skips

    def _moves(self, skips: set[Conditions], head: Term, tail: Term) -> set[_Move]:
        moves = self._linear_form(head)[0]
        self._meter.spend(len(skips) * len(moves))
        return {
            (earlier | later, bit, self._terms.concat(rest, tail))
            for earlier in skips
            for later, bit, rest in moves
        }
