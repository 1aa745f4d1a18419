"""The keywords about types, constants, numbers, strings and counts.

Each keyword is a function of its node and a list of shapes. It returns the parts of those shapes
that satisfy the keyword, or, if not `positive`, the parts that fail it.
"""

from collections.abc import Callable, Iterable
from fractions import Fraction
from functools import partial
from typing import TYPE_CHECKING, Any

from replique.core.notation import JSON_TYPES
from replique.core.type_names import schema_for
from replique.grammar_service.compiler.schema import formats
from replique.grammar_service.compiler.schema.document import Node
from replique.grammar_service.compiler.schema.shapes import (
    Arrays,
    Bound,
    Literal,
    Number,
    Numbers,
    Objects,
    Shape,
    Strings,
    common_multiple,
    tighter_max,
)
from replique.grammar_service.compiler.work import Refusal

if TYPE_CHECKING:
    from replique.grammar_service.compiler.schema.normalizer import Normalizer

Keyword = Callable[["Normalizer", Node, list[Shape], bool], list[Shape]]

_TYPES = {"object": Objects, "array": Arrays, "string": Strings, "number": Numbers}
_LARGEST_NUMBER = 10**309
_MAX_STEP_BITS = 4096
_FRACTION_WORK = 8
_LARGEST_MINIMUM = 10**10


def narrow(
    shapes: list[Shape], kind: type, positive: bool, change: Callable[[Any], Iterable[Shape]]
) -> list[Shape]:
    """Apply `change` to the shapes of one type. Values of other types satisfy the keyword."""
    result: list[Shape] = []
    for shape in shapes:
        if type(shape) is kind:
            result += change(shape)
        elif positive:
            result.append(shape)
    return result


def number_at(node: Node) -> Number:
    """The decimal that the author wrote, rather than the nearest double."""
    value = node.value
    if type(value) not in (int, float) or not abs(value) < _LARGEST_NUMBER:
        node.refuse("must be a number that a double can hold")
    if isinstance(value, int):
        return value
    exact = Fraction(repr(value))
    return exact.numerator if exact.denominator == 1 else exact


def count_at(node: Node) -> int:
    if type(node.value) not in (int, float) or node.value < 0 or node.value % 1:
        node.refuse("must be a whole number, 0 or more")
    return int(node.value)


def _type(normalizer: "Normalizer", node: Node, shapes: list[Shape], positive: bool) -> list[Shape]:
    names = node.value if isinstance(node.value, list) else [node.value]
    if not all(name in JSON_TYPES for name in names):
        normalizer.meter.spend(
            sum(20 + len(name) // 2 if isinstance(name, str) else 20 for name in names)
        )
        schemas = list(map(schema_for, names))
        if None in schemas:
            unknown = names[schemas.index(None)]
            node.refuse(f"{unknown!r:.60} is not a type; use {', '.join(JSON_TYPES)}")
        return normalizer.refine(shapes, (node.derived("types", {"anyOf": schemas}), positive))
    kinds = [_TYPES.get(name) for name in names]
    result: list[Shape] = []
    for shape in shapes:
        matches = type(shape) in kinds
        if isinstance(shape, Literal):
            matches = ("null" if shape.value is None else "boolean") in names
        if not matches and isinstance(shape, Numbers) and "integer" in names:
            result.append(_with_step(shape, 1, positive))
        elif matches == positive:
            result.append(shape)
    return result


def _constants(
    normalizer: "Normalizer", node: Node, shapes: list[Shape], positive: bool
) -> list[Shape]:
    listed = node.expect(list, "an array") if node.key == "enum" else [node.value]
    normalizer.meter.spend(len(listed) * (1 + len(shapes)) // 32)
    strings = dict.fromkeys(value for value in listed if isinstance(value, str))
    normalizer.meter.spend(len(listed) - len(strings))
    others = [
        node[index] if node.key == "enum" else node
        for index, value in enumerate(listed)
        if not isinstance(value, str)
    ]
    numbers = dict.fromkeys(number_at(each) for each in others if type(each.value) in (int, float))
    result: list[Shape] = []
    for shape in shapes:
        if isinstance(shape, Literal):
            result += [shape] * (any(each.value is shape.value for each in others) == positive)
        elif isinstance(shape, Strings):
            result += _among_strings(shape, strings, positive)
        elif isinstance(shape, Numbers):
            result += _among_numbers(shape, numbers, positive)
        else:
            kind = list if isinstance(shape, Arrays) else dict
            constants = [each for each in others if isinstance(each.value, kind)]
            result += _among_containers(normalizer, shape, constants, positive)
    return result


def _among_strings(shape: Strings, strings: dict[str, None], positive: bool) -> list[Shape]:
    if shape.values is not None:
        values = tuple([value for value in shape.values if (value in strings) == positive])
    elif positive:
        excluded = set(shape.excluded)
        values = tuple([value for value in strings if value not in excluded])
    else:
        return [shape._replace(excluded=(*shape.excluded, *strings))]
    return [shape._replace(values=values, excluded=())] if values else []


def _among_numbers(shape: Numbers, numbers: dict[Number, None], positive: bool) -> list[Shape]:
    if shape.values is not None or positive:
        known = numbers if shape.values is None else shape.values
        values = tuple([value for value in known if (value in numbers) == positive])
        return [shape._replace(values=values)] if values else []
    token_sets: list[Shape] = []
    for value in sorted(filter(shape.holds, numbers)):
        token_sets.append(_bounded(shape, (value, -1), is_low=False))
        shape = _bounded(shape, (value, 1), is_low=True)
    return [*token_sets, shape]


def _among_containers(
    normalizer: "Normalizer", shape: Arrays | Objects, constants: list[Node], positive: bool
) -> list[Shape]:
    result: list[Shape] = [] if positive else [shape]
    for node in constants:
        value, size = node.value, len(node.value)
        normalizer.meter.spend(10 + size // 4)
        if isinstance(value, list):
            items = [{"const": item} for item in value]
            schema = {"minItems": size, "maxItems": size, "prefixItems": items}
        else:
            members = {key: {"const": item} for key, item in value.items()}
            schema = {"required": list(value), "maxProperties": size, "properties": members}
        condition = node.derived("constant", schema), positive
        if positive:
            equal: list[Any] = normalizer.refine([shape], condition)
            result += [each._replace(constant=node, evaluated=shape.evaluated) for each in equal]
        else:
            result = normalizer.refine(result, condition)
    return result


def _bounded(shape: Numbers, bound: Bound, is_low: bool) -> Numbers:
    if is_low:
        return shape._replace(low=max(shape.low or bound, bound))
    return shape._replace(high=min(shape.high or bound, bound))


def _bound(
    normalizer: "Normalizer", node: Node, shapes: list[Shape], positive: bool
) -> list[Shape]:
    assert node.parent is not None
    name = str(node.key)
    is_low, is_exclusive = name.endswith("inimum"), name.startswith("exclusive")
    if is_exclusive and isinstance(node.value, bool):  # Draft 4's: a flag on the other keyword.
        return shapes if positive else []
    is_exclusive |= node.parent.value.get(f"exclusive{name.title()}") is True
    if not positive:
        is_low, is_exclusive = not is_low, not is_exclusive
    normalizer.meter.spend(_FRACTION_WORK * isinstance(node.value, float))
    bound = number_at(node), (1 if is_low else -1) * is_exclusive
    return narrow(shapes, Numbers, positive, lambda shape: [_bounded(shape, bound, is_low)])


def _with_step(shape: Numbers, step: Number, positive: bool) -> Numbers:
    if positive:
        step = common_multiple(shape.step, step)
        if step.numerator.bit_length() + step.denominator.bit_length() > _MAX_STEP_BITS:
            raise Refusal("has too many digits, together with the other steps that apply")
        return shape._replace(step=step)
    return shape._replace(avoided=tuple(dict.fromkeys((*shape.avoided, step))))


def _multiple_of(
    normalizer: "Normalizer", node: Node, shapes: list[Shape], positive: bool
) -> list[Shape]:
    if (step := number_at(node)) <= 0:
        node.refuse("must be above 0")
    normalizer.meter.spend(_FRACTION_WORK * isinstance(node.value, float))
    return narrow(shapes, Numbers, positive, lambda shape: [_with_step(shape, step, positive)])


def _count(
    kind: type, normalizer: "Normalizer", node: Node, shapes: list[Shape], positive: bool
) -> list[Shape]:
    count, is_minimum = count_at(node), str(node.key).startswith("min")
    if not positive:
        count, is_minimum = count - 1 if is_minimum else count + 1, not is_minimum
    if is_minimum and count > _LARGEST_MINIMUM:
        if not positive:
            return []  # Nothing that long could be written.
        node.refuse(f"must be at most {_LARGEST_MINIMUM:,}")

    def change(shape: Any) -> list[Shape]:
        if is_minimum:
            return [shape._replace(min_count=max(shape.min_count, count))]
        return [shape._replace(max_count=tighter_max(shape.max_count, count))]

    return narrow(shapes, kind, positive, change)


def _test(normalizer: "Normalizer", node: Node, shapes: list[Shape], positive: bool) -> list[Shape]:
    name = node.expect(str, "a string")
    if node.key == "format" and name not in formats.FORMATS:
        return shapes if positive else []
    test = node, positive
    return narrow(
        shapes, Strings, positive, lambda each: [each._replace(tests=(*each.tests, test))]
    )


KEYWORDS: dict[str, Keyword] = {
    "type": _type,
    "enum": _constants,
    "const": _constants,
    "minimum": _bound,
    "maximum": _bound,
    "exclusiveMinimum": _bound,
    "exclusiveMaximum": _bound,
    "multipleOf": _multiple_of,
    "pattern": _test,
    "format": _test,
    **{
        f"{side}{name}": partial(_count, kind)
        for name, kind in (("Length", Strings), ("Items", Arrays), ("Properties", Objects))
        for side in ("min", "max")
    },
}
