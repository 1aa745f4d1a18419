"""Works out which keys an object shape allows, and the conditions on each key's value."""

from collections.abc import Callable, Iterator
from itertools import combinations, product
from typing import NamedTuple

from replique.grammar_service.compiler.schema.document import Node
from replique.grammar_service.compiler.schema.normalizer import Normalizer
from replique.grammar_service.compiler.schema.scalar_rules import ScalarRules
from replique.grammar_service.compiler.schema.shapes import (
    IMPOSSIBLE,
    Condition,
    Conditions,
    KeyRule,
    Objects,
    Strings,
    conjoin,
    work_of,
)


class KeyLayout(NamedTuple):
    listed: dict[str, Conditions]
    """In the schema's order. A forbidden key maps to IMPOSSIBLE."""
    required: frozenset[str]
    unlisted: list[tuple[Strings, Conditions]]
    """Sets of other keys. The first `disjoint` of them do not overlap."""
    disjoint: int
    needs_unlisted: bool


class KeyPlanner:
    def __init__(
        self, normalizer: Normalizer, scalars: ScalarRules, listed_keys_only: bool
    ) -> None:
        self._normalizer = normalizer
        self._scalars = scalars
        self._listed_keys_only = listed_keys_only
        self._matchers: dict[Strings, Callable[[str], bool]] = {}
        self._name_matchers: dict[Conditions, list[Callable[[str], bool]]] = {}

    def layouts(self, shape: Objects) -> Iterator[KeyLayout]:
        """One layout for each choice of the keys that satisfy the shape's `for_some_key` rules."""
        rules = len(shape.for_all_keys) + len(shape.for_some_key)
        self._normalizer.meter.spend(work := rules * work_of([shape]))
        name_conditions: Conditions = ()
        for rule in shape.for_all_keys:
            name_conditions = conjoin(name_conditions, rule.name)
        listed = dict(shape.properties)
        for name in (*shape.required, *(name for name, _ in shape.unordered_properties)):
            listed.setdefault(name, ())
        for rule in (*shape.for_all_keys, *shape.for_some_key):
            for name in sorted(rule.listed - listed.keys()):
                listed[name] = IMPOSSIBLE if self._is_closed(shape) else ()
        for names in self._names(name_conditions):
            self._normalizer.meter.spend(len(names.values or ()) // 4)
            for name in names.values or ():
                listed.setdefault(name, IMPOSSIBLE if self._is_closed(shape) else ())
        for name, conditions in shape.unordered_properties:
            listed[name] = conjoin(listed[name], conditions)
        for name in listed if shape.for_all_keys else ():
            listed[name] = conjoin(
                listed[name], self._conditions_on(name, shape.for_all_keys, name_conditions)
            )

        witnesses = [
            [*(name for name in listed if self._is_witness(name, rule)), None]
            for rule in shape.for_some_key
        ]
        for chosen in product(*witnesses):
            self._normalizer.meter.spend(1 + (len(listed) + rules) // 4 + work)
            chosen_conditions, due = dict(listed), []
            for witness, rule in zip(chosen, shape.for_some_key, strict=True):
                if witness is None:
                    due.append(rule)
                else:
                    chosen_conditions[witness] = conjoin(chosen_conditions[witness], rule.value)
            required = frozenset([*shape.required, *(each for each in chosen if each is not None)])
            if all(chosen_conditions[name] != IMPOSSIBLE for name in required):
                unlisted = self._unlisted(shape, name_conditions, due)
                yield KeyLayout(chosen_conditions, required, *unlisted, needs_unlisted=bool(due))

    def _is_closed(self, shape: Objects) -> bool:
        """Whether to forbid keys that the schema neither lists nor forbids."""
        is_silent = shape.has_properties and not shape.has_additional
        is_enough = shape.min_count <= len(shape.properties) and not shape.for_some_key
        return self._listed_keys_only and is_silent and is_enough

    def _names(self, conditions: Conditions) -> list[Strings]:
        return [
            shape for shape in self._normalizer.shapes(conditions) if isinstance(shape, Strings)
        ]

    def _is_in(self, name: str, shape: Strings) -> bool:
        self._normalizer.meter.spend(work_of([shape]))
        if shape not in self._matchers:
            self._matchers[shape] = self._scalars.matcher(shape)
        return self._matchers[shape](name)

    def _is_allowed(self, name: str, conditions: Conditions) -> bool:
        if (matchers := self._name_matchers.get(conditions)) is None:
            matchers = list(map(self._scalars.matcher, self._names(conditions)))
            self._name_matchers[conditions] = matchers
        self._normalizer.meter.spend(2 + len(conditions) // 8 + len(matchers) // 3)
        return any(matches(name) for matches in matchers)

    def _conditions_on(
        self, name: str, rules: tuple[KeyRule, ...], name_conditions: Conditions
    ) -> Conditions:
        if name_conditions and not self._is_allowed(name, name_conditions):
            return IMPOSSIBLE
        self._normalizer.meter.spend((len(rules) + 2) ** 2 // 12)
        conditions: Conditions = ()
        for rule in rules:
            # Where Python and ECMAScript disagree on a match, apply the rule, to be safe.
            if name not in rule.listed and not any(
                self._is_in(name, Strings(tests=((node, not positive),)))
                for node, positive in rule.tests
            ):
                conditions = conjoin(conditions, rule.value)
        return conditions

    def _is_witness(self, name: str, rule: KeyRule) -> bool:
        self._normalizer.meter.spend(1 + len(self._names(rule.name)))
        return name not in rule.listed and any(
            self._is_in(name, names._replace(tests=names.tests + rule.tests))
            for names in self._names(rule.name)
        )

    def _unlisted(
        self, shape: Objects, name_conditions: Conditions, due: list[KeyRule]
    ) -> tuple[list[tuple[Strings, Conditions]], int]:
        """The `due` rules go on every unlisted key, so that a repeated key cannot undo them."""
        tests: tuple[Condition, ...] = ()
        value: Conditions = ()
        for rule in due:
            name_conditions, value = conjoin(name_conditions, rule.name), conjoin(value, rule.value)
            tests += rule.tests
        for rule in shape.for_all_keys:
            value = value if rule.tests else conjoin(value, rule.value)
        if value == IMPOSSIBLE:
            return [], 0
        patterns = {node.value: node for rule in shape.for_all_keys for node, _ in rule.tests}
        kinds = [
            (more, conditions)
            for more, matched in self._split(list(patterns.values()))
            if matched or not self._is_closed(shape)
            if (conditions := conjoin(value, _conditions_under(shape.for_all_keys, matched)))
            != IMPOSSIBLE
        ]
        return [
            (names._replace(tests=names.tests + tests + more), conditions)
            for names in self._names(name_conditions)
            if names.values is None
            for more, conditions in kinds
        ], len(kinds)

    def _split(self, patterns: list[Node]) -> list[tuple[tuple[Condition, ...], set[str]]]:
        """Partition keys by the patterns that they match. Returns each part's tests and matches."""
        for pattern in patterns:
            self._scalars.string(Strings(tests=((pattern, True),)))  # Raises if the pattern is bad.
        overlaps = {
            frozenset(pair)
            for pair in combinations(patterns, 2)
            if self._scalars.may_both_match(*pair)
        }

        def fits(pattern: Node, group: tuple[Node, ...]) -> bool:
            self._normalizer.meter.spend(1 + len(group) // 4)
            return all(frozenset((pattern, other)) in overlaps for other in group)

        groups: list[tuple[Node, ...]] = [()]
        for pattern in patterns:
            groups += [(*group, pattern) for group in groups if fits(pattern, group)]
        return [
            (
                tuple(
                    (each, each in group) for each in patterns if each in group or fits(each, group)
                ),
                {each.value for each in group},
            )
            for group in groups
        ]


def _conditions_under(rules: tuple[KeyRule, ...], matched: set[str]) -> Conditions:
    conditions: Conditions = ()
    for rule in rules:
        if all((node.value in matched) == positive for node, positive in rule.tests):
            conditions = conjoin(conditions, rule.value)
    return conditions
