"""Creates one grammar's rules, and finds their minimum lengths by a worklist fixed point."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, TypeVar

from replique.grammar_service.compiler.cycles import CycleBreaker
from replique.grammar_service.compiler.frames.lexeme import Lexeme
from replique.grammar_service.compiler.frames.lexicon import LexemeSpec, Lexicon, size_of
from replique.grammar_service.compiler.frames.literals import Literals
from replique.grammar_service.compiler.frames.rule import Symbol
from replique.grammar_service.compiler.work import Meter

Made = TypeVar("Made", bound=Symbol)

_RULE_BYTES = 500
_SYMBOL_BYTES = 350
_WORD_BYTES = 50


class RuleFactory:
    def __init__(self, lexicon: Lexicon) -> None:
        self.lexicon = lexicon
        self.scope = lexicon.scope()
        self.meter = Meter("compile_work", lexicon.limits.compile_work)
        self.size = 0
        """The estimated memory of the rules, in bytes."""
        self.has_many_lexemes = False
        """Whether more than FEW_LEXEMES lexemes can begin at one position."""
        self.rules = CycleBreaker()
        """The rules work for as long as someone holds this."""
        self._made = 0
        self._unmeasured: list[Symbol] = []
        self._shared: dict[object, Lexeme] = {}

    def make(self, kind: Callable[..., Made], *arguments: Any) -> Made:
        """Create a rule. Its name is its serial number, so the order of calls must never vary."""
        self.meter.spend()
        self._made += 1
        self._unmeasured.append(rule := kind(self.scope, self._made, *arguments))
        self.rules.add(rule)
        return rule

    def literals(self, words: Iterable[bytes]) -> Literals:
        listed = list(words)
        self.size += sum(map(len, listed)) + _WORD_BYTES * len(listed)
        return self.make(Literals, listed)

    def lexeme(self, spec: LexemeSpec) -> Lexeme:
        """A lexeme that grammars share. This grammar pays for it once."""
        if (text := self._shared.get(spec.name)) is None:
            text = self._shared[spec.name] = self.lexicon.shared(spec, self.meter)
            self.size += size_of(text)
        return text

    @contextmanager
    def attempt(self, meter: Meter) -> Iterator[None]:
        """Charge the block to another meter, and discard its rules if it fails."""
        self.compute_min_lengths()
        outer_meter, outer_rules = self.meter, self.rules
        self.meter, self.rules = meter, CycleBreaker()
        try:
            yield
            outer_rules.add(SimpleNamespace(rules=self.rules))
        finally:
            self.meter, self.rules, self._unmeasured = outer_meter, outer_rules, []

    def compute_min_lengths(self) -> None:
        """Set the new rules' minimum lengths. One that can only recurse stays INFINITE."""
        rules, self._unmeasured = self._unmeasured, []
        users: dict[Symbol, list[Symbol]] = {rule: [] for rule in rules}
        costs = {}
        for rule in rules:
            symbols = list(rule.symbols())
            costs[rule] = 1 + len(symbols) // 4 + rule.work
            self.size += _RULE_BYTES + _SYMBOL_BYTES * (len(symbols) + rule.work)
            for symbol in symbols:
                if symbol in users:
                    users[symbol].append(rule)
        stale = dict.fromkeys(_dependencies_first(rules, users))
        while stale:
            turn, stale = stale, {}
            for rule in list(turn):
                del turn[rule]
                self.meter.spend(costs[rule])
                if (min_length := rule.update_min_length()) != rule.min_length:
                    rule.min_length = min_length
                    stale.update((user, None) for user in users[rule] if user not in turn)


def _dependencies_first(rules: list[Symbol], users: dict[Symbol, list[Symbol]]) -> list[Symbol]:
    """A topological order: each rule before those that use it, except in a cycle."""
    order, seen = [], set()
    for rule in rules:
        pending = [(rule, False)]
        while pending:
            rule, is_ready = pending.pop()
            if is_ready:
                order.append(rule)
            elif rule not in seen and rule in users:
                seen.add(rule)
                pending.append((rule, True))
                pending += [(symbol, False) for symbol in rule.symbols() if symbol not in seen]
    return order
