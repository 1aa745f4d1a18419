"""Builds a schema's rules for the call formats that do not write their arguments as JSON."""

import re
from functools import partial
from typing import NoReturn

from replique.core.constraints import JsonSchema
from replique.core.notation import (
    BareKeys,
    Marker,
    TaggedArguments,
    is_bare_key,
    non_string_pattern,
)
from replique.grammar_service.compiler.frames.factory import RuleFactory
from replique.grammar_service.compiler.frames.lexicon import Brackets, Punctuation
from replique.grammar_service.compiler.frames.rule import (
    Alternation,
    Concatenation,
    Frame,
    Symbol,
    Terminal,
)
from replique.grammar_service.compiler.schema.arrays import ArrayBuilder
from replique.grammar_service.compiler.schema.builder import ObjectStyle, RuleBuilder
from replique.grammar_service.compiler.schema.document import Document
from replique.grammar_service.compiler.schema.raw_scalars import RawScalars, marker_symbol
from replique.grammar_service.compiler.schema.relaxer import Relaxer
from replique.grammar_service.compiler.schema.scalar_rules import ScalarRules
from replique.grammar_service.compiler.schema.shapes import (
    IMPOSSIBLE,
    Arrays,
    Conditions,
    Literal,
    Numbers,
    Objects,
    Shape,
    Strings,
)

_TYPE_NAMES = {
    Objects: {"object"},
    Arrays: {"array"},
    Strings: {"string"},
    Numbers: {"number", "integer"},
}


def builder_for(
    schema: JsonSchema, document: Document, factory: RuleFactory, relaxer: Relaxer
) -> RuleBuilder:
    match schema.notation:
        case TaggedArguments():
            return _TaggedBuilder(schema, document, factory, relaxer, schema.notation)
        case BareKeys(quote):
            return _BareKeysBuilder(schema, document, factory, relaxer, quote)
    return RuleBuilder(schema, document, factory, relaxer)


class _TaggedBuilder(RuleBuilder):
    """Only the outermost object is written with tags. The values inside it that nest are JSON."""

    def __init__(
        self,
        schema: JsonSchema,
        document: Document,
        factory: RuleFactory,
        relaxer: Relaxer,
        tags: TaggedArguments,
    ) -> None:
        super().__init__(schema, document, factory, relaxer)
        self._as_json = partial(RuleBuilder, schema, document, factory, relaxer)
        self._tags = tags
        self._types = dict(tags.types)
        self._relaxer = relaxer
        self._value_end = marker_symbol(factory, tags.value_end)
        self._after_value = marker_symbol(factory, tags.after_value)
        self._arguments: dict[tuple[tuple[str, ...], Conditions], Symbol] = {}
        # An empty string may share its one line break between the tags on both sides.
        first = tags.value_end[0] if tags.value_end else ""
        self._short_end = first[1:] if isinstance(first, str) and first.startswith("\n") else ""

    def _outermost(self, whole: Conditions) -> Symbol:
        factory, tags = self._factory, self._tags
        nothing, before_key = (marker_symbol(factory, each).start for each in ((), tags.before_key))
        brackets = Brackets(nothing, nothing, nothing)
        punctuation = Punctuation(before_key, nothing, nothing, brackets, brackets)
        keys = RawScalars(factory, self._relaxer, (tags.before_key, tags.after_key))
        style = ObjectStyle(punctuation, keys.quoted, keys)
        with self._refusing_at(whole):
            objects = [
                self._object(shape, layout, style, self._argument)
                for shape in self._normalizer.shapes(whole)
                if isinstance(shape, Objects)
                for layout in self._keys.layouts(shape)
            ]
        return factory.make(Alternation, objects)

    def _explain(self, conditions: Conditions) -> NoReturn:
        self._as_json().build()  # If the schema itself is at fault, this names the place.
        super()._explain(conditions)

    def _argument(self, key: str | None, conditions: Conditions) -> Symbol:
        types = (
            self._tags.other_types if key is None else self._types.get(key, self._tags.other_types)
        )
        if (types, conditions) not in self._arguments:
            with self._refusing_at(conditions):
                shapes = [] if conditions == IMPOSSIBLE else self._shapes(conditions)
                values = self._values([each for each in shapes if _is_of(each, types)], types)
            value = self._factory.make(Alternation, values)
            self._arguments[types, conditions] = self._series(value, self._after_value)
        return self._arguments[types, conditions]

    def _values(self, shapes: list[Shape], types: tuple[str, ...]) -> list[Symbol]:
        """The ways to write a value of these shapes, each up to the end of `value_end`."""
        starts = filter(None, [non_string_pattern(types, "$"), re.escape(self._short_end)])
        banned = [f"^(?:{start})" for start in starts]
        raw = RawScalars(self._factory, self._relaxer, ((), self._tags.value_end), banned)
        strings = [shape for shape in shapes if isinstance(shape, Strings)]
        literals = [shape for shape in shapes if isinstance(shape, Literal)]
        others = self._symbols([each for each in shapes if not isinstance(each, Strings | Literal)])
        others += [self._factory.literals(raw.encodings(each)[each]) for each in literals]
        values: list[Symbol] = []
        for shape in strings:
            if shape.values is not None:
                words = [word for (word,) in raw.encodings(shape).values()]
                values.append(self._factory.literals(words))
            elif frame := raw.string(shape):
                others.append(Terminal(frame))
        if self._short_end and any(raw.matcher(shape)("") for shape in strings):
            values.append(
                marker_symbol(self._factory, (self._short_end, *self._tags.value_end[1:]))
            )
        return [*values, self._series(self._factory.make(Alternation, others), self._value_end)]

    def _series(self, *symbols: Symbol) -> Symbol:
        return self._factory.make(Concatenation, symbols)


class _BareKeysBuilder(RuleBuilder):
    def __init__(
        self,
        schema: JsonSchema,
        document: Document,
        factory: RuleFactory,
        relaxer: Relaxer,
        quote: Marker,
    ) -> None:
        super().__init__(schema, document, factory, relaxer)

        def frame(*marker: str | int) -> Frame:
            return marker_symbol(factory, marker).start

        def pair(left: str, right: str) -> Brackets:
            closing = frame(right)
            return Brackets(frame(left), closing, closing)

        self._quote = marker_symbol(factory, quote)
        self._scalars = RawScalars(factory, relaxer, (quote, quote))
        marks = Punctuation(self._quote.start, frame(","), frame(), pair("{", "}"), pair("[", "]"))
        self._arrays = ArrayBuilder(factory, self._normalizer, self._scalars, marks)
        keys = RawScalars(factory, relaxer, ((), (":",)), ["^(?:[}<]|$)"])
        word = partial(_key_word, keys, self._scalars)
        self._style = ObjectStyle(marks._replace(quote=frame()), word, keys)

    def _string(self, shape: Strings) -> list[Symbol]:
        if not (frame := self._scalars.string(shape)):
            return []
        return [self._factory.make(Concatenation, [self._quote, Terminal(frame), self._quote])]


def _key_word(bare: ScalarRules, quoted: ScalarRules, key: str) -> bytes | None:
    if is_bare_key(key):
        return bare.quoted(key)
    return (word := quoted.quoted(key)) and word + b":"


def _is_of(shape: Shape, types: tuple[str, ...]) -> bool:
    if isinstance(shape, Literal):
        return ("null" if shape.value is None else "boolean") in types
    return not _TYPE_NAMES[type(shape)].isdisjoint(types)
