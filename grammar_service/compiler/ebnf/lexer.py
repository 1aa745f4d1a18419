"""Which terminals may begin after which, with ignored text between them.

In a grammar with `%ignore`, a terminal that ends in an unbounded repeat leaves a *guard*: the
characters that would have continued it, and so cannot come next. This is a follow restriction, as
in scannerless GLR parsers. Each guard has its own version of every terminal, which does not begin
with those characters. The guard of a real terminal is lifted for one that could never follow it.
"""

import heapq
from collections.abc import Iterator, Mapping
from functools import reduce
from operator import or_
from typing import NamedTuple

from replique.grammar_service.compiler.automata.characters import Characters
from replique.grammar_service.compiler.ebnf.bnf import END
from replique.grammar_service.compiler.ebnf.expressions import Expr, repeated
from replique.grammar_service.compiler.ebnf.factory import TerminalFactory
from replique.grammar_service.compiler.ebnf.terminals import Terminal, Words
from replique.grammar_service.compiler.work import Meter


class _Guard(NamedTuple):
    banned: Characters
    is_after_ignored: bool


class Lexer:
    """Guards are numbered. Guard 0 bans nothing."""

    def __init__(
        self, make: TerminalFactory, real: Mapping[int, Expr], ignored: list[Expr]
    ) -> None:
        self.nullable: set[int] = set()
        self.lengths: dict[int, int] = {}
        """Bytes that are enough to write each terminal after any other, with any separator."""
        self.beginning = Words(make.trie, [b""])
        """Stands for a terminal that ends where the text begins."""
        self.beginning.number, self.beginning.symbol, self.beginning.guard = 0, END, 0

        numbers = {_Guard((), False): 0}
        entries: list[tuple[int | None, Expr, int]] = []
        parts = [(None, part) for whole in ignored for part in make.split(whole)]
        for symbol, expr in [*real.items(), *parts]:
            guard = _Guard(make.final_run(expr) if ignored else (), symbol is None)
            if symbol is None and make.words(expr):
                expr = repeated(expr, 1, None)  # So that a token of 80 spaces is one walk.
            entries.append((symbol, expr, numbers.setdefault(guard, len(numbers))))
        self.guards = list(numbers)
        self._real: list[dict[int, Terminal]] = [{} for _ in numbers]
        self._ignored: list[list[Terminal]] = [[] for _ in numbers]
        self._add_terminals(make, entries)

        self.costs = [self._costs(guard, make.meter) for guard in range(len(numbers))]
        """By guard: the bytes that it takes to write each terminal that can come next."""
        self._lift_guards(make.meter)
        self._reachable = [sum(1 << ~symbol for symbol in (*costs, END)) for costs in self.costs]
        self.first_bytes = [
            reduce(or_, (each.first_bytes for each in (*real.values(), *ignored)), 0)
            for real, ignored in zip(self._real, self._ignored, strict=True)
        ]
        """By guard: the bytes that any terminal may begin with."""

    def starts(self, expected: int, guard: int) -> list[Terminal]:
        """The terminals that may begin, where the parser expects these."""
        real = self._real[guard]
        found = [real[symbol] for symbol in symbols_of(expected) if symbol in real]
        return found + [
            each for each in self._ignored[guard] if self._reachable[each.guard] & expected
        ]

    def _add_terminals(
        self, make: TerminalFactory, entries: list[tuple[int | None, Expr, int]]
    ) -> None:
        numbers: dict[Terminal, int] = {self.beginning: 0}
        bans = [guard.banned for guard in self.guards]
        for symbol, expr, its_guard in entries:
            versions, is_nullable = make.versions(expr, bans)
            if is_nullable and symbol is not None:
                self.nullable.add(symbol)
            for guard, terminal in enumerate(versions):
                if terminal is not None:
                    terminal.number = numbers.setdefault(terminal, len(numbers))
                    terminal.symbol, terminal.guard = symbol, its_guard
                    if symbol is None:
                        self._ignored[guard].append(terminal)
                    else:
                        self._real[guard][symbol] = terminal

    def _costs(self, start: int, meter: Meter) -> dict[int, int]:
        """Dijkstra's search through the ignored terminals, from one guard to the next."""
        costs: dict[int, int] = {}
        seen, pending = set(), [(0, start)]
        while pending:
            gap, guard = heapq.heappop(pending)
            if guard not in seen:
                seen.add(guard)
                meter.spend(1 + len(self._real[guard]) // 4 + len(self._ignored[guard]) // 2)
                for symbol, terminal in self._real[guard].items():
                    cost = gap + terminal.min_length
                    costs[symbol] = min(costs.get(symbol, cost), cost)
                for terminal in self._ignored[guard]:
                    heapq.heappush(pending, (gap + terminal.min_length, terminal.guard))
        return costs

    def _lift_guards(self, meter: Meter) -> None:
        for guard, real, costs in zip(self.guards, self._real, self.costs, strict=True):
            meter.spend(len(self._real[0]) // 4)
            for symbol, plain in () if guard.is_after_ignored else self._real[0].items():
                if symbol not in costs:
                    real[symbol], costs[symbol] = plain, plain.min_length
                self.lengths[symbol] = max(self.lengths.get(symbol, 0), costs[symbol])


def symbols_of(terminals: int) -> Iterator[int]:
    while terminals:
        bit = terminals.bit_length() - 1
        terminals ^= 1 << bit
        yield ~bit
