"""The keywords that combine subschemas. They work as those in scalars.py do."""

from itertools import combinations
from typing import TYPE_CHECKING

from replique.grammar_service.compiler.schema.containers import checking, names_at, requiring
from replique.grammar_service.compiler.schema.document import Node
from replique.grammar_service.compiler.schema.scalars import Keyword, narrow
from replique.grammar_service.compiler.schema.shapes import IMPOSSIBLE, Claim, Objects, Shape

if TYPE_CHECKING:
    from replique.grammar_service.compiler.schema.reader import Reader


def _each(reader: "Reader", shapes: list[Shape], claims: list[Claim]) -> list[Shape]:
    for claim in claims:
        if not shapes:
            break
        shapes = reader.refine(shapes, claim)
    return shapes


def _some(reader: "Reader", shapes: list[Shape], claims: list[Claim]) -> list[Shape]:
    return [shape for claim in claims for shape in reader.refine(shapes, claim)]


def _reference(reader: "Reader", node: Node, shapes: list[Shape], wanted: bool) -> list[Shape]:
    return reader.refine(shapes, (reader.document.resolve(node), wanted))


def _not(reader: "Reader", node: Node, shapes: list[Shape], wanted: bool) -> list[Shape]:
    return reader.refine(shapes, (node, not wanted))


def _all_of(reader: "Reader", node: Node, shapes: list[Shape], wanted: bool) -> list[Shape]:
    claims = [(branch, wanted) for branch in node.elements()]
    reader.meter.spend(len(claims) // 4)
    return (_each if wanted else _some)(reader, shapes, claims)


def _any_of(reader: "Reader", node: Node, shapes: list[Shape], wanted: bool) -> list[Shape]:
    claims = [(branch, wanted) for branch in reader.branches(node)]
    if not (wanted and reader.annotating):
        return (_some if wanted else _each)(reader, shapes, claims)
    # Every branch that a value satisfies adds to what is evaluated.
    found: list[Shape] = []
    for claim in claims:
        found += reader.possible(reader.refine(shapes + found, claim))
    return found


def _one_of(reader: "Reader", node: Node, shapes: list[Shape], wanted: bool) -> list[Shape]:
    branches = node.elements()
    if not wanted:
        found = _each(reader, shapes, [(branch, False) for branch in branches])
        for pair in combinations(branches, 2):
            reader.meter.spend()
            found = found + reader.possible(_each(reader, shapes, [(each, True) for each in pair]))
        return found
    found = []
    matches = [reader.refine(shapes, (branch, True)) for branch in branches]
    for index, rivals in enumerate(reader.rivals(matches)):
        found += _each(reader, matches[index], [(branches[other], False) for other in rivals])
    return found


def _if(reader: "Reader", node: Node, shapes: list[Shape], wanted: bool) -> list[Shape]:
    schema = node.parent
    assert schema is not None
    if not (reader.annotating or "then" in schema.value or "else" in schema.value):
        return shapes if wanted else []
    found: list[Shape] = []
    for holds, name in ((True, "then"), (False, "else")):
        if name in schema.value:
            found += _each(reader, shapes, [(node, holds), (schema[name], wanted)])
        elif wanted:
            found += reader.refine(shapes, (node, holds))
    return reader.possible(found)


def _dependencies(reader: "Reader", node: Node, shapes: list[Shape], wanted: bool) -> list[Shape]:
    failing: list[Shape] = []
    for name, given in node.items():
        if node.key == "dependentRequired" or isinstance(given.value, list):
            given = given.derived("required", {"required": names_at(given)})

        def split(shape: Objects, name: str = name, given: Node = given) -> list[Shape]:
            present = reader.refine([shape], (given, wanted))
            if wanted and present == [shape]:
                return present
            present = narrow(present, Objects, False, lambda each: [requiring(each, [name])])
            return [*present, checking(shape, name, IMPOSSIBLE)] if wanted else present

        found = reader.possible(narrow(shapes, Objects, wanted, split))
        if wanted:
            shapes = reader.counted(found)
        else:
            failing += found
    return shapes if wanted else failing


KEYWORDS: dict[str, Keyword] = {
    "$ref": _reference,
    "$dynamicRef": _reference,
    "$recursiveRef": _reference,
    "allOf": _all_of,
}

SPLITTING: dict[str, Keyword] = {
    "anyOf": _any_of,
    "oneOf": _one_of,
    "if": _if,
    "dependencies": _dependencies,
    "dependentRequired": _dependencies,
    "dependentSchemas": _dependencies,
    "not": _not,
}
"""These come late, when what is known of the value rules out most of their cases."""
