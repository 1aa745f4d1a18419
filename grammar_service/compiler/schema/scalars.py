"""The keywords about types, constants, numbers, strings and counts.

Each takes its own node and some shapes, and gives the parts of those shapes that satisfy it, or
that fail it if it is not `wanted`.
"""

from collections.abc import Callable, Iterable
from fractions import Fraction
from functools import partial
from typing import TYPE_CHECKING, Any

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
    lower,
)
from replique.grammar_service.compiler.work import Refusal

if TYPE_CHECKING:
    from replique.grammar_service.compiler.schema.reader import Reader

Keyword = Callable[["Reader", Node, list[Shape], bool], list[Shape]]

_TYPES = {"object": Objects, "array": Arrays, "string": Strings, "number": Numbers}
_TYPE_NAMES = (*_TYPES, "integer", "boolean", "null")
_LARGEST_NUMBER = 10**309
_MOST_STEP_BITS = 4096
_LARGEST_LEAST = 10**10


def narrow(
    shapes: list[Shape], kind: type, wanted: bool, change: Callable[[Any], Iterable[Shape]]
) -> list[Shape]:
    """Change the shapes of one type. Values of other types satisfy a keyword about it."""
    result: list[Shape] = []
    for shape in shapes:
        if type(shape) is kind:
            result += change(shape)
        elif wanted:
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


def _type(reader: "Reader", node: Node, shapes: list[Shape], wanted: bool) -> list[Shape]:
    names = node.value if isinstance(node.value, list) else [node.value]
    for name in names:
        if name not in _TYPE_NAMES:
            node.refuse(f"{name!r} is not a type; use {', '.join(_TYPE_NAMES)}")
    kinds = [_TYPES.get(name) for name in names]
    result: list[Shape] = []
    for shape in shapes:
        matches = type(shape) in kinds
        if isinstance(shape, Literal):
            matches = ("null" if shape.value is None else "boolean") in names
        if not matches and isinstance(shape, Numbers) and "integer" in names:
            result.append(_with_step(shape, 1, wanted))
        elif matches == wanted:
            result.append(shape)
    return result


def _constants(reader: "Reader", node: Node, shapes: list[Shape], wanted: bool) -> list[Shape]:
    listed = node.expect(list, "an array") if node.key == "enum" else [node.value]
    reader.meter.spend(len(listed) * (1 + len(shapes)) // 32)
    strings = dict.fromkeys(value for value in listed if isinstance(value, str))
    reader.meter.spend(len(listed) - len(strings))
    others = [
        node[index] if node.key == "enum" else node
        for index, value in enumerate(listed)
        if not isinstance(value, str)
    ]
    numbers = dict.fromkeys(number_at(each) for each in others if type(each.value) in (int, float))
    result: list[Shape] = []
    for shape in shapes:
        if isinstance(shape, Literal):
            result += [shape] * (any(each.value is shape.value for each in others) == wanted)
        elif isinstance(shape, Strings):
            result += _among_strings(shape, strings, wanted)
        elif isinstance(shape, Numbers):
            result += _among_numbers(shape, numbers, wanted)
        else:
            kind = list if isinstance(shape, Arrays) else dict
            constants = [each for each in others if isinstance(each.value, kind)]
            result += _among_containers(reader, shape, constants, wanted)
    return result


def _among_strings(shape: Strings, strings: dict[str, None], wanted: bool) -> list[Shape]:
    if shape.values is not None:
        values = tuple([value for value in shape.values if (value in strings) == wanted])
    elif wanted:
        excluded = set(shape.excluded)
        values = tuple([value for value in strings if value not in excluded])
    else:
        return [shape._replace(excluded=(*shape.excluded, *strings))]
    return [shape._replace(values=values, excluded=())] if values else []


def _among_numbers(shape: Numbers, numbers: dict[Number, None], wanted: bool) -> list[Shape]:
    if shape.values is not None or wanted:
        known = numbers if shape.values is None else shape.values
        values = tuple([value for value in known if (value in numbers) == wanted])
        return [shape._replace(values=values)] if values else []
    pieces: list[Shape] = []
    for value in sorted(filter(shape.holds, numbers)):
        pieces.append(_bounded(shape, (value, -1), is_low=False))
        shape = _bounded(shape, (value, 1), is_low=True)
    return [*pieces, shape]


def _among_containers(
    reader: "Reader", shape: Arrays | Objects, constants: list[Node], wanted: bool
) -> list[Shape]:
    result: list[Shape] = [] if wanted else [shape]
    for node in constants:
        value, size = node.value, len(node.value)
        reader.meter.spend(10 + size // 4)
        if isinstance(value, list):
            items = [{"const": item} for item in value]
            schema = {"minItems": size, "maxItems": size, "prefixItems": items}
        else:
            members = {key: {"const": item} for key, item in value.items()}
            schema = {"required": list(value), "maxProperties": size, "properties": members}
        claim = node.derived("constant", schema), wanted
        if wanted:
            equal: list[Any] = reader.refine([shape], claim)
            result += [each._replace(constant=node, evaluated=shape.evaluated) for each in equal]
        else:
            result = reader.refine(result, claim)
    return result


def _bounded(shape: Numbers, bound: Bound, is_low: bool) -> Numbers:
    if is_low:
        return shape._replace(low=max(shape.low or bound, bound))
    return shape._replace(high=min(shape.high or bound, bound))


def _bound(reader: "Reader", node: Node, shapes: list[Shape], wanted: bool) -> list[Shape]:
    assert node.parent is not None
    name = str(node.key)
    is_low, is_exclusive = name.endswith("inimum"), name.startswith("exclusive")
    if is_exclusive and isinstance(node.value, bool):  # Draft 4's: a flag on the other keyword.
        return shapes if wanted else []
    is_exclusive |= node.parent.value.get(f"exclusive{name.title()}") is True
    if not wanted:
        is_low, is_exclusive = not is_low, not is_exclusive
    bound = number_at(node), (1 if is_low else -1) * is_exclusive
    return narrow(shapes, Numbers, wanted, lambda shape: [_bounded(shape, bound, is_low)])


def _with_step(shape: Numbers, step: Number, wanted: bool) -> Numbers:
    if wanted:
        step = common_multiple(shape.step, step)
        if step.numerator.bit_length() + step.denominator.bit_length() > _MOST_STEP_BITS:
            raise Refusal("has too many digits, together with the other steps that apply")
        return shape._replace(step=step)
    return shape._replace(avoided=tuple(dict.fromkeys((*shape.avoided, step))))


def _multiple_of(reader: "Reader", node: Node, shapes: list[Shape], wanted: bool) -> list[Shape]:
    if (step := number_at(node)) <= 0:
        node.refuse("must be above 0")
    return narrow(shapes, Numbers, wanted, lambda shape: [_with_step(shape, step, wanted)])


def _count(
    kind: type, reader: "Reader", node: Node, shapes: list[Shape], wanted: bool
) -> list[Shape]:
    count, is_least = count_at(node), str(node.key).startswith("min")
    if not wanted:
        count, is_least = count - 1 if is_least else count + 1, not is_least
    if is_least and count > _LARGEST_LEAST:
        if not wanted:
            return []  # Nothing that long could be written.
        node.refuse(f"must be at most {_LARGEST_LEAST:,}")

    def change(shape: Any) -> list[Shape]:
        if is_least:
            return [shape._replace(least=max(shape.least, count))]
        return [shape._replace(most=lower(shape.most, count))]

    return narrow(shapes, kind, wanted, change)


def _test(reader: "Reader", node: Node, shapes: list[Shape], wanted: bool) -> list[Shape]:
    name = node.expect(str, "a string")
    if node.key == "format" and name not in formats.ENFORCED and name not in formats.REFUSED:
        return shapes if wanted else []
    test = node, wanted
    return narrow(shapes, Strings, wanted, lambda each: [each._replace(tests=(*each.tests, test))])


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
