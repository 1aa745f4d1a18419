"""The tools that a reply may call."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from replique.core.constraints import Concat, Constraint, Ebnf, JsonSchema, Regex
from replique.text.replies.markers import literal
from replique.text.replies.parser import Scanner, Write

INPUT_KEY = "input"

# Whole characters and escapes, with both halves of a surrogate pair.
_DECODABLE = re.compile(r'(?:[^"\\]+|\\[^u]|\\u[dD][89abAB]..\\u....|\\u(?![dD][89abAB])....)*+')


class Tool(NamedTuple):
    name: str
    arguments: JsonSchema
    takes_text: bool = False
    """Whether a call's part holds the text of its one argument, in place of a JSON object."""
    input_grammar: Ebnf | None = None
    """What that text must match, where no schema can say it."""

    @classmethod
    def with_text_input(cls, name: str, grammar: Regex | Ebnf | None, field: str) -> "Tool":
        """A tool whose input is plain text, which matches `grammar` if there is one.

        Models know only functions, so they see and write it as one with `text_input_schema()`.
        """
        schema = text_input_schema()
        if isinstance(grammar, Regex):
            schema["properties"][INPUT_KEY]["pattern"] = f"^(?:{grammar.pattern})$"
        arguments = JsonSchema(json.dumps(schema), field, listed_keys_only=True)
        return cls(name, arguments, True, grammar if isinstance(grammar, Ebnf) else None)

    @property
    def json_arguments(self) -> Constraint:
        """Its arguments, for the formats that write them as JSON."""
        if self.input_grammar is None:
            return self.arguments
        text = replace(self.input_grammar, as_json_string=True)
        return Concat((literal(f'{{"{INPUT_KEY}":'), Regex(" ?", "tools"), text, literal("}")))


@dataclass(frozen=True, slots=True)
class ToolChoice:
    allowed: Sequence[Tool] = ()
    required: bool = False
    parallel: bool = True
    is_off: bool = False
    """The prompt lists tools, and none may be called."""


def text_input_schema() -> dict[str, Any]:
    properties = {INPUT_KEY: {"type": "string"}}
    return {"type": "object", "properties": properties, "required": [INPUT_KEY]}


def start_call(scanner: Scanner, name: str, tools: Sequence[Tool]) -> Write:
    """Start a call's part. Its arguments go, as JSON, to the function that this returns."""
    scanner.start_call(name)
    if any(tool.takes_text and tool.name == name for tool in tools):
        return _InputDecoder(scanner.write_arguments).write
    return scanner.write_arguments


class _InputDecoder:
    """Reads `{"input": "..."}` as it arrives, and passes on the string's decoded text."""

    def __init__(self, write: Write) -> None:
        self._write = write
        self._quotes_to_skip = 3
        self._pending = ""

    def write(self, text: str) -> None:
        while self._quotes_to_skip and text:
            _, quote, text = text.partition('"')
            self._quotes_to_skip -= len(quote)
        self._pending += text
        ready = _DECODABLE.match(self._pending)
        assert ready is not None
        self._pending = self._pending[ready.end() :]
        self._write(json.loads(f'"{ready[0]}"', strict=False))
