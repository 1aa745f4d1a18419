"""Works out which keys an object's shape allows, and what it claims of their values."""

from collections.abc import Callable, Iterator
from itertools import combinations, product
from typing import NamedTuple

from replique.grammar_service.compiler.schema.document import Node
from replique.grammar_service.compiler.schema.reader import Reader
from replique.grammar_service.compiler.schema.shapes import (
    IMPOSSIBLE,
    Claim,
    Claims,
    Clause,
    Objects,
    Strings,
    both,
)
from replique.grammar_service.compiler.schema.values import Values


class Layout(NamedTuple):
    listed: dict[str, Claims]
    """In order. A key that may not appear has IMPOSSIBLE claims."""
    required: frozenset[str]
    unlisted: list[tuple[Strings, Claims]]
    """Sets of other keys. Those of the first `propertyNames` case do not overlap."""
    disjoint: int
    needs_unlisted: bool


class Members:
    def __init__(self, reader: Reader, values: Values, listed_keys_only: bool) -> None:
        self._reader = reader
        self._values = values
        self._listed_keys_only = listed_keys_only
        self._matchers: dict[Strings, Callable[[str], bool]] = {}

    def layouts(self, shape: Objects) -> Iterator[Layout]:
        """One for each choice of the keys that satisfy the shape's `once` clauses."""
        naming: Claims = ()
        for clause in shape.always:
            naming = both(naming, clause.name)
        listed = dict(shape.members)
        for name in (*shape.required, *(name for name, _ in shape.checks)):
            listed.setdefault(name, ())
        for clause in (*shape.always, *shape.once):
            for name in sorted(clause.listed - listed.keys()):
                listed[name] = IMPOSSIBLE if self._is_closed(shape) else ()
        for names in self._names(naming):
            for name in names.values or ():
                listed.setdefault(name, IMPOSSIBLE if self._is_closed(shape) else ())
        for name, claims in shape.checks:
            listed[name] = both(listed[name], claims)
        for name in listed if shape.always else ():
            listed[name] = both(listed[name], self._claims_on(name, shape.always, naming))

        witnesses = [
            [*(name for name in listed if self._is_witness(name, clause)), None]
            for clause in shape.once
        ]
        for chosen in product(*witnesses):
            self._reader.meter.spend(1 + len(listed) // 4)
            chosen_claims, due = dict(listed), []
            for witness, clause in zip(chosen, shape.once, strict=True):
                if witness is None:
                    due.append(clause)
                else:
                    chosen_claims[witness] = both(chosen_claims[witness], clause.value)
            required = frozenset([*shape.required, *(each for each in chosen if each is not None)])
            if all(chosen_claims[name] != IMPOSSIBLE for name in required):
                unlisted = self._unlisted(shape, naming, due)
                yield Layout(chosen_claims, required, *unlisted, needs_unlisted=bool(due))

    def _is_closed(self, shape: Objects) -> bool:
        """Whether keys that the schema is silent on are left out."""
        is_silent = shape.lists_keys and not shape.speaks_of_others
        is_enough = shape.least <= len(shape.members) and not shape.once
        return self._listed_keys_only and is_silent and is_enough

    def _names(self, claims: Claims) -> list[Strings]:
        return [shape for shape in self._reader.shapes(claims) if isinstance(shape, Strings)]

    def _is_in(self, name: str, shape: Strings) -> bool:
        if shape not in self._matchers:
            self._matchers[shape] = self._values.matcher(shape)
        return self._matchers[shape](name)

    def _claims_on(self, name: str, clauses: tuple[Clause, ...], naming: Claims) -> Claims:
        if naming and not any(self._is_in(name, names) for names in self._names(naming)):
            return IMPOSSIBLE
        self._reader.meter.spend((len(clauses) + 2) ** 2 // 12)
        claims: Claims = ()
        for clause in clauses:
            # Where Python and ECMAScript read a pattern differently, the clause applies.
            if name not in clause.listed and not any(
                self._is_in(name, Strings(tests=((node, not wanted),)))
                for node, wanted in clause.tests
            ):
                claims = both(claims, clause.value)
        return claims

    def _is_witness(self, name: str, clause: Clause) -> bool:
        return name not in clause.listed and any(
            self._is_in(name, names._replace(tests=names.tests + clause.tests))
            for names in self._names(clause.name)
        )

    def _unlisted(
        self, shape: Objects, naming: Claims, due: list[Clause]
    ) -> tuple[list[tuple[Strings, Claims]], int]:
        """Every unlisted key satisfies the `due` clauses, so that a repeat cannot undo them."""
        tests: tuple[Claim, ...] = ()
        value: Claims = ()
        for clause in due:
            naming, value = both(naming, clause.name), both(value, clause.value)
            tests += clause.tests
        for clause in shape.always:
            value = value if clause.tests else both(value, clause.value)
        if value == IMPOSSIBLE:
            return [], 0
        patterns = {node.value: node for clause in shape.always for node, _ in clause.tests}
        kinds = [
            (more, claims)
            for more, matched in self._split(list(patterns.values()))
            if matched or not self._is_closed(shape)
            if (claims := both(value, _claims_under(shape.always, matched))) != IMPOSSIBLE
        ]
        return [
            (names._replace(tests=names.tests + tests + more), claims)
            for names in self._names(naming)
            if names.values is None
            for more, claims in kinds
        ], len(kinds)

    def _split(self, patterns: list[Node]) -> list[tuple[tuple[Claim, ...], set[str]]]:
        """Divide keys by which patterns they match. Gives the tests for each part, and those."""
        for pattern in patterns:
            self._values.string(Strings(tests=((pattern, True),)))  # Refuses it, if need be.
        overlaps = {
            frozenset(pair)
            for pair in combinations(patterns, 2)
            if self._values.may_both_match(*pair)
        }

        def fits(pattern: Node, group: tuple[Node, ...]) -> bool:
            self._reader.meter.spend(1 + len(group) // 4)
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


def _claims_under(clauses: tuple[Clause, ...], matched: set[str]) -> Claims:
    claims: Claims = ()
    for clause in clauses:
        if all((node.value in matched) == wanted for node, wanted in clause.tests):
            claims = both(claims, clause.value)
    return claims
