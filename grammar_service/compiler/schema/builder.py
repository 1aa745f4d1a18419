"""Makes a rule of every shape that a schema can reach."""

import math
from collections.abc import Iterable
from itertools import product
from typing import NoReturn, TypeGuard

from replique.core.constraints import JsonSchema
from replique.grammar_service.compiler.frames.arrays import Array, Kind, TalliedArray
from replique.grammar_service.compiler.frames.distinct import Stock, take_stock
from replique.grammar_service.compiler.frames.effort import FEW_ALTERNATIVES
from replique.grammar_service.compiler.frames.objects import Member, Object
from replique.grammar_service.compiler.frames.rule import NEVER, Alternatives, Fixed, Part, Series
from replique.grammar_service.compiler.frames.text import Text
from replique.grammar_service.compiler.frames.unique import UniqueArray
from replique.grammar_service.compiler.frames.workshop import Workshop
from replique.grammar_service.compiler.schema.document import Document, Node
from replique.grammar_service.compiler.schema.members import Layout, Members
from replique.grammar_service.compiler.schema.reader import Reader
from replique.grammar_service.compiler.schema.shapes import (
    EVERY_SHAPE,
    IMPOSSIBLE,
    Arrays,
    Claims,
    Literal,
    Numbers,
    Objects,
    Shape,
    Strings,
    Tally,
    both,
    required_claims,
)
from replique.grammar_service.compiler.schema.values import Values
from replique.grammar_service.compiler.work import Refusal

_MOST_UNIQUE_NUMBERS = 4096
_NOT_UNIQUE = (
    "is enforced only when items are an enum or a short range of integers, or are strings with "
    "no contains or prefixItems; "
    "drop it or list the values"
)


class Builder:
    def __init__(self, schema: JsonSchema, workshop: Workshop) -> None:
        limits = workshop.scope.limits
        self._workshop = workshop
        self._lexicon = workshop.lexicon
        self._document = Document(schema.source, schema.field, limits, workshop.meter)
        self._reader = Reader(self._document, limits, workshop.meter)
        self._values = Values(workshop, schema.plain_integers or self._document.draft <= 4)
        self._members = Members(self._reader, self._values, schema.listed_keys_only)
        self._is_served = schema.listed_keys_only
        self._by_claims: dict[Claims, Alternatives] = {}
        self._by_shape: dict[object, list[Part]] = {}
        self._pending: list[Claims] = []

    def build(self) -> Part:
        if not self._lexicon.spells_json:
            raise Refusal("this vocabulary lacks tokens for JSON's punctuation, digits or letters")
        self._marks = self._lexicon.tight if self._is_served else self._lexicon.loose
        root = self._value(self._reader.claims(self._document.root, True))
        for claims in self._pending:
            try:
                self._by_claims[claims].choices = self._parts(self._reader.shapes(claims))
            except Refusal as error:
                (claims[0][0] if claims else self._document.root).refuse(error)
        self._workshop.settle()
        if root.weight == NEVER:
            self._explain(self._reader.claims(self._document.root, True), self._document.root)
        return root

    def _explain(self, claims: Claims, place: Node) -> NoReturn:
        """Refuse a schema that nothing satisfies, at the innermost required value to blame."""
        visited = {claims}
        while claims != IMPOSSIBLE:
            place, shapes = claims[0][0], self._reader.shapes(claims)
            due = [each for shape in shapes for each in required_claims(shape)]
            built = (each for each in due if each != IMPOSSIBLE and each in self._by_claims)
            inner = next((each for each in built if self._by_claims[each].weight == NEVER), None)
            if inner is None:
                break
            if inner in visited:
                place.refuse("no JSON value satisfies this: its $ref is required without end")
            visited.add(claims := inner)
        keywords = ", ".join(self._reader.keywords(place)) if place.value else "false"
        place.refuse(f"no JSON value that can be written satisfies this ({keywords})")

    def _value(self, claims: Claims) -> Part:
        if claims not in self._by_claims:
            self._by_claims[claims] = self._workshop.make(Alternatives)
            if claims != IMPOSSIBLE:
                self._pending.append(claims)
        return self._by_claims[claims]

    def _parts(self, shapes: list[Shape]) -> list[Part]:
        parts: list[Part] = []
        finite: list[Literal | Numbers | Strings] = []
        for shape in shapes:
            if isinstance(shape, Literal) or (
                isinstance(shape, Numbers | Strings) and shape.values is not None
            ):
                finite.append(shape)
                continue
            if (known := self._by_shape.get(shape)) is None:
                known = self._by_shape[shape] = self._rules(shape)
            parts += known
        self._workshop.is_wide |= sum(map(_is_open_string, shapes)) > FEW_ALTERNATIVES
        if finite and (key := ("words", *finite)) not in self._by_shape:
            spellings = (self._values.spellings(each).values() for each in finite)
            words = [word for values in spellings for words in values for word in words]
            self._by_shape[key] = [self._workshop.literals(words)]
        return parts + self._by_shape[key] if finite else parts

    def _rules(self, shape: Shape) -> list[Part]:
        if isinstance(shape, Objects):
            return [self._object(shape, layout) for layout in self._members.layouts(shape)]
        if isinstance(shape, Arrays):
            return [self._array(shape)]
        if isinstance(shape, Numbers):
            return [Fixed(frame)] if (frame := self._values.number(shape)) else []
        assert isinstance(shape, Strings)
        if shape == Strings():
            return [self._lexicon.whole_string]
        if not (frame := self._values.string(shape)):
            return []
        return [self._workshop.make(Series, [Fixed(self._lexicon.quote), Fixed(frame)])]

    def _object(self, shape: Objects, layout: Layout) -> Part:
        members, words = [], {}
        self._workshop.meter.spend(12 + len(layout.listed))
        for name, claims in layout.listed.items():
            if word := self._values.word(name):
                words[name] = word[1:]
            if (word and claims != IMPOSSIBLE) or name in layout.required:
                value = self._value(claims if word else IMPOSSIBLE)
                members.append(Member(word or b"", value, name in layout.required))
        others = []
        for number, (names, claims) in enumerate(layout.unlisted):
            if keys := self._stock(names, words, shape.least):
                # Sets that may overlap with earlier ones must not be counted on for more keys.
                keys = keys if number < layout.disjoint else keys._replace(supply=0)
                others.append((keys, self._value(claims)))
        self._workshop.is_wide |= len(others) > FEW_ALTERNATIVES
        counts = shape.least, shape.most
        make = self._workshop.make
        return make(
            Object, self._marks, members, others, counts, layout.needs_unlisted, self._is_served
        )

    def _stock(self, names: Strings, listed: dict[str, bytes], wanted: int) -> Stock | None:
        if not (frame := self._values.string(names, is_key=True)):
            return None
        text, place = frame
        assert isinstance(text, Text)
        taken = listed if names == Strings() else filter(self._values.matcher(names), listed)
        excluded = sorted([listed[name] for name in taken])
        keys = take_stock(text, place, excluded, wanted, self._workshop.meter)
        return keys if keys.supply else None

    def _array(self, shape: Arrays) -> Part:
        make, counts = self._workshop.make, (shape.least, shape.most)
        items = [*shape.prefix, shape.rest][: None if shape.most is None else shape.most + 1]
        length = items.index(IMPOSSIBLE) if IMPOSSIBLE in items else math.inf
        if shape.unique and min(length, math.inf if shape.most is None else shape.most) > 1:
            used = [self._reader.shapes(claims) for claims in items[: shape.most]]
            is_uniform = len(items) == 1 and not shape.tallies
            used = [_as_meant(used[0])] if is_uniform else used
            open_ended = [each for each in used[0] if is_uniform and _is_open_string(each)]
            finite = [each for shapes in used for each in shapes if each not in open_ended]
            values = dict(pair for each in finite for pair in self._finite(each, shape.unique))
            if is_uniform and all(values.values()):
                stocks = [self._stock(each, {}, shape.least) for each in open_ended]
                self._workshop.is_wide |= len(stocks) > FEW_ALTERNATIVES
                found = list(values.values()), list(filter(None, stocks))
                return make(UniqueArray, self._marks, *found, counts)
            if open_ended or used[0] != self._reader.shapes(items[0]):
                shape.unique.refuse(_NOT_UNIQUE)
            once = [Tally((_constant(shape.unique, key), True), 0, 0, 1) for key in values]
            shape = shape._replace(tallies=(*shape.tallies, *once))
        if not shape.tallies:
            return make(Array, self._marks, [self._value(each) for each in items], *counts)
        length = max(len(shape.prefix), *(tally.start for tally in shape.tallies))
        kinds = [self._kinds(shape, index) for index in range(length + 1)]
        bounds = [(tally.least, tally.most) for tally in shape.tallies]
        return make(TalliedArray, self._marks, kinds, counts, bounds)

    def _kinds(self, shape: Arrays, index: int) -> list[Kind]:
        kinds: list[tuple[Claims, tuple[bool, ...]]] = [(shape.item(index), ())]
        for (node, wanted), start, _, most in shape.tallies:
            # With no most, an item need not fail the claim in order to go uncounted.
            cases = [(() if most is None or index < start else ((node, not wanted),), False)]
            cases += [(((node, wanted),), True)] * (index >= start)
            split = [
                (both(claims, more), (*counted, counts))
                for (claims, counted), (more, counts) in product(kinds, cases)
            ]
            self._workshop.meter.spend(2 * len(split))
            kinds = [kind for kind in split if self._reader.possible(self._reader.shapes(kind[0]))]
        return [Kind(self._value(claims), counted) for claims, counted in kinds]

    def _finite(self, shape: Shape, keyword: Node) -> Iterable[tuple[object, list[bytes]]]:
        """Every value, with its spellings if it is a scalar."""
        if isinstance(shape, Arrays | Objects):
            return [(shape.constant, [])] if shape.constant else keyword.refuse(_NOT_UNIQUE)
        if isinstance(shape, Numbers) and shape.low and shape.high and shape.step:
            first, last = shape.low[0] // shape.step, shape.high[0] // shape.step
            if shape.values is None and last - first < _MOST_UNIQUE_NUMBERS:
                multiples = (count * shape.step for count in range(first, last + 1))
                shape = shape._replace(values=tuple(multiples))
        if not isinstance(shape, Literal) and shape.values is None:
            keyword.refuse(_NOT_UNIQUE)
        return self._values.spellings(shape).items()


def _as_meant(shapes: list[Shape]) -> list[Shape]:
    """A schema that has rules for strings, and none even for its type, is meant for strings."""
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
