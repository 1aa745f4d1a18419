"""Proves shapes empty by looking a few levels into their required items and properties."""

from typing import TYPE_CHECKING

from replique.grammar_service.compiler.schema import scalars
from replique.grammar_service.compiler.schema.shapes import (
    IMPOSSIBLE,
    Conditions,
    Objects,
    Shape,
    required_conditions,
)

if TYPE_CHECKING:
    from replique.grammar_service.compiler.schema.normalizer import Normalizer

_DEPTH = 4


class EmptinessProver:
    """Sound but not complete: False means only that no proof was found."""

    def __init__(self, superset: "Normalizer") -> None:
        self._superset = superset
        self._known: dict[tuple[Conditions, int], bool] = {}

    def is_empty(self, shape: Shape, depth: int = _DEPTH) -> bool:
        meter = self._superset.meter
        meter.spend()
        if isinstance(shape, Objects):
            meter.spend(
                len(shape.properties + shape.unordered_properties) // 16
                + len(shape.required) * len(shape.for_all_keys) ** 2 // 16
            )
            if any(_has_only(shape, rule.listed) for rule in shape.for_some_key):
                return True
        required = required_conditions(shape)
        meter.spend(len(required) // 2)
        return IMPOSSIBLE in required or any(self._has_no_value(each, depth) for each in required)

    def _has_no_value(self, conditions: Conditions, depth: int) -> bool:
        if len(conditions) < 2 or not depth:
            return False
        if (key := (conditions, depth)) not in self._known:
            self._known[key] = False  # Ends the recursion of a schema that refers to itself.
            shapes = self._shapes(conditions)
            is_opposed = any((node, not positive) in conditions for node, positive in conditions)
            self._known[key] = is_opposed or all(self.is_empty(each, depth - 1) for each in shapes)
        return self._known[key]

    def _shapes(self, conditions: Conditions) -> list[Shape]:
        """The superset, narrowed by the negative conditions that hold no subschemas."""
        superset = self._superset
        shapes = superset.shapes(conditions)
        for node, positive in conditions:
            if not positive:
                names = superset.keywords(node, with_siblings=False)
                if all(name in scalars.KEYWORDS for name in names):
                    failing = [superset.apply(shapes, node, [name], False) for name in names]
                    shapes = [shape for each in failing for shape in each]
        return shapes


def _has_only(shape: Objects, keys: frozenset[str]) -> bool:
    """Whether every key that the shape may have is one of `keys`."""
    closed = (rule for rule in shape.for_all_keys if rule.value == IMPOSSIBLE and not rule.tests)
    return any(rule.listed <= keys for rule in closed)
