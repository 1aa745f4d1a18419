"""Keeps a user's text from becoming a control token once a template has pasted it into a prompt.

`Escaper` turns `<|im_end|>` into `<` + `MARK` + `|im_end|>`. The tokenizer matches control tokens
first and deletes the marks second, so it reads the escaped one as ordinary text.
"""

import re
from collections.abc import Iterable
from typing import Any

import regex

from replique.errors import RequestError

# ASCII without letters, so that it survives a template's `tojson`, `upper` and `trim`.
MARK = "^73051984~"
MAX_ESCAPES = 2**17
"""In one value. Each takes a microsecond, and becomes several tokens."""

_TOO_MANY = f"The chat's text has the names of over {MAX_ESCAPES} control tokens; shorten it."

_Trie = dict[str, "_Trie"]


class Escaper:
    def __init__(self, control_tokens: Iterable[str]) -> None:
        trie: _Trie = {}
        for token in (*control_tokens, MARK):
            node = trie
            for character in token:
                node = node.setdefault(character, {})
            node[""] = {}
        self._first_characters = re.compile(f"[{re.escape(''.join(trie))}]")
        self._starts = regex.compile(
            "|".join(f"{regex.escape(first)}(?={_rest(node)})" for first, node in trie.items())
        )

    def escape(self, value: Any) -> Any:
        """A copy of a JSON value with every string escaped, keys included."""
        left, may_have_token = MAX_ESCAPES, self._first_characters.search

        def copy(value: Any) -> Any:
            nonlocal left
            if isinstance(value, str):
                if not may_have_token(value):  # Far quicker, for short strings.
                    return value
                text, count = self._starts.subn(rf"\g<0>{MARK}", value, left + 1, concurrent=True)
                if (left := left - count) < 0:
                    raise RequestError("", _TOO_MANY)
                return text
            if isinstance(value, dict):
                if may_have_token("".join(map(str, value))):
                    return {copy(key): copy(item) for key, item in value.items()}
                copied = dict(value)  # Far quicker than hashing a large one's keys again.
                for key, item in value.items():
                    if type(item) is not int and (escaped := copy(item)) is not item:
                        copied[key] = escaped
                return copied
            if isinstance(value, (list, tuple)):
                return [item if type(item) is int else copy(item) for item in value]
            return value

        return copy(value)


def keep_marks(text: str) -> str:
    """Protect text that is not escaped, and happens to contain the mark, from losing it."""
    return text.replace(MARK, MARK[0] + MARK + MARK[1:])


def _rest(node: _Trie) -> str:
    if "" in node:
        return ""
    branches = (regex.escape(character) + _rest(child) for character, child in node.items())
    # A token cut short by the end of the string counts: the next field could complete it.
    return rf"(?:{'|'.join(branches)}|\s*+\Z)"
