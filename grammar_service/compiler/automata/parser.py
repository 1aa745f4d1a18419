"""A recursive-descent parser of Python's and ECMAScript's regular expressions, into terms."""

import re
import unicodedata
from enum import Enum
from typing import NamedTuple, NoReturn

from replique.grammar_service.compiler.automata import characters
from replique.grammar_service.compiler.automata.automaton import CHARACTER
from replique.grammar_service.compiler.automata.characters import EVERYTHING, Characters
from replique.grammar_service.compiler.automata.terms import LONGEST_TEXT, Term, Terms, Union
from replique.grammar_service.compiler.work import LimitExceeded, Meter, Refusal


class Dialect(Enum):
    """What to match where the two languages differ: `.`, `$`, `\\b`, `\\d`, `\\s` and `\\w`.

    A schema's output may be validated in either language. So a pattern that must match is read as
    BOTH, the intersection, and one that must not match is read as EITHER, the union.
    """

    PYTHON = "python"
    BOTH = "both"
    EITHER = "either"

    def opposite(self) -> "Dialect":
        return {Dialect.BOTH: Dialect.EITHER, Dialect.EITHER: Dialect.BOTH}.get(self, self)


class _Readings(NamedTuple):
    """A character class as each language reads it."""

    python: Characters
    ecma: Characters


_QUANTIFIER = re.compile(r"[*+?]|\{(?:([0-9]+)|([0-9]*),([0-9]*))\}")
_GROUP_NAME = re.compile(r"\?P?<[^\W\d][\w$]*>")
_FLAGS = re.compile(r"\?([aimsux]*)(?:-([imsx]+))?([:)])")
_COMMENT = re.compile(r"\(\?#[^)]*+\)")
_VERBOSE_COMMENT = re.compile(rf"{_COMMENT.pattern}|[ \t\n\r\f\v]++|#[^\n]*+")
_PROPERTY = re.compile(r"([pP])(?:\{(\^?)([\w =:&.-]{1,80})\}|([A-Z]))")
_SURROGATE_PAIR = re.compile(r"u([dD][89abAB][0-9a-fA-F]{2})\\u([dD][c-fC-F][0-9a-fA-F]{2})")
_HEX = re.compile(r"x([0-9a-fA-F]{2})|u([0-9a-fA-F]{4})|U([0-9a-fA-F]{8})|[ux]\{([0-9a-fA-F]+)\}")
_OCTAL = re.compile(r"0[0-7]{0,2}|[1-3][0-7]{2}")
_CONTROL = re.compile(r"c([A-Za-z])")
_NAMED = re.compile(r"N\{([^}]+)\}")
_SIMPLE_ESCAPES = dict(zip("abfnrtv", "\a\b\f\n\r\t\v", strict=True))
_NEWLINE = characters.of("\n")
_ECMA_SPACES = "\t-\r \xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000\ufeff"
_ECMA_CLASSES = {"d": "[0-9]", "w": "[0-9A-Za-z_]", "s": f"[{_ECMA_SPACES}]"}
_ASCII_CLASSES = {**_ECMA_CLASSES, "s": "[\t-\r ]"}
_MAX_COUNT_DIGITS = 10


class Parser:
    def __init__(
        self, source: str, terms: Terms, dialect: Dialect, meter: Meter, max_depth: int
    ) -> None:
        self._source = source
        self._terms = terms
        self._dialect = dialect
        self._meter = meter
        self._max_depth = max_depth
        self._position = self._depth = 0
        self._flags: set[str] = set()

    def parse(self) -> Term:
        self._meter.spend(len(self._source) // 512)
        term = self._alternation()
        if self._position < len(self._source):
            self._fail("unbalanced parenthesis")
        return term

    def _alternation(self) -> Term:
        options = [self._sequence()]
        while self._take("|"):
            self._meter.spend()
            options.append(self._sequence())
        term = self._terms.union(options)
        if isinstance(term, Union):  # Nested alternatives are copied into it.
            self._meter.spend(len(term.parts[0]) // 8)
        return term

    def _sequence(self) -> Term:
        parts = []
        while self._skip_comments() not in ("", "|", ")"):
            self._meter.spend(3 + len(self._terms.sets) // 256)
            parts.append(self._quantified(self._atom()))
        return self._terms.sequence(parts)

    def _quantified(self, term: Term) -> Term:
        self._skip_comments()
        if not (found := self._match(_QUANTIFIER)):
            return term
        if any(len(count or "") > _MAX_COUNT_DIGITS for count in found.groups()):
            self._fail("the count is too large")
        least, most = {"*": (0, None), "+": (1, None), "?": (0, 1)}.get(found[0]) or (
            int(found[1] or found[2] or 0),
            int(found[1] or found[3]) if found[1] or found[3] else None,
        )
        if most is not None and most < least:
            self._fail("the least count is above the most")
        if self._take("+"):
            self._fail("possessive quantifiers are not supported")
        self._take("?")  # Laziness changes which match is found, not whether there is one.
        term = self._terms.repeat(term, least, most)
        if term.weight // CHARACTER > LONGEST_TEXT:
            self._fail("the counts multiply to a text that is too long")
        return term

    def _atom(self) -> Term:
        terms = self._terms
        if _QUANTIFIER.match(self._source, self._position):
            self._fail("nothing to repeat")
        symbol = self._next()
        if symbol == "(":
            return self._group()
        if symbol == "[":
            return self._char_set(self._class())
        if symbol == ".":
            if "s" in self._flags:
                return terms.any_character
            ends = _Readings(_NEWLINE, characters.of("\n\r\u2028\u2029"))
            return self._char_set(_negated(ends))
        if symbol == "^":
            inside = characters.complement(_NEWLINE) if "m" in self._flags else EVERYTHING
            return terms.lookbehind(terms.char_set(inside), False)
        if symbol == "$":
            return self._line_end()
        if symbol == "\\":
            if self._take("A"):
                return terms.text_start
            if self._take("Z") or self._take("z"):
                return terms.text_end
            if self._take("b") or self._take("B"):
                return self._boundary(self._source[self._position - 1] == "b")
        item = self._escape() if symbol == "\\" else ord(symbol)
        return self._char_set(self._span(item, item) if isinstance(item, int) else item)

    def _group(self) -> Term:
        self._depth += 1
        if self._depth > self._max_depth:
            raise LimitExceeded("groups nest too deeply", "depth", self._max_depth)
        outer_flags, outer_dialect = set(self._flags), self._dialect
        kind = next((kind for kind in ("?=", "?!", "?<=", "?<!") if self._take(kind)), "")
        if kind.endswith("!"):
            self._dialect = outer_dialect.opposite()
        elif kind:
            pass
        elif found := self._match(_FLAGS):
            self._flags = self._flags.union(found[1]).difference(found[2] or "")
            self._flags -= {"a"} if "u" in found[1] else set()
            if found[3] == ")":
                self._depth -= 1
                return self._terms.empty
        elif not self._match(_GROUP_NAME) and self._take("?"):
            self._fail("backreferences, conditions and atomic groups are not supported")
        body = self._alternation()
        if not self._take(")"):
            self._fail("missing )")
        self._flags, self._dialect, self._depth = outer_flags, outer_dialect, self._depth - 1
        return self._lookaround(kind, body) if kind else body

    def _lookaround(self, kind: str, body: Term) -> Term:
        terms, wanted = self._terms, kind.endswith("=")
        if "<" not in kind:
            return terms.lookahead([(terms.concat(body, terms.any_text), wanted)])
        return terms.lookbehind(body, wanted)

    def _line_end(self) -> Term:
        terms = self._terms
        newline = terms.char_set(_NEWLINE)
        if "m" in self._flags:
            return terms.lookahead(
                [(terms.repeat(terms.concat(newline, terms.any_text), 0, 1), True)]
            )
        if self._dialect is Dialect.BOTH:
            return terms.text_end
        terms.dollar = terms.lookahead([(terms.repeat(newline, 0, 1), True)])
        return terms.dollar

    def _boundary(self, wanted: bool) -> Term:
        terms = self._terms
        self._meter.spend(400)
        readings = []
        for word in self._named_class("w")[: 1 if self._dialect is Dialect.PYTHON else 2]:
            word_next = terms.concat(terms.char_set(word), terms.any_text)
            sides = [
                terms.concat(
                    terms.lookbehind(terms.char_set(word), was),
                    terms.lookahead([(word_next, was != wanted)]),
                )
                for was in (False, True)
            ]
            readings.append(terms.union(sides))
        if not wanted and not re.match(r"\B", ""):  # Before Python 3.14 it needs some text.
            some_text = (
                terms.lookbehind(terms.any_character, True),
                terms.lookahead([(terms.empty, False)]),
            )
            readings[0] = terms.concat(terms.union(some_text), readings[0])
        either = self._dialect is Dialect.EITHER
        return terms.union(readings) if either else terms.sequence(readings)

    def _class(self) -> _Readings:
        negated = self._take("^")
        items: list[_Readings] = []
        # Python reads a leading ] as a member. ECMAScript's [] and [^] apply if nothing closes it.
        closed_later = self._source.find("]", self._position + 1) >= 0
        while (not items and closed_later) or not self._take("]"):
            first = self._class_item()
            rest = self._source[self._position : self._position + 2]
            if isinstance(first, int) and rest[:1] == "-" and rest[1:] not in ("", "]"):
                self._position += 1
                last = self._class_item()
                if not isinstance(last, int):
                    items += self._span(first, first), self._span(ord("-"), ord("-")), last
                elif last < first:
                    self._fail("the range runs backwards")
                else:
                    items.append(self._span(first, last))
            else:
                items.append(self._span(first, first) if isinstance(first, int) else first)
            self._meter.spend(3 + len(items[-1].python) // 16)
        members = _Readings(*(characters.union(item[side] for item in items) for side in (0, 1)))
        return _negated(members) if negated else members

    def _class_item(self) -> int | _Readings:
        if self._position == len(self._source):
            self._fail("missing ]")
        symbol = self._next()
        return self._escape() if symbol == "\\" else ord(symbol)

    def _escape(self) -> int | _Readings:
        if found := self._match(_PROPERTY):
            self._meter.spend(2000)
            members = self._cased(characters.matching(f"\\p{{{found[3] or found[4]}}}"))
            return _negated(members) if (found[1] == "P") != bool(found[2]) else members
        if found := self._match(_SURROGATE_PAIR):
            return ord(bytes.fromhex(found[1] + found[2]).decode("utf-16-be"))
        if found := self._match(_HEX):
            code = int(found[found.lastindex or 0], 16)
            return code if code < EVERYTHING[1] else self._fail("no such character")
        if found := self._match(_OCTAL):
            return int(found[0], 8)
        if found := self._match(_CONTROL):
            return ord(found[1]) % 32
        if found := self._match(_NAMED):
            try:
                return ord(unicodedata.lookup(found[1]))
            except (KeyError, TypeError, UnicodeError):
                self._fail("no character has that name")
        symbol = self._next()
        if symbol in ("d", "s", "w"):
            return self._named_class(symbol)
        if symbol in ("D", "S", "W"):
            return _negated(self._named_class(symbol.lower()))
        if symbol in "123456789k":
            self._fail("backreferences are not supported")
        if symbol.isascii() and symbol.isalpha() and symbol not in _SIMPLE_ESCAPES:
            self._fail(f"bad escape \\{symbol}")
        return ord(_SIMPLE_ESCAPES.get(symbol, symbol))

    def _named_class(self, letter: str) -> _Readings:
        python = _ASCII_CLASSES[letter] if "a" in self._flags else f"\\{letter}"
        return _Readings(characters.matching(python), characters.matching(_ECMA_CLASSES[letter]))

    def _span(self, first: int, last: int) -> _Readings:
        return self._cased(characters.span(first, last))

    def _cased(self, members: Characters) -> _Readings:
        if "i" in self._flags:
            width = min(members[-1] - members[0], 1000)
            self._meter.spend((10 if members[-1] <= 0x80 else 40) + 2 * width)
            members = characters.ignoring_case(members, "a" in self._flags)
        return _Readings(members, members)

    def _char_set(self, readings: _Readings) -> Term:
        self._meter.spend(len(readings.python) // 4)
        if self._dialect is Dialect.PYTHON or readings.python == readings.ecma:
            return self._terms.char_set(readings.python)
        if self._dialect is Dialect.BOTH:
            return self._terms.char_set(characters.intersection(readings.ecma, readings.python))
        return self._terms.char_set(characters.union(readings))

    def _skip_comments(self) -> str:
        """Returns the symbol that comes next, or "" at the end."""
        while self._match(_VERBOSE_COMMENT if "x" in self._flags else _COMMENT):
            self._meter.spend()
        return self._source[self._position : self._position + 1]

    def _next(self) -> str:
        if self._position == len(self._source):
            self._fail("the pattern ends too soon")
        self._position += 1
        return self._source[self._position - 1]

    def _take(self, text: str) -> bool:
        found = self._source.startswith(text, self._position)
        self._position += len(text) if found else 0
        return found

    def _match(self, expression: re.Pattern[str]) -> re.Match[str] | None:
        if found := expression.match(self._source, self._position):
            self._position = found.end()
        return found

    def _fail(self, reason: str) -> NoReturn:
        raise Refusal(f"{reason} at position {self._position} of the pattern")


def _negated(readings: _Readings) -> _Readings:
    return _Readings(*map(characters.complement, readings))
