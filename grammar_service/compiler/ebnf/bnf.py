"""Lowers expressions to plain productions, and makes each regular part of them one terminal.

A nonterminal is a number from 0 up, and a terminal one from -1 down.
"""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from replique.grammar_service.compiler.digests import digest_of
from replique.grammar_service.compiler.ebnf.expressions import (
    EMPTY,
    NOTHING,
    Atomic,
    Definitions,
    Expr,
    Name,
    OneOf,
    Pattern,
    Repeated,
    Series,
    as_word,
    names_in,
    one_of,
    repeated,
    series,
    unwrapped,
    with_children,
)
from replique.grammar_service.compiler.ebnf.factory import TerminalFactory
from replique.grammar_service.compiler.ebnf.recursion import as_loops

END = -1
"""The terminal that follows a whole text."""

_MAX_MERGED_SIZE = 128
"""Past this, parts stay apart, so that those that recur share their masks."""
_MAX_MERGED_DEPTH = 24

Production = tuple[int, ...]


class Bnf(NamedTuple):
    start: int
    productions: list[list[Production]]
    """By nonterminal."""
    terminals: dict[int, Expr]


class Lowering:
    def __init__(self, definitions: Definitions, make: TerminalFactory) -> None:
        self._definitions = definitions
        self._make = make
        self._meter = make.meter
        self._rules = dict(definitions.rules)
        self._regular: dict[Expr, Expr | None] = {}
        self._symbols: dict[object, int] = {}
        self._productions: list[list[Production]] = []
        self._terminals: dict[int, Expr] = {}
        self._pending: list[tuple[int, Expr]] = []
        self._inlined: dict[str, Expr | None] = {}

    def lower(self) -> Bnf:
        self._find_regular_rules()
        start = self._symbol(Name(self._definitions.start, 0))
        for head, body in self._pending:
            self._productions[head] = self._alternatives(body)
        return Bnf(start, self._productions, self._terminals)

    def _find_regular_rules(self) -> None:
        """Kahn's topological sort, which never reaches a rule that is, or uses, a recursive one."""
        missing: dict[str, set[str]] = {}
        users: dict[str, list[str]] = {name: [] for name in self._rules}
        for name, body in self._rules.items():
            self._meter.spend(2)
            if any(use.name == name for use in names_in(body)):
                body = self._rules[name] = as_loops(name, body, self._meter)
            missing[name] = {use.name for use in names_in(body)}
            for used in missing[name]:
                users[used].append(name)
        ready = [name for name in missing if not missing[name]]
        for name in ready:
            self._inlined[name] = self._as_regular(self._rules[name])
            for user in users[name]:
                missing[user].remove(name)
                if not missing[user]:
                    ready.append(user)

    def _as_regular(self, expr: Expr) -> Expr | None:
        """The expression with its rules inlined, if it can be one terminal."""
        if isinstance(expr, Name):
            return self._inlined.get(expr.name)
        if not isinstance(expr, Series | OneOf | Repeated):
            return expr
        if self._definitions.ignored:
            return None
        if expr not in self._regular:
            self._meter.spend(1 + len(expr.children) // 4)
            parts, merged = list(map(self._mergeable, expr.children)), None
            if None not in parts:
                merged = with_children(expr, [part for part in parts if part])
                if merged.size > _MAX_MERGED_SIZE or merged.depth > _MAX_MERGED_DEPTH:
                    merged = None
            self._regular[expr] = merged
        return self._regular[expr]

    def _mergeable(self, expr: Expr) -> Expr | None:
        regular = self._as_regular(expr)
        # A terminal with assertions, which a lazy one has, depends on where its own text ends.
        is_apart = isinstance(regular, Atomic | Pattern) and self._make.has_assertions(regular)
        return None if is_apart else regular

    def _symbol(self, expr: Expr) -> int:
        self._meter.spend()
        if (regular := self._as_regular(expr)) is not None:
            return self._terminal(regular)
        key = expr.name if isinstance(expr, Name) else expr
        if key not in self._symbols:
            self._symbols[key] = self._nonterminal()
            body = self._rules[expr.name] if isinstance(expr, Name) else expr
            self._pending.append((self._symbols[key], body))
        return self._symbols[key]

    def _terminal(self, expr: Expr) -> int:
        if expr not in self._symbols:
            self._meter.spend(2 + len(expr.children))
            if (digest := digest_of(unwrapped(expr))) not in self._symbols:
                self._symbols[digest] = self._new_terminal(expr)
            self._symbols[expr] = self._symbols[digest]
        return self._symbols[expr]

    def _new_terminal(self, expr: Expr) -> int:
        parts = self._make.split(expr) if self._definitions.ignored else [expr]
        symbols = [END - 1 - len(self._terminals) - index for index in range(len(parts))]
        self._terminals.update(zip(symbols, parts, strict=True))
        return symbols[0] if len(parts) == 1 else self._nonterminal(*zip(symbols))

    def _nonterminal(self, *productions: Production) -> int:
        self._meter.spend(2)
        self._productions.append(list(productions))
        return len(self._productions) - 1

    def _alternatives(self, body: Expr) -> list[Production]:
        if isinstance(body, Repeated):
            if runs := self._with_runs(body):
                return [runs]
            return [self._repeat(self._symbol(body.body), body.least, body.most)]
        productions = []
        words: dict[bool, list[Expr]] = {}
        for option in body.children if isinstance(body, OneOf) else [body]:
            if word := as_word(self._as_regular(option) or option):
                words.setdefault(word.ignores_case, []).append(word)
            else:
                productions.append(self._production(option))
        return [*productions, *((self._terminal(one_of(each)),) for each in words.values())]

    def _with_runs(self, loop: Repeated) -> Production | None:
        """`([^{}] | block)*` as `[^{}]* (block [^{}]*)*`, which takes a token in one walk."""
        options = self._options(loop.body) if loop.most is None and loop.least < 2 else []
        regular = one_of(option for option in options if self._mergeable(option))
        if regular is NOTHING or not self._as_regular(run := repeated(regular, 0, None)):
            return None
        others = one_of(option for option in options if not self._mergeable(option))
        first = [self._symbol(loop.body)] if loop.least else []
        round_ = self._nonterminal((self._symbol(others), self._symbol(run)))
        return *first, self._symbol(run), *self._repeat(round_, 0, None)

    def _options(self, expr: Expr) -> Sequence[Expr]:
        expr = self._rules[expr.name] if isinstance(expr, Name) else expr
        self._meter.spend(len(expr.children) // 2)
        return expr.children if isinstance(expr, OneOf) else ()

    def _production(self, expr: Expr) -> Production:
        if expr is EMPTY:
            return ()
        if not isinstance(expr, Series) or self._as_regular(expr):
            return (self._symbol(expr),)
        # `"#" [^\n]* "\n"` is quicker as one terminal, since its middle could end anywhere.
        symbols: list[int] = []
        for is_inline, items in groupby(expr.children, self._is_inline):
            run = series(parts := list(items))
            symbols += map(self._symbol, [run] if is_inline and self._as_regular(run) else parts)
        return tuple(symbols)

    def _is_inline(self, expr: Expr) -> bool:
        return not isinstance(expr, Name) and self._mergeable(expr) is not None

    def _repeat(self, symbol: int, least: int, most: int | None) -> Production:
        """Counts are written in binary, so that a count of n takes O(log n) productions."""
        powers = [symbol]
        while 1 << len(powers) <= max(least, most or 0):
            powers.append(self._nonterminal((powers[-1], powers[-1])))
        required = tuple(power for bit, power in enumerate(powers) if least >> bit & 1)
        if most is None:
            loop = len(self._productions)
            return (self._nonterminal(required, (loop, symbol)),)
        return *required, *self._at_most(powers, most - least)

    def _at_most(self, powers: list[int], count: int) -> Production:
        """0 to `count` rounds, with one derivation for each number of them."""
        below: Production = ()  # Any number below this power.
        within: Production = ()  # Any number up to the count's bits below this power.
        for bit in range(count.bit_length()):
            if count >> bit & 1:
                within = (self._nonterminal(below, (powers[bit], *within)),)
            below = (self._nonterminal(below, (powers[bit], *below)),)
        return within
