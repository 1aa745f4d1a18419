"""Builds the rule for an array shape: plain, with `contains`, or with `uniqueItems`."""

import math
from collections.abc import Callable, Iterable
from itertools import product

from replique.grammar_service.compiler.frames.arrays import Array, ContainsArray, ItemCase
from replique.grammar_service.compiler.frames.factory import RuleFactory
from replique.grammar_service.compiler.frames.lexicon import Punctuation
from replique.grammar_service.compiler.frames.mask_work import FEW_LEXEMES
from replique.grammar_service.compiler.frames.rule import Symbol
from replique.grammar_service.compiler.frames.unique import UniqueArray
from replique.grammar_service.compiler.schema.document import Node, blaming
from replique.grammar_service.compiler.schema.normalizer import Normalizer
from replique.grammar_service.compiler.schema.scalar_rules import ScalarRules
from replique.grammar_service.compiler.schema.shapes import (
    EVERY_SHAPE,
    IMPOSSIBLE,
    Arrays,
    Conditions,
    Contains,
    Literal,
    Numbers,
    Objects,
    Shape,
    Strings,
    conjoin,
)

_MAX_LISTED_NUMBERS = 4096
_NOT_UNIQUE = (
    "can be enforced only when items are an enum, or are strings or integers with no contains or "
    "prefixItems; drop it or list the values"
)


class ArrayBuilder:
    def __init__(
        self,
        factory: RuleFactory,
        normalizer: Normalizer,
        scalars: ScalarRules,
        punctuation: Punctuation,
    ) -> None:
        self._factory = factory
        self._normalizer = normalizer
        self._scalars = scalars
        self._punctuation = punctuation

    def build(self, shape: Arrays, value: Callable[[Conditions], Symbol]) -> Symbol:
        """`value` gives the symbol for an item."""
        items = [*shape.prefix, shape.rest]
        longest = math.inf if shape.max_count is None else shape.max_count
        items = items if shape.max_count is None else items[: shape.max_count + 1]
        longest = min(longest, items.index(IMPOSSIBLE)) if IMPOSSIBLE in items else longest
        if shape.unique and longest > 1:
            with blaming(shape.unique):
                if array := self._unique(shape, shape.unique, items, value):
                    return array
            self._normalizer.relaxer.relax(shape.unique, _NOT_UNIQUE)
        if shape.contains:
            with blaming(shape.contains[-1].condition[0]):
                return self._with_contains(shape, value)
        symbols = [value(each) for each in items]
        return self._factory.make(
            Array, self._punctuation, symbols, shape.min_count, shape.max_count
        )

    def _unique(
        self,
        shape: Arrays,
        keyword: Node,
        items: list[Conditions],
        value: Callable[[Conditions], Symbol],
    ) -> Symbol | None:
        """None if the items are of a kind that cannot be kept apart."""
        given = [
            each
            for item in items[: shape.max_count]
            for each in self._scalars.without_contradicted_formats(
                item, self._normalizer.shapes(item)
            )
        ]
        is_uniform = len(items) == 1 and not shape.contains
        shapes = list(map(_listing_short_range, _assume_strings(given) if is_uniform else given))
        finite = [each for each in shapes if _is_finite(each)]
        values = dict(pair for each in finite for pair in self._values(each))
        if is_uniform and all(values.values()):
            strings = [each for each in shapes if isinstance(each, Strings) and each.values is None]
            integers = [
                each for each in shapes if isinstance(each, Numbers) and _is_integer_range(each)
            ]
            if len(finite) + len(strings) + len(integers) < len(shapes):
                return None
            listed = [each for each in values if isinstance(each, str)]
            self._factory.has_many_lexemes |= len(strings) > FEW_LEXEMES
            return self._factory.make(
                UniqueArray,
                self._punctuation,
                list(values.values()),
                [self._scalars.item_pool(each, listed, shape.min_count) for each in strings],
                [self._scalars.integer_pool(each, shape.min_count) for each in integers],
                (shape.min_count, shape.max_count),
            )
        if len(finite) < len(given):
            return None
        at_most_once = [Contains((_constant(keyword, each), True), 0, 0, 1) for each in values]
        return self._with_contains(shape._replace(contains=(*shape.contains, *at_most_once)), value)

    def _values(self, shape: Shape) -> Iterable[tuple[object, list[bytes]]]:
        """Every value of a finite shape, with its encodings if it is a scalar."""
        if isinstance(shape, Arrays | Objects):
            return [(shape.constant, [])]
        return self._scalars.encodings(shape).items()

    def _with_contains(self, shape: Arrays, value: Callable[[Conditions], Symbol]) -> Symbol:
        length = max([len(shape.prefix), *(counter.start for counter in shape.contains)])
        cases = [
            [ItemCase(value(item), counted) for item, counted in self._item_cases(shape, index)]
            for index in range(length + 1)
        ]
        bounds = [(counter.min_count, counter.max_count) for counter in shape.contains]
        counts = shape.min_count, shape.max_count
        array = self._factory.make(ContainsArray, self._punctuation, cases, counts, bounds)
        self._factory.meter.require(array.work)
        return array

    def _item_cases(self, shape: Arrays, index: int) -> list[tuple[Conditions, tuple[bool, ...]]]:
        """The conditions on the item at `index`, for each set of counters that it may raise."""
        normalizer = self._normalizer
        cases: list[tuple[Conditions, tuple[bool, ...]]] = [(shape.item(index), ())]
        for (node, positive), start, _, max_count in shape.contains:
            # Without `maxContains`, a matching item may go uncounted, so no negation is needed.
            is_free = max_count is None or index < start
            outcomes = [(() if is_free else ((node, not positive),), False)]
            outcomes += [(((node, positive),), True)] * (index >= start)
            split = [
                (conjoin(conditions, more), (*counted, counts))
                for (conditions, counted), (more, counts) in product(cases, outcomes)
            ]
            self._factory.meter.spend(2 * len(split))
            cases = [case for case in split if normalizer.drop_empty(normalizer.shapes(case[0]))]
        return cases


def _assume_strings(shapes: list[Shape]) -> list[Shape]:
    """Keep only the strings of a schema that has string keywords and no `type`."""
    strings: list[Shape] = [shape for shape in shapes if isinstance(shape, Strings)]
    others = [shape for shape in EVERY_SHAPE if not isinstance(shape, Strings)]
    is_silent = len(shapes) == len(strings) + len(others) and all(each in shapes for each in others)
    return strings if is_silent and strings and Strings() not in strings else shapes


def _listing_short_range(shape: Shape) -> Shape:
    if not (isinstance(shape, Numbers) and shape.low and shape.high and shape.step):
        return shape
    first, last = shape.low[0] // shape.step, shape.high[0] // shape.step
    if shape.values is not None or last - first >= _MAX_LISTED_NUMBERS:
        return shape
    return shape._replace(values=tuple([count * shape.step for count in range(first, last + 1)]))


def _is_finite(shape: Shape) -> bool:
    if isinstance(shape, Arrays | Objects):
        return shape.constant is not None
    return isinstance(shape, Literal) or shape.values is not None


def _is_integer_range(shape: Numbers) -> bool:
    return shape.values is None and shape.step is not None and shape.step.denominator == 1


def _constant(keyword: Node, value: object) -> Node:
    """A subschema for one of the values that `_values` gives."""
    plain = value.value if isinstance(value, Node | Literal) else value
    if not isinstance(value, Node | Literal | str | int):
        plain = float(value)  # type: ignore[arg-type]
    return keyword.derived(value, {"const": plain})
