"""The keywords about what arrays and objects hold. They work as those in scalars.py do."""

import math
from typing import TYPE_CHECKING

from replique.grammar_service.compiler.schema.document import Node
from replique.grammar_service.compiler.schema.scalars import Keyword, count_at, narrow
from replique.grammar_service.compiler.schema.shapes import (
    IMPOSSIBLE,
    Arrays,
    Claims,
    Clause,
    Objects,
    Shape,
    Tally,
    both,
)

if TYPE_CHECKING:
    from replique.grammar_service.compiler.schema.reader import Reader


def _with_items(shape: Arrays, prefix: list[Claims], rest: Claims) -> Arrays:
    length = max(len(prefix), len(shape.prefix))
    given = [*prefix, *[rest] * (length - len(prefix))]
    merged = tuple([both(shape.item(index), claims) for index, claims in enumerate(given)])
    return shape._replace(prefix=merged, rest=both(shape.rest, rest))


def _prefix_items(reader: "Reader", node: Node, shapes: list[Shape], wanted: bool) -> list[Shape]:
    prefix = [reader.claims(item, wanted) for item in node.elements()]
    reader.meter.spend(len(shapes) * len(prefix) * (1 if wanted else len(prefix)) // 4)

    def change(shape: Arrays) -> list[Shape]:
        if wanted:
            return [reader.noting(_with_items(shape, prefix, ()), len(prefix))]
        return [
            _with_items(shape, [*[()] * index, claims], ())._replace(
                least=max(shape.least, index + 1)
            )
            for index, claims in enumerate(prefix)
        ]

    return narrow(shapes, Arrays, wanted, change)


def _items(reader: "Reader", node: Node, shapes: list[Shape], wanted: bool) -> list[Shape]:
    assert node.parent is not None
    if node.key == "items" and isinstance(node.value, list):
        return _prefix_items(reader, node, shapes, wanted)
    earlier = node.parent.value.get("prefixItems" if node.key == "items" else "items")
    if node.key == "additionalItems" and not isinstance(earlier, list):
        return shapes if wanted else []
    if node.key == "items" and wanted and reader.document.draft <= 2019:
        earlier = None  # In these drafts, prefixItems exempts no item.
    start, claims = len(earlier) if isinstance(earlier, list) else 0, reader.claims(node, wanted)

    def change(shape: Arrays) -> list[Shape]:
        if wanted:
            return [reader.noting(_with_items(shape, [()] * start, claims), math.inf)]
        tallies = *shape.tallies, Tally((node, False), start, 1, None)
        return [shape._replace(tallies=tallies, least=max(shape.least, start + 1))]

    return narrow(shapes, Arrays, wanted, change) if wanted or claims != IMPOSSIBLE else []


def _contains(reader: "Reader", node: Node, shapes: list[Shape], wanted: bool) -> list[Shape]:
    schema = node.parent
    assert schema is not None
    least = count_at(schema["minContains"]) if "minContains" in schema.value else 1
    most = count_at(schema["maxContains"]) if "maxContains" in schema.value else None
    least = max(least, 1) if wanted and reader.document.draft <= 7 else least
    ranges = [(least, most)] if most is None or least <= most else []
    if not wanted:
        ranges = [*[(0, least - 1)] * (least > 0), *([] if most is None else [(most + 1, None)])]

    def change(shape: Arrays) -> list[Shape]:
        shape = reader.noting(shape, node)
        return [
            shape._replace(tallies=(*shape.tallies, Tally((node, True), 0, *each)))
            for each in ranges
        ]

    return narrow(shapes, Arrays, wanted, change)


def _unique_items(reader: "Reader", node: Node, shapes: list[Shape], wanted: bool) -> list[Shape]:
    if not node.expect(bool, "true or false"):
        return shapes if wanted else []
    if wanted:
        return narrow(shapes, Arrays, True, lambda shape: [shape._replace(unique=node)])
    if any(isinstance(shape, Arrays) and not shape.unique for shape in shapes):
        node.refuse("cannot be enforced where it must fail, as under not, if or oneOf; drop it")
    return []


def _unevaluated_items(reader: "Reader", node: Node, shapes: list[Shape], _: bool) -> list[Shape]:
    def change(shape: Arrays) -> list[Shape]:
        start = max((each for each in shape.evaluated if not isinstance(each, Node)), default=0)
        if start == math.inf:
            return [shape]
        found = [each for each in shape.evaluated if isinstance(each, Node)]
        claims = reader.claims(reader.any_of([*found, node]) if found else node, True)
        return [reader.noting(_with_items(shape, [()] * int(start), claims), math.inf)]

    return narrow(shapes, Arrays, True, change)


def names_at(node: Node) -> list[str]:
    if not isinstance(node.value, list) or not all(isinstance(name, str) for name in node.value):
        node.refuse("must be an array of names")
    return node.value


def requiring(shape: Objects, names: list[str]) -> Objects:
    return shape._replace(required=tuple(dict.fromkeys((*shape.required, *names))))


def checking(shape: Objects, name: str, claims: Claims) -> Objects:
    return shape._replace(checks=(*shape.checks, (name, claims)))


def _properties(reader: "Reader", node: Node, shapes: list[Shape], wanted: bool) -> list[Shape]:
    given = [(name, reader.claims(child, wanted)) for name, child in node.items()]

    def change(shape: Objects) -> list[Shape]:
        reader.meter.spend((len(given) + len(shape.members)) // 2)
        if not wanted:
            possible = [(name, claims) for name, claims in given if claims != IMPOSSIBLE]
            return [checking(requiring(shape, [name]), name, claims) for name, claims in possible]
        members = dict(shape.members)
        for name, claims in given:
            members[name] = both(members[name], claims) if name in members else claims
        listing = shape._replace(members=tuple(members.items()), lists_keys=True)
        return [reader.noting(listing, *node.value)]

    return narrow(shapes, Objects, wanted, change)


def _required(reader: "Reader", node: Node, shapes: list[Shape], wanted: bool) -> list[Shape]:
    if isinstance(node.value, bool) and reader.document.draft <= 4 and not node.value:
        return shapes if wanted else []
    names = names_at(node)

    def change(shape: Objects) -> list[Shape]:
        reader.meter.spend((len(names) + len(shape.required)) // 16)
        if wanted:
            return [requiring(shape, names)]
        present = set(shape.required)
        return [checking(shape, name, IMPOSSIBLE) for name in names if name not in present]

    return narrow(shapes, Objects, wanted, change)


def _with_clauses(shape: Objects, clauses: list[Clause], wanted: bool) -> list[Objects]:
    """The clauses' claims are already negated if they are not wanted."""
    if wanted:
        useful = [clause for clause in clauses if clause.value or clause.name or clause.tests]
        return [shape._replace(always=(*shape.always, *useful))]
    possible = [clause for clause in clauses if IMPOSSIBLE not in (clause.value, clause.name)]
    return [shape._replace(once=(*shape.once, clause)) for clause in possible]


def _patterns_of(schema: Node) -> list[tuple[Node, Node]]:
    """Each pattern of `patternProperties`, as a node, with its subschema."""
    given = schema["patternProperties"].items() if "patternProperties" in schema.value else []
    return [(child.derived("pattern", pattern), child) for pattern, child in given]


def _pattern_properties(
    reader: "Reader", node: Node, shapes: list[Shape], wanted: bool
) -> list[Shape]:
    assert node.parent is not None
    given = _patterns_of(node.parent)
    clauses = [
        Clause(frozenset(), ((pattern, True),), reader.claims(child, wanted))
        for pattern, child in given
    ]

    def change(shape: Objects) -> list[Objects]:
        noted = reader.noting(shape, *(pattern for pattern, _ in given))
        return _with_clauses(noted, clauses, wanted)

    return narrow(shapes, Objects, wanted, change)


def _additional_properties(
    reader: "Reader", node: Node, shapes: list[Shape], wanted: bool
) -> list[Shape]:
    schema = node.parent
    assert schema is not None
    listed = schema["properties"].expect(dict, "an object") if "properties" in schema.value else ()
    tests = tuple([(pattern, False) for pattern, _ in _patterns_of(schema)])
    clause = Clause(frozenset(listed), tests, reader.claims(node, wanted))

    def change(shape: Objects) -> list[Objects]:
        return _with_clauses(
            reader.noting(shape, None)._replace(speaks_of_others=True), [clause], wanted
        )

    return narrow(shapes, Objects, wanted, change)


def _property_names(reader: "Reader", node: Node, shapes: list[Shape], wanted: bool) -> list[Shape]:
    clause = Clause(frozenset(), (), (), reader.claims(node, wanted))
    return narrow(shapes, Objects, wanted, lambda shape: _with_clauses(shape, [clause], wanted))


def _unevaluated_properties(
    reader: "Reader", node: Node, shapes: list[Shape], _: bool
) -> list[Shape]:
    def change(shape: Objects) -> list[Objects]:
        if None in shape.evaluated:
            return [shape]
        listed = frozenset(each for each in shape.evaluated if isinstance(each, str))
        tests = tuple([(each, False) for each in shape.evaluated if isinstance(each, Node)])
        noted = shape._replace(evaluated=(None,), speaks_of_others=True)
        return _with_clauses(noted, [Clause(listed, tests, reader.claims(node, True))], True)

    return narrow(shapes, Objects, True, change)


KEYWORDS: dict[str, Keyword] = {
    "prefixItems": _prefix_items,
    "items": _items,
    "additionalItems": _items,
    "contains": _contains,
    "uniqueItems": _unique_items,
    "properties": _properties,
    "required": _required,
    "patternProperties": _pattern_properties,
    "additionalProperties": _additional_properties,
    "propertyNames": _property_names,
}

UNEVALUATED: dict[str, Keyword] = {
    "unevaluatedItems": _unevaluated_items,
    "unevaluatedProperties": _unevaluated_properties,
}
"""These come after all others, and only where they are wanted."""
