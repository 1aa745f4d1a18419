"""Reads a `type` that is not one of JSON Schema's names: `STRING`, `str` or `list[int] | None`."""

import ast
import re
from typing import Any

from replique.core.notation import JSON_TYPES

_ARRAYS = ("array", "list", "sequence", "iterable", "collection", "set", "frozenset")
_ALIASES = {
    **{name: name for name in JSON_TYPES},
    **dict.fromkeys(["dict", "mapping"], "object"),
    **dict.fromkeys([*_ARRAYS, "tuple"], "array"),
    **dict.fromkeys(["str", "bytes", "date", "datetime", "uuid", "path"], "string"),
    **dict.fromkeys(["int", "long", "int32", "int64"], "integer"),
    **dict.fromkeys(["float", "double", "decimal", "float32", "float64"], "number"),
    **dict.fromkeys(["none", "nonetype"], "null"),
    "bool": "boolean",
}
_MAX_LENGTH = 200
_WRAPPED = re.compile(r"<class '(.*)'>|(.*), *optional")
"""As `str(int)` and docstrings write a type."""
_MODULE = re.compile(r"\b[a-z]+\.(?=[a-z])")
_ANNOTATION = re.compile(r"[a-z](?:[a-z\[\],|. ]|(?<=[a-z])[0-9]{2})*")


def schema_for(name: object) -> dict[str, Any] | None:
    """The schema that a type's name stands for, or None if it is not one that we know."""
    text = "none" if name is None else name.lower() if isinstance(name, str) else ""
    if len(text) > _MAX_LENGTH:
        return None
    if wrapped := _WRAPPED.fullmatch(text):
        text = wrapped[1] or wrapped[2] or ""
    text = _MODULE.sub("", text)
    try:
        return _read(ast.parse(text, mode="eval").body) if _ANNOTATION.fullmatch(text) else None
    except (SyntaxError, ValueError):
        return None


def _read(annotation: ast.expr) -> dict[str, Any]:
    match annotation:
        case ast.Name("any"):
            return {}
        case ast.Name(name) if name in _ALIASES:
            return {"type": _ALIASES[name]}
        case ast.BinOp(left, ast.BitOr(), right):
            return {"anyOf": [_read(left), _read(right)]}
        case ast.Subscript(ast.Name(name), ast.Tuple(arguments)):
            return _generic(name, arguments)
        case ast.Subscript(ast.Name(name), argument):
            return _generic(name, [argument])
    raise ValueError


def _generic(name: str, arguments: list[ast.expr]) -> dict[str, Any]:
    match name, arguments:
        case "optional", [inner]:
            return {"anyOf": [_read(inner), {"type": "null"}]}
        case "union", _:
            return {"anyOf": list(map(_read, arguments))}
        case "tuple", [item, ast.Constant()]:
            return _generic("list", [item])
        case _, [item] if name in _ARRAYS:
            return {"type": "array", "items": _read(item) or None}
        case "tuple", _:
            counts = dict.fromkeys(["minItems", "maxItems"], len(arguments))
            return {"type": "array", "prefixItems": list(map(_read, arguments)), **counts}
        case "dict" | "mapping", [_, value]:
            return {"type": "object", "additionalProperties": _read(value)}
    raise ValueError
