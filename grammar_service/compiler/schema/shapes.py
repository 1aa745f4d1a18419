"""A schema means a list of shapes: sets of values of one type, with no choice left inside them.

What a shape holds is given by *claims*, read only when needed, so schemas may be recursive.
Shapes are exact. Where the builder cannot be, it leaves values out and never lets any in.
"""

import math
from fractions import Fraction
from typing import NamedTuple

from replique.grammar_service.compiler.schema.document import Node

Claim = tuple[Node, bool]
"""A subschema, and whether a value must satisfy it or must not."""

Claims = tuple[Claim, ...]
"""All of them hold."""

IMPOSSIBLE: Claims = ((Node(False, None, ""), True),)

Number = Fraction | int
Bound = tuple[Number, int]
"""A number, and 1 or -1 if the bound lies just above or below it."""


def both(first: Claims, second: Claims) -> Claims:
    if not (first and second):
        return first or second
    return IMPOSSIBLE if IMPOSSIBLE in (first, second) else tuple(dict.fromkeys(first + second))


def lower(most: int | None, other: int | None) -> int | None:
    return other if most is None else most if other is None else min(most, other)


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
    """Steps that a value is no multiple of."""
    values: tuple[Number, ...] | None = None

    def holds(self, value: Number) -> bool:
        return (
            (self.low is None or self.low <= (value, 0))
            and (self.high is None or (value, 0) <= self.high)
            and not (self.step and value % self.step)
            and all(value % step for step in self.avoided)
        )


class Strings(NamedTuple):
    least: int = 0
    most: int | None = None
    tests: tuple[Claim, ...] = ()
    """`pattern` and `format` keywords."""
    values: tuple[str, ...] | None = None
    excluded: tuple[str, ...] = ()


class Tally(NamedTuple):
    """So many of the items from `start` on satisfy `claim`."""

    claim: Claim
    start: int
    least: int
    most: int | None


class Arrays(NamedTuple):
    least: int = 0
    most: int | None = None
    prefix: tuple[Claims, ...] = ()
    rest: Claims = ()
    tallies: tuple[Tally, ...] = ()
    unique: Node | None = None
    constant: Node | None = None
    """The `const` or `enum` value that this is."""
    evaluated: tuple[float | Node, ...] = ()
    """For `unevaluatedItems`: lengths of prefixes, and subschemas of `contains`."""

    def item(self, index: int) -> Claims:
        return self.prefix[index] if index < len(self.prefix) else self.rest


class Clause(NamedTuple):
    """About the keys not in `listed` that pass all of `tests`: claims on their values and names."""

    listed: frozenset[str]
    tests: tuple[Claim, ...]
    value: Claims
    name: Claims = ()


class Objects(NamedTuple):
    least: int = 0
    most: int | None = None
    members: tuple[tuple[str, Claims], ...] = ()
    """From `properties`, in order."""
    required: tuple[str, ...] = ()
    checks: tuple[tuple[str, Claims], ...] = ()
    """More claims on values, which give a key no place in the order."""
    always: tuple[Clause, ...] = ()
    """Every key that one of these is about satisfies it."""
    once: tuple[Clause, ...] = ()
    """For each of these, some key that it is about satisfies it."""
    lists_keys: bool = False
    speaks_of_others: bool = False
    constant: Node | None = None
    evaluated: tuple[str | Node | None, ...] = ()
    """For `unevaluatedProperties`: names, patterns, and None for every key."""


Shape = Literal | Numbers | Strings | Arrays | Objects
"""They are compared as tuples. Their lengths and first fields keep the types apart."""

EVERY_SHAPE: list[Shape] = [
    Objects(),
    Arrays(),
    Strings(),
    Numbers(),
    Literal(True),
    Literal(False),
    Literal(None),
]


def required_claims(shape: Shape) -> list[Claims]:
    """On the items or members that every value of the shape has."""
    if isinstance(shape, Arrays):
        return [shape.item(index) for index in range(min(shape.least, len(shape.prefix) + 1))]
    if not isinstance(shape, Objects):
        return []
    claims: dict[str, Claims] = dict.fromkeys(shape.required, ())
    for name, more in shape.members + shape.checks if claims else ():
        if name in claims:
            claims[name] = both(claims[name], more)
    for clause in shape.always:
        for name in () if clause.tests else claims.keys() - clause.listed:
            claims[name] = both(claims[name], clause.value)
    return list(claims.values())


def is_plainly_empty(shape: Shape) -> bool:
    """Without looking into the claims that it holds."""
    if isinstance(shape, Literal):
        return False
    if isinstance(shape, Numbers):
        if shape.values is not None:
            return not any(map(shape.holds, shape.values))
        if shape.step and any(shape.step % step == 0 for step in shape.avoided):
            return True
        return shape.low is not None and shape.high is not None and shape.low > shape.high
    if shape.most is not None and shape.least > shape.most:
        return True
    if isinstance(shape, Objects):
        return shape.most is not None and len(shape.required) > shape.most
    return isinstance(shape, Strings) and shape.values == ()
