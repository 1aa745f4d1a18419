"""Builds the lexemes for string and number shapes, and the literals for enums."""

import math
from collections.abc import Callable, Iterable
from decimal import Decimal
from fractions import Fraction

from replique.grammar_service.compiler.automata.automaton import State
from replique.grammar_service.compiler.automata.numbers import Numerals
from replique.grammar_service.compiler.frames.distinct import Pool, count_texts
from replique.grammar_service.compiler.frames.factory import RuleFactory
from replique.grammar_service.compiler.frames.lexeme import Lexeme
from replique.grammar_service.compiler.frames.lexicon import LexemeSpec, Search
from replique.grammar_service.compiler.frames.rule import Frame
from replique.grammar_service.compiler.schema import formats
from replique.grammar_service.compiler.schema.document import Node, SchemaError
from replique.grammar_service.compiler.schema.relaxer import TOO_COSTLY, Relaxer
from replique.grammar_service.compiler.schema.shapes import (
    Bound,
    Condition,
    Conditions,
    Literal,
    Number,
    Numbers,
    Shape,
    Strings,
    tighter_max,
    work_of,
)
from replique.grammar_service.compiler.tokens.encoding import CANONICAL, encode
from replique.grammar_service.compiler.work import LimitExceeded, Refusal

_LITERALS = {True: b"true", False: b"false", None: b"null"}
_EXACT_INTEGERS = 10**15
_CONTRADICTED = "no string satisfies it together with the keywords beside it"


class ScalarRules:
    def __init__(self, factory: RuleFactory, relaxer: Relaxer, plain_integers: bool) -> None:
        self._relaxer = relaxer
        self._factory = factory
        self._lexicon = factory.lexicon
        self._plain_integers = plain_integers
        self._met: set[State] = set()
        self._unusable: set[Node] = set()
        """Patterns that were relaxed because they cannot be compiled even alone."""

    def quoted(self, text: str) -> bytes | None:
        """`text` as a JSON string, or None if the vocabulary cannot write it."""
        self._factory.meter.spend(len(text) // 128)
        try:
            word = b'"%b"' % encode(text, CANONICAL)
        except UnicodeEncodeError:
            return None
        return word if self._lexicon.can_encode(word) else None

    def encodings(self, shape: Literal | Numbers | Strings) -> dict[object, list[bytes]]:
        """For an enum or a constant, the ways to write each value."""
        if isinstance(shape, Literal):
            return {shape: [_LITERALS[shape.value]]}
        if isinstance(shape, Numbers):
            numbers = shape.values or ()
            self._factory.meter.spend(sum(1 if each.denominator == 1 else 3 for each in numbers))
            return {each: self._numerals(each) for each in numbers if shape.holds(each)}
        # Less than a step each, so that an enum of 95,700 strings fits the default limit.
        self._factory.meter.spend(len(shape.values or ()) * 9 // 16)
        passing = filter(self.matcher(shape._replace(values=None)), shape.values or ())
        return {value: [word] for value in passing if (word := self.quoted(value))}

    def matcher(self, shape: Strings) -> Callable[[str], bool]:
        """A test for the strings that are in `shape` under both regex dialects."""
        tests = [self._text((test,), 0, ()).automaton for test in shape.tests]
        max_count = self._max_length(shape)
        self._factory.meter.spend(work_of([shape]))
        values, excluded = set(shape.values or ()), set(shape.excluded)

        def matches(value: str) -> bool:
            self._factory.meter.spend(len(tests) * (2 + len(value)))
            return (
                shape.min_count <= len(value) <= (math.inf if max_count is None else max_count)
                and (shape.values is None or value in values)
                and value not in excluded
                and all(test.accepts(value, self._factory.meter, self._met) for test in tests)
            )

        return matches

    def string(self, shape: Strings, is_key: bool = False) -> Frame | None:
        """A frame that starts after the opening quote, or None if no string fits."""
        max_count = self._max_length(shape)
        if shape.tests or shape.excluded:
            text = self._text(shape.tests, shape.min_count, shape.excluded)
            position = text.begin(max_count)
        else:
            text = self._lexicon.any_key if is_key else self._lexicon.any_string
            position = self._lexicon.with_min_length(text, shape.min_count), 0, max_count
        return (text, position) if position else None

    def string_pool(self, shape: Strings, listed: Iterable[str], needed: int) -> Pool | None:
        """The strings of `shape` other than those `listed`, or None if there are none."""
        if not (frame := self.string(shape, is_key=True)):
            return None
        taken = listed if shape == Strings() else filter(self.matcher(shape), listed)
        words = filter(None, map(self.quoted, taken))
        return self._pool(frame, sorted([word[1:] for word in words]), needed)

    def item_pool(self, shape: Strings, listed: Iterable[str], needed: int) -> Pool | None:
        """The strings of `shape` for a unique array, which can also hold those `listed`."""
        return self.string_pool(shape, (), needed)

    def integer_pool(self, shape: Numbers, needed: int) -> Pool | None:
        frame = self.number(shape, plain=True)
        return frame and self._pool(frame, [], needed)

    def may_both_match(self, first: Node, second: Node) -> bool:
        """Whether any string might match these two patterns."""
        if self._unusable.intersection((first, second)):
            return True
        searches = [Search(node.value, True, in_both_dialects=False) for node in (first, second)]
        spec = self._lexicon.string(tuple(searches), 0, ())
        return self._factory.lexeme(spec).begin() is not None

    def without_contradicted_formats(
        self, conditions: Conditions, shapes: list[Shape]
    ) -> list[Shape]:
        """If relaxing is enabled, relax a format that leaves a value with no string at all.

        Where conditions meet, as under `if`, an empty case is usually meant. So there only a
        pattern counts as contradicting the format.
        """
        if not (self._relaxer.is_enabled and all(positive for _, positive in conditions)):
            return shapes
        shapes = [self._pattern_first(x) if isinstance(x, Strings) else x for x in shapes]
        strings = [shape for shape in shapes if isinstance(shape, Strings)]
        tests = [node for shape in strings for node, positive in shape.tests if positive]
        blamed = [node for node in tests if node.key == "format"]
        if not blamed or (len(conditions) > 1 and len(blamed) == len(tests)):
            return shapes
        if not all(map(self._is_empty, strings)):
            return shapes
        relaxed = {
            shape: shape._replace(tests=tuple([x for x in shape.tests if x[0] not in blamed]))
            for shape in strings
        }
        if all(map(self._is_empty, relaxed.values())):
            return shapes
        for node in blamed:
            self._relaxer.relax(node, _CONTRADICTED)
        return [relaxed[shape] if isinstance(shape, Strings) else shape for shape in shapes]

    def number(self, shape: Numbers, plain: bool = False) -> Frame | None:
        """With `plain`, an integer is never written as `1.0`."""
        self._factory.meter.spend(2)
        if shape == Numbers():
            return self._lexicon.any_number.start
        is_whole = shape.step is not None and shape.step.denominator == 1
        self._factory.meter.spend(0 if is_whole else 25)
        numerals = Numerals(
            shape.low and _inclusive(shape.low, 1),
            shape.high and _inclusive(shape.high, -1),
            shape.step,
            shape.avoided,
            point=not (is_whole and (plain or self._plain_integers)),
        )
        text = self._factory.lexeme(self._lexicon.number(numerals))
        return (text, position) if (position := text.begin()) else None

    def _numerals(self, value: Number) -> list[bytes]:
        if value.denominator != 1:
            written = repr(float(value))
            return [written.encode(), format(Decimal(written), "f").encode()]
        if 1e22 < abs(value.numerator) < 1e308 and Fraction(repr(float(value))) == value:
            return [repr(float(value)).encode()]  # Written out, it would not equal the double.
        words = [b"%d" % value.numerator]
        if not self._plain_integers and abs(value.numerator) <= 2**53:
            words.append(words[0] + b".0")
        return words

    def _max_length(self, shape: Strings) -> int | None:
        max_count = shape.max_count
        for node, positive in shape.tests:
            if positive and node.key == "format":
                max_count = tighter_max(max_count, formats.FORMATS[node.value].max_length)
        return max_count

    def _pattern_first(self, shape: Strings) -> Strings:
        """Relax each format that the pattern beside it contradicts, as in one arm of a union."""
        for node, positive in shape.tests:
            schema = node.parent
            if not (positive and node.key == "format" and schema and schema.has("pattern")):
                continue
            self._factory.meter.spend(len(shape.tests))
            pattern = schema["pattern"], True
            if (
                pattern in shape.tests
                and self._is_empty(shape)
                and self._is_empty(Strings(tests=(pattern, (node, True))))
                and not self._is_empty(Strings(tests=(pattern,)))
            ):
                self._relaxer.relax(node, _CONTRADICTED)
                shape = shape._replace(tests=tuple([x for x in shape.tests if x[0] is not node]))
        return shape

    def _is_empty(self, shape: Strings) -> bool:
        return not (self.string(shape) if shape.values is None else self.encodings(shape))

    def _pool(self, frame: Frame, excluded: list[bytes], needed: int) -> Pool | None:
        lexeme, start = frame
        assert isinstance(lexeme, Lexeme)
        pool = count_texts(lexeme, start, excluded, needed, self._factory.meter)
        return pool if pool.available else None

    def _string_spec(
        self, searches: tuple[Search, ...], min_count: int, excluded: tuple[str, ...]
    ) -> LexemeSpec:
        return self._lexicon.string(searches, min_count, excluded)

    def _text(
        self, tests: tuple[Condition, ...], min_count: int, excluded: tuple[str, ...]
    ) -> Lexeme:
        """The lexeme for strings that pass `tests`, less any of those that have to be relaxed."""
        tests = tuple([test for test in tests if test[0] not in self._unusable])
        spec = self._string_spec(tuple(dict.fromkeys(map(_search, tests))), min_count, excluded)
        if not tests:
            return self._factory.lexeme(spec)
        if self._relaxer.is_enabled and spec.name in self._relaxer.costly_lexemes:
            dropped = next((test for test in tests if test[0].key == "format"), tests[-1])
            self._relaxer.relax(dropped[0], TOO_COSTLY)
            if len(tests) == 1 and not (min_count or excluded):
                self._unusable.add(dropped[0])
            return self._text(tuple([x for x in tests if x != dropped]), min_count, excluded)
        meter = self._factory.meter
        has_most_of_the_budget = meter.left > meter.spent
        try:
            return self._factory.lexeme(spec)
        except LimitExceeded as exceeded:
            error = SchemaError(tests[-1][0], exceeded)
            error.lexeme = spec.name if has_most_of_the_budget else None
            raise error from None
        except Refusal as refusal:
            known = len(self._unusable)
            for test in tests if len(tests) > 1 else ():  # Finds the one at fault.
                self._text((test,), 0, ())
            if len(self._unusable) == known:
                self._relaxer.relax(tests[-1][0], str(refusal))
                self._unusable.add(tests[-1][0])
            return self._text(tests, min_count, excluded)


def _search(test: Condition) -> Search:
    node, positive = test
    if node.key != "format":
        return Search(node.value, positive)
    found = formats.FORMATS[node.value]
    return Search(found.pattern if positive else found.superset, positive)


def _inclusive(bound: Bound, inwards: int) -> Number:
    """A bound that holds for a numeral both as a decimal and when it is read as a double."""
    value, is_exclusive = bound
    # Only whole numbers are written at this size.
    if not -_EXACT_INTEGERS < value < _EXACT_INTEGERS:
        whole = math.floor(value * inwards) + 1 if is_exclusive else math.ceil(value * inwards)
        if -1e308 < value < 1e308 and Fraction(repr(float(value))) == value:  # It may be a double.
            whole = max(whole, int(float(value)) * inwards + bool(is_exclusive))
        return whole * inwards
    if not is_exclusive:
        return value
    return Fraction(repr(math.nextafter(float(value), inwards * math.inf)))
