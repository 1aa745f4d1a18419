"""A request's tools and `tool_choice`, nested as in chat or flat as in the Responses API."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field

from replique.errors import RequestError
from replique.frontend.fields import Fields, Text, check_names
from replique.frontend.structured import json_schema
from replique.text.tools.grammar import Function

MAX_TOOLS = 512

_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}
_OTHER_SCHEMA_NAMES = dict.fromkeys(
    ("input_schema", "inputSchema", "schema"), "is not a known option; did you mean parameters?"
)


class _Definition(Fields):
    name: Annotated[Text, Field(min_length=1, max_length=256)]
    description: Text | None = None
    parameters: dict[str, Any] | None = None


@dataclass(frozen=True, slots=True)
class Toolbox:
    shown: list[dict[str, Any]]
    """The definitions for the prompt, with their keys in the caller's order."""
    callable: list[Function]
    forced: bool = False
    named: bool = False

    @classmethod
    def read(cls, tools: list[dict[str, Any]], choice: Any) -> "Toolbox":
        shown, functions = [], {}
        for index, tool in enumerate(tools):
            definition, path = _unwrap(tool, f"tools[{index}]")
            function = _function(definition, path)
            if function.name in functions:
                raise RequestError(f"{path}.name", f"{function.name!r} names an earlier tool too")
            functions[function.name] = function
            shown.append({"type": "function", "function": definition})

        if choice == "none" or (choice == "auto" and not tools):
            return cls([], [])
        if not tools:
            raise RequestError("tool_choice", "needs tools to choose from")
        if choice in ("auto", "required", "any"):
            return cls(shown, list(functions.values()), forced=choice != "auto")
        if not isinstance(choice, dict):
            raise RequestError("tool_choice", 'must be "none", "auto", "required" or a named tool')
        if choice.get("type") != "allowed_tools":
            return cls(shown, [_chosen(choice, "tool_choice", functions)], forced=True, named=True)
        allowed, forced = _allowed(choice, functions)
        return cls(shown, allowed, forced)


def _unwrap(tool: Any, path: str) -> tuple[dict[str, Any], str]:
    if not isinstance(tool, dict):
        raise RequestError(path, "must be an object")
    if tool.get("type") not in (None, "function"):
        raise RequestError(
            f"{path}.type", f"only functions are supported, not {tool['type']!r:.40}"
        )
    if "function" in tool:
        tool, path = tool["function"], f"{path}.function"
        if not isinstance(tool, dict):
            raise RequestError(path, "must be an object")
    return {key: item for key, item in tool.items() if key != "type" and item is not None}, path


def _function(definition: dict[str, Any], path: str) -> Function:
    check_names(definition, _Definition.model_fields, _OTHER_SCHEMA_NAMES, path)
    parsed = _Definition.parse(definition, path)
    schema = parsed.parameters or _NO_PARAMETERS
    kinds = schema.get("type", "object")
    if kinds != "object" and not (isinstance(kinds, list) and "object" in kinds):
        raise RequestError(f"{path}.parameters.type", 'must be "object"')
    return Function(parsed.name, json_schema({**schema, "type": "object"}, f"{path}.parameters"))


def _chosen(choice: Any, path: str, functions: Mapping[str, Function]) -> Function:
    definition, path = _unwrap(choice, path)
    name = _Definition.parse(definition, path).name
    if name not in functions:
        raise RequestError(f"{path}.name", f"{name!r} is not one of the tools")
    return functions[name]


def _allowed(
    choice: dict[str, Any], functions: Mapping[str, Function]
) -> tuple[list[Function], bool]:
    path = "tool_choice.allowed_tools" if "allowed_tools" in choice else "tool_choice"
    subset = choice.get("allowed_tools", choice)
    if not isinstance(subset, dict) or subset.get("mode") not in ("auto", "required"):
        raise RequestError(f"{path}.mode", 'must be "auto" or "required"')
    if not isinstance(subset.get("tools"), list) or not subset["tools"]:
        raise RequestError(f"{path}.tools", "must list at least one tool")
    chosen = (
        _chosen(tool, f"{path}.tools[{index}]", functions)
        for index, tool in enumerate(subset["tools"])
    )
    return list(dict.fromkeys(chosen)), subset["mode"] == "required"
