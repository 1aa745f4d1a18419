"""The keywords about the contents of arrays and objects. See scalars.py for the form."""

import math
from contextlib import suppress
from typing import TYPE_CHECKING

from replique.grammar_service.compiler.schema.document import Node, SchemaError
from replique.grammar_service.compiler.schema.scalars import Keyword, count_at, narrow
from replique.grammar_service.compiler.schema.shapes import (
    IMPOSSIBLE,
    Arrays,
    Conditions,
    Contains,
    KeyRule,
    Objects,
    Shape,
    conjoin,
    work_of,
)

if TYPE_CHECKING:
    from replique.grammar_service.compiler.schema.normalizer import Normalizer

_NOT_NEGATED = "cannot be enforced where it must fail, as under not, if or oneOf; drop it"


def _with_items(shape: Arrays, prefix: list[Conditions], rest: Conditions) -> Arrays:
    length = max(len(prefix), len(shape.prefix))
    given = [*prefix, *[rest] * (length - len(prefix))]
    merged = tuple([conjoin(shape.item(index), each) for index, each in enumerate(given)])
    return shape._replace(prefix=merged, rest=conjoin(shape.rest, rest))


def _prefix_items(
    normalizer: "Normalizer", node: Node, shapes: list[Shape], positive: bool
) -> list[Shape]:
    prefix = [normalizer.conditions(item, positive) for item in node.elements()]
    normalizer.meter.spend(len(shapes) * len(prefix) * (1 if positive else len(prefix)) // 4)

    def change(shape: Arrays) -> list[Shape]:
        if positive:
            return [normalizer.mark_evaluated(_with_items(shape, prefix, ()), len(prefix))]
        return [
            _with_items(shape, [*[()] * index, conditions], ())._replace(
                min_count=max(shape.min_count, index + 1)
            )
            for index, conditions in enumerate(prefix)
        ]

    return narrow(shapes, Arrays, positive, change)


def _items(
    normalizer: "Normalizer", node: Node, shapes: list[Shape], positive: bool
) -> list[Shape]:
    assert node.parent is not None
    if node.key == "items" and isinstance(node.value, list):
        return _prefix_items(normalizer, node, shapes, positive)
    earlier = node.parent.value.get("prefixItems" if node.key == "items" else "items")
    if node.key == "additionalItems" and not isinstance(earlier, list):
        return shapes if positive else []
    if node.key == "items" and positive and normalizer.document.draft <= 2019:
        earlier = None  # In these drafts, prefixItems exempts no item.
    start = len(earlier) if isinstance(earlier, list) else 0
    conditions = normalizer.conditions(node, positive)

    def change(shape: Arrays) -> list[Shape]:
        if positive:
            return [
                normalizer.mark_evaluated(_with_items(shape, [()] * start, conditions), math.inf)
            ]
        contains = *shape.contains, Contains((node, False), start, 1, None)
        return [shape._replace(contains=contains, min_count=max(shape.min_count, start + 1))]

    return narrow(shapes, Arrays, positive, change) if positive or conditions != IMPOSSIBLE else []


def _contains(
    normalizer: "Normalizer", node: Node, shapes: list[Shape], positive: bool
) -> list[Shape]:
    schema = node.parent
    assert schema is not None
    min_count = count_at(schema["minContains"]) if schema.has("minContains") else 1
    max_count = count_at(schema["maxContains"]) if schema.has("maxContains") else None
    min_count = max(min_count, 1) if positive and normalizer.document.draft <= 7 else min_count
    ranges = [(min_count, max_count)] if max_count is None or min_count <= max_count else []
    if not positive:
        ranges = [
            *[(0, min_count - 1)] * (min_count > 0),
            *([] if max_count is None else [(max_count + 1, None)]),
        ]

    def change(shape: Arrays) -> list[Shape]:
        shape = normalizer.mark_evaluated(shape, node)
        return [
            shape._replace(contains=(*shape.contains, Contains((node, True), 0, *each)))
            for each in ranges
        ]

    return narrow(shapes, Arrays, positive, change)


def _unique_items(
    normalizer: "Normalizer", node: Node, shapes: list[Shape], positive: bool
) -> list[Shape]:
    if not node.expect(bool, "true or false"):
        return shapes if positive else []
    if positive:
        return narrow(shapes, Arrays, True, lambda shape: [shape._replace(unique=node)])
    if any(isinstance(shape, Arrays) and not shape.unique for shape in shapes):
        node.refuse(_NOT_NEGATED)
    return []


def _unevaluated_items(
    normalizer: "Normalizer", node: Node, shapes: list[Shape], positive: bool
) -> list[Shape]:
    if not positive:
        node.refuse(_NOT_NEGATED)

    def change(shape: Arrays) -> list[Shape]:
        start = max((each for each in shape.evaluated if not isinstance(each, Node)), default=0)
        if start == math.inf:
            return [shape]
        found = [each for each in shape.evaluated if isinstance(each, Node)]
        conditions = normalizer.conditions(
            normalizer.any_of([*found, node]) if found else node, True
        )
        return [
            normalizer.mark_evaluated(_with_items(shape, [()] * int(start), conditions), math.inf)
        ]

    return narrow(shapes, Arrays, True, change)


def names_at(node: Node) -> list[str]:
    if not isinstance(node.value, list) or not all(isinstance(name, str) for name in node.value):
        node.refuse("must be an array of names")
    return node.value


def with_required(shape: Objects, names: list[str]) -> Objects:
    return shape._replace(required=tuple(dict.fromkeys((*shape.required, *names))))


def with_property(shape: Objects, name: str, conditions: Conditions) -> Objects:
    return shape._replace(unordered_properties=(*shape.unordered_properties, (name, conditions)))


def _properties(
    normalizer: "Normalizer", node: Node, shapes: list[Shape], positive: bool
) -> list[Shape]:
    given = [(name, normalizer.conditions(child, positive)) for name, child in node.items()]

    def change(shape: Objects) -> list[Shape]:
        normalizer.meter.spend((len(given) + len(shape.properties)) // 2)
        if not positive:
            normalizer.meter.spend(len(given) * work_of([shape]))
            return [
                with_property(with_required(shape, [name]), name, conditions)
                for name, conditions in given
                if conditions != IMPOSSIBLE
            ]
        properties = dict(shape.properties)
        for name, conditions in given:
            properties[name] = conjoin(properties.get(name, ()), conditions)
        listing = shape._replace(properties=tuple(properties.items()), has_properties=True)
        return [normalizer.mark_evaluated(listing, *node.value)]

    found = narrow(shapes, Objects, positive, change)
    if not (required := [name for name, child in node.items() if _is_required(normalizer, child)]):
        return found
    if positive:
        return _require(normalizer, required, found, True)
    return found + _require(normalizer, required, shapes, False)


def _is_required(normalizer: "Normalizer", schema: Node) -> bool:
    """Draft 3, and many tools since, put `required: true` on the property, or on what it refers to.

    The nearest boolean counts.
    """
    reached, seen = [schema], {schema}
    for node in reached:
        if not isinstance(node.value, dict):
            continue
        if isinstance(required := node.value.get("required"), bool):
            return required
        parts = node["allOf"].elements() if isinstance(node.value.get("allOf"), list) else []
        if node.has("$ref"):
            with suppress(SchemaError):  # It is reported where the property's value is read.
                parts.append(normalizer.document.resolve(node["$ref"]))
        normalizer.meter.spend((len(parts) + min(len(seen), 8)) // 8)
        reached += [part for part in parts if part not in seen]
        seen.update(parts)
    return False


def _required(
    normalizer: "Normalizer", node: Node, shapes: list[Shape], positive: bool
) -> list[Shape]:
    if isinstance(node.value, bool):  # The enclosing `properties` reads it.
        return shapes if positive else []
    return _require(normalizer, names_at(node), shapes, positive)


def _require(
    normalizer: "Normalizer", names: list[str], shapes: list[Shape], positive: bool
) -> list[Shape]:
    def change(shape: Objects) -> list[Shape]:
        normalizer.meter.spend((len(names) + len(shape.required)) // 16)
        if positive:
            return [with_required(shape, names)]
        normalizer.meter.spend(len(names) * len(shape.unordered_properties) // 256)
        present = set(shape.required)
        return [with_property(shape, name, IMPOSSIBLE) for name in names if name not in present]

    return narrow(shapes, Objects, positive, change)


def _with_key_rules(shape: Objects, rules: list[KeyRule], positive: bool) -> list[Objects]:
    """If not `positive`, the rules' conditions must already be negated."""
    if positive:
        useful = [rule for rule in rules if rule.value or rule.name or rule.tests]
        return [shape._replace(for_all_keys=(*shape.for_all_keys, *useful))]
    possible = [rule for rule in rules if IMPOSSIBLE not in (rule.value, rule.name)]
    return [shape._replace(for_some_key=(*shape.for_some_key, rule)) for rule in possible]


def _patterns_of(schema: Node) -> list[tuple[Node, Node]]:
    """Each pattern of `patternProperties`, as a node, with its subschema."""
    given = schema["patternProperties"].items() if schema.has("patternProperties") else []
    return [(child.derived("pattern", pattern), child) for pattern, child in given]


def _pattern_properties(
    normalizer: "Normalizer", node: Node, shapes: list[Shape], positive: bool
) -> list[Shape]:
    assert node.parent is not None
    given = _patterns_of(node.parent)
    rules = [
        KeyRule(frozenset(), ((pattern, True),), normalizer.conditions(child, positive))
        for pattern, child in given
    ]

    def change(shape: Objects) -> list[Objects]:
        noted = normalizer.mark_evaluated(shape, *(pattern for pattern, _ in given))
        return _with_key_rules(noted, rules, positive)

    return narrow(shapes, Objects, positive, change)


def _additional_properties(
    normalizer: "Normalizer", node: Node, shapes: list[Shape], positive: bool
) -> list[Shape]:
    schema = node.parent
    assert schema is not None
    listed = schema["properties"].expect(dict, "an object") if schema.has("properties") else ()
    tests = tuple([(pattern, False) for pattern, _ in _patterns_of(schema)])
    rule = KeyRule(frozenset(listed), tests, normalizer.conditions(node, positive))

    def change(shape: Objects) -> list[Objects]:
        return _with_key_rules(
            normalizer.mark_evaluated(shape, None)._replace(has_additional=True), [rule], positive
        )

    return narrow(shapes, Objects, positive, change)


def _property_names(
    normalizer: "Normalizer", node: Node, shapes: list[Shape], positive: bool
) -> list[Shape]:
    rule = KeyRule(frozenset(), (), (), normalizer.conditions(node, positive))
    return narrow(shapes, Objects, positive, lambda shape: _with_key_rules(shape, [rule], positive))


def _unevaluated_properties(
    normalizer: "Normalizer", node: Node, shapes: list[Shape], positive: bool
) -> list[Shape]:
    if not positive:
        node.refuse(_NOT_NEGATED)

    def change(shape: Objects) -> list[Objects]:
        if None in shape.evaluated:
            return [shape]
        listed = frozenset(each for each in shape.evaluated if isinstance(each, str))
        tests = tuple([(each, False) for each in shape.evaluated if isinstance(each, Node)])
        noted = shape._replace(evaluated=(None,), has_additional=True)
        return _with_key_rules(
            noted, [KeyRule(listed, tests, normalizer.conditions(node, True))], True
        )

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
"""These are applied last, and cannot be negated."""
