"""Disjunctive normal form for JSON Schema: a schema is a union of shapes.

A shape is a set of values of one type, with no `anyOf` or `not` left at its top level. Its items
and properties are described by conditions, which are normalised only on demand, so a schema may be
recursive. Shapes are exact. Where the builder cannot be, it leaves valid values out, and never lets
invalid ones in.
"""

import math
from collections.abc import Iterable
from fractions import Fraction
from operator import itemgetter
from typing import NamedTuple

from replique.grammar_service.compiler.schema.document import Node

Condition = tuple[Node, bool]
"""A subschema, and whether a value must satisfy it (True, or positive) or must fail it."""

Conditions = tuple[Condition, ...]
"""A conjunction: all of them hold."""

IMPOSSIBLE: Conditions = ((Node(False, None, ""), True),)

Number = Fraction | int
Bound = tuple[Number, int]
"""A number, and 1 or -1 if the bound lies just above or below it."""


def conjoin(first: Conditions, second: Conditions) -> Conditions:
    if not (first and second):
        return first or second
    return IMPOSSIBLE if IMPOSSIBLE in (first, second) else tuple(dict.fromkeys(first + second))


def tighter_max(max_count: int | None, other: int | None) -> int | None:
    return other if max_count is None else max_count if other is None else min(max_count, other)


def common_multiple(first: Number | None, second: Number) -> Number:
    if first is None:
        return second
    numerator = math.lcm(first.numerator, second.numerator)
    return Fraction(numerator, math.gcd(first.denominator, second.denominator))


class Literal(NamedTuple):
    value: bool | None


class Numbers(NamedTuple):
    low: Bound | None = None
    high: Bound | None = None
    step: Number | None = None
    avoided: tuple[Number, ...] = ()
    """A value is a multiple of none of these."""
    values: tuple[Number, ...] | None = None

    def holds(self, value: Number) -> bool:
        return (
            (self.low is None or self.low <= (value, 0))
            and (self.high is None or (value, 0) <= self.high)
            and not (self.step and value % self.step)
            and all(value % step for step in self.avoided)
        )


class Strings(NamedTuple):
    min_count: int = 0
    max_count: int | None = None
    tests: tuple[Condition, ...] = ()
    """The `pattern` and `format` keywords that apply."""
    values: tuple[str, ...] | None = None
    excluded: tuple[str, ...] = ()


class Contains(NamedTuple):
    """From `min_count` to `max_count` of the items from index `start` on satisfy `condition`."""

    condition: Condition
    start: int
    min_count: int
    max_count: int | None


class Arrays(NamedTuple):
    min_count: int = 0
    max_count: int | None = None
    prefix: tuple[Conditions, ...] = ()
    rest: Conditions = ()
    contains: tuple[Contains, ...] = ()
    unique: Node | None = None
    constant: Node | None = None
    """The `const` or `enum` value that the shape came from, if any."""
    evaluated: tuple[float | Node, ...] = ()
    """For `unevaluatedItems`: lengths of prefixes, and subschemas of `contains`."""

    def item(self, index: int) -> Conditions:
        return self.prefix[index] if index < len(self.prefix) else self.rest


class KeyRule(NamedTuple):
    """Conditions on the value and the name of each key that passes `tests` and is not `listed`."""

    listed: frozenset[str]
    tests: tuple[Condition, ...]
    value: Conditions
    name: Conditions = ()


class Objects(NamedTuple):
    min_count: int = 0
    max_count: int | None = None
    properties: tuple[tuple[str, Conditions], ...] = ()
    """From `properties`, in order."""
    required: tuple[str, ...] = ()
    unordered_properties: tuple[tuple[str, Conditions], ...] = ()
    """Conditions on keys that `properties` does not list, as from `not` and `dependencies`."""
    for_all_keys: tuple[KeyRule, ...] = ()
    """Each holds for every key that it applies to."""
    for_some_key: tuple[KeyRule, ...] = ()
    """Each holds for at least one key. They come from keywords that must fail."""
    has_properties: bool = False
    has_additional: bool = False
    constant: Node | None = None
    evaluated: tuple[str | Node | None, ...] = ()
    """For `unevaluatedProperties`: names, patterns, and None for every key."""


Shape = Literal | Numbers | Strings | Arrays | Objects
"""Shapes compare as tuples. Their lengths and first fields keep the types apart."""

EVERY_SHAPE: list[Shape] = [
    Objects(),
    Arrays(),
    Strings(),
    Numbers(),
    Literal(True),
    Literal(False),
    Literal(None),
]


def work_of(shapes: Iterable[Shape]) -> int:
    """The steps that it takes to copy, hash or check these shapes, beyond one for each."""
    size = 0
    for shape in shapes:
        if type(shape) is Objects:
            properties = shape.properties + shape.unordered_properties
            size += len(shape.required) + len(shape.evaluated) + len(properties)
            size += 2 * sum(map(len, map(itemgetter(1), properties)))
            for rule in shape.for_all_keys + shape.for_some_key:
                size += 4 + len(rule.tests)
        elif type(shape) is Arrays:
            size += 4 * (len(shape.prefix) + len(shape.contains)) + len(shape.evaluated)
            size += 2 * (sum(map(len, shape.prefix)) + len(shape.rest))
        elif type(shape) is Strings:
            size += len(shape.tests) + len(shape.excluded) + len(shape.values or ())
        elif type(shape) is Numbers:  # Fractions are slow.
            size += 32 * ((1 + len(shape.avoided)) * (1 + len(shape.values or ())) - 1)
    return size // 64


def required_conditions(shape: Shape) -> list[Conditions]:
    """The conditions on each item or property that every value of the shape must have."""
    if isinstance(shape, Arrays):
        return [shape.item(index) for index in range(min(shape.min_count, len(shape.prefix) + 1))]
    if not isinstance(shape, Objects):
        return []
    conditions: dict[str, Conditions] = dict.fromkeys(shape.required, ())
    for name, more in shape.properties + shape.unordered_properties if conditions else ():
        if name in conditions:
            conditions[name] = conjoin(conditions[name], more)
    for rule in shape.for_all_keys:
        for name in () if rule.tests else conditions.keys() - rule.listed:
            conditions[name] = conjoin(conditions[name], rule.value)
    return list(conditions.values())


def is_trivially_empty(shape: Shape) -> bool:
    """Whether its own bounds contradict each other. Items and properties are not looked into."""
    if isinstance(shape, Literal):
        return False
    if isinstance(shape, Numbers):
        if shape.values is not None:
            return not any(map(shape.holds, shape.values))
        if shape.step and any(shape.step % step == 0 for step in shape.avoided):
            return True
        return shape.low is not None and shape.high is not None and shape.low > shape.high
    if shape.max_count is not None and shape.min_count > shape.max_count:
        return True
    if isinstance(shape, Objects):
        return shape.max_count is not None and len(shape.required) > shape.max_count
    return isinstance(shape, Strings) and shape.values == ()
