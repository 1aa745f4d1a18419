"""Turns an expression that refers to no rule into the term of one regular expression."""

import re

from replique.grammar_service.compiler.automata import characters
from replique.grammar_service.compiler.automata.automaton import CHARACTER
from replique.grammar_service.compiler.automata.parser import Dialect, Parser
from replique.grammar_service.compiler.automata.terms import (
    ASSERTS,
    Concat,
    Lookahead,
    Lookbehind,
    Repeat,
    Term,
    Terms,
    Union,
)
from replique.grammar_service.compiler.ebnf.expressions import (
    Atomic,
    CharClass,
    EndingIn,
    Expr,
    OneOf,
    Pattern,
    Repeated,
    Series,
    SourceError,
    Text,
)
from replique.grammar_service.compiler.ebnf.runs import split_by_run
from replique.grammar_service.compiler.work import LimitExceeded, Meter, Refusal

_LONGEST_TEXT = 1 << 40
_LAZY = re.compile(r"[*+?}]\?")


def check_length(min_length: int) -> None:
    if min_length > _LONGEST_TEXT:
        raise Refusal("its counts multiply to a text that is too long")


class _RegexParser(Parser):
    """With `drops_lazy`, a lazy repeat matches nothing."""

    drops_lazy = has_lazy = False

    def parse_with(self, flags: str) -> Term:
        self._flags = set(flags)
        return self.parse()

    def _quantified(self, term: Term) -> Term:
        start, term = self._position, super()._quantified(term)
        is_lazy = bool(_LAZY.match(self._source, max(start, self._position - 2), self._position))
        self.has_lazy |= is_lazy
        return self._terms.nothing if is_lazy and self.drops_lazy else term


class TermBuilder:
    def __init__(self, terms: Terms, meter: Meter, max_depth: int) -> None:
        self.terms = terms
        self._meter = meter
        self._max_depth = max_depth
        self._known: dict[tuple[Expr, bool], Term] = {}
        self.is_lazy = False

    def terminal(self, expr: Expr) -> Term:
        """Its alternatives that hold a lazy quantifier end at their first complete match."""
        if isinstance(expr, EndingIn):
            return split_by_run(self.terms, self.terminal(expr.body), self._meter)[expr.run]
        self._meter.spend(expr.size // 4)  # Shared parts count each time that they are used.
        terms, whole = self.terms, self._term(expr, drops_lazy=False)
        if whole.traits & ASSERTS and isinstance(expr, Atomic | Pattern):
            self._check_edges(whole, expr.offset)
        is_all_lazy = isinstance(expr, Atomic) and expr.is_lazy
        self.is_lazy |= is_all_lazy
        if not self.is_lazy:
            return whole
        longer = terms.sequence([whole, terms.any_character, terms.any_text])
        shortest = terms.concat(terms.lookahead([(longer, False)]), whole)
        greedy = terms.nothing if is_all_lazy else self._term(expr, drops_lazy=True)
        return terms.union([shortest, greedy])

    def _term(self, expr: Expr, drops_lazy: bool) -> Term:
        if (expr, drops_lazy) not in self._known:
            parts = [self._term(child, drops_lazy) for child in expr.children]
            self._meter.spend(2 + 2 * len(parts))
            term = self._known[expr, drops_lazy] = self._combine(expr, parts, drops_lazy)
            check_length(term.weight // CHARACTER)
        return self._known[expr, drops_lazy]

    def _combine(self, expr: Expr, parts: list[Term], drops_lazy: bool) -> Term:
        terms = self.terms
        match expr:
            case Text():
                return terms.sequence([self._letter(each, expr.ignores_case) for each in expr.text])
            case CharClass():
                self._meter.spend(2 + len(expr.members) // 4 + len(terms.sets) // 256)
                return terms.char_set(expr.members)
            case Pattern():
                return self._parse(expr, drops_lazy)
            case Series():
                return terms.sequence(parts)
            case OneOf():
                self._meter.spend(sum(len(p.parts[0]) for p in parts if isinstance(p, Union)) // 8)
                return terms.union(parts)
            case Repeated():
                return terms.repeat(parts[0], expr.least, expr.most)
        return parts[0]

    def _letter(self, letter: str, ignores_case: bool) -> Term:
        """An ASCII letter has only ASCII cases, so that "select"i does not match "ſelect"."""
        self._meter.spend(2 + len(self.terms.sets) // 256)
        members = characters.of(letter + letter.swapcase() * (ignores_case and letter.isascii()))
        if ignores_case and not letter.isascii():
            self._meter.spend(100)
            members = characters.ignoring_case(members, False)
        return self.terms.char_set(members)

    def _parse(self, pattern: Pattern, drops_lazy: bool) -> Term:
        parser = _RegexParser(
            pattern.source, self.terms, Dialect.PYTHON, self._meter, self._max_depth
        )
        parser.drops_lazy = drops_lazy
        try:
            term = parser.parse_with(pattern.flags)
        except LimitExceeded:
            raise
        except Refusal as error:
            raise SourceError(pattern.offset, str(error)) from None
        self.is_lazy |= parser.has_lazy
        return term

    def _check_edges(self, root: Term, offset: int) -> None:
        """An assertion sees only its terminal's text, so one that faces outwards would be void."""
        for kind, outer, reason in (
            (Lookbehind, 0, "cannot begin with a lookbehind, ^ or \\b"),
            (Lookahead, 1, "cannot end with a lookahead, $ or \\b"),
        ):
            seen, pending = set(), [root]
            for term in pending:
                if term in seen or not term.traits & ASSERTS:
                    continue
                seen.add(term)
                self._meter.spend()
                if isinstance(term, kind):
                    raise SourceError(offset, f"a terminal {reason}, as it sees only its own text")
                if isinstance(term, Concat):
                    pending += [term.parts[outer]] if term.parts[outer].weight else term.parts
                elif isinstance(term, Union | Repeat):
                    pending += term.parts[0] if isinstance(term, Union) else term.parts[:1]
