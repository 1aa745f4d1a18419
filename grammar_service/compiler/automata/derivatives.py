"""Antimirov's partial derivatives, with lookaheads carried along as conditions."""

from replique.grammar_service.compiler.automata.counters import merge_counts
from replique.grammar_service.compiler.automata.terms import (
    ASSERTS,
    LOOKS_BEHIND,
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
    needs_tracker,
)
from replique.grammar_service.compiler.work import Meter

_ALWAYS: Conditions = frozenset()
_NESTED_MOVE_WORK = 3
"""A move out of nested groups is nearly always a new term, where others are often cached."""
_TRACKER_WORK = 4
"""The same holds for a tracker's next term."""

Derivatives = dict[tuple[Term, int], Term]
"""By term and class of characters."""

_Move = tuple[Conditions, int, Term]
"""(conditions, a character set's bit, the term left after a character of that set)."""


def start_state(terms: Terms, term: Term) -> Term:
    """The state for `term` at the start of the text."""
    if not term.traits & LOOKS_BEHIND:
        return term
    trackers = {n: each for each, n in terms.lookbehinds.items() if needs_tracker(term, n)}
    return terms.with_previous(term, trackers)


class Derivation:
    """The derivatives of one state, by each class of characters."""

    def __init__(
        self, terms: Terms, state: Term, meter: Meter, plain_trackers: Derivatives | None = None
    ) -> None:
        """The states of one search may share `plain_trackers`, since the same few recur."""
        self._terms = terms
        self._plain_trackers = {} if plain_trackers is None else plain_trackers
        self._term, trackers = state.parts if isinstance(state, WithPrevious) else (state, ())
        self._trackers: dict[int, Term] = dict(trackers)
        self._meter = meter
        self._linear_forms: dict[Term, tuple[set[_Move], set[Conditions]]] = {}
        self._derivatives: Derivatives = {}

    def targets(self, signatures: list[int]) -> list[Term | None]:
        terms, term = self._terms, self._term
        self._meter.spend(1 + len(signatures) // 8)
        if not term.traits & ASSERTS:
            # Classes that differ only in sets that no move uses have the same derivative.
            relevant = sum({bit for _, bit, _ in self._linear_form(term)[0]})
            kinds = [signature & relevant for signature in signatures]
            found = {kind: self._derive(term, kind) for kind in dict.fromkeys(kinds)}
            return [None if found[kind] is terms.nothing else found[kind] for kind in kinds]
        return [self._target(signature) for signature in signatures]

    def accepts(self, term: Term | None = None) -> bool:
        """Whether the text may end here."""
        # No short circuit, or the work counted would depend on the order of a set.
        return True in [
            False not in [self.accepts(condition) == wanted for condition, wanted in conditions]
            for conditions in self._linear_form(term or self._term)[1]
        ]

    def _target(self, signature: int) -> Term | None:
        target = self._derive(self._term, signature)
        if not target.traits & LOOKS_BEHIND:
            return None if target is self._terms.nothing else target
        self._meter.spend(len(self._trackers) // 2)
        trackers = {
            number: self._advance(tracker, signature)
            for number, tracker in self._trackers.items()
            if needs_tracker(target, number)
        }
        return self._terms.with_previous(target, trackers)

    def _advance(self, tracker: Term, signature: int) -> Term:
        if tracker.traits & ASSERTS:
            return self._derive(tracker, signature)
        if (known := self._plain_trackers.get((tracker, signature))) is None:
            self._meter.spend(_TRACKER_WORK)
            known = self._plain_trackers[tracker, signature] = self._derive(tracker, signature)
        return known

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
        derivative = terms.union(merge_counts(terms, options, self._meter))
        self._derivatives[term, signature] = derivative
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
            number, wanted = term.parts
            if (tracker := self._trackers[number]).traits & ASSERTS:
                holds = self._linear_form(tracker)[1]
            else:
                holds = {_ALWAYS} if tracker.accepting else set()
            return set(), holds if wanted else self._negated(holds)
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
            # If the body matches no text here, so can all the rounds that are due.
            skips = self._linear_form(body)[1]
            return moves | self._moves(skips, body, terms.repeat(body, 0, most)), skips
        skips = {_ALWAYS}
        while skips and term is not terms.empty:
            head, term = term.parts if isinstance(term, Concat) else (term, terms.empty)
            moves |= self._moves(skips, head, term)
            self._meter.spend(len(skips) * len(self._linear_form(head)[1]))
            skips = {earlier | later for earlier in skips for later in self._linear_form(head)[1]}
        return moves, skips

    def _negated(self, cases: set[Conditions]) -> set[Conditions]:
        """The conditions under which none of `cases` holds."""
        if not cases or _ALWAYS in cases:
            return set() if cases else {_ALWAYS}
        terms = self._terms
        self._meter.spend(sum(2 + len(case) for case in cases))
        some = terms.union(terms.concat(terms.lookahead(case), terms.any_text) for case in cases)
        return {frozenset([(some, False)])}

    def _moves(self, skips: set[Conditions], head: Term, tail: Term) -> set[_Move]:
        moves = self._linear_form(head)[0]
        nested = sum([_is_nested(rest) for _, _, rest in moves]) if len(moves) > 1 else 0
        self._meter.spend(len(skips) * (len(moves) + _NESTED_MOVE_WORK * nested))
        return {
            (earlier | later, bit, self._terms.concat(rest, tail))
            for earlier in skips
            for later, bit, rest in moves
        }


def _is_nested(term: Term) -> bool:
    return isinstance(term, Concat) and isinstance(term.parts[0], Concat)
