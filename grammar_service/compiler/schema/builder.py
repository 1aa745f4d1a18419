"""Builds a grammar rule for every shape that a schema can reach."""

import math
from collections.abc import Iterable
from itertools import product
from typing import NoReturn, TypeGuard

from replique.core.constraints import JsonSchema
from replique.grammar_service.compiler.frames.arrays import Array, ContainsArray, ItemCase
from replique.grammar_service.compiler.frames.distinct import StringPool, count_strings
from replique.grammar_service.compiler.frames.factory import RuleFactory
from replique.grammar_service.compiler.frames.lexeme import Lexeme
from replique.grammar_service.compiler.frames.mask_work import FEW_LEXEMES
from replique.grammar_service.compiler.frames.objects import Object, Property
from replique.grammar_service.compiler.frames.rule import (
    INFINITE,
    Alternation,
    Concatenation,
    Symbol,
    Terminal,
)
from replique.grammar_service.compiler.frames.unique import UniqueArray
from replique.grammar_service.compiler.schema.document import Document, Node
from replique.grammar_service.compiler.schema.keys import KeyLayout, KeyPlanner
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
    required_conditions,
)
from replique.grammar_service.compiler.work import Refusal

_MAX_UNIQUE_NUMBERS = 4096
_NOT_UNIQUE = (
    "is enforced only when items are an enum or a short range of integers, or are strings with "
    "no contains or prefixItems; "
    "drop it or list the values"
)


class RuleBuilder:
    def __init__(self, schema: JsonSchema, factory: RuleFactory) -> None:
        limits = factory.scope.limits
        self._factory = factory
        self._lexicon = factory.lexicon
        self._document = Document(schema.source, schema.field, limits, factory.meter)
        self._normalizer = Normalizer(self._document, limits, factory.meter)
        self._scalars = ScalarRules(factory, schema.plain_integers or self._document.draft <= 4)
        self._keys = KeyPlanner(self._normalizer, self._scalars, schema.listed_keys_only)
        self._is_compact = schema.listed_keys_only
        self._by_conditions: dict[Conditions, Alternation] = {}
        self._by_shape: dict[object, list[Symbol]] = {}
        self._pending: list[Conditions] = []

    def build(self) -> Symbol:
        if not self._lexicon.can_write_json:
            raise Refusal("this vocabulary lacks tokens for JSON's punctuation, digits or letters")
        self._punctuation = self._lexicon.compact if self._is_compact else self._lexicon.spaced
        root = self._value(self._normalizer.conditions(self._document.root, True))
        for conditions in self._pending:
            try:
                self._by_conditions[conditions].choices = self._symbols(
                    self._normalizer.shapes(conditions)
                )
            except Refusal as error:
                (conditions[0][0] if conditions else self._document.root).refuse(error)
        self._factory.compute_min_lengths()
        if root.min_length == INFINITE:
            self._explain(
                self._normalizer.conditions(self._document.root, True), self._document.root
            )
        return root

    def _explain(self, conditions: Conditions, node: Node) -> NoReturn:
        """Refuse a schema that nothing satisfies, naming the innermost required value at fault."""
        visited = {conditions}
        while conditions != IMPOSSIBLE:
            node, shapes = conditions[0][0], self._normalizer.shapes(conditions)
            due = [each for shape in shapes for each in required_conditions(shape)]
            built = (each for each in due if each != IMPOSSIBLE and each in self._by_conditions)
            inner = next(
                (each for each in built if self._by_conditions[each].min_length == INFINITE), None
            )
            if inner is None:
                break
            if inner in visited:
                node.refuse("no JSON value satisfies this: its $ref is required without end")
            visited.add(conditions := inner)
        keywords = ", ".join(self._normalizer.keywords(node)) if node.value else "false"
        node.refuse(f"no JSON value that can be written satisfies this ({keywords})")

    def _value(self, conditions: Conditions) -> Symbol:
        if conditions not in self._by_conditions:
            self._by_conditions[conditions] = self._factory.make(Alternation)
            if conditions != IMPOSSIBLE:
                self._pending.append(conditions)
        return self._by_conditions[conditions]

    def _symbols(self, shapes: list[Shape]) -> list[Symbol]:
        symbols: list[Symbol] = []
        finite: list[Literal | Numbers | Strings] = []
        for shape in shapes:
            if isinstance(shape, Literal) or (
                isinstance(shape, Numbers | Strings) and shape.values is not None
            ):
                finite.append(shape)
                continue
            if (known := self._by_shape.get(shape)) is None:
                known = self._by_shape[shape] = self._rules(shape)
            symbols += known
        self._factory.has_many_lexemes |= sum(map(_is_open_string, shapes)) > FEW_LEXEMES
        if finite and (key := ("words", *finite)) not in self._by_shape:
            encodings = (self._scalars.encodings(each).values() for each in finite)
            words = [word for values in encodings for words in values for word in words]
            self._by_shape[key] = [self._factory.literals(words)]
        return symbols + self._by_shape[key] if finite else symbols

    def _rules(self, shape: Shape) -> list[Symbol]:
        if isinstance(shape, Objects):
            return [self._object(shape, layout) for layout in self._keys.layouts(shape)]
        if isinstance(shape, Arrays):
            return [self._array(shape)]
        if isinstance(shape, Numbers):
            return [Terminal(frame)] if (frame := self._scalars.number(shape)) else []
        assert isinstance(shape, Strings)
        if shape == Strings():
            return [self._lexicon.whole_string]
        if not (frame := self._scalars.string(shape)):
            return []
        return [self._factory.make(Concatenation, [Terminal(self._lexicon.quote), Terminal(frame)])]

    def _object(self, shape: Objects, layout: KeyLayout) -> Symbol:
        properties, words = [], {}
        self._factory.meter.spend(12 + len(layout.listed))
        for name, conditions in layout.listed.items():
            if word := self._scalars.quoted(name):
                words[name] = word[1:]
            if (word and conditions != IMPOSSIBLE) or name in layout.required:
                value = self._value(conditions if word else IMPOSSIBLE)
                properties.append(Property(word or b"", value, name in layout.required))
        others = []
        for number, (names, conditions) in enumerate(layout.unlisted):
            if keys := self._pool(names, words, shape.min_count):
                # A set that may overlap earlier ones cannot be counted on for `minProperties`.
                keys = keys if number < layout.disjoint else keys._replace(available=0)
                others.append((keys, self._value(conditions)))
        self._factory.has_many_lexemes |= len(others) > FEW_LEXEMES
        counts = shape.min_count, shape.max_count
        make = self._factory.make
        return make(
            Object,
            self._punctuation,
            properties,
            others,
            counts,
            layout.needs_unlisted,
            self._is_compact,
        )

    def _pool(self, names: Strings, listed: dict[str, bytes], needed: int) -> StringPool | None:
        if not (frame := self._scalars.string(names, is_key=True)):
            return None
        lexeme, start = frame
        assert isinstance(lexeme, Lexeme)
        taken = listed if names == Strings() else filter(self._scalars.matcher(names), listed)
        excluded = sorted([listed[name] for name in taken])
        keys = count_strings(lexeme, start, excluded, needed, self._factory.meter)
        return keys if keys.available else None

    def _array(self, shape: Arrays) -> Symbol:
        make, counts = self._factory.make, (shape.min_count, shape.max_count)
        items = [*shape.prefix, shape.rest][
            : None if shape.max_count is None else shape.max_count + 1
        ]
        length = items.index(IMPOSSIBLE) if IMPOSSIBLE in items else math.inf
        if (
            shape.unique
            and min(length, math.inf if shape.max_count is None else shape.max_count) > 1
        ):
            used = [self._normalizer.shapes(conditions) for conditions in items[: shape.max_count]]
            is_uniform = len(items) == 1 and not shape.contains
            used = [_assume_strings(used[0])] if is_uniform else used
            open_ended = [each for each in used[0] if is_uniform and _is_open_string(each)]
            finite = [each for shapes in used for each in shapes if each not in open_ended]
            values = dict(pair for each in finite for pair in self._finite(each, shape.unique))
            if is_uniform and all(values.values()):
                pools = [self._pool(each, {}, shape.min_count) for each in open_ended]
                self._factory.has_many_lexemes |= len(pools) > FEW_LEXEMES
                found = list(values.values()), list(filter(None, pools))
                return make(UniqueArray, self._punctuation, *found, counts)
            if open_ended or used[0] != self._normalizer.shapes(items[0]):
                shape.unique.refuse(_NOT_UNIQUE)
            at_most_once = [
                Contains((_constant(shape.unique, key), True), 0, 0, 1) for key in values
            ]
            shape = shape._replace(contains=(*shape.contains, *at_most_once))
        if not shape.contains:
            return make(Array, self._punctuation, [self._value(each) for each in items], *counts)
        length = max(len(shape.prefix), *(counter.start for counter in shape.contains))
        kinds = [self._item_cases(shape, index) for index in range(length + 1)]
        bounds = [(counter.min_count, counter.max_count) for counter in shape.contains]
        return make(ContainsArray, self._punctuation, kinds, counts, bounds)

    def _item_cases(self, shape: Arrays, index: int) -> list[ItemCase]:
        kinds: list[tuple[Conditions, tuple[bool, ...]]] = [(shape.item(index), ())]
        for (node, positive), start, _, max_count in shape.contains:
            # Without `maxContains`, a matching item may go uncounted, so no negation is needed.
            cases = [(() if max_count is None or index < start else ((node, not positive),), False)]
            cases += [(((node, positive),), True)] * (index >= start)
            split = [
                (conjoin(conditions, more), (*counted, counts))
                for (conditions, counted), (more, counts) in product(kinds, cases)
            ]
            self._factory.meter.spend(2 * len(split))
            kinds = [
                kind
                for kind in split
                if self._normalizer.drop_empty(self._normalizer.shapes(kind[0]))
            ]
        return [ItemCase(self._value(conditions), counted) for conditions, counted in kinds]

    def _finite(self, shape: Shape, keyword: Node) -> Iterable[tuple[object, list[bytes]]]:
        """Every value of a finite shape, with its encodings if it is a scalar."""
        if isinstance(shape, Arrays | Objects):
            return [(shape.constant, [])] if shape.constant else keyword.refuse(_NOT_UNIQUE)
        if isinstance(shape, Numbers) and shape.low and shape.high and shape.step:
            first, last = shape.low[0] // shape.step, shape.high[0] // shape.step
            if shape.values is None and last - first < _MAX_UNIQUE_NUMBERS:
                multiples = (count * shape.step for count in range(first, last + 1))
                shape = shape._replace(values=tuple(multiples))
        if not isinstance(shape, Literal) and shape.values is None:
            keyword.refuse(_NOT_UNIQUE)
        return self._scalars.encodings(shape).items()


def _assume_strings(shapes: list[Shape]) -> list[Shape]:
    """Keep only the strings of a schema that has string keywords and no `type`."""
    strings: list[Shape] = [shape for shape in shapes if isinstance(shape, Strings)]
    others = [shape for shape in EVERY_SHAPE if not isinstance(shape, Strings)]
    is_silent = len(shapes) == len(strings) + len(others) and all(each in shapes for each in others)
    return strings if is_silent and strings and Strings() not in strings else shapes


def _is_open_string(shape: Shape) -> TypeGuard[Strings]:
    return isinstance(shape, Strings) and shape.values is None


def _constant(keyword: Node, value: object) -> Node:
    """A subschema for one of the values that `_finite` gives."""
    plain = value.value if isinstance(value, Node | Literal) else value
    if not isinstance(value, Node | Literal | str | int):
        plain = float(value)  # type: ignore[arg-type]
    return keyword.derived(value, {"const": plain})
