"""Reads GBNF, the notation of llama.cpp and XGrammar."""

import re

from replique.grammar_service.compiler.automata import characters
from replique.grammar_service.compiler.ebnf.expressions import (
    EMPTY,
    CharClass,
    Definitions,
    Expr,
    Name,
    Text,
    names_in,
)
from replique.grammar_service.compiler.ebnf.reader import Reader
from replique.grammar_service.compiler.work import Refusal

_START = "root"

_NAME = re.compile(r"[A-Za-z0-9_-]++")
_HEAD = re.compile(rf"({_NAME.pattern})\s*+::=")
_FIRST_HEAD = re.compile(rf"(?:\s++|(?:#|//)[^\r\n]*+)*+{_HEAD.pattern}")
_BLANKS = re.compile(r"\s++|#[^\r\n]*+")
_PLAIN_TEXT = re.compile(r'[^"\\]++')
_HEX = re.compile(r"x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}")
_ESCAPES = dict(zip("abefnrtv0", "\a\b\x1b\f\n\r\t\v\0", strict=True))
_UNSUPPORTED = {
    re.compile(r"!?<[^<>\s]{1,100}>"): "a token such as <think> or <[7]> is not supported; "
    "write its text in quotes",
    re.compile("'"): "a string takes double quotes",
    re.compile(r"\(="): "a lookahead assertion is not supported; drop it",
    re.compile(r"(TagDispatch|Token|ExcludeToken|TokenTagDispatch)\("): "XGrammar's macros, "
    "such as TagDispatch, are not supported",
}


def is_gbnf(source: str) -> bool:
    """Whether the first definition has GBNF's `::=`, where Lark has `:`."""
    return bool(_FIRST_HEAD.match(source))


class GbnfReader(Reader):
    """A rule runs to the next `name ::=`, so it may be broken over lines anywhere."""

    def read(self) -> Definitions:
        rules: dict[str, Expr] = {}
        self.move_to(0)
        while self.peek():
            if not (head := self.match(_HEAD)):
                self.expected("a rule, as in name ::= ...")
            if head[1] in rules:
                self.fail(f"{head[1]:.60} is defined twice", head.start())
            rules[head[1]] = self.alternatives()
        for body in rules.values():
            for name in names_in(body):
                if name.name not in rules:
                    self.fail(f"{name.name:.60} is not defined", name.offset)
        if _START not in rules:
            raise Refusal(f"has no rule named {_START}, where a GBNF grammar begins")
        return Definitions(_START, rules, [])

    def blanks(self) -> re.Pattern[str]:
        return _BLANKS

    def atom(self) -> Expr | None:
        start, symbol = self.position, self.peek()
        if symbol == '"':
            return self._text()
        if symbol == "[":
            return self._class()
        if self.take("."):
            return CharClass(characters.EVERYTHING)
        for syntax, reason in _UNSUPPORTED.items():
            if self.sees(syntax):
                self.fail(reason)
        if symbol == "(":
            return self.group("(", ")")
        name = None if self.sees(_HEAD) else self.match(_NAME)
        return Name(name[0], start) if name else None

    def _text(self) -> Expr:
        parts, end = [], self.position + 1
        while not self.source.startswith('"', end):
            plain = _PLAIN_TEXT.match(self.source, end)
            part, end = (plain[0], plain.end()) if plain else self._character(end)
            parts.append(part)
        self.move_to(end + 1)
        return Text("".join(parts)) if parts else EMPTY

    def _class(self) -> Expr:
        is_negated = self.source.startswith("^", self.position + 1)
        spans, end = [], self.position + 1 + is_negated
        while not self.source.startswith("]", end):
            start = end
            first, end = last, _ = self._character(end)
            if self.source.startswith("-", end) and not self.source.startswith("-]", end):
                last, end = self._character(end + 1)
            if last < first:
                self.fail("the range runs backwards", start)
            spans.append(characters.span(ord(first), ord(last)))
        self.move_to(end + 1)
        members = characters.union(spans)
        return CharClass(characters.complement(members) if is_negated else members)

    def _character(self, offset: int) -> tuple[str, int]:
        """One character of a string or a class, and where it ends."""
        self.meter.spend()
        text = self.source[offset : offset + 2]
        if text in ("", "\\"):
            self.fail(f"this {self.peek()} is never closed")
        if text[0] != "\\":
            return text[0], offset + 1
        if digits := _HEX.match(self.source, offset + 1):
            return self.from_hex(digits[0][1:], offset), digits.end()
        if text[1].isalnum() and text[1] not in _ESCAPES:
            self.fail(f"bad escape {text}", offset)
        return _ESCAPES.get(text[1], text[1]), offset + 2
