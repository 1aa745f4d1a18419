"""A request's tools and `tool_choice`, nested as in chat or flat as in the Responses API."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any, NamedTuple

from pydantic import Field

from replique.errors import RequestError
from replique.frontend.fields import Fields, Flag, Text, check_names
from replique.frontend.structured import json_schema
from replique.text.replies.tools import Tool, ToolChoice

MAX_TOOLS = 512
MAX_SCHEMA_CHARACTERS = 4 * 2**20
"""Of all tools together: about a million tokens."""

ToolName = Annotated[Text, Field(min_length=1, max_length=256)]

_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}
_OBJECT_TYPE = re.compile(r"(object|dict|mapping|any)\b", re.IGNORECASE)
_OTHER_SCHEMA_NAMES = dict.fromkeys(
    ("input_schema", "inputSchema", "schema"), "is not a known option; did you mean parameters?"
)


class _Definition(Fields):
    name: ToolName
    description: Text | None = None
    parameters: dict[str, Any] | None = None
    strict: Flag = False


class OfferedTool(NamedTuple):
    definition: dict[str, Any]
    """The function that the prompt shows, with its keys in the caller's order."""
    tool: Tool
    path: str
    warnings: tuple[str, ...] = ()

    @classmethod
    def function(
        cls, definition: dict[str, Any], path: str, schema_key: str = "parameters"
    ) -> "OfferedTool":
        """`schema_key` is what the caller's API calls `parameters`, for errors."""
        check_names(definition, _Definition.model_fields, _OTHER_SCHEMA_NAMES, path)
        parsed = _Definition.parse(definition, path)
        schema, field = parsed.parameters or _NO_PARAMETERS, f"{path}.{schema_key}"
        warnings = []
        if not _may_be_object(schema.get("type")):
            if parsed.strict:
                raise RequestError(f"{field}.type", 'must be "object"')
            warnings.append(f"{field}.type: is not enforced (arguments are always an object)")
        schema = schema | {"type": "object"}
        schema.pop("nullable", None)
        arguments = json_schema(schema, field)
        arguments = replace(arguments, any_key_order=True, relax=not parsed.strict)
        return cls(definition, Tool(parsed.name, arguments), path, tuple(warnings))


def _may_be_object(types: Any) -> bool:
    names = types if isinstance(types, list) else ["object" if types is None else types]
    return any(isinstance(name, str) and _OBJECT_TYPE.match(name) for name in names)


@dataclass(frozen=True, slots=True)
class Toolbox:
    definitions: list[dict[str, Any]]
    """For the prompt."""
    choice: ToolChoice
    warnings: list[str]

    @classmethod
    def read(cls, tools: list[dict[str, Any]], choice: Any, parallel: bool) -> "Toolbox":
        unwrapped = (unwrap(tool, f"tools[{index}]") for index, tool in enumerate(tools))
        return cls.of((OfferedTool.function(*each) for each in unwrapped), choice, parallel)

    @classmethod
    def of(cls, tools: Iterable[OfferedTool], choice: Any, parallel: bool) -> "Toolbox":
        definitions, by_name, warnings = [], {}, list[str]()
        room = MAX_SCHEMA_CHARACTERS
        for definition, tool, path, its_warnings in tools:
            if (room := room - len(tool.arguments.source)) < 0:
                reason = f"takes the tools' schemas past {MAX_SCHEMA_CHARACTERS} characters"
                raise RequestError(path, f"{reason}; offer fewer")
            if tool.name in by_name:
                raise RequestError(f"{path}.name", f"{tool.name!r} names an earlier tool too")
            by_name[tool.name] = tool
            warnings += its_warnings
            definitions.append({"type": "function", "function": definition})
        return cls(definitions, _tool_choice(choice, by_name, parallel), warnings)


def _tool_choice(choice: Any, tools: Mapping[str, Tool], parallel: bool) -> ToolChoice:
    if choice == "none" or (choice == "auto" and not tools):
        return ToolChoice(is_off=bool(tools))
    if not tools:
        raise RequestError("tool_choice", "needs tools to choose from")
    if choice in ("auto", "required", "any"):
        return ToolChoice(list(tools.values()), choice != "auto", parallel)
    if not isinstance(choice, dict):
        raise RequestError("tool_choice", 'must be "none", "auto", "required" or a named tool')
    if choice.get("type") != "allowed_tools":
        return ToolChoice([_chosen(choice, "tool_choice", tools)], required=True, parallel=False)
    return ToolChoice(*_allowed(choice, tools), parallel)


def unwrap(tool: Any, path: str) -> tuple[dict[str, Any], str]:
    """A function's definition and its path, whether it is nested or flat."""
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


def _chosen(choice: Any, path: str, tools: Mapping[str, Tool]) -> Tool:
    definition, path = unwrap(choice, path)
    name = _Definition.parse(definition, path).name
    if name not in tools:
        raise RequestError(f"{path}.name", f"{name!r} is not one of the tools")
    return tools[name]


def _allowed(choice: dict[str, Any], tools: Mapping[str, Tool]) -> tuple[list[Tool], bool]:
    path = "tool_choice.allowed_tools" if "allowed_tools" in choice else "tool_choice"
    subset = choice.get("allowed_tools", choice)
    if not isinstance(subset, dict) or subset.get("mode") not in ("auto", "required"):
        raise RequestError(f"{path}.mode", 'must be "auto" or "required"')
    if not isinstance(subset.get("tools"), list) or not subset["tools"]:
        raise RequestError(f"{path}.tools", "must list at least one tool")
    chosen = (
        _chosen(tool, f"{path}.tools[{index}]", tools) for index, tool in enumerate(subset["tools"])
    )
    return list(dict.fromkeys(chosen)), subset["mode"] == "required"
