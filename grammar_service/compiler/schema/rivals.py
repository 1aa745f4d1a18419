"""Finds which branches of a `oneOf` might match one value, without trying every pair."""

from collections import defaultdict
from typing import Any

from replique.grammar_service.compiler.work import Meter

Marks = tuple[object, dict[str | None, set[object]]]
"""A shape's type, and the only values that it (under None) or some required keys may have."""


def find_rivals(branches: list[list[Marks]], meter: Meter) -> list[list[int]]:
    """For each branch, the others that these marks do not rule out."""
    holders: defaultdict[tuple[Any, ...], int] = defaultdict(int)  # A bit for each shape.
    shapes = [(branch, *marks) for branch, each in enumerate(branches) for marks in each]
    for number, (_, kind, marks) in enumerate(shapes):
        holders[(kind,)] |= 1 << number
        for name, values in marks.items():
            for key in ((kind, name), *((kind, name, value) for value in values)):
                holders[key] |= 1 << number
    rivals: list[set[int]] = [set() for _ in branches]
    for branch, kind, marks in shapes:
        meeting = holders[(kind,)]
        for name, values in marks.items():
            agreeing = ~holders[kind, name]
            for value in values:
                agreeing |= holders[kind, name, value]
            meeting &= agreeing
        meter.spend(2 + meeting.bit_count() // 8)
        while meeting:
            number = meeting.bit_length() - 1
            rivals[branch].add(shapes[number][0])
            meeting ^= 1 << number
    return [sorted(others - {branch}) for branch, others in enumerate(rivals)]
