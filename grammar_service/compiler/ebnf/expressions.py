"""The syntax tree that both notations are read into. Nodes may be shared."""

from collections.abc import Iterable
from typing import NamedTuple

from replique.grammar_service.compiler.automata.characters import Characters
from replique.grammar_service.compiler.digests import HasDigest
from replique.grammar_service.compiler.work import Refusal

_CHARACTERS_PER_NODE = 16


class SourceError(Refusal):
    """A fault at one place in a grammar's source."""

    def __init__(self, offset: int, reason: str) -> None:
        super().__init__(reason)
        self.offset = offset


class Expr(HasDigest):
    """Nodes with equal digests match the same texts, wherever they stand in a source."""

    def __init__(self, *children: "Expr") -> None:
        self.children = children
        self.depth: int = 1 + max([child.depth for child in children], default=-1)
        self.size: int = 1 + sum([child.size for child in children])
        """About how large a regular expression it would make."""

    def digest_key(self) -> object:
        return self.children


class Text(Expr):
    def __init__(self, text: str, ignores_case: bool = False) -> None:
        super().__init__()
        self.text, self.ignores_case = text, ignores_case and text.lower() != text.upper()
        self.size += len(text) // _CHARACTERS_PER_NODE

    def digest_key(self) -> object:
        return self.text, self.ignores_case


class CharClass(Expr):
    def __init__(self, members: Characters) -> None:
        super().__init__()
        self.members = members

    def digest_key(self) -> object:
        return self.members


class Pattern(Expr):
    """A regular expression in Python's syntax."""

    def __init__(self, source: str, flags: str, offset: int) -> None:
        super().__init__()
        self.source, self.flags, self.offset = source, flags, offset
        self.size += len(source) // _CHARACTERS_PER_NODE

    def digest_key(self) -> object:
        return self.source, self.flags


class Name(Expr):
    """A reference to a definition. Its children are a template's arguments."""

    def __init__(self, name: str, offset: int, *arguments: Expr) -> None:
        super().__init__(*arguments)
        self.name, self.offset = name, offset

    def digest_key(self) -> object:
        return self.name, self.children


class Series(Expr):
    """Each child in turn."""


class OneOf(Expr):
    """Any one child."""

    def __init__(self, *children: Expr) -> None:
        super().__init__(*children)
        words = [len(child.text) for child in children if isinstance(child, Text)]
        self.size += sum(words) // _CHARACTERS_PER_NODE - len(words)


class Repeated(Expr):
    def __init__(self, body: Expr, least: int, most: int | None) -> None:
        super().__init__(body)
        self.body, self.least, self.most = body, least, most
        self.depth = body.depth + isinstance(body, Repeated)

    def digest_key(self) -> object:
        return self.body, self.least, self.most


class Atomic(Expr):
    """One terminal of a Lark grammar, so that no ignored text may come inside it."""

    def __init__(self, body: Expr, offset: int, is_lazy: bool = False) -> None:
        super().__init__(body)
        self.body, self.offset, self.is_lazy = body, offset, is_lazy

    def digest_key(self) -> object:
        return self.body, self.is_lazy


class EndingIn(Expr):
    """Those matches of a terminal that end in a run of these characters."""

    def __init__(self, body: Expr, run: Characters) -> None:
        super().__init__(body)
        self.body, self.run = body, run

    def digest_key(self) -> object:
        return self.body, self.run


class Definitions(NamedTuple):
    """A grammar whose every name is a key of `rules`."""

    start: str
    rules: dict[str, Expr]
    ignored: list[Expr]


EMPTY = Series()
NOTHING = OneOf()


def series(items: Iterable[Expr]) -> Expr:
    kept = [item for item in items if item is not EMPTY]
    if NOTHING in kept:
        return NOTHING
    return Series(*kept) if len(kept) > 1 else kept[0] if kept else EMPTY


def one_of(options: Iterable[Expr]) -> Expr:
    kept = [option for option in options if option is not NOTHING]
    return OneOf(*kept) if len(kept) > 1 else kept[0] if kept else NOTHING


def repeated(body: Expr, least: int, most: int | None) -> Expr:
    if body is EMPTY or most == 0 or (body is NOTHING and not least):
        return EMPTY
    return body if body is NOTHING or least == most == 1 else Repeated(body, least, most)


def with_children(expr: Series | OneOf | Repeated, children: list[Expr]) -> Expr:
    if isinstance(expr, Repeated):
        return repeated(children[0], expr.least, expr.most)
    return series(children) if isinstance(expr, Series) else one_of(children)


def names_in(expr: Expr) -> list[Name]:
    found, seen, pending = [], set(), [expr]
    for node in pending:
        if isinstance(node, Name):
            found.append(node)
        elif node not in seen and not isinstance(node, Atomic):
            seen.add(node)
            pending += node.children
    return found


def unwrapped(expr: Expr) -> Expr:
    while isinstance(expr, Atomic) and not expr.is_lazy:
        expr = expr.body
    return expr


def as_word(expr: Expr) -> Text | None:
    expr = unwrapped(expr)
    return expr if isinstance(expr, Text) else None
