"""OpenAPI's `discriminator`: a required key, the tag, whose value picks one arm of a union."""

from collections import Counter
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from replique.grammar_service.compiler.schema.containers import with_required
from replique.grammar_service.compiler.schema.document import Document, Node, SchemaError
from replique.grammar_service.compiler.schema.scalars import narrow
from replique.grammar_service.compiler.schema.shapes import (
    IMPOSSIBLE,
    Conditions,
    Objects,
    Shape,
    conjoin,
)

if TYPE_CHECKING:
    from replique.grammar_service.compiler.schema.normalizer import Normalizer

_UNIONS = ("oneOf", "anyOf")


def tag_of(normalizer: "Normalizer", schema: Node) -> str | None:
    """The tag's name. Validators ignore it, so a superset of the valid values has none."""
    given = schema.value.get("discriminator")
    name = given.get("propertyName") if isinstance(given, dict) else given  # Swagger 2: a string.
    return name if isinstance(name, str) and not normalizer.is_superset else None


def discriminator(
    normalizer: "Normalizer", node: Node, shapes: list[Shape], positive: bool
) -> list[Shape]:
    """The keyword itself, for a base schema that lists the tag and has no union beside it."""
    assert node.parent is not None
    has_union = any(map(node.parent.has, _UNIONS))
    if not positive or has_union or (tag := tag_of(normalizer, node.parent)) is None:
        return shapes if positive else []

    def change(shape: Objects) -> list[Shape]:
        return [with_required(shape, [tag]) if tag in dict(shape.properties) else shape]

    return narrow(shapes, Objects, True, change)


def referenced_arms(document: Document, schema: Node) -> set[Node]:
    """Where the branches of a union with a discriminator lead."""
    arms = set()
    for name in _UNIONS:
        for branch in schema[name].elements() if type(schema.value.get(name)) is list else ():
            document.meter.spend()
            if isinstance(branch.value, dict) and branch.has("$ref"):
                with suppress(SchemaError):  # It is reported where the branch is applied.
                    arms.add(document.resolve(branch["$ref"]))
    return arms


def without_arms(schema: Node) -> Node:
    """What an arm inherits when it refers back to its union, as OpenAPI's subtypes do."""
    shared = {name: value for name, value in schema.value.items() if name not in _UNIONS}
    return schema.derived("base", shared)


def tagged_arms(
    normalizer: "Normalizer", union: Node, tag: str, objects: list[Shape]
) -> list[list[Shape]]:
    """For each branch of a `oneOf` or `anyOf`, the objects that satisfy it and carry its tag."""
    assert union.parent is not None
    branches = union.elements()
    arms: list[list[Any]] = [normalizer.refine(objects, (branch, True)) for branch in branches]
    values = [_tag_values(normalizer, arm, tag) for arm in arms]
    uses = Counter(value for each in values for value in each or ())
    required = dict.fromkeys(name for arm in arms for shape in arm for name in shape.required)
    mapped = _mapped_names(union.parent["discriminator"], branches)

    tagged: list[list[Shape]] = []
    for branch, arm, own, names in zip(branches, arms, values, mapped, strict=True):
        if own is not None:  # The arm's own constants are enough, unless another arm has them too.
            is_shared = any(uses[value] > 1 for value in own)
            names = [name for name in names if is_shared and name in own]
        elif not names:
            names = _tag_defaults(arm, tag)
        normalizer.meter.spend(len(arm) * (1 + len(required) // 4 * bool(names)))
        conditions: Conditions = ()
        if names:
            conditions = ((branch.derived("tag", {"enum": names}), True),)
            arm = [_without_foreign_keys(shape, tag, list(required)) for shape in arm]
        # An arm that forbids other keys, and does not list the tag, is left without one.
        with_tag = normalizer.drop_empty([_with_tag(shape, tag, conditions) for shape in arm])
        tagged.append(with_tag or arm)
    return tagged


def _tag_values(normalizer: "Normalizer", arm: list[Objects], tag: str) -> set[object] | None:
    found: set[object] = set()
    for shape in arm:
        if (values := normalizer.values_of(dict(shape.properties).get(tag, ()))) is None:
            return None
        found |= values
    return found


def _tag_defaults(arm: list[Objects], tag: str) -> list[str]:
    """For an arm that has neither constants nor a name."""
    schemas = (node.value for shape in arm for node, _ in dict(shape.properties).get(tag, ()))
    defaults = (each.get("default") for each in schemas if isinstance(each, dict))
    return [each for each in defaults if isinstance(each, str)][:1]


def _mapped_names(keyword: Node, branches: list[Node]) -> list[list[str]]:
    """Each branch's tag values: those that `mapping` gives it, or else its schema's name.

    Targets are compared by name, since generators move schemas and leave `mapping` as it was.
    """
    mapping = keyword.value.get("mapping") if isinstance(keyword.value, dict) else None
    by_target: dict[str, list[str]] = {}
    for value, target in mapping.items() if isinstance(mapping, dict) else ():
        if name := _last_segment(target):
            by_target.setdefault(name, []).append(value)
    references = [
        each.value.get("$ref") if isinstance(each.value, dict) else "" for each in branches
    ]
    return [by_target.get(name, [name]) if name else [] for name in map(_last_segment, references)]


def _last_segment(reference: object) -> str:
    return reference.rpartition("/")[2] if isinstance(reference, str) else ""


def _with_tag(shape: Objects, tag: str, conditions: Conditions) -> Objects:
    properties = dict(shape.properties)
    properties = properties if tag in properties else {tag: (), **properties}
    properties[tag] = conjoin(properties[tag], conditions)
    return with_required(shape._replace(properties=tuple(properties.items())), [tag])


def _without_foreign_keys(shape: Objects, tag: str, required: list[str]) -> Objects:
    """Forbid what only other arms require, so that it fails them for validators that see no tag."""
    own = {tag, *shape.required, *dict(shape.properties)}
    foreign = [(name, IMPOSSIBLE) for name in required if name not in own]
    return shape._replace(unordered_properties=(*shape.unordered_properties, *foreign))
