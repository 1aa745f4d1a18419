"""What the recursive-descent parsers of both notations share: alternatives, groups and counts."""

import re
import sys
from typing import NoReturn

from replique.grammar_service.compiler.ebnf.expressions import (
    Expr,
    SourceError,
    one_of,
    repeated,
    series,
)
from replique.grammar_service.compiler.work import LimitExceeded, Meter

_OPERATORS = {"*": (0, None), "+": (1, None), "?": (0, 1)}
_BRACED_COUNTS = re.compile(r"\{\s*+([0-9]*+)\s*+(,?)\s*+([0-9]*+)\s*+\}")
_ENDS = {"": "the end of the grammar", **dict.fromkeys("\r\n", "the end of the line")}
_MAX_COUNT_DIGITS = 10
_CHARACTERS_PER_STEP = 64


def line_and_column(source: str, offset: int) -> str:
    before = source[:offset].replace("\r\n", "\n").replace("\r", "\n")
    line, column = before.count("\n") + 1, len(before) - before.rfind("\n")
    return f"line {line}, column {column}"


def check_depth(depth: int, max_depth: int) -> None:
    if depth > max_depth:
        raise LimitExceeded("nests too deeply", "depth", max_depth)


class Reader:
    """Its position is always past any blanks and comments."""

    def __init__(self, source: str, meter: Meter, max_depth: int) -> None:
        self.source = source
        self.meter = meter
        self.position = 0
        self.open_groups = 0
        self.max_depth = max_depth

    def blanks(self) -> re.Pattern[str]:
        """One run of blanks, or one comment."""
        raise NotImplementedError

    def atom(self) -> Expr | None:
        """None at the end of an alternative."""
        raise NotImplementedError

    def alternatives(self) -> Expr:
        options = [self.alternative()]
        while self.take("|"):
            options.append(self.alternative())
        return self._checked(one_of(options))

    def alternative(self) -> Expr:
        items = []
        while (item := self.atom()) is not None:
            while counts := self.counts():
                item = self._checked(repeated(item, *counts))
            items.append(item)
        return series(items)

    def group(self, opening: str, closing: str) -> Expr:
        start = self.position
        self.open_groups += 1
        check_depth(self.open_groups, self.max_depth)
        self.take(opening)
        body = self.alternatives()
        self.open_groups -= 1
        if not self.take(closing):
            self.expected(
                f"the {closing} of the {opening} at {line_and_column(self.source, start)}"
            )
        return body

    def counts(self) -> tuple[int, int | None] | None:
        start = self.position
        if (operator := self.peek()) in _OPERATORS:
            self.take(operator)
            return _OPERATORS[operator]
        if operator != "{":
            return None
        if not (found := self.match(_BRACED_COUNTS)) or not (found[1] or found[3]):
            self.fail("expected counts, as in {2}, {2,} or {2,5}", start)
        if found[3] and not found[2]:
            self.fail("expected a comma between the counts", start)
        return self.to_counts(found[1] or "0", found[3] if found[2] else found[1], start)

    def to_counts(self, least: str, most: str, offset: int) -> tuple[int, int | None]:
        if max(len(least), len(most)) > _MAX_COUNT_DIGITS:
            self.fail("the count is too large", offset)
        if most and int(most) < int(least):
            self.fail("the least count is above the most", offset)
        return int(least), int(most) if most else None

    def from_hex(self, digits: str, offset: int) -> str:
        if (code := int(digits, 16)) > sys.maxunicode:
            self.fail("no character has that number", offset)
        return chr(code)

    def peek(self) -> str:
        return self.source[self.position : self.position + 1]

    def sees(self, expression: re.Pattern[str]) -> re.Match[str] | None:
        return expression.match(self.source, self.position)

    def take(self, text: str) -> bool:
        if found := self.source.startswith(text, self.position):
            self.move_to(self.position + len(text))
        return found

    def match(self, expression: re.Pattern[str]) -> re.Match[str] | None:
        if found := self.sees(expression):
            self.move_to(found.end())
        return found

    def move_to(self, end: int) -> None:
        self.meter.spend(2 + (end - self.position) // _CHARACTERS_PER_STEP)
        while blank := self.blanks().match(self.source, end):
            self.meter.spend("\n" in blank[0] or "\r" in blank[0])
            end = blank.end()
        self.position = end

    def expected(self, what: str) -> NoReturn:
        found = self.peek()
        self.fail(f"expected {what}, found {_ENDS.get(found, repr(found))}")

    def fail(self, reason: str, offset: int | None = None) -> NoReturn:
        raise SourceError(self.position if offset is None else offset, reason)

    def _checked(self, expr: Expr) -> Expr:
        check_depth(expr.depth, self.max_depth)
        return expr
