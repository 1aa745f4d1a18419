"""Builds the lexemes for string and number shapes, and the literals for enums."""

import math
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction

from replique.grammar_service.compiler.automata.automaton import State
from replique.grammar_service.compiler.automata.numbers import Numerals
from replique.grammar_service.compiler.frames.factory import RuleFactory
from replique.grammar_service.compiler.frames.lexeme import Lexeme
from replique.grammar_service.compiler.frames.lexicon import Search
from replique.grammar_service.compiler.frames.rule import Frame
from replique.grammar_service.compiler.schema import formats
from replique.grammar_service.compiler.schema.document import Node
from replique.grammar_service.compiler.schema.shapes import (
    Bound,
    Condition,
    Literal,
    Number,
    Numbers,
    Strings,
    tighter_max,
)
from replique.grammar_service.compiler.tokens.encoding import CANONICAL, encode
from replique.grammar_service.compiler.work import LimitExceeded, Refusal

_LITERALS = {True: b"true", False: b"false", None: b"null"}
_EXACT_INTEGERS = 10**15


class ScalarRules:
    def __init__(self, factory: RuleFactory, plain_integers: bool) -> None:
        self._factory = factory
        self._lexicon = factory.lexicon
        self._plain_integers = plain_integers
        self._met: set[State] = set()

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
        self._factory.meter.spend(len(shape.values or ()) * (1 + isinstance(shape, Numbers)))
        if isinstance(shape, Numbers):
            return {each: self._numerals(each) for each in shape.values or () if shape.holds(each)}
        passing = filter(self.matcher(shape._replace(values=None)), shape.values or ())
        return {value: [word] for value in passing if (word := self.quoted(value))}

    def matcher(self, shape: Strings) -> Callable[[str], bool]:
        """A test for the strings that are in `shape` under both regex dialects."""
        tests = [self._text((test,), 0, ()).automaton for test in shape.tests]
        max_count = self._max_length(shape)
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

    def may_both_match(self, first: Node, second: Node) -> bool:
        """Whether any string might match these two patterns."""
        searches = tuple(
            Search(node.value, True, in_both_dialects=False) for node in (first, second)
        )
        return self._factory.lexeme(self._lexicon.string(searches, 0, ())).begin() is not None

    def number(self, shape: Numbers) -> Frame | None:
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
            point=not (is_whole and self._plain_integers),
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
            if positive and node.key == "format" and node.value in formats.ENFORCED:
                max_count = tighter_max(max_count, formats.ENFORCED[node.value].max_length)
        return max_count

    def _text(
        self, tests: tuple[Condition, ...], min_count: int, excluded: tuple[str, ...]
    ) -> Lexeme:
        searches = tuple(dict.fromkeys(map(_search, tests)))
        try:
            return self._factory.lexeme(self._lexicon.string(searches, min_count, excluded))
        except Refusal as error:
            if not tests:
                raise
            is_invalid = len(tests) > 1 and not isinstance(error, LimitExceeded)
            for test in tests if is_invalid else ():  # Finds the one at fault.
                self._text((test,), 0, ())
            tests[-1][0].refuse(error)


def _search(test: Condition) -> Search:
    node, positive = test
    if node.key != "format":
        return Search(node.value, positive)
    if node.value not in formats.ENFORCED:
        enforced = ", ".join(formats.ENFORCED)
        node.refuse(f"{node.value!r} is not enforced; give a pattern instead, or one of {enforced}")
    found = formats.ENFORCED[node.value]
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
