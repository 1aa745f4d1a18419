"""An inverted index that finds which branches of a `oneOf` might match the same value."""

from collections import defaultdict
from typing import Any

from replique.grammar_service.compiler.work import Meter

Signature = tuple[object, dict[str | None, set[object]]]
"""A shape's type, and the values that each of its required keys is limited to.

The key None holds the values of the shape itself, if it is an enum.
"""


def find_overlaps(branches: list[list[Signature]], meter: Meter) -> list[list[int]]:
    """For each branch, the other branches whose signatures do not exclude it."""
    holders: defaultdict[tuple[Any, ...], int] = defaultdict(int)  # One bit for each shape.
    shapes = [(branch, *signature) for branch, each in enumerate(branches) for signature in each]
    for number, (_, kind, signature) in enumerate(shapes):
        holders[(kind,)] |= 1 << number
        for name, values in signature.items():
            for key in ((kind, name), *((kind, name, value) for value in values)):
                holders[key] |= 1 << number
    overlaps: list[set[int]] = [set() for _ in branches]
    for branch, kind, signature in shapes:
        meeting = holders[(kind,)]
        for name, values in signature.items():
            agreeing = ~holders[kind, name]
            for value in values:
                agreeing |= holders[kind, name, value]
            meeting &= agreeing
        meter.spend(2 + meeting.bit_count() // 8)
        while meeting:
            number = meeting.bit_length() - 1
            overlaps[branch].add(shapes[number][0])
            meeting ^= 1 << number
    return [sorted(others - {branch}) for branch, others in enumerate(overlaps)]
