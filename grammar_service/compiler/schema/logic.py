"""The keywords that combine subschemas. Negation is pushed inwards by De Morgan's laws."""

from itertools import combinations
from typing import TYPE_CHECKING

from replique.grammar_service.compiler.schema.containers import (
    names_at,
    with_property,
    with_required,
)
from replique.grammar_service.compiler.schema.discriminators import (
    discriminator,
    tag_of,
    tagged_arms,
    without_arms,
)
from replique.grammar_service.compiler.schema.document import Node
from replique.grammar_service.compiler.schema.scalars import Keyword, narrow
from replique.grammar_service.compiler.schema.shapes import IMPOSSIBLE, Condition, Objects, Shape

if TYPE_CHECKING:
    from replique.grammar_service.compiler.schema.normalizer import Normalizer


def _satisfy_all(
    normalizer: "Normalizer", shapes: list[Shape], conditions: list[Condition]
) -> list[Shape]:
    for condition in conditions:
        if not shapes:
            break
        shapes = normalizer.refine(shapes, condition)
    return shapes


def _satisfy_any(
    normalizer: "Normalizer", shapes: list[Shape], conditions: list[Condition]
) -> list[Shape]:
    return [shape for condition in conditions for shape in normalizer.refine(shapes, condition)]


def _reference(
    normalizer: "Normalizer", node: Node, shapes: list[Shape], positive: bool
) -> list[Shape]:
    target = normalizer.document.resolve(node)
    if normalizer.is_inside_arm_of(target):
        normalizer.meter.spend(len(target.value) // 32)
        target = without_arms(target)
    return normalizer.refine(shapes, (target, positive))


def _not(normalizer: "Normalizer", node: Node, shapes: list[Shape], positive: bool) -> list[Shape]:
    return normalizer.refine(shapes, (node, not positive))


def _all_of(
    normalizer: "Normalizer", node: Node, shapes: list[Shape], positive: bool
) -> list[Shape]:
    conditions = [(branch, positive) for branch in node.elements()]
    normalizer.meter.spend(len(conditions) // 4)
    return (_satisfy_all if positive else _satisfy_any)(normalizer, shapes, conditions)


def _any_of(
    normalizer: "Normalizer", node: Node, shapes: list[Shape], positive: bool
) -> list[Shape]:
    tagged, shapes = _split_tagged(normalizer, node, shapes, positive)
    found = [shape for arm in tagged for shape in arm]
    return found + _any_of_untagged(normalizer, node, shapes, positive)


def _split_tagged(
    normalizer: "Normalizer", union: Node, shapes: list[Shape], positive: bool
) -> tuple[list[list[Shape]], list[Shape]]:
    """Each arm's objects if the union has a discriminator, and the shapes that are left."""
    assert union.parent is not None
    if not positive or (tag := tag_of(normalizer, union.parent)) is None:
        return [], shapes
    objects: list[Shape] = [shape for shape in shapes if isinstance(shape, Objects)]
    others: list[Shape] = [shape for shape in shapes if not isinstance(shape, Objects)]
    return tagged_arms(normalizer, union, tag, objects), others


def _any_of_untagged(
    normalizer: "Normalizer", node: Node, shapes: list[Shape], positive: bool
) -> list[Shape]:
    conditions = [(branch, positive) for branch in normalizer.branches(node)]
    if not (positive and normalizer.annotating):
        return (_satisfy_any if positive else _satisfy_all)(normalizer, shapes, conditions)
    # Every branch that a value satisfies adds to what is evaluated.
    found: list[Shape] = []
    for condition in conditions:
        found += normalizer.drop_empty(normalizer.refine(shapes + found, condition))
    return found


def _one_of(
    normalizer: "Normalizer", node: Node, shapes: list[Shape], positive: bool
) -> list[Shape]:
    branches = node.elements()
    if not positive:
        found = list(_satisfy_all(normalizer, shapes, [(branch, False) for branch in branches]))
        for pair in combinations(branches, 2):
            normalizer.meter.spend(2)
            found += normalizer.drop_empty(
                _satisfy_all(normalizer, shapes, [(each, True) for each in pair])
            )
        return found
    tagged, shapes = _split_tagged(normalizer, node, shapes, True)
    untagged = [normalizer.refine(shapes, (branch, True)) for branch in branches]
    return _exclusive(normalizer, branches, tagged) + _exclusive(normalizer, branches, untagged)


def _exclusive(
    normalizer: "Normalizer", branches: list[Node], matches: list[list[Shape]]
) -> list[Shape]:
    """The part of each branch's matches that fails every other branch."""
    found: list[Shape] = []
    for shapes, overlaps in zip(matches, normalizer.overlaps(matches), strict=True):
        found += _satisfy_all(normalizer, shapes, [(branches[other], False) for other in overlaps])
    return found


def _if(normalizer: "Normalizer", node: Node, shapes: list[Shape], positive: bool) -> list[Shape]:
    schema = node.parent
    assert schema is not None
    if not (normalizer.annotating or schema.has("then") or schema.has("else")):
        return shapes if positive else []
    found: list[Shape] = []
    for holds, name in ((True, "then"), (False, "else")):
        if schema.has(name):
            found += _satisfy_all(normalizer, shapes, [(node, holds), (schema[name], positive)])
        elif positive:
            found += normalizer.refine(shapes, (node, holds))
    return normalizer.drop_empty(found)


def _dependencies(
    normalizer: "Normalizer", node: Node, shapes: list[Shape], positive: bool
) -> list[Shape]:
    failing: list[Shape] = []
    for name, given in node.items():
        if given.value is None:
            continue
        if node.key == "dependentRequired" or isinstance(given.value, list):
            given = given.derived("required", {"required": names_at(given)})

        def split(shape: Objects, name: str = name, given: Node = given) -> list[Shape]:
            present = normalizer.refine([shape], (given, positive))
            if positive and present == [shape]:
                return present
            present = narrow(present, Objects, False, lambda each: [with_required(each, [name])])
            return [*present, with_property(shape, name, IMPOSSIBLE)] if positive else present

        found = normalizer.drop_empty(narrow(shapes, Objects, positive, split))
        if positive:
            shapes = normalizer.check_count(found)
        else:
            failing += found
    return shapes if positive else failing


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
    "discriminator": discriminator,
}
"""These are applied late, when the other keywords have ruled out most of their cases."""
