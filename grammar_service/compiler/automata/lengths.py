"""Takes bounds on the whole text's length out of a pattern, where they would multiply its states.

The maximum is counted outside the automaton, as `maxLength` is. The minimum is counted down beside
the state, with distances from a Bellman-Ford recurrence that stops once it becomes periodic.
"""

from collections.abc import Iterator

from replique.grammar_service.compiler.automata.automaton import CHARACTER, Automaton, Row, State
from replique.grammar_service.compiler.automata.characters import contains
from replique.grammar_service.compiler.automata.patterns import PatternAutomaton
from replique.grammar_service.compiler.automata.terms import (
    ASSERTS,
    CharSet,
    Concat,
    Lookahead,
    Lookbehind,
    Repeat,
    Term,
    Terms,
    Union,
    WithMinLength,
)
from replique.grammar_service.compiler.work import Meter


def lift_lengths(terms: Terms, root: Term) -> tuple[Term, int, int | None]:
    """A term, a minimum length and a maximum, which together match what `root` does."""
    if not root.traits & ASSERTS:
        return root, 0, None
    runs: list[Term] = []
    endings = [[], [terms.text_end], [terms.text_end, terms.any_text]]
    if terms.dollar and not _may_hold(terms, root, ord("\n")):
        endings.append([terms.dollar, terms.any_text])

    def lift(term: Term) -> Term:
        """`term` without its length bound. The whole text must match `term`."""
        parts, before = list(_factors(term)), len(runs)
        for index, part in enumerate(parts):
            if isinstance(part, Lookahead):
                conditions = part.parts[0]
                parts[index] = terms.lookahead((lift(c) if ok else c, ok) for c, ok in conditions)
            elif not isinstance(part, Lookbehind):
                is_run = isinstance(part, Repeat) and isinstance(part.parts[0], CharSet)
                if is_run and part.parts[1:] != (0, None) and parts[index + 1 :] in endings:
                    runs.append(part)
                    parts[index:] = [terms.repeat(part.parts[0], 0, None)]
                break
        return terms.sequence(parts) if len(runs) > before else term

    lifted = lift(root)
    mosts = [run.parts[2] for run in runs if run.parts[2] is not None]
    return lifted, max((run.parts[1] for run in runs), default=0), min(mosts, default=None)


def _factors(term: Term) -> Iterator[Term]:
    pending = [term]
    while pending:
        if isinstance(term := pending.pop(), Concat):
            pending += reversed(term.parts)
        else:
            yield term


def _may_hold(terms: Terms, root: Term, character: int) -> bool:
    bits = sum(bit for members, bit in terms.sets.items() if contains(members, character))
    pending = [root]
    while pending:
        for term in _factors(pending.pop()):
            if isinstance(term, CharSet) and term.parts[0] & bits:
                return True
            if isinstance(term, Union | Repeat):
                pending += term.parts[0] if isinstance(term, Union) else term.parts[:1]
    return False


class MinLengthAutomaton(Automaton):
    """The texts of `core` that have a minimum length. Past that length, it uses `core`'s states.

    The weights with n characters still due follow from those with n - 1. They soon repeat, apart
    from a constant, so a minimum of any size costs the same.
    """

    def __init__(self, core: PatternAutomaton, least: int, meter: Meter) -> None:
        super().__init__(core.name, core.encoding, core.memo)
        assert core.start is not None
        self.partition, self.most = core.partition, core.most
        self._core = core
        self._numbers = {core.start: 0}
        edges = self._explore(least, meter)

        self._weights: list[tuple[int | None, ...]] = [tuple(s.weight for s in self._numbers)]
        self._period = self._gain = 0
        known: dict[tuple[int | None, ...], tuple[int, int]] = {}
        cost = 2 + sum(map(len, edges)) // 16 + len(edges) // 3
        while len(self._weights) <= least and not self._period:
            meter.spend(cost)
            weights = _one_longer(self._weights[-1], edges)
            base = min((weight for weight in weights if weight is not None), default=0)
            outline = tuple([None if weight is None else weight - base for weight in weights])
            due, its_base = known.setdefault(outline, (len(self._weights), base))
            self._period, self._gain = len(self._weights) - due, base - its_base
            self._weights.append(weights)
        self.start = self._with_min_length(core.start, least)

    def build_row(self, state: State) -> Row:
        if not isinstance(state, WithMinLength):
            return self._core.build_row(state)
        inner, due = state.parts
        targets = self._core.row(inner).targets
        found = {
            each: self._with_min_length(each, due - 1) for each in dict.fromkeys(targets) if each
        }
        return Row(tuple([each and found[each] for each in targets]), 1 + len(found))

    def simplify(
        self, state: State, room: int | None, keep_weight: bool
    ) -> tuple[State, int | None]:
        if not isinstance(state, WithMinLength):
            return self._core.simplify(state, room, keep_weight)
        inner, due = state.parts
        spare = due - len(self._weights) - self._core.terms.reach
        if not 0 < self._period <= spare:
            return state, room
        nearer = self._with_min_length(inner, due - spare + spare % self._period)
        assert nearer is not None
        return nearer, room and room - (state.weight - nearer.weight) // CHARACTER

    def fallback(self, state: State) -> State | None:
        return None if isinstance(state, WithMinLength) else self._core.fallback(state)

    def _explore(self, least: int, meter: Meter) -> list[list[tuple[int, int]]]:
        """Number the states within `least` characters. Gives each one's (target, weight) pairs."""
        core, numbers = self._core, self._numbers
        found = [(state, 0) for state in numbers]
        edges = []
        for state, depth in found:
            lightest: dict[State, int] = {}
            if depth < least:
                row = core.row(state)
                meter.spend(1 + row.work)
                for target, step in zip(row.targets, core.steps, strict=True):
                    if target is not None:
                        lightest[target] = min(step, lightest.get(target, step))
            for target in lightest:
                if target not in numbers:
                    numbers[target] = len(numbers)
                    found.append((target, depth + 1))
            edges.append([(numbers[target], step) for target, step in lightest.items()])
        return edges

    def _with_min_length(self, state: State, due: int) -> State | None:
        if not due:
            return state
        past = due - len(self._weights)
        rounds = past // self._period + 1 if past >= 0 else 0
        weight = self._weights[due - rounds * self._period][self._numbers[state]]
        if weight is None:
            return None
        return self._core.terms.with_min_length(state, due, weight + rounds * self._gain)


def _one_longer(
    weights: tuple[int | None, ...], edges: list[list[tuple[int, int]]]
) -> tuple[int | None, ...]:
    return tuple(
        min([step + rest for to, step in ways if (rest := weights[to]) is not None], default=None)
        for ways in edges
    )
