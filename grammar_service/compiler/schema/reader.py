"""Turns claims into shapes, by narrowing the shapes of all values one keyword at a time."""

from typing import Any, TypeVar

from replique.grammar_service.compiler.limits import Limits
from replique.grammar_service.compiler.schema import containers, logic, scalars
from replique.grammar_service.compiler.schema.document import Document, Node
from replique.grammar_service.compiler.schema.rivals import Marks, find_rivals
from replique.grammar_service.compiler.schema.shapes import (
    EVERY_SHAPE,
    IMPOSSIBLE,
    Arrays,
    Claim,
    Claims,
    Literal,
    Numbers,
    Objects,
    Shape,
    Strings,
    is_plainly_empty,
    required_claims,
)
from replique.grammar_service.compiler.work import Meter, PastLimit, Refusal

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


class Reader:
    """A *loose* reader skips what must fail. It finds too much, so what it finds empty is empty."""

    def __init__(self, document: Document, limits: Limits, meter: Meter, loose: bool = False):
        self.document = document
        self.meter = meter
        self.annotating = False
        """Whether an `unevaluated` keyword waits to hear what has been evaluated."""
        self._limits = limits
        self._loose = self if loose else Reader(document, limits, meter, loose=True)
        self._is_loose = loose
        self._shapes: dict[Claims, list[Shape]] = {}
        self._hollow: dict[tuple[Claims, int], bool] = {}
        self._branches: dict[Node, list[Node]] = {}
        self._depth = 0

    def claims(self, node: Node, wanted: bool) -> Claims:
        """In a form that is equal for all references to one subschema."""
        for _ in range(self._limits.depth):
            if node.value is False or not (names := self.keywords(node)):
                return () if (node.value is not False) == wanted else IMPOSSIBLE
            if names != ["$ref"]:
                break
            node = self.document.resolve(node["$ref"])
        return ((node, wanted),)

    def shapes(self, claims: Claims) -> list[Shape]:
        if (shapes := self._shapes.get(claims)) is None:
            shapes, outer, self.annotating = EVERY_SHAPE, self.annotating, False
            for claim in sorted(claims, key=lambda claim: not claim[1]):
                shapes = self.refine(shapes, claim)
            self._shapes[claims], self.annotating = shapes, outer
        return shapes

    def refine(self, shapes: list[Shape], claim: Claim) -> list[Shape]:
        node, wanted = claim
        if not shapes:
            return shapes
        if isinstance(node.value, bool):
            self.meter.spend()
            return shapes if node.value == wanted else []
        if self._is_loose and not wanted:
            return shapes
        self._depth += 1
        if self._depth > self._limits.depth or node.depth > 2 * self._limits.depth:
            node.refuse(PastLimit("nests or refers too deeply", "depth", self._limits.depth))
        shapes = self._satisfying(shapes, node) if wanted else self._failing(shapes, node)
        self._depth -= 1
        return shapes

    def possible(self, shapes: list[Shape]) -> list[Shape]:
        """Less those that can be shown to be empty."""
        return [shape for shape in shapes if not self._loose._is_hollow(shape, _PROBE_DEPTH)]

    def counted(self, shapes: list[Shape]) -> list[Shape]:
        if len(shapes) > (most := self._limits.alternatives):
            raise PastLimit("splits into too many cases", "alternatives", most)
        return shapes

    def rivals(self, branches: list[list[Shape]]) -> list[list[int]]:
        """For each branch, the others that its type and its constant keys do not rule out."""
        if self._is_loose:
            return [[] for _ in branches]
        marks = [[self._loose._marks(shape) for shape in shapes] for shapes in branches]
        return find_rivals(marks, self.meter)

    def noting(self, shape: Container, *evaluated: Any) -> Container:
        if not self.annotating:
            return shape
        return shape._replace(evaluated=tuple(dict.fromkeys(shape.evaluated + evaluated)))

    def any_of(self, nodes: list[Node]) -> Node:
        """A subschema for the union of these, wherever they stand."""
        union = nodes[-1].derived(tuple(nodes), {"anyOf": []})
        self._branches[union["anyOf"]] = self._loose._branches[union["anyOf"]] = nodes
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
        names = self.keywords(node, with_siblings=not self._is_loose)
        if self._is_loose:
            names = [name for name in names if _STAGE_OF[name] != _LAST_STAGE]
        if not names or _STAGE_OF[names[-1]] != _LAST_STAGE:
            return self._apply(shapes, node, names, True)
        # It hears only of what was evaluated from here on, while those further out hear of all.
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
            meets = self.possible(self._loose.refine([shape], (node, True)))
            (overlapping if meets else found).append(shape)
        for name in names if overlapping else ():
            if name in containers.UNEVALUATED:
                node[name].refuse(
                    "cannot be enforced where it must fail, as under not, if or oneOf"
                )
            found += self.possible(self._apply(overlapping, node, [name], False))
        self.annotating = outer
        return self.counted(list(dict.fromkeys(found)))

    def _apply(
        self, shapes: list[Shape], node: Node, names: list[str], wanted: bool
    ) -> list[Shape]:
        for name in names:
            keyword = node[name]
            try:
                self.meter.spend(1 + len(shapes) // 2)
                shapes = _KEYWORDS[name](self, keyword, shapes, wanted)
                if _STAGE_OF[name] > 1 and len(shapes) > 1:
                    shapes = self.counted(list(dict.fromkeys(shapes)))
            except Refusal as error:
                keyword.refuse(error)
        return [shape for shape in shapes if not is_plainly_empty(shape)]

    def _is_hollow(self, shape: Shape, depth: int) -> bool:
        self.meter.spend()
        if isinstance(shape, Objects):
            self.meter.spend(
                len(shape.members + shape.checks) // 16
                + len(shape.required) * len(shape.always) ** 2 // 16
            )
            if any(self._has_no_key_for(shape, clause.listed) for clause in shape.once):
                return True
        due = required_claims(shape)
        self.meter.spend(len(due) // 2)
        return IMPOSSIBLE in due or any(self._holds_nothing(claims, depth) for claims in due)

    def _has_no_key_for(self, shape: Objects, listed: frozenset[str]) -> bool:
        """Whether every key that the shape may have is one of `listed`."""
        closed = (each for each in shape.always if each.value == IMPOSSIBLE and not each.tests)
        return any(clause.listed <= listed for clause in closed)

    def _holds_nothing(self, claims: Claims, depth: int) -> bool:
        if len(claims) < 2 or not depth:
            return False
        if (key := (claims, depth)) not in self._hollow:
            self._hollow[key] = False  # For whatever leads back here meanwhile.
            shapes = self.shapes(claims)
            for node, wanted in claims:
                if not wanted and self._is_simple(node):
                    shapes = self._simply_failing(shapes, node)
            self._hollow[key] = any((node, not wanted) in claims for node, wanted in claims) or all(
                self._is_hollow(shape, depth - 1) for shape in shapes
            )
        return self._hollow[key]

    def _is_simple(self, node: Node) -> bool:
        """Whether what fails it can be found exactly, with no look into other subschemas."""
        names = self.keywords(node, with_siblings=False)
        return all(_STAGE_OF[name] == 0 for name in names)

    def _simply_failing(self, shapes: list[Shape], node: Node) -> list[Shape]:
        names = self.keywords(node, with_siblings=False)
        return [shape for name in names for shape in self._apply(shapes, node, [name], False)]

    def _marks(self, shape: Shape) -> Marks:
        """Its type, and the only values that it, or each of its required keys, may be."""
        marks: dict[str | None, set[object]] = {}
        if isinstance(shape, Strings | Numbers) and shape.values is not None:
            marks[None] = set(shape.values)
        elif isinstance(shape, Objects):
            members = dict(shape.members)
            for name in shape.required:
                inner: list[Any] = self.shapes(members.get(name, ()))
                if all(isinstance(each, Strings | Numbers) and each.values for each in inner):
                    marks[name] = {value for each in inner for value in each.values}
        self.meter.spend(1 + sum(map(len, marks.values())) // 4)
        return shape if isinstance(shape, Literal) else type(shape), marks


def _evaluated(shape: Shape) -> tuple[Any, ...]:
    return shape.evaluated if isinstance(shape, Arrays | Objects) else ()


def _having_evaluated(shape: Shape, evaluated: tuple[Any, ...]) -> Shape:
    return shape._replace(evaluated=evaluated) if isinstance(shape, Arrays | Objects) else shape
