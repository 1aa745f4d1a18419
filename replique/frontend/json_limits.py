"""Limits on callers' JSON, checked on its text before any of it is parsed.

`[]` is 2 bytes as text and 64 as a Python list, so a limit on bytes alone does not bound memory.
"""

import re
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray
from pydantic_core import from_json

from replique.errors import RequestError
from replique.frontend.fields import join_path

MAX_DEPTH = 200
"""The parser's own limit on nesting."""
MAX_VALUES = 3 * 2**20
"""About as many token ids as the usual limit on a body has room for."""
MAX_NODES = 2**19
"""Arrays, objects and strings, keys included."""

_USUAL_BYTES = 16 * 2**20
"""Longer text, which only a raised --max-body-bytes lets in, has limits in proportion."""
_CHUNK_BYTES = 2**20
_END = "^58120473~"
_ALL_BUT_SYNTAX = bytes(set(range(256)) - set(b'[]{}",'))
_LONE_SURROGATE = re.compile(
    rb"\\u[dD](?:[89abAB]..(?!\\u[dD][c-fC-F])|[c-fC-F](?<!\\u[dD][89abAB]..\\u[dD].))"
)


def check_json_size(text: bytes, field: str = "") -> None:
    """`field` is where the text stands in a request, unless it is the whole body."""
    if len(text) <= 2 * MAX_NODES:
        return
    commas = nodes = 0
    for chunk in _syntax(text):
        commas += int(np.count_nonzero(chunk == ord(",")))
        nodes += sum(int(np.count_nonzero(chunk == mark)) for mark in b'[{"')
    _check_counts(commas + 1, nodes, len(text), field)


def check_json_texts(texts: Iterable[str], field: str) -> None:
    """The same for many texts together. Some may be malformed, so marks in strings count too."""
    joined = "".join(texts)
    if len(joined) > 2 * MAX_NODES:
        nodes = joined.count("[") + joined.count("{") + joined.count('"') // 2
        _check_counts(joined.count(","), nodes - joined.count('\\"') // 2, len(joined), field)


def _check_counts(values: int, nodes: int, size: int, field: str) -> None:
    scale = max(1, size / _USUAL_BYTES)
    for count, limit, what in (
        (values, int(scale * MAX_VALUES), "values"),
        (nodes, int(scale * MAX_NODES), "arrays, objects and strings"),
    ):
        if count > limit:
            reason = f"has {count} JSON {what}, and the limit is {limit}; split the request"
            raise RequestError(field, reason if field else f"The body {reason}.")


def check_depth(text: bytes) -> None:
    depth = 0
    for chunk in _syntax(text):
        steps = np.isin(chunk, list(b"[{")).astype(np.int8) - np.isin(chunk, list(b"]}"))
        if depth + np.cumsum(steps).max(initial=0) > MAX_DEPTH:
            raise RequestError("", f"The body is nested more than {MAX_DEPTH} deep.")
        depth += int(steps.sum())


def check_surrogates(text: bytes) -> None:
    """Name the string that has half of a character. JavaScript makes one by cutting an emoji."""
    found = _LONE_SURROGATE.search(text.replace(b"\\\\", b"  "))
    if found is None:
        return
    # The text up to there ends inside that string, so the string is the last value at each level.
    start = text[: found.start()] + _END.encode()
    try:
        value = from_json(start, allow_partial="trailing-strings", cache_strings=False)
    except ValueError:
        return  # It has an earlier fault.
    path: list[str | int] = []
    while isinstance(value, dict | list) and value:
        path.append(next(reversed(value)) if isinstance(value, dict) else len(value) - 1)
        value = value[path[-1]]  # type: ignore[index]
    in_value = isinstance(value, str) and value.endswith(_END)
    reason = "is not valid Unicode: it has a lone surrogate"
    if in_value and path:
        raise RequestError(join_path("", *path)[:200], reason)
    raise RequestError("", f"A key in the body {reason}.")


def _syntax(text: bytes) -> Iterator[NDArray[np.uint8]]:
    """The brackets and commas that are outside strings, and each string's closing quote."""
    marks = text.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _ALL_BUT_SYNTAX)
    in_string = np.False_
    for start in range(0, len(marks), _CHUNK_BYTES):
        chunk = np.frombuffer(marks[start : start + _CHUNK_BYTES], np.uint8)
        inside = np.logical_xor.accumulate(chunk == ord('"')) ^ in_string
        in_string = inside[-1]
        yield chunk[~inside]
