"""A format's own text, such as `</tool_call>`, as a grammar and as a parser see it.

One vocabulary has a tag as a control token, another as an ordinary token, and a third as several.
A format writes its tags as plain text and leaves the difference to this module.
"""

import re
from collections.abc import Iterable
from dataclasses import replace

from replique.core.constraints import (
    Choice,
    Concat,
    Constraint,
    ControlToken,
    Ebnf,
    Either,
    FreeText,
)
from replique.core.notation import Marker
from replique.errors import StartupError
from replique.text.tokenizer import Tokenizer

SYMBOL = re.compile("[\ud800-\udbff][\udc00-\udfff]")
"""A control token in a parser's input: two surrogates, which decoded text never holds."""

_TAG = re.compile(r"(<[^<>]+>|\[[^\[\]]+\])")


def symbol_of(token_id: int) -> str:
    return chr(0xD800 + (token_id >> 10)) + chr(0xDC00 + (token_id & 0x3FF))


def token_of(symbol: str) -> int:
    return (ord(symbol[0]) - 0xD800) << 10 | ord(symbol[1]) - 0xDC00


class Markers:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._control_tokens = tokenizer.control_tokens

    def split(self, marker: str) -> tuple[str | ControlToken, ...]:
        """The marker's control tokens, and the text around them."""
        return tuple(
            ControlToken(self._control_tokens[piece]) if piece in self._control_tokens else piece
            for piece in _TAG.split(marker)
            if piece
        )

    def pieces(self, marker: str) -> Marker:
        """Its control tokens' ids, and the whole runs of text between them."""
        parts = re.split(f"({SYMBOL.pattern})", self.scanned(marker))
        return tuple(token_of(each) if at % 2 else each for at, each in enumerate(parts) if each)

    def constraints(self, marker: str) -> list[Constraint]:
        """The constraints that, in turn, match the marker."""
        return [literal(each) if isinstance(each, str) else each for each in self.split(marker)]

    def any_of(self, markers: Iterable[str]) -> Constraint:
        return either(Concat(tuple(self.constraints(marker))) for marker in markers)

    def optional(self, marker: str) -> Constraint:
        return self.any_of(["", marker])

    def free_text(self, marker: str, then: Constraint) -> FreeText:
        """Any text. The marker's first tag, once it appears, leads to the rest and to `then`."""
        trigger, *others = self.split(marker)
        rest = [literal(each) if isinstance(each, str) else each for each in others]
        return FreeText(trigger, Concat((*rest, then)))

    def up_to(self, marker: str, grammar: Ebnf) -> Ebnf:
        """The grammar's texts that do not hold the marker. No text holds a control token."""
        is_text = self.scanned(marker) == marker
        return replace(grammar, closing_tag=marker) if is_text else grammar

    def scanned(self, marker: str) -> str:
        """The marker as it appears in a parser's input."""
        pieces = self.split(marker)
        return "".join(
            each if isinstance(each, str) else symbol_of(each.token_id) for each in pieces
        )

    def token_ids(self, marker: str) -> tuple[int, ...]:
        """The model's usual tokens for the marker."""
        # After a newline, so that SentencePiece puts no space before it.
        token_ids = self._tokenizer.encode("\n" + marker, add_special_tokens=False)
        for start in range(len(token_ids)):
            pieces = map(self._tokenizer.decode_token_with_controls, token_ids[start:])
            if b"".join(pieces) == marker.encode():
                return tuple(token_ids[start:])
        raise StartupError(f"The tokenizer cannot write {marker!r}; choose another parser.")


def literal(text: str) -> Choice:
    return Choice((text,), "tools")


def either(options: Iterable[Constraint]) -> Constraint:
    listed = tuple(options)
    return listed[0] if len(listed) == 1 else Either(listed)
