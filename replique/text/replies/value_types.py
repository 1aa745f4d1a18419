"""The JSON types that each of a tool's arguments may have, for formats that do not mark strings.

They may include types that the schema rules out in some other way. Masks allow only these types,
so the parser and the masks agree even on a schema that is misread here.
"""

import json
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from replique.core.notation import JSON_TYPES
from replique.core.type_names import schema_for

_ANY = frozenset(JSON_TYPES)
_BY_CLASS = {dict: "object", list: "array", str: "string", bool: "boolean", type(None): "null"}
_MAX_DEPTH = 50


def value_types(source: str) -> tuple[dict[str, tuple[str, ...]], tuple[str, ...]]:
    """The types of each key that the schema lists, and those of any other key."""
    reader = _Reader(json.loads(source))
    listed: dict[str, set[str]] = {}
    others: set[str] = set()
    for schema in reader.objects():
        for key, value in _entries(schema, "properties"):
            listed.setdefault(key, set()).update(reader.types(value))
        for _, value in _entries(schema, "patternProperties"):
            others |= reader.types(value)
        others |= reader.types(schema.get("additionalProperties", False))
    return {key: _ordered(types) for key, types in listed.items()}, _ordered(others)


class _Reader:
    def __init__(self, root: Any) -> None:
        self._root = root
        self._known: dict[int, frozenset[str]] = {}

    def objects(self) -> Iterator[dict[str, Any]]:
        """The root, and every subschema that describes the same object."""
        pending, seen = [self._root], set()
        while pending:
            if isinstance(schema := pending.pop(), dict) and id(schema) not in seen:
                seen.add(id(schema))
                yield schema
                pending += [self._target(schema), schema.get("then"), schema.get("else")]
                pending += [value for _, value in _entries(schema, "dependentSchemas")]
                for keyword in ("allOf", "anyOf", "oneOf"):
                    pending += _items(schema, keyword)

    def types(self, schema: Any, depth: int = 0) -> frozenset[str]:
        if not isinstance(schema, dict) or depth > _MAX_DEPTH:
            return frozenset() if schema is False else _ANY
        if id(schema) not in self._known:
            self._known[id(schema)] = _ANY  # What a reference back to it finds.
            self._known[id(schema)] = self._read(schema, depth + 1)
        return self._known[id(schema)]

    def _read(self, schema: dict[str, Any], depth: int) -> frozenset[str]:
        types = self.types(self._target(schema), depth)
        for each in _items(schema, "allOf"):
            types &= self.types(each, depth)
        for keyword in ("anyOf", "oneOf"):
            if options := _items(schema, keyword):
                types &= {name for each in options for name in self.types(each, depth)}
        if values := [schema["const"]] if "const" in schema else _items(schema, "enum"):
            types &= {name for value in values for name in _of_value(value)}
        if (named := schema.get("type")) is not None:
            names = named if isinstance(named, list) else [named]
            types &= {name for each in names for name in _of_name(schema_for(each))}
        return types | {"null"} if schema.get("nullable") is True else types

    def _target(self, schema: dict[str, Any]) -> Any:
        """Where a `$ref` that is a JSON pointer leads, or None."""
        reference, target = schema.get("$ref"), self._root
        if not isinstance(reference, str) or reference.partition("/")[0] != "#":
            return None
        for step in unquote(reference).split("/")[1:]:
            steps = {str(at): x for at, x in enumerate(target)} if type(target) is list else target
            name = step.replace("~1", "/").replace("~0", "~")
            target = steps.get(name) if isinstance(steps, dict) else None
        return target


def _of_value(value: Any) -> set[str]:
    if type(value) in _BY_CLASS:
        return {_BY_CLASS[type(value)]}
    return {"integer"} if value % 1 == 0 else {"number", "integer"}


def _of_name(schema: dict[str, Any] | None) -> frozenset[str]:
    """The types of a schema that `schema_for` gave."""
    if not schema:
        return _ANY
    if "anyOf" in schema:
        return frozenset().union(*map(_of_name, schema["anyOf"]))
    return frozenset(["number", "integer"] if schema["type"] == "number" else [schema["type"]])


def _entries(schema: dict[str, Any], keyword: str) -> list[tuple[str, Any]]:
    return list(found.items()) if isinstance(found := schema.get(keyword), dict) else []


def _items(schema: dict[str, Any], keyword: str) -> list[Any]:
    return found if isinstance(found := schema.get(keyword), list) else []


def _ordered(types: set[str]) -> tuple[str, ...]:
    """No types at all means that the schema is silent, or that a contradiction may be relaxed."""
    return tuple(name for name in JSON_TYPES if name in types) or JSON_TYPES
