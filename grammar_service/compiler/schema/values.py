"""Rules for the shapes of strings and numbers, and the words of those that are finite."""

import math
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction

from replique.grammar_service.compiler.automata.automaton import State
from replique.grammar_service.compiler.automata.numbers import Numerals
from replique.grammar_service.compiler.frames.lexicon import Search
from replique.grammar_service.compiler.frames.rule import Frame
from replique.grammar_service.compiler.frames.text import Text
from replique.grammar_service.compiler.frames.workshop import Workshop
from replique.grammar_service.compiler.schema import formats
from replique.grammar_service.compiler.schema.document import Node
from replique.grammar_service.compiler.schema.shapes import (
    Bound,
    Claim,
    Literal,
    Number,
    Numbers,
    Strings,
    lower,
)
from replique.grammar_service.compiler.tokens.spelling import CANONICAL, spell
from replique.grammar_service.compiler.work import PastLimit, Refusal

_LITERALS = {True: b"true", False: b"false", None: b"null"}
_EXACT_INTEGERS = 10**15


class Values:
    def __init__(self, workshop: Workshop, plain_integers: bool) -> None:
        self._workshop = workshop
        self._lexicon = workshop.lexicon
        self._plain_integers = plain_integers
        self._met: set[State] = set()

    def word(self, text: str) -> bytes | None:
        """A JSON string, if the vocabulary can spell it."""
        self._workshop.meter.spend(len(text) // 128)
        try:
            word = b'"%b"' % spell(text, CANONICAL)
        except UnicodeEncodeError:
            return None
        return word if self._lexicon.can_spell(word) else None

    def spellings(self, shape: Literal | Numbers | Strings) -> dict[object, list[bytes]]:
        """The ways to write each value of a shape that lists them."""
        if isinstance(shape, Literal):
            return {shape: [_LITERALS[shape.value]]}
        self._workshop.meter.spend(len(shape.values or ()) * (1 + isinstance(shape, Numbers)))
        if isinstance(shape, Numbers):
            return {each: self._numerals(each) for each in shape.values or () if shape.holds(each)}
        passing = filter(self.matcher(shape._replace(values=None)), shape.values or ())
        return {value: [word] for value in passing if (word := self.word(value))}

    def matcher(self, shape: Strings) -> Callable[[str], bool]:
        """Tells the strings that are sure to be in `shape`."""
        tests = [self._text((test,), 0, ()).automaton for test in shape.tests]
        most = self._most(shape)
        values, excluded = set(shape.values or ()), set(shape.excluded)

        def matches(value: str) -> bool:
            self._workshop.meter.spend(len(tests) * (2 + len(value)))
            return (
                shape.least <= len(value) <= (math.inf if most is None else most)
                and (shape.values is None or value in values)
                and value not in excluded
                and all(test.accepts(value, self._workshop.meter, self._met) for test in tests)
            )

        return matches

    def string(self, shape: Strings, is_key: bool = False) -> Frame | None:
        """From after the opening quote. None if there is no such string."""
        most = self._most(shape)
        if shape.tests or shape.excluded:
            text = self._text(shape.tests, shape.least, shape.excluded)
            place = text.begin(most)
        else:
            text = self._lexicon.any_key if is_key else self._lexicon.any_string
            place = self._lexicon.at_least(text, shape.least), 0, most
        return (text, place) if place else None

    def may_both_match(self, first: Node, second: Node) -> bool:
        """Whether any string might match these two patterns."""
        searches = tuple(Search(node.value, True, surely=False) for node in (first, second))
        return self._workshop.using(self._lexicon.string(searches, 0, ())).begin() is not None

    def number(self, shape: Numbers) -> Frame | None:
        self._workshop.meter.spend(2)
        if shape == Numbers():
            return self._lexicon.any_number.start
        is_whole = shape.step is not None and shape.step.denominator == 1
        self._workshop.meter.spend(0 if is_whole else 25)
        numerals = Numerals(
            shape.low and _inclusive(shape.low, 1),
            shape.high and _inclusive(shape.high, -1),
            shape.step,
            shape.avoided,
            point=not (is_whole and self._plain_integers),
        )
        text = self._workshop.using(self._lexicon.number(numerals))
        return (text, place) if (place := text.begin()) else None

    def _numerals(self, value: Number) -> list[bytes]:
        if value.denominator != 1:
            written = repr(float(value))
            return [written.encode(), format(Decimal(written), "f").encode()]
        if 1e22 < abs(value.numerator) < 1e308 and Fraction(repr(float(value))) == value:
            return [repr(float(value)).encode()]  # In digits, it would differ from the double.
        words = [b"%d" % value.numerator]
        if not self._plain_integers and abs(value.numerator) <= 2**53:
            words.append(words[0] + b".0")
        return words

    def _most(self, shape: Strings) -> int | None:
        most = shape.most
        for node, wanted in shape.tests:
            if wanted and node.key == "format" and node.value in formats.ENFORCED:
                most = lower(most, formats.ENFORCED[node.value].most)
        return most

    def _text(self, tests: tuple[Claim, ...], least: int, excluded: tuple[str, ...]) -> Text:
        searches = tuple(dict.fromkeys(map(_search, tests)))
        try:
            return self._workshop.using(self._lexicon.string(searches, least, excluded))
        except Refusal as error:
            if not tests:
                raise
            is_invalid = len(tests) > 1 and not isinstance(error, PastLimit)
            for test in tests if is_invalid else ():  # To name the one at fault.
                self._text((test,), 0, ())
            tests[-1][0].refuse(error)


def _search(test: Claim) -> Search:
    node, wanted = test
    if node.key != "format":
        return Search(node.value, wanted)
    if node.value not in formats.ENFORCED:
        enforced = ", ".join(formats.ENFORCED)
        node.refuse(f"{node.value!r} is not enforced; give a pattern instead, or one of {enforced}")
    found = formats.ENFORCED[node.value]
    return Search(found.pattern if wanted else found.outline, wanted)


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
