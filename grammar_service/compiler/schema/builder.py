"""Builds a grammar rule for every shape that a schema can reach."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, NoReturn

from replique.core.constraints import JsonSchema
from replique.grammar_service.compiler.cycles import CycleBreaker
from replique.grammar_service.compiler.frames.factory import RuleFactory
from replique.grammar_service.compiler.frames.lexicon import Punctuation
from replique.grammar_service.compiler.frames.mask_work import FEW_LEXEMES
from replique.grammar_service.compiler.frames.objects import KeyOptions, Object, Property
from replique.grammar_service.compiler.frames.rule import (
    INFINITE,
    Alternation,
    Concatenation,
    Symbol,
    Terminal,
)
from replique.grammar_service.compiler.schema.arrays import ArrayBuilder
from replique.grammar_service.compiler.schema.document import Document, Unsatisfiable
from replique.grammar_service.compiler.schema.keys import KeyLayout, KeyPlanner
from replique.grammar_service.compiler.schema.normalizer import Normalizer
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
    required_conditions,
)
from replique.grammar_service.compiler.work import Refusal


class ObjectStyle(NamedTuple):
    """How objects are written. notations.py has the styles other than JSON's."""

    punctuation: Punctuation
    listed_key: Callable[[str], bytes | None]
    unlisted_keys: ScalarRules


class RuleBuilder:
    def __init__(
        self, schema: JsonSchema, document: Document, factory: RuleFactory, relaxer: Relaxer
    ) -> None:
        self._lexicon = lexicon = factory.lexicon
        if not lexicon.can_write_json:
            raise Refusal("this vocabulary lacks tokens for JSON's punctuation, digits or letters")
        self._schema = schema
        self._root = document.root
        self._factory = factory
        self._punctuation = lexicon.compact if schema.listed_keys_only else lexicon.spaced
        self._normalizer = Normalizer(document, relaxer)
        self._cycles = CycleBreaker()
        self._cycles.add(self._normalizer.superset)
        self._scalars = ScalarRules(factory, relaxer, schema.plain_integers or document.draft <= 4)
        self._keys = KeyPlanner(self._normalizer, self._scalars, schema.listed_keys_only)
        self._arrays = ArrayBuilder(factory, self._normalizer, self._scalars, self._punctuation)
        self._style = ObjectStyle(self._punctuation, self._scalars.quoted, self._scalars)
        self._by_conditions: dict[Conditions, Alternation] = {}
        self._by_shape: dict[object, list[Symbol]] = {}
        self._pending: list[Conditions] = []

    def build(self) -> Symbol:
        whole = self._normalizer.conditions(self._root, True)
        root = self._outermost(whole)
        for conditions in self._pending:
            with self._refusing_at(conditions):
                shapes = self._shapes(conditions, is_root=conditions == whole)
                self._by_conditions[conditions].choices = self._symbols(shapes)
        self._factory.compute_min_lengths()
        if root.min_length == INFINITE:
            self._explain(whole)
        return root

    def _outermost(self, whole: Conditions) -> Symbol:
        return self._value(whole)

    def _shapes(self, conditions: Conditions, is_root: bool = False) -> list[Shape]:
        shapes = self._normalizer.shapes(conditions)
        shapes = self._scalars.without_contradicted_formats(conditions, shapes)
        return shapes if is_root else list(map(_nested, shapes))

    @contextmanager
    def _refusing_at(self, conditions: Conditions) -> Iterator[None]:
        try:
            yield
        except Refusal as error:
            (conditions[0][0] if conditions else self._root).refuse(error)

    def _explain(self, conditions: Conditions) -> NoReturn:
        """Refuse a schema that nothing satisfies, naming the innermost required value at fault."""
        empty = {key for key, rule in self._by_conditions.items() if rule.min_length == INFINITE}
        nodes, visited, reason = [self._root], {conditions}, ""
        while conditions != IMPOSSIBLE and not reason:
            nodes, shapes = [node for node, _ in conditions], self._normalizer.shapes(conditions)
            due = (each for shape in shapes for each in required_conditions(shape))
            conditions = next((x for x in due if x != IMPOSSIBLE and x in empty), IMPOSSIBLE)
            if conditions in visited:
                reason = "no JSON value satisfies this: its $ref is required without end"
            visited.add(conditions)
        names = [self._normalizer.keywords(node) if node.value else [] for node in nodes]
        listed = ", ".join(names[0]) or "false"
        reason = reason or f"no JSON value that can be written satisfies this ({listed})"
        suspects = [node[name] for node, each in zip(nodes, names, strict=True) for name in each]
        raise Unsatisfiable(nodes[0], reason, suspects)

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
        lexemes = sum(isinstance(shape, Strings) and shape.values is None for shape in shapes)
        self._factory.has_many_lexemes |= lexemes > FEW_LEXEMES
        if finite and (key := ("words", *finite)) not in self._by_shape:
            encodings = (self._scalars.encodings(each).values() for each in finite)
            words = [word for values in encodings for words in values for word in words]
            self._by_shape[key] = [self._factory.literals(words)]
        return symbols + self._by_shape[key] if finite else symbols

    def _rules(self, shape: Shape) -> list[Symbol]:
        if isinstance(shape, Objects):
            return [
                self._object(shape, each, self._style, self._member)
                for each in self._keys.layouts(shape)
            ]
        if isinstance(shape, Arrays):
            return [self._arrays.build(shape, self._value)]
        if isinstance(shape, Numbers):
            return [Terminal(frame)] if (frame := self._scalars.number(shape)) else []
        assert isinstance(shape, Strings)
        return self._string(shape)

    def _string(self, shape: Strings) -> list[Symbol]:
        if shape == Strings():
            return [self._lexicon.whole_string]
        if not (frame := self._scalars.string(shape)):
            return []
        return [self._factory.make(Concatenation, [Terminal(self._lexicon.quote), Terminal(frame)])]

    def _member(self, key: str | None, conditions: Conditions) -> Symbol:
        return self._value(conditions)

    def _object(
        self,
        shape: Objects,
        layout: KeyLayout,
        style: ObjectStyle,
        member: Callable[[str | None, Conditions], Symbol],
    ) -> Symbol:
        """`member` gives the symbol for the value of a key, or of any unlisted one."""
        properties = []
        self._factory.meter.spend(12 + len(layout.listed))
        for name, conditions in layout.listed.items():
            word = style.listed_key(name)
            if (word and conditions != IMPOSSIBLE) or name in layout.required:
                value = member(name, conditions if word else IMPOSSIBLE)
                properties.append(Property(word or b"", value, name in layout.required))
        others = []
        for number, (names, conditions) in enumerate(layout.unlisted):
            if keys := style.unlisted_keys.string_pool(names, layout.listed, shape.min_count):
                # A set that may overlap earlier ones cannot be counted on for `minProperties`.
                keys = keys if number < layout.disjoint else keys._replace(available=0)
                others.append((keys, member(None, conditions)))
        self._factory.has_many_lexemes |= len(others) > FEW_LEXEMES
        options = KeyOptions(
            shape.min_count,
            shape.max_count,
            layout.needs_unlisted,
            required_first=self._schema.listed_keys_only,
            any_order=self._schema.any_key_order,
        )
        return self._factory.make(Object, style.punctuation, properties, others, options)


def _nested(shape: Shape) -> Shape:
    """Below the root, `properties: {}` means any object. At the root it means no arguments."""
    if isinstance(shape, Objects) and shape.has_properties and not shape.properties:
        return shape._replace(has_properties=False)
    return shape
