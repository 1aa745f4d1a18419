"""How a tool call's arguments are written, in the formats that do not write them as JSON."""

from collections.abc import Collection
from dataclasses import dataclass

Marker = tuple[str | int, ...]
"""A format's own text: strings, and the ids of control tokens."""

JSON_TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")

PYTHON_LITERALS = {"True": "true", "False": "false", "None": "null"}
"""Templates print these with Python's `str`, so models write them too."""

_INTEGER = "-?(?:0|[1-9][0-9]*)"
_SCALARS = {
    "integer": _INTEGER,
    "number": rf"{_INTEGER}(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?",
    "boolean": "true|false|True|False",
    "null": "null|None",
}
_OPENINGS = {"object": r"\{", "array": r"\["}


@dataclass(frozen=True, slots=True)
class TaggedArguments:
    """Each argument stands between tags. A string is written as it is, and any other value as JSON.

    Nothing marks a string, so a reader goes by the key's types: see `non_string_pattern`.
    """

    before_key: Marker
    after_key: Marker
    value_end: Marker
    after_value: Marker
    types: tuple[tuple[str, tuple[str, ...]], ...] = ()
    """For each key, the JSON types that its value may have."""
    other_types: tuple[str, ...] = JSON_TYPES
    """The same for any other key."""


@dataclass(frozen=True, slots=True)
class BareKeys:
    """JSON with no whitespace, bare keys, and strings that stand unescaped between two markers."""

    quote: Marker


Notation = TaggedArguments | BareKeys


def non_string_pattern(types: Collection[str], end: str) -> str:
    """Matches the start of a tagged value that is read as JSON. `end` matches what follows a value.

    The parser and the masks share it, so no string that is written can be read as another type.
    """
    options = [pattern for name, pattern in _OPENINGS.items() if name in types]
    options += [f"(?:{pattern}){end}" for name, pattern in _SCALARS.items() if name in types]
    return "|".join(options)


def is_bare_key(key: str) -> bool:
    """Whether `BareKeys` can write it without quotes."""
    return ":" not in key and key[:1] not in "}<"
