"""Where one grammar's rules are made, numbered and weighed."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from replique.grammar_service.compiler.frames.lexicon import Lexicon, Recipe, size_of
from replique.grammar_service.compiler.frames.rule import Part
from replique.grammar_service.compiler.frames.text import Text
from replique.grammar_service.compiler.frames.words import Literals
from replique.grammar_service.compiler.work import Meter

Made = TypeVar("Made", bound=Part)

_RULE_BYTES = 500
_PART_BYTES = 350
_WORD_BYTES = 50


class Workshop:
    def __init__(self, lexicon: Lexicon) -> None:
        self.lexicon = lexicon
        self.scope = lexicon.scope()
        self.meter = Meter("compile_work", lexicon.limits.compile_work)
        self.size = 0
        """The memory that the rules hold."""
        self.is_wide = False
        """Whether more than a few patterns can begin at one place."""
        self._made = 0
        self._unsettled: list[Part] = []
        self._shared: dict[object, Text] = {}

    def make(self, kind: Callable[..., Made], *arguments: Any) -> Made:
        """Rules are named by the order in which they are made, so that must never vary."""
        self.meter.spend()
        self._made += 1
        self._unsettled.append(rule := kind(self.scope, self._made, *arguments))
        return rule

    def literals(self, words: Iterable[bytes]) -> Literals:
        listed = list(words)
        self.size += sum(map(len, listed)) + _WORD_BYTES * len(listed)
        return self.make(Literals, listed)

    def using(self, recipe: Recipe) -> Text:
        """A shared rule, which counts against this grammar once."""
        if (text := self._shared.get(recipe.name)) is None:
            text = self._shared[recipe.name] = self.lexicon.shared(recipe, self.meter)
            self.size += size_of(text)
        return text

    def settle(self) -> None:
        """Find the weights of the new rules. Those that only lead back to themselves keep NEVER."""
        rules, self._unsettled = self._unsettled, []
        users: dict[Part, list[Part]] = {rule: [] for rule in rules}
        costs = {}
        for rule in rules:
            parts = list(rule.parts())
            costs[rule] = 1 + len(parts) // 4 + rule.work
            self.size += _RULE_BYTES + _PART_BYTES * (len(parts) + rule.work)
            for part in parts:
                if part in users:
                    users[part].append(rule)
        stale = dict.fromkeys(_parts_first(rules, users))
        while stale:
            turn, stale = stale, {}
            for rule in list(turn):
                del turn[rule]
                self.meter.spend(costs[rule])
                if (weight := rule.weigh()) != rule.weight:
                    rule.weight = weight
                    stale.update((user, None) for user in users[rule] if user not in turn)


def _parts_first(rules: list[Part], users: dict[Part, list[Part]]) -> list[Part]:
    """Each rule before those that use it, except around a cycle."""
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
                pending += [(part, False) for part in rule.parts() if part not in seen]
    return order
