"""Parses a schema into nodes that know their paths, and resolves `$ref`, `$id` and anchors."""

import json
import re
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NoReturn
from urllib.parse import unquote, urljoin

from replique.errors import GrammarError, encodable
from replique.grammar_service.compiler.limits import Limits
from replique.grammar_service.compiler.work import LimitExceeded, Meter, Refusal

_DRAFT = re.compile(r"json-schema\.org/draft-0([3-7])/")
_LATEST_DRAFT = 2020
_DATA = frozenset(["const", "default", "enum", "examples"])
_MAPS = frozenset(
    ["$defs", "definitions", "dependencies", "dependentSchemas", "patternProperties", "properties"]
)
_BASE = "https://schema.invalid/"  # For a document with no address of its own. Nothing is fetched.


class Node:
    __slots__ = ("_children", "depth", "key", "parent", "value")

    def __init__(self, value: Any, parent: "Node | None", key: str | int | None) -> None:
        self.value = value
        self.parent = parent
        self.key = key
        self.depth: int = parent.depth + 1 if parent else 0
        self._children: dict[object, Node] | None = None

    def __getitem__(self, key: str | int) -> "Node":
        return self._child(key, self.value[key], key)

    def has(self, keyword: str) -> bool:
        """Generators write null for a keyword that they leave out. Only `const` can mean it."""
        return self.value.get(keyword) is not None or (keyword == "const" and keyword in self.value)

    def derived(self, name: object, schema: Any) -> "Node":
        """A subschema that we made from this node. Errors in it are reported at this node."""
        return self._child((name,), schema, None)

    def items(self) -> list[tuple[str, "Node"]]:
        self.expect(dict, "an object")
        return [(key, self._child(key, value, key)) for key, value in self.value.items()]

    def elements(self) -> list["Node"]:
        self.expect(list, "an array")
        return [self._child(index, value, index) for index, value in enumerate(self.value)]

    def expect(self, kind: type, description: str) -> Any:
        return self.value if type(self.value) is kind else self.refuse(f"must be {description}")

    def refuse(self, reason: object) -> NoReturn:
        raise SchemaError(self, reason) from None

    def path(self) -> str:
        path, node = "", self
        while node.parent:
            step = f"[{node.key}]" if isinstance(node.key, int) else f".{node.key}"
            path, node = step + path if node.key is not None else "", node.parent
        return encodable(f"{node.key}{path}")

    def release(self) -> None:
        """Break the tree's reference cycles, which a pod does not collect. Paths stay valid."""
        pending = [self]
        for node in pending:
            pending += (node._children or {}).values()
            node._children = None

    def _child(self, name: object, value: Any, key: str | int | None) -> "Node":
        if self._children is None:
            self._children = {}
        if (child := self._children.get(name)) is None:
            child = self._children[name] = Node(value, self, key)
        return child


class SchemaError(Exception):
    """A refusal, with what attempts.py needs in order to find a keyword to relax."""

    def __init__(self, node: Node, reason: object) -> None:
        super().__init__()
        self.node = node
        self.reason = encodable(str(reason))
        self.limit = reason.name if isinstance(reason, LimitExceeded) else ""
        self.suspects: list[Node] = []
        """The keywords that were being read, from the innermost out."""
        self.lexeme: Hashable = None
        """The name of a lexeme that took most of the work."""


class Unsatisfiable(SchemaError):
    def __init__(self, node: Node, reason: str, suspects: list[Node]) -> None:
        super().__init__(node, reason)
        self.suspects = suspects


def blamed(keyword: Node, error: Refusal | SchemaError) -> SchemaError:
    """The error with `keyword` among its suspects, and as its path if it had none."""
    found = error if isinstance(error, SchemaError) else SchemaError(keyword, error)
    found.suspects.append(keyword)
    return found


@contextmanager
def blaming(keyword: Node) -> Iterator[None]:
    try:
        yield
    except (Refusal, SchemaError) as error:
        raise blamed(keyword, error) from None


class Document:
    def __init__(self, source: str, field: str, limits: Limits, meter: Meter) -> None:
        self.limits = limits
        self.meter = meter
        meter.spend(source.count(",") // 16)  # Parsing costs a step for every 16 values.
        try:
            self.root = Node(_parse(source), None, field)
        except ValueError as error:
            raise GrammarError(field, f"is not JSON: {error}") from None
        except RecursionError:
            raise LimitExceeded("nests too deeply", "depth", limits.depth) from None
        named = self.root.value.get("$schema") if isinstance(self.root.value, dict) else None
        found = _DRAFT.search(named) if isinstance(named, str) else None
        self.draft = int(found[1]) if found else _LATEST_DRAFT
        self._id = "id" if self.draft <= 4 else "$id"
        self._targets: dict[Node, Node] = {}

    def resolve(self, reference: Node) -> Node:
        """Where a `$ref`, `$dynamicRef` or `$recursiveRef` leads."""
        if reference not in self._targets:
            try:
                self._targets[reference] = self._resolve(reference)
            except ValueError:
                reference.refuse("is not a valid URI, or stands under an $id that is not")
        return self._targets[reference]

    def _resolve(self, reference: Node) -> Node:
        address, _, fragment = reference.expect(str, "a string").partition("#")
        self.meter.spend(len(reference.value) // 64)
        fragment = unquote(fragment)
        assert reference.parent is not None
        resource: Node | None = self._resource_of(reference.parent)
        if address:
            resource = self._index.get(urljoin(self._address_of(reference.parent), address))
        if resource is None:
            reference.refuse("remote references are never fetched; copy the schema into $defs")
        if reference.key != "$ref":
            anchors = self._index.get(("dynamic", fragment), [])
            if len(anchors) > 1:
                reference.refuse("is enforced only when one schema has the anchor; use $ref")
        if fragment and not fragment.startswith("/"):
            target = self._index.get((resource, fragment))
        else:
            # Many schemas give ids to their parts, yet write pointers from the document's root.
            target = _follow(resource, fragment) or (not address and _follow(self.root, fragment))
        return target or reference.refuse(f"{reference.value!r} leads to nothing in this schema")

    def _own_address(self, node: Node) -> str:
        value = node.value
        if not isinstance(value, dict) or (self.draft <= 7 and node.has("$ref") and node.parent):
            return ""
        named = value.get(self._id)
        return named.partition("#")[0] if isinstance(named, str) else ""

    def _resource_of(self, node: Node) -> Node:
        while node.parent and not self._own_address(node):
            node = node.parent
        return node

    def _address_of(self, node: Node) -> str:
        self.meter.spend(5)
        resource = self._resource_of(node)
        outer = self._address_of(resource.parent) if resource.parent else _BASE
        self.meter.spend(len(outer + self._own_address(resource)) // 16)
        return urljoin(outer, self._own_address(resource))

    @cached_property
    def _index(self) -> dict[object, Any]:
        """Resources by address, anchors by resource and name, and the dynamic anchors by name."""
        index: dict[object, Any] = {self._address_of(self.root): self.root}
        found = [self.root]
        for node in found:
            self.meter.spend(1 + len(node.value) // 2 if isinstance(node.value, list | dict) else 1)
            if isinstance(node.value, list):
                found += node.elements()
            if not isinstance(node.value, dict):
                continue
            if self._own_address(node):
                index.setdefault(self._address_of(node), node)
            for key, value in node.value.items():
                if key in _MAPS and isinstance(value, dict):
                    found += [child for _, child in node[key].items()]
                elif isinstance(value, dict | list) and key not in _DATA:
                    found.append(node[key])
                elif isinstance(value, str) and key in ("$anchor", "$dynamicAnchor", self._id):
                    name = value.partition("#")[2] if key == self._id else value
                    index.setdefault((self._resource_of(node), name), node)
                if key in ("$dynamicAnchor", "$recursiveAnchor"):
                    name = value if isinstance(value, str) else ""
                    index.setdefault(("dynamic", name), []).append(node)
        return index


def _follow(node: Node, pointer: str) -> Node | None:
    for step in pointer.split("/")[1:]:
        step = step.replace("~1", "/").replace("~0", "~")
        if isinstance(node.value, dict) and step in node.value:
            node = node[step]
        elif isinstance(node.value, list) and step.isdecimal() and int(step) < len(node.value):
            node = node[int(step)]
        else:
            return None
    return node


def _parse(source: str) -> Any:
    """The parser holds the GIL until it calls Python, so the slow numbers go through lambdas."""
    return json.loads(
        source,
        parse_float=lambda text: float(text),
        parse_int=lambda text: int(text),
        parse_constant=_no_constant,
    )


def _no_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON number")
