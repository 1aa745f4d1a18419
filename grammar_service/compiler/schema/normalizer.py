"""Converts conditions to disjunctive normal form: a list of shapes.

It starts from the shapes of all JSON values, and narrows them one keyword at a time.
"""

from typing import Any, TypeVar

from replique.grammar_service.compiler.schema import containers, logic, scalars
from replique.grammar_service.compiler.schema.discriminators import referenced_arms
from replique.grammar_service.compiler.schema.document import Document, Node, SchemaError, blamed
from replique.grammar_service.compiler.schema.emptiness import EmptinessProver
from replique.grammar_service.compiler.schema.overlaps import Signature, find_overlaps
from replique.grammar_service.compiler.schema.relaxer import Relaxer, without_keyword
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
    work_of,
)
from replique.grammar_service.compiler.work import LimitExceeded, Refusal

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
_NULL = Literal(None)

Container = TypeVar("Container", Arrays, Objects)


class Normalizer:
    """With `is_superset` it skips negative conditions, and so over-approximates.

    That is cheap, and is enough to prove that a set of values is empty.
    """

    def __init__(self, document: Document, relaxer: Relaxer, is_superset: bool = False) -> None:
        self.document = document
        self.meter = document.meter
        self.relaxer = relaxer
        self.annotating = False
        """Whether an enclosing `unevaluated*` keyword needs to know what has been evaluated."""
        self._limits = document.limits
        self.superset = self if is_superset else Normalizer(document, relaxer, is_superset=True)
        self.is_superset = is_superset
        self._shapes: dict[Conditions, list[Shape]] = {}
        self._prover: EmptinessProver = (
            EmptinessProver(self) if is_superset else self.superset._prover
        )
        self._branches: dict[Node, list[Node]] = {}
        self._arms: dict[Node, set[Node]] = {}
        self._depth = 0
        self._open: list[Condition] = []
        """The subschemas that are being applied to the current value, from the outermost in."""

    def conditions(self, node: Node, positive: bool) -> Conditions:
        """A subschema as conditions. It follows `$ref`s, so that they share one rule."""
        for _ in range(self._limits.depth):
            if node.value is False or not (names := self.keywords(node)):
                return () if (node.value is not False) == positive else IMPOSSIBLE
            if names != ["$ref"] or _is_nullable(node) or self.relaxer.skips(node["$ref"]):
                break
            try:
                node = self.document.resolve(node["$ref"])
            except SchemaError as error:
                self.relaxer.recover(node["$ref"], error)
                break
        return ((node, positive),)

    def shapes(self, conditions: Conditions) -> list[Shape]:
        if (shapes := self._shapes.get(conditions)) is None:
            shapes, outer = EVERY_SHAPE, (self.annotating, self._open)
            self.annotating, self._open = False, []
            for condition in sorted(conditions, key=lambda condition: not condition[1]):
                shapes = self.refine(shapes, condition)
            self._shapes[conditions] = shapes
            self.annotating, self._open = outer
        return shapes

    def refine(self, shapes: list[Shape], condition: Condition) -> list[Shape]:
        node, positive = condition
        if not shapes:
            return shapes
        self.meter.spend(len(shapes) // 8)
        if isinstance(node.value, bool):
            self.meter.spend()
            return shapes if node.value == positive else []
        if node in self.relaxer.warnings and not isinstance(node.value, dict):
            return shapes  # It is no schema, and was relaxed as a whole.
        if self.is_superset and not positive:
            return shapes
        if self.relaxer.is_enabled and condition in self._open:
            raise Refusal("it refers back to a schema that it is part of")
        self._open.append(condition)
        self._depth += 1
        if self._depth > self._limits.depth or node.depth > 2 * self._limits.depth:
            node.refuse(LimitExceeded("nests or refers too deeply", "depth", self._limits.depth))
        null: list[Shape] = [_NULL] if _is_nullable(node) and _NULL in shapes else []
        shapes = [shape for shape in shapes if shape != _NULL] if null else shapes
        shapes = self._satisfying(shapes, node) + null if positive else self._failing(shapes, node)
        self._depth -= 1
        self._open.pop()
        return shapes

    def is_inside_arm_of(self, union: Node) -> bool:
        """Whether `union` has a discriminator, and one of its arms is being applied."""
        if not (isinstance(union.value, dict) and union.has("discriminator")):
            return False
        if union not in self._arms:
            self._arms[union] = referenced_arms(self.document, union)
        return any(node in self._arms[union] for node, _ in self._open)

    def drop_empty(self, shapes: list[Shape]) -> list[Shape]:
        """Remove the shapes that can be proved empty."""
        self.meter.spend(work_of(shapes))
        return [shape for shape in shapes if not self._prover.is_empty(shape)]

    def check_count(self, shapes: list[Shape]) -> list[Shape]:
        if len(shapes) > (limit := self._limits.alternatives):
            raise LimitExceeded("splits into too many cases", "alternatives", limit)
        return shapes

    def overlaps(self, branches: list[list[Shape]]) -> list[list[int]]:
        """For each branch of a `oneOf`, the other branches that might match the same value."""
        if self.is_superset:
            return [[] for _ in branches]
        signatures = [[self.superset._signature(shape) for shape in shapes] for shapes in branches]
        return find_overlaps(signatures, self.meter)

    def values_of(self, conditions: Conditions) -> set[object] | None:
        """A superset of the values that satisfy `conditions`, if those are listed scalars."""
        values: set[object] = set()
        for shape in self.superset.shapes(conditions):
            if isinstance(shape, Literal):
                values.add(shape)
            elif isinstance(shape, Strings | Numbers) and shape.values is not None:
                values.update(shape.values)
            else:
                return None
        return values

    def mark_evaluated(self, shape: Container, *evaluated: Any) -> Container:
        if not self.annotating:
            return shape
        return shape._replace(evaluated=tuple(dict.fromkeys(shape.evaluated + evaluated)))

    def any_of(self, nodes: list[Node]) -> Node:
        """A subschema for the union of these, wherever they stand."""
        union = nodes[-1].derived(tuple(nodes), {"anyOf": []})
        self._branches[union["anyOf"]] = self.superset._branches[union["anyOf"]] = nodes
        return union

    def branches(self, node: Node) -> list[Node]:
        return self._branches.get(node) or node.elements()

    def keywords(self, node: Node, with_siblings: bool = True) -> list[str]:
        schema = node.value
        if not isinstance(schema, dict):
            is_unset = schema is None and node.parent and isinstance(node.parent.value, dict)
            if not (isinstance(schema, bool) or is_unset):
                self.relaxer.relax(node, "a schema must be an object, true or false")
            return []
        if self.document.draft <= 3:
            for name in filter(node.has, _OLD_KEYWORDS):
                self.relaxer.relax(node[name], "belongs to draft 3; use draft 4 or later")
        # Before 2019 a reference's siblings were to be ignored. Obeying them is safe in any draft.
        if not with_siblings and self.document.draft <= 7 and node.has("$ref"):
            return ["$ref"]
        self.meter.spend(1 + len(schema) // 32)
        names = [name for name in schema if name in _KEYWORDS and node.has(name)]
        names.sort(key=_STAGE_OF.__getitem__)
        return names

    def _satisfying(self, shapes: list[Shape], node: Node) -> list[Shape]:
        names = self.keywords(node, with_siblings=not self.is_superset)
        if self.is_superset:
            names = [name for name in names if _STAGE_OF[name] != _LAST_STAGE]
        if not names or _STAGE_OF[names[-1]] != _LAST_STAGE:
            return self.apply(shapes, node, names, True)
        # An `unevaluated*` keyword sees only what its own subschema evaluates. Enclosing ones see
        # that too.
        outer, self.annotating = self.annotating, True
        found = []
        for shape in shapes:
            before = _evaluated(shape)
            for each in self.apply([_having_evaluated(shape, ())], node, names, True):
                found.append(_having_evaluated(each, before + _evaluated(each) if outer else ()))
        self.annotating = outer
        return list(dict.fromkeys(found))

    def _failing(self, shapes: list[Shape], node: Node) -> list[Shape]:
        names = self.keywords(node, with_siblings=False)
        outer, self.annotating = self.annotating, False
        found: list[Shape] = []
        overlapping: list[Shape] = []
        for shape in shapes:
            meets = self.drop_empty(self.superset.refine([shape], (node, True)))
            (overlapping if meets else found).append(shape)
        for name in names if overlapping else ():
            found += self.drop_empty(self.apply(overlapping, node, [name], False))
        self.annotating = outer
        return self.check_count(list(dict.fromkeys(found)))

    def apply(
        self, shapes: list[Shape], node: Node, names: list[str], positive: bool
    ) -> list[Shape]:
        """Narrow the shapes by some of a subschema's keywords."""
        for name in names:
            keyword = node[name]
            try:
                shapes = self._apply_one(shapes, keyword, name, positive)
            except (Refusal, SchemaError) as error:
                self.relaxer.recover(keyword, blamed(keyword, error))
                shapes = without_keyword(shapes, name, positive)
        return [shape for shape in shapes if not is_trivially_empty(shape)]

    def _apply_one(self, shapes: list[Shape], node: Node, name: str, positive: bool) -> list[Shape]:
        entries = len(node.value) if isinstance(node.value, list | dict) else 0
        self.meter.spend(1 + len(shapes) // 2 + entries * (3 + len(shapes)) // 32)
        if self.relaxer.skips(node):
            if not (name == "oneOf" and positive):
                return without_keyword(shapes, name, positive)
            name = "anyOf"  # Only its exclusiveness is given up.
        shapes = _KEYWORDS[name](self, node, shapes, positive)
        self.meter.spend(len(shapes) // 8 + work_of(shapes))
        if _STAGE_OF[name] > 1 and len(shapes) > 1:
            shapes = self.check_count(list(dict.fromkeys(shapes)))
        return shapes

    def _signature(self, shape: Shape) -> Signature:
        signature: dict[str | None, set[object]] = {}
        if isinstance(shape, Strings | Numbers) and shape.values is not None:
            signature[None] = set(shape.values)
        elif isinstance(shape, Objects):
            properties = dict(shape.properties)
            for name in shape.required:
                if (values := self.values_of(properties.get(name, ()))) is not None:
                    signature[name] = values
        self.meter.spend(1 + sum(map(len, signature.values())) // 4)
        return shape if isinstance(shape, Literal) else type(shape), signature


def _is_nullable(node: Node) -> bool:
    """OpenAPI's `nullable`, as authors use it: it allows null whatever stands beside it."""
    return isinstance(node.value, dict) and node.value.get("nullable") is True


def _evaluated(shape: Shape) -> tuple[Any, ...]:
    return shape.evaluated if isinstance(shape, Arrays | Objects) else ()


def _having_evaluated(shape: Shape, evaluated: tuple[Any, ...]) -> Shape:
    return shape._replace(evaluated=evaluated) if isinstance(shape, Arrays | Objects) else shape
