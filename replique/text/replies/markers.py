"""A format's own text, such as `</tool_call>`, as a grammar and as a parser see it.

One vocabulary has a tag as a control token, another as an ordinary token, and a third as several.
A format writes its tags as plain text and leaves the difference to this module.
"""

import re
from collections.abc import Iterable, Mapping

from replique.core.constraints import Choice, Constraint, ControlToken, Either

SYMBOL = re.compile("[\ud800-\udbff][\udc00-\udfff]")
"""A control token in a parser's input: two surrogates, which decoded text never holds."""

_TAG = re.compile(r"(<[^<>]+>|\[[^\[\]]+\])")


def symbol_of(token_id: int) -> str:
    return chr(0xD800 + (token_id >> 10)) + chr(0xDC00 + (token_id & 0x3FF))


def token_of(symbol: str) -> int:
    return (ord(symbol[0]) - 0xD800) << 10 | ord(symbol[1]) - 0xDC00


class Markers:
    def __init__(self, control_tokens: Mapping[str, int]) -> None:
        self._control_tokens = control_tokens

    def split(self, marker: str) -> tuple[str | ControlToken, ...]:
        """The marker's control tokens, and the text around them."""
        return tuple(
            ControlToken(self._control_tokens[piece]) if piece in self._control_tokens else piece
            for piece in _TAG.split(marker)
            if piece
        )

    def constraints(self, marker: str) -> list[Constraint]:
        """The constraints that, in turn, match the marker."""
        return [literal(each) if isinstance(each, str) else each for each in self.split(marker)]

    def scanned(self, marker: str) -> str:
        """The marker as it appears in a parser's input."""
        pieces = self.split(marker)
        return "".join(
            each if isinstance(each, str) else symbol_of(each.token_id) for each in pieces
        )


def literal(text: str) -> Choice:
    return Choice((text,), "tools")


def either(options: Iterable[Constraint]) -> Constraint:
    listed = tuple(options)
    return listed[0] if len(listed) == 1 else Either(listed)
