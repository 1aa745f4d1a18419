"""Reads Lark's notation, with the additions of llguidance's dialect that can be enforced."""

import re
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from replique.grammar_service.compiler.automata import characters
from replique.grammar_service.compiler.ebnf.expressions import (
    EMPTY,
    CharClass,
    Expr,
    Name,
    Pattern,
    Text,
    repeated,
    series,
)
from replique.grammar_service.compiler.ebnf.reader import Reader, check_depth

_BLANKS = re.compile(r"[^\S\r\n]++|(?:#|//)[^\r\n]*+|\\[^\S\r\n]*+(?:\r\n?|\n)")
_BLANKS_IN_GROUP = re.compile(rf"\s++|{_BLANKS.pattern}")
_LINE_BREAKS = re.compile(r"[\r\n]\s*+")
_NAME = re.compile(r"_*+[A-Za-z](?:\w|-(?!>))*+", re.ASCII)
_MODIFIERS = re.compile(r"[!?]{1,2}")
_PRIORITY = re.compile(r"\.[ \t]*+[+-]?[0-9]++")
_DIRECTIVE = re.compile(r"%(\w++)")
_NO_OPTIONS = re.compile(r"\{\s*+\}")
_TILDE_COUNTS = re.compile(r"~[ \t]*+([0-9]++)(?:[ \t]*+\.\.[ \t]*+([0-9]++))?")
_ARGUMENTS = re.compile(r"\{(?![\s0-9,])|\{\s++[^0-9,]")
_STRING = re.compile(r"""(?:"((?:[^"\\\n]++|\\.)*+)"|'((?:[^'\\\n]++|\\.)*+)')(i?)""")
_REGEX = re.compile(r"/((?:[^/\\]++|\\.)++)/([imslux]*+)", re.DOTALL)
_POSIX_CLASS = re.compile(r"\[:\^?[a-z]{4,6}:\]")
_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)")
_ESCAPES = dict(zip('fnrt"\\', '\f\n\r\t"\\', strict=True))
_NO_PARAMETERS = "parametric rules, with ::, are not supported"
_UNSUPPORTED = {
    "<": "a token such as <think> or <[7]> is not supported; write its text in quotes",
    "@": "a reference to another grammar, with @, is not supported",
    "&": "the & operator is not supported; use a lookahead in a regex",
    "~": "the ~ operator is supported only with counts, as in ~2..5",
}

Item = TypeVar("Item")


class Definition(NamedTuple):
    name: str
    offset: int
    body: Expr
    parameters: tuple[str, ...] = ()
    is_lazy: bool = False
    directive: str = ""
    """Either "override" or "extend" if it changes an earlier definition."""


class Import(NamedTuple):
    module: str
    name: str
    alias: str
    offset: int


class Statements(NamedTuple):
    definitions: list[Definition]
    imports: list[Import]
    ignored: list[tuple[Expr, int]]


class LarkReader(Reader):
    """Aliases, modifiers and priorities only shape or choose a parse tree, so they are dropped."""

    def read(self) -> Statements:
        statements = Statements([], [], [])
        self.move_to(0)
        self._skip_lines()
        while self.peek():
            if directive := self.match(_DIRECTIVE):
                self._directive(directive[1], directive.start(), statements)
            else:
                statements.definitions.append(self._definition())
            if self.peek() and not self._skip_lines():
                self.expected("the end of the line")
        return statements

    def blanks(self) -> re.Pattern[str]:
        return _BLANKS_IN_GROUP if self.open_groups else _BLANKS

    def alternative(self) -> Expr:
        items = super().alternative()
        if self.take("->"):
            self._name()
        line_end = self.position
        if self._skip_lines() and self.peek() != "|":
            self.position = line_end
        return items

    def counts(self) -> tuple[int, int | None] | None:
        if found := self.match(_TILDE_COUNTS):
            return self.to_counts(found[1], found[2] or found[1], found.start())
        return super().counts()

    def atom(self) -> Expr | None:
        symbol = self.peek()
        if symbol == "(":
            return self.group("(", ")")
        if symbol == "[":
            return repeated(self.group("[", "]"), 0, 1)
        if symbol in ('"', "'"):
            return self._string_or_range()
        if symbol == "/":
            return self._regex()
        if symbol in _UNSUPPORTED:
            self.fail(_UNSUPPORTED[symbol])
        if self.source.startswith("::", self.position):
            self.fail(_NO_PARAMETERS)
        if directive := self.sees(_DIRECTIVE):
            self.fail(f"{directive[0]:.20} is not supported in a definition")
        if not (name := self.match(_NAME)):
            return None
        arguments = self._list("{", "}", self._argument) if self.sees(_ARGUMENTS) else []
        return Name(name[0], name.start(), *arguments)

    def _skip_lines(self) -> bool:
        start = self.position
        while self.match(_LINE_BREAKS):
            pass
        return self.position > start

    def _directive(self, kind: str, offset: int, statements: Statements) -> None:
        if kind == "ignore":
            statements.ignored.append((self.alternatives(), offset))
        elif kind == "import":
            statements.imports.extend(self._imports())
        elif kind in ("override", "extend"):
            statements.definitions.append(self._definition()._replace(directive=kind))
        elif kind == "declare":
            self.fail("%declare is not supported, since no plugin makes its terminals", offset)
        elif kind != "llguidance":
            self.fail(f"%{kind:.20} is not supported", offset)
        elif not self.match(_NO_OPTIONS):
            self.fail("the options of %llguidance are not supported; drop them", offset)

    def _imports(self) -> list[Import]:
        offset = self.position
        path = [""] if self.peek() == "." else [self._name()]
        while self.take("."):
            path.append(self._name())
        if self.peek() == "(":
            names = self._list("(", ")", self._name)
            return [Import(".".join(path), name, name, offset) for name in names]
        alias = self._name() if self.take("->") else path[-1]
        return [Import(".".join(path[:-1]), path[-1], alias, offset)]

    def _definition(self) -> Definition:
        self.match(_MODIFIERS)
        offset, name = self.position, self._name()
        parameters = self._list("{", "}", self._name) if self.peek() == "{" else []
        options = self._list("[", "]", self._option) if self.peek() == "[" else []
        self.match(_PRIORITY)
        if self.source.startswith("::=", self.position):
            self.fail("::= is GBNF's, but this grammar begins in Lark's notation")
        if self.source.startswith("::", self.position):
            self.fail(_NO_PARAMETERS)
        if not self.take(":"):
            self.expected(":")
        endings = [option for option in options if option is not None]
        body = series([self.alternatives(), *endings])
        return Definition(name, offset, body, tuple(parameters), is_lazy=bool(endings))

    def _option(self) -> Expr | None:
        """What a lazy rule ends with, or None if the option leaves the language as it is."""
        offset, option = self.position, self._name()
        if option not in ("lazy", "suffix", "capture", "stop_capture"):
            self.fail(f"the rule option {option:.20} is not supported", offset)
        value = self._argument() if self.take("=") else EMPTY
        return {"lazy": EMPTY, "suffix": value}.get(option)

    def _list(self, opening: str, closing: str, read: Callable[[], Item]) -> list[Item]:
        self.open_groups += 1
        check_depth(self.open_groups, self.max_depth)
        self.take(opening)
        items = [read()]
        while self.take(","):
            items.append(read())
        self.open_groups -= 1
        if not self.take(closing):
            self.expected(closing)
        return items

    def _name(self) -> str:
        return (self.match(_NAME) or self.expected("a name"))[0]

    def _argument(self) -> Expr:
        if self.peek() in ("(", "[") or (value := self.atom()) is None:
            self.expected("a name, a string or a regex")
        return value

    def _string_or_range(self) -> Expr:
        offset, first = self.position, self._string()
        if not self.take(".."):
            return first if first.text else EMPTY
        last = self._string()
        if len(first.text) != 1 or len(last.text) != 1 or last.text < first.text:
            self.fail("a range runs from one character up to another", offset)
        return CharClass(characters.span(ord(first.text), ord(last.text)))

    def _string(self) -> Text:
        offset, quote = self.position, self.peek()
        if not (found := self.match(_STRING)):
            self.fail("expected a string that is closed on its line")

        def unescape(escape: re.Match[str]) -> str:
            self.meter.spend()
            if len(escape[1]) > 1:
                return self.from_hex(escape[1][1:], offset + 1 + escape.start())
            if escape[1] in "xuU":
                self.fail(f"bad escape {escape[0]}", offset + 1 + escape.start())
            return quote if escape[1] == quote else _ESCAPES.get(escape[1], escape[0])

        return Text(_ESCAPE.sub(unescape, found[1] or found[2] or ""), bool(found[3]))

    def _regex(self) -> Expr:
        offset, found = self.position, self.match(_REGEX)
        if not found or ("\n" in found[1] and "x" not in found[2]):
            self.fail("this regex is not closed on its line", offset)
        if "l" in found[2]:
            self.fail("the flag l is not supported, since masks cannot follow a locale", offset)
        if posix := _POSIX_CLASS.search(found[1]):
            self.fail(f"{posix[0]} is not in Python's regex syntax; list the characters", offset)
        return Pattern(found[1], "".join(sorted(set(found[2]))), offset)
