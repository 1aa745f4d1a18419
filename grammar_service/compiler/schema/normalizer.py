"""Converts conditions to disjunctive normal form: a list of shapes.

It starts from the shapes of all JSON values, and narrows them one keyword at a time.
"""

from typing import Any, TypeVar

from replique.grammar_service.compiler.limits import Limits
from replique.grammar_service.compiler.schema import containers, logic, scalars
from replique.grammar_service.compiler.schema.document import Document, Node
from replique.grammar_service.compiler.schema.overlaps import Signature, find_overlaps
from replique.grammar_service.compiler.schema.shapes import (
    EVERY_SHAPE,
    IMPOSSIBLE,
    Arrays,
    Condition,
    Conditions,
    Literal,
    Numbers,
    Objects,
    Shape,
    Strings,
    is_trivially_empty,
    required_conditions,
)
from replique.grammar_service.compiler.work import LimitExceeded, Meter, Refusal

_STAGES = [
    scalars.KEYWORDS,
    {**containers.KEYWORDS, **logic.KEYWORDS},
    logic.SPLITTING,
    containers.UNEVALUATED,
]
_KEYWORDS = {name: keyword for stage in _STAGES for name, keyword in stage.items()}
_STAGE_OF = {name: number for number, stage in enumerate(_STAGES) for name in stage}
_LAST_STAGE = len(_STAGES) - 1
_OLD_KEYWORDS = ("extends", "disallow", "divisibleBy")
_PROBE_DEPTH = 4

Container = TypeVar("Container", Arrays, Objects)


class Normalizer:
    """With `is_superset` it skips negative conditions, and so over-approximates.

    That is cheap, and is enough to prove that a set of values is empty.
    """

    def __init__(self, document: Document, limits: Limits, meter: Meter, is_superset: bool = False):
        self.document = document
        self.meter = meter
        self.annotating = False
        """Whether an enclosing `unevaluated*` keyword needs to know what has been evaluated."""
        self._limits = limits
        self._superset = (
            self if is_superset else Normalizer(document, limits, meter, is_superset=True)
        )
        self._is_superset = is_superset
        self._shapes: dict[Conditions, list[Shape]] = {}
        self._emptiness: dict[tuple[Conditions, int], bool] = {}
        self._branches: dict[Node, list[Node]] = {}
        self._depth = 0

    def conditions(self, node: Node, positive: bool) -> Conditions:
        """A subschema as conditions. It follows `$ref`s, so that they share one rule."""
        for _ in range(self._limits.depth):
            if node.value is False or not (names := self.keywords(node)):
                return () if (node.value is not False) == positive else IMPOSSIBLE
            if names != ["$ref"]:
                break
            node = self.document.resolve(node["$ref"])
        return ((node, positive),)

    def shapes(self, conditions: Conditions) -> list[Shape]:
        if (shapes := self._shapes.get(conditions)) is None:
            shapes, outer, self.annotating = EVERY_SHAPE, self.annotating, False
            for condition in sorted(conditions, key=lambda condition: not condition[1]):
                shapes = self.refine(shapes, condition)
            self._shapes[conditions], self.annotating = shapes, outer
        return shapes

    def refine(self, shapes: list[Shape], condition: Condition) -> list[Shape]:
        node, positive = condition
        if not shapes:
            return shapes
        if isinstance(node.value, bool):
            self.meter.spend()
            return shapes if node.value == positive else []
        if self._is_superset and not positive:
            return shapes
        self._depth += 1
        if self._depth > self._limits.depth or node.depth > 2 * self._limits.depth:
            node.refuse(LimitExceeded("nests or refers too deeply", "depth", self._limits.depth))
        shapes = self._satisfying(shapes, node) if positive else self._failing(shapes, node)
        self._depth -= 1
        return shapes

    def drop_empty(self, shapes: list[Shape]) -> list[Shape]:
        """Remove the shapes that can be proved empty."""
        return [shape for shape in shapes if not self._superset._is_empty(shape, _PROBE_DEPTH)]

    def check_count(self, shapes: list[Shape]) -> list[Shape]:
        if len(shapes) > (limit := self._limits.alternatives):
            raise LimitExceeded("splits into too many cases", "alternatives", limit)
        return shapes

    def overlaps(self, branches: list[list[Shape]]) -> list[list[int]]:
        """For each branch of a `oneOf`, the other branches that might match the same value."""
        if self._is_superset:
            return [[] for _ in branches]
        signatures = [[self._superset._signature(shape) for shape in shapes] for shapes in branches]
        return find_overlaps(signatures, self.meter)

    def mark_evaluated(self, shape: Container, *evaluated: Any) -> Container:
        if not self.annotating:
            return shape
        return shape._replace(evaluated=tuple(dict.fromkeys(shape.evaluated + evaluated)))

    def any_of(self, nodes: list[Node]) -> Node:
        """A subschema for the union of these, wherever they stand."""
        union = nodes[-1].derived(tuple(nodes), {"anyOf": []})
        self._branches[union["anyOf"]] = self._superset._branches[union["anyOf"]] = nodes
        return union

    def branches(self, node: Node) -> list[Node]:
        return self._branches.get(node) or node.elements()

    def keywords(self, node: Node, with_siblings: bool = True) -> list[str]:
        schema = node.value
        if not isinstance(schema, dict):
            return (
                [] if schema is True else node.refuse("a schema must be an object, true or false")
            )
        if self.document.draft <= 3:
            for name in filter(schema.__contains__, _OLD_KEYWORDS):
                node[name].refuse("belongs to draft 3; write the schema in draft 4 or later")
        # Before 2019 a reference's siblings were to be ignored. Obeying them is safe in any draft.
        if not with_siblings and self.document.draft <= 7 and "$ref" in schema:
            return ["$ref"]
        self.meter.spend(1 + len(schema) // 32)
        names = [name for name in schema if name in _KEYWORDS]
        names.sort(key=_STAGE_OF.__getitem__)
        return names

    def _satisfying(self, shapes: list[Shape], node: Node) -> list[Shape]:
        names = self.keywords(node, with_siblings=not self._is_superset)
        if self._is_superset:
            names = [name for name in names if _STAGE_OF[name] != _LAST_STAGE]
        if not names or _STAGE_OF[names[-1]] != _LAST_STAGE:
            return self._apply(shapes, node, names, True)
        # An `unevaluated*` keyword sees only what its own subschema evaluates. Enclosing ones see
        # that too.
        outer, self.annotating = self.annotating, True
        found = []
        for shape in shapes:
            before = _evaluated(shape)
            for each in self._apply([_having_evaluated(shape, ())], node, names, True):
                found.append(_having_evaluated(each, before + _evaluated(each) if outer else ()))
        self.annotating = outer
        return list(dict.fromkeys(found))

    def _failing(self, shapes: list[Shape], node: Node) -> list[Shape]:
        names = self.keywords(node, with_siblings=False)
        outer, self.annotating = self.annotating, False
        found: list[Shape] = []
        overlapping: list[Shape] = []
        for shape in shapes:
            meets = self.drop_empty(self._superset.refine([shape], (node, True)))
            (overlapping if meets else found).append(shape)
        for name in names if overlapping else ():
            if name in containers.UNEVALUATED:
                node[name].refuse(
                    "cannot be enforced where it must fail, as under not, if or oneOf"
                )
            found += self.drop_empty(self._apply(overlapping, node, [name], False))
        self.annotating = outer
        return self.check_count(list(dict.fromkeys(found)))

    def _apply(
        self, shapes: list[Shape], node: Node, names: list[str], positive: bool
    ) -> list[Shape]:
        for name in names:
            keyword = node[name]
            try:
                self.meter.spend(1 + len(shapes) // 2)
                shapes = _KEYWORDS[name](self, keyword, shapes, positive)
                if _STAGE_OF[name] > 1 and len(shapes) > 1:
                    shapes = self.check_count(list(dict.fromkeys(shapes)))
            except Refusal as error:
                keyword.refuse(error)
        return [shape for shape in shapes if not is_trivially_empty(shape)]

    def _is_empty(self, shape: Shape, depth: int) -> bool:
        self.meter.spend()
        if isinstance(shape, Objects):
            self.meter.spend(
                len(shape.properties + shape.unordered_properties) // 16
                + len(shape.required) * len(shape.for_all_keys) ** 2 // 16
            )
            if any(self._has_no_key_for(shape, rule.listed) for rule in shape.for_some_key):
                return True
        due = required_conditions(shape)
        self.meter.spend(len(due) // 2)
        return IMPOSSIBLE in due or any(
            self._is_unsatisfiable(conditions, depth) for conditions in due
        )

    def _has_no_key_for(self, shape: Objects, listed: frozenset[str]) -> bool:
        """Whether every key that the shape may have is one of `listed`."""
        closed = (
            each for each in shape.for_all_keys if each.value == IMPOSSIBLE and not each.tests
        )
        return any(rule.listed <= listed for rule in closed)

    def _is_unsatisfiable(self, conditions: Conditions, depth: int) -> bool:
        if len(conditions) < 2 or not depth:
            return False
        if (key := (conditions, depth)) not in self._emptiness:
            self._emptiness[key] = False  # Ends the recursion of a schema that refers to itself.
            shapes = self.shapes(conditions)
            for node, positive in conditions:
                if not positive and self._is_simple(node):
                    shapes = self._simply_failing(shapes, node)
            self._emptiness[key] = any(
                (node, not positive) in conditions for node, positive in conditions
            ) or all(self._is_empty(shape, depth - 1) for shape in shapes)
        return self._emptiness[key]

    def _is_simple(self, node: Node) -> bool:
        """Whether it holds no subschemas, so that negating it is cheap and exact."""
        names = self.keywords(node, with_siblings=False)
        return all(_STAGE_OF[name] == 0 for name in names)

    def _simply_failing(self, shapes: list[Shape], node: Node) -> list[Shape]:
        names = self.keywords(node, with_siblings=False)
        return [shape for name in names for shape in self._apply(shapes, node, [name], False)]

    def _signature(self, shape: Shape) -> Signature:
        signature: dict[str | None, set[object]] = {}
        if isinstance(shape, Strings | Numbers) and shape.values is not None:
            signature[None] = set(shape.values)
        elif isinstance(shape, Objects):
            members = dict(shape.properties)
            for name in shape.required:
                inner: list[Any] = self.shapes(members.get(name, ()))
                if all(isinstance(each, Strings | Numbers) and each.values for each in inner):
                    signature[name] = {value for each in inner for value in each.values}
        self.meter.spend(1 + sum(map(len, signature.values())) // 4)
        return shape if isinstance(shape, Literal) else type(shape), signature


def _evaluated(shape: Shape) -> tuple[Any, ...]:
    return shape.evaluated if isinstance(shape, Arrays | Objects) else ()


def _having_evaluated(shape: Shape, evaluated: tuple[Any, ...]) -> Shape:
    return shape._replace(evaluated=evaluated) if isinstance(shape, Arrays | Objects) else shape
