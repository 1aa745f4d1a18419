"""Decides what happens to a keyword that cannot be enforced: a refusal, or a warning."""

from collections.abc import Hashable

from replique.errors import encodable
from replique.grammar_service.compiler.schema.document import Node, SchemaError
from replique.grammar_service.compiler.schema.shapes import Arrays, Numbers, Objects, Shape, Strings

TOO_COSTLY = "it takes too much work to compile"

_KEYWORDS_BY_TYPE = {
    Strings: "minLength maxLength pattern format",
    Numbers: "minimum maximum exclusiveMinimum exclusiveMaximum multipleOf",
    Arrays: "minItems maxItems prefixItems items additionalItems unevaluatedItems contains "
    "uniqueItems",
    Objects: "minProperties maxProperties properties patternProperties additionalProperties "
    "unevaluatedProperties propertyNames required dependencies dependentRequired dependentSchemas",
}
_TYPE_OF = {name: kind for kind, names in _KEYWORDS_BY_TYPE.items() for name in names.split()}


class Relaxer:
    """A relaxed keyword is neither enforced nor negated, so no valid value is lost with it."""

    def __init__(self, is_enabled: bool, costly_lexemes: set[Hashable]) -> None:
        self.is_enabled = is_enabled
        self.warnings: dict[Node, str] = {}
        """The keywords that this attempt has relaxed, with the reasons."""
        self.skipped: dict[Node, str] = {}
        """Keywords to relax unseen, because an earlier attempt failed on them."""
        self.skipped_names: dict[str, str] = {}
        """The same for every keyword of these names."""
        self.costly_lexemes = costly_lexemes
        """The lexemes that ran out of work. All the schemas of one request share it."""

    def relax(self, node: Node, reason: str) -> None:
        """Raises unless relaxing is enabled."""
        if not self.is_enabled:
            node.refuse(reason)
        self.warnings.setdefault(node, encodable(reason))

    def recover(self, node: Node, error: SchemaError) -> None:
        """Relax `node` for an error found in it. An exceeded limit needs a new attempt instead."""
        if error.limit or not self.is_enabled:
            raise error
        self.relax(node, error.reason)

    def skips(self, keyword: Node) -> bool:
        if reason := self.skipped.get(keyword) or self.skipped_names.get(str(keyword.key)):
            self.relax(keyword, reason)
        return bool(reason)


def without_keyword(shapes: list[Shape], name: str, positive: bool) -> list[Shape]:
    """Any value may satisfy a relaxed keyword, and any of the type that it is about may fail it."""
    kind = None if positive else _TYPE_OF.get(name)
    return [shape for shape in shapes if kind is None or type(shape) is kind]
