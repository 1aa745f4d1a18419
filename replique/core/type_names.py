"""Reads a `type` that is not one of JSON Schema's names: `STRING`, `str` or `list[int] | None`."""

import ast
import re
from typing import Any

from replique.core.notation import JSON_TYPES

_ALIASES = {
    **{name: name for name in JSON_TYPES},
    **dict.fromkeys(["dict", "mapping"], "object"),
    **dict.fromkeys(["list", "tuple", "set", "sequence"], "array"),
    **dict.fromkeys(["float", "double"], "number"),
    **dict.fromkeys(["none", "nonetype"], "null"),
    "str": "string",
    "int": "integer",
    "bool": "boolean",
}
_ANNOTATION = re.compile(r"[a-z][a-z\[\],|. ]{0,200}")


def schema_for(name: object) -> dict[str, Any] | None:
    """The schema that a type's name stands for, or None if it is not one that we know."""
    text = "none" if name is None else name.lower() if isinstance(name, str) else ""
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
        case ("list" | "sequence" | "set" | "array", [item]) | ("tuple", [item, ast.Constant()]):
            return {"type": "array", "items": _read(item) or None}
        case "tuple", _:
            counts = dict.fromkeys(["minItems", "maxItems"], len(arguments))
            return {"type": "array", "prefixItems": list(map(_read, arguments)), **counts}
        case "dict" | "mapping", [_, value]:
            return {"type": "object", "additionalProperties": _read(value)}
    raise ValueError
