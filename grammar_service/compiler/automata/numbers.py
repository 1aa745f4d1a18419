"""A lazy DFA of the decimal numerals in a range, from digit comparisons and remainders."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from fractions import Fraction
from functools import partial
from typing import NamedTuple
from weakref import WeakValueDictionary

from replique.grammar_service.compiler.automata import characters
from replique.grammar_service.compiler.automata.automaton import CHARACTER, Automaton, State
from replique.grammar_service.compiler.cache import Memo
from replique.grammar_service.compiler.tokens.encoding import RAW
from replique.grammar_service.compiler.work import Meter

MAX_DIGITS = 32
"""The longest run of digits, unless the range holds no number that short."""

_DIGITS_OF_ANY_DOUBLE = 340
_EXACT_DIGITS = 15  # So many decimal digits always survive being read as a double.
_SYMBOLS = "-.0123456789"
_PARTITION = characters.Partition([characters.of(symbol) for symbol in _SYMBOLS])


class Numerals(NamedTuple):
    """Numbers within inclusive bounds that are multiples of `step` and of none of `avoided`."""

    low: Fraction | int | None
    high: Fraction | int | None
    step: Fraction | int | None
    avoided: tuple[Fraction | int, ...]
    point: bool
    """Whether a numeral may have a decimal point."""


class _Prefix(State):
    """All prefixes with the same `key` have the same completions, so `sample` stands for them."""

    __slots__ = ("key", "sample")
    key: object
    sample: str

    def digest_key(self) -> object:
        return self.key


class NumberAutomaton(Automaton):
    """All arithmetic is on integers: magnitudes in units of the last decimal place allowed."""

    def __init__(self, numerals: Numerals, memo: Memo, meter: Meter) -> None:
        super().__init__(numerals, RAW, memo)
        self.partition = _PARTITION
        self._meter: Meter | None = meter
        meter.spend(11 + len(numerals.avoided) ** 2 // 16)
        self._point = numerals.point
        self._known: WeakValueDictionary[object, _Prefix] = WeakValueDictionary()
        for digits in (MAX_DIGITS, _DIGITS_OF_ANY_DOUBLE):
            self._measure(numerals, digits)
            self.start = self._state("")
            if self.start is not None:
                break
        # From here on the work depends on which states are cached, so rows charge a fixed amount.
        self._meter = None

    def _measure(self, numerals: Numerals, digits: int) -> None:
        self._digits = digits
        self._unit = unit = 10**digits
        most = 10**digits * unit - 1
        low = -most if numerals.low is None else max(math.ceil(numerals.low * unit), -most)
        high = most if numerals.high is None else min(math.floor(numerals.high * unit), most)
        self._ranges = {False: (max(low, 0), high), True: (max(-high, 1), -low)}
        self._step = (numerals.step * unit).numerator if numerals.step else 1
        self._avoided = [(step * unit).numerator for step in numerals.avoided]
        self._period = math.lcm(self._step, *self._avoided)

    def targets(self, state: State, meter: Meter) -> Sequence[State | None]:
        assert isinstance(state, _Prefix)
        meter.spend(self._digits * (1 + len(self._avoided)))
        return None, *[self._state(state.sample + symbol) for symbol in _SYMBOLS]

    def _state(self, text: str) -> _Prefix | None:
        negative = text.startswith("-")
        whole, point, fraction = text.removeprefix("-").partition(".")
        malformed = "-" in text[1:] or "." in fraction or (point and not whole)
        if malformed or (whole.startswith("0") and whole != "0") or len(fraction) > self._digits:
            return None
        key = self._key(negative, whole, point, fraction)
        if (state := self._known.get(key)) is not None:
            return state
        length = self._shortest(negative, whole, point, fraction)
        if length is None:
            return None
        state = _Prefix()
        state.key, state.sample = key, text
        state.weight, state.accepting = length * (CHARACTER + 1), length == 0
        return self._known.setdefault(key, state)

    def _key(self, negative: bool, whole: str, point: str, fraction: str) -> object:
        """A prefix's length, its remainder, and how it compares with the prefix of each bound."""
        digits = int(whole + fraction or "0")
        if point:
            place = self._unit // 10 ** len(fraction)
            prefixes = [bound // place for bound in self._ranges[negative]]
            remainder = digits * place % self._period
        else:
            wholes = [str(max(bound, 0) // self._unit) for bound in self._ranges[negative]]
            prefixes = [int(bound[: len(whole)] or "0") for bound in wholes]
            remainder = digits * self._unit % self._period
        order = tuple((digits > prefix) - (digits < prefix) for prefix in prefixes)
        return negative, len(whole), whole == "0", point, len(fraction), order, remainder

    def _shortest(self, negative: bool, whole: str, point: str, fraction: str) -> int | None:
        """How many more characters the shortest numeral with this prefix has."""
        if not whole:
            lengths = []
            for digit in "0123456789":
                if (length := self._shortest(negative, digit, "", "")) == 0:
                    return 1
                lengths.append(length)
            if not negative:
                lengths.append(self._shortest(True, "", "", ""))
            return min((length + 1 for length in lengths if length is not None), default=None)
        best = None
        start = int(whole + fraction) * self._unit // 10 ** len(fraction)
        width = self._unit // 10 ** len(fraction)
        for added in range(1 if point or whole == "0" else self._digits):
            if start > self._ranges[negative][1] or (best is not None and best <= added):
                break
            fewest = max(len(fraction), len(point))
            places = self._fewest_places(negative, start, width, fewest, len(whole) + added)
            if places is not None:
                length = added + (places + 1 if places else 0) - len(point + fraction)
                best = length if best is None else min(best, length)
            start, width = start * 10, width * 10
        return best

    def _fewest_places(
        self, negative: bool, start: int, width: int, fewest: int, whole_digits: int
    ) -> int | None:
        """The fewest decimal places that give an allowed magnitude in [start, start + width)."""
        low, high = self._ranges[negative]
        low, high = max(low, start), min(high, start + width - 1)
        most = self._digits
        if not self._point or whole_digits > _EXACT_DIGITS:
            most = 0  # As a double, a longer numeral could round past a bound or off a multiple.
        elif self._avoided:
            most = _EXACT_DIGITS - whole_digits
        if self._meter:
            self._meter.spend()
        if low > high or fewest > most or not self._holds_one(low, high, most):
            return None
        holds = partial(self._holds_one, low, high)
        return fewest if holds(fewest) else bisect_left(range(most), True, fewest + 1, key=holds)

    def _holds_one(self, low: int, high: int, places: int) -> bool:
        if self._meter:
            self._meter.spend(1 + len(self._avoided))
        stride = math.lcm(self._step, self._unit // 10**places)
        if any(stride % avoided == 0 for avoided in self._avoided):
            return False
        candidates = range(low + -low % stride, high + 1, stride)
        return any(all(value % avoided for avoided in self._avoided) for value in candidates)
