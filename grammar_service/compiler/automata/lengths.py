"""Takes bounds on the whole text's length out of a pattern, where they would multiply its states.

The maximum is counted outside the automaton, as `maxLength` is. The minimum is counted down beside
the state, with distances from a Bellman-Ford recurrence that stops once it becomes periodic.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate, takewhile

from replique.grammar_service.compiler.automata.automaton import (
    CHARACTER,
    Automaton,
    Bracket,
    State,
)
from replique.grammar_service.compiler.automata.characters import contains
from replique.grammar_service.compiler.automata.patterns import PatternAutomaton
from replique.grammar_service.compiler.automata.terms import (
    ASSERTS,
    COUNTS_MANY,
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
from replique.grammar_service.compiler.work import LimitExceeded, Meter

_SMALL_TABLE_WORK = 8000


def lift_lengths(terms: Terms, root: Term) -> tuple[Term, int, int | None]:
    """A term, a minimum length and a maximum, which together match what `root` does."""
    if not root.traits & ASSERTS:
        return root, 0, None
    runs: list[Term] = []
    endings = [[], [terms.text_end], [terms.text_end, terms.any_text]]
    if terms.dollar and not _may_hold(terms, root, ord("\n")):
        endings.append([terms.dollar, terms.any_text])

    lifted = _lift(terms, root, endings, runs)
    mosts = [run.parts[2] for run in runs if run.parts[2] is not None]
    return lifted, max((run.parts[1] for run in runs), default=0), min(mosts, default=None)


def _lift(terms: Terms, term: Term, endings: list[list[Term]], runs: list[Term]) -> Term:
    """`term` without its length bound, which goes to `runs`. The whole text must match `term`."""
    parts, before = list(_factors(term)), len(runs)
    for index, part in enumerate(parts):
        if isinstance(part, Lookahead):
            conditions = part.parts[0]
            parts[index] = terms.lookahead(
                (_lift(terms, c, endings, runs) if ok else c, ok) for c, ok in conditions
            )
        elif not isinstance(part, Lookbehind):
            is_run = isinstance(part, Repeat) and isinstance(part.parts[0], CharSet)
            checks = list(takewhile(_is_lookbehind, parts[index + 1 :]))
            is_whole = parts[index + 1 + len(checks) :] in endings
            if is_run and is_whole and part.parts[1:] != (0, None):
                runs.append(part)
                parts[index:] = [terms.repeat(part.parts[0], 0, None), *checks]
            break
    return terms.sequence(parts) if len(runs) > before else term


def _is_lookbehind(term: Term) -> bool:
    return isinstance(term, Lookbehind)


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
    from a constant, so a minimum of any size costs the same. That table lists `core`'s states.
    If they are many, and the lengths of the pattern's texts have no gaps, arithmetic replaces it.
    """

    def __init__(self, core: PatternAutomaton, least: int, meter: Meter) -> None:
        super().__init__(core.name, core.encoding, core.memo)
        assert core.start is not None
        self.partition, self.most, self.row_work = core.partition, core.most, core.row_work
        self._core = core
        self._numbers = {core.start: 0}
        self._weights: list[tuple[int | None, ...]] = []
        self._period = self._gain = 0
        self._is_tabulated = True
        if not _has_every_length(core.start, meter):
            self._tabulate(least, meter)
        else:
            attempt = Meter("compile_work", _SMALL_TABLE_WORK)
            try:
                self._tabulate(least, attempt)
            except LimitExceeded:
                self._is_tabulated, self._numbers, self._weights, self._period = False, {}, [], 0
            meter.spend(min(attempt.spent, _SMALL_TABLE_WORK))
        self.start = self._with_min_length(core.start, least)

    def targets(self, state: State, meter: Meter) -> Sequence[State | None]:
        if not isinstance(state, WithMinLength):
            return self._core.targets(state, meter)
        inner, due = state.parts
        # The rows of a table were charged when it was compiled.
        targets = self._core.row(inner, None if self._is_tabulated else meter).targets
        distinct = list(filter(None, dict.fromkeys(targets)))
        meter.spend(1 + len(distinct))
        found = {each: self._with_min_length(each, due - 1) for each in distinct}
        return [each and found[each] for each in targets]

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

    def bracket(self, state: State, cap: int, meter: Meter) -> Bracket | None:
        return None if isinstance(state, WithMinLength) else self._core.bracket(state, cap, meter)

    def _tabulate(self, least: int, meter: Meter) -> None:
        edges = self._explore(least, meter)
        self._weights.append(tuple(state.weight for state in self._numbers))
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

    def _explore(self, least: int, meter: Meter) -> list[list[tuple[int, int]]]:
        """Number the states within `least` characters. Gives each one's (target, weight) pairs."""
        core, numbers = self._core, self._numbers
        found = [(state, 0) for state in numbers]
        edges = []
        for state, depth in found:
            lightest: dict[State, int] = {}
            if depth < least:
                row = core.row(state, meter)
                meter.spend(1 + len(row.targets) // 8)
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
        if not self._is_tabulated:
            assert isinstance(state, Term)
            if due <= state.weight // CHARACTER:
                return state
            options = state.parts[0] if isinstance(state, Union) else (state,)
            weights = [option.weight for option in options if option.max_length >= due]
            if not weights:
                return None
            shortest = max(min(weights), due * (CHARACTER + 1))
            return self._core.terms.with_min_length(state, due, shortest)
        past = due - len(self._weights)
        rounds = past // self._period + 1 if past >= 0 else 0
        weight = self._weights[due - rounds * self._period][self._numbers[state]]
        if weight is None:
            return None
        return self._core.terms.with_min_length(state, due, weight + rounds * self._gain)


def _has_every_length(root: State, meter: Meter) -> bool:
    """Whether, from any state, each length from the shortest to the longest has an ASCII text."""
    assert isinstance(root, Term)
    if root.traits & (ASSERTS | COUNTS_MANY) != COUNTS_MANY:
        return False
    has_gaps, found = False, [root]
    for term in found:  # To the end, or the work counted would depend on the order of a set.
        meter.spend()
        if isinstance(term, CharSet):
            has_gaps |= term.weight != CHARACTER + 1
        elif isinstance(term, Concat):
            found += term.parts
        elif isinstance(term, Repeat):
            has_gaps |= term.parts[0].weight // CHARACTER > 1
            found.append(term.parts[0])
        elif isinstance(term, Union):
            found += term.parts[0]
            spans = sorted((each.weight // CHARACTER, each.max_length) for each in term.parts[0])
            reached = accumulate((longest for _, longest in spans), max)
            has_gaps |= any(a > b + 1 for (a, _), b in zip(spans[1:], reached, strict=False))
    return not has_gaps


def _one_longer(
    weights: tuple[int | None, ...], edges: list[list[tuple[int, int]]]
) -> tuple[int | None, ...]:
    return tuple(
        min([step + rest for to, step in ways if (rest := weights[to]) is not None], default=None)
        for ways in edges
    )
