"""The tools of a /v1/responses request. The model sees every kind as a function."""

from collections.abc import Iterator, Sequence
from itertools import count
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field

from replique.api.encoding import Json
from replique.core.constraints import Ebnf, Regex
from replique.errors import RequestError
from replique.frontend.fields import Fields, Text
from replique.frontend.tools import MAX_TOOLS, OfferedTool, Toolbox, ToolName, unwrap
from replique.text.replies.tools import INPUT_KEY, Tool, text_input_schema

TOOL_SEARCH = "tool_search"

_MAX_DEFINITIONS = 16 * MAX_TOOLS
"""Each search in the history may define its tools again."""
_DEFAULT_NAMESPACE = "functions"
# Prefixes of the types that OpenAI runs, or alone knows the schemas of.
_HOSTED = (
    *("web_search", "file_search", "code_interpreter", "image_generation", "computer", "mcp"),
    *("shell", "local_shell", "apply_patch", "programmatic_tool_calling", "clock", "video"),
)

Tools = Annotated[list[Json], Field(max_length=MAX_TOOLS, fail_fast=True)]


class Callee(NamedTuple):
    """A tool as its caller knows it."""

    type: Literal["function", "custom", "tool_search"]
    name: str
    namespace: str | None


class _Namespace(Fields):
    name: ToolName
    description: Text = ""
    tools: Tools


class _Format(Fields):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] | None = None
    definition: Text | None = None


class _Custom(Fields):
    name: ToolName
    description: Text | None = None
    format: _Format = _Format(type="text")


class _Chosen(Fields):
    name: ToolName
    namespace: Text | None = None


def function_name(name: str, namespace: str | None) -> str:
    """What the model calls a tool. Codex joins the names of MCP tools in the same way."""
    if not namespace or namespace == _DEFAULT_NAMESPACE:
        return name
    return f"{namespace.removesuffix('__')}__{name}"


class ResponsesTools:
    def __init__(self, tools: Sequence[Json]) -> None:
        self.callees: dict[str, Callee] = {}
        """By the name that the model calls."""
        self._offered: dict[str, OfferedTool] = {}
        self._warnings: list[str] = []
        self._definitions = count(1)
        self.add(tools, "tools")

    def add(self, tools: Sequence[Json], path: str) -> list[str]:
        """Offer these, in place of earlier tools of their names. Returns the names."""
        added: dict[str, Callee] = {}
        for callee, offered in self._read(tools, path, None):
            name = offered.tool.name
            if name in added:
                raise RequestError(f"{offered.path}.name", f"{name!r} names an earlier tool too")
            added[name], self._offered[name] = callee, offered
            if len(self._offered) > MAX_TOOLS:
                raise RequestError(offered.path, f"a request may have at most {MAX_TOOLS} tools")
        self.callees |= added
        return list(added)

    def toolbox(self, choice: Any, parallel: bool) -> Toolbox:
        if isinstance(choice, dict) and choice.get("type") != "allowed_tools":
            choice = self._as_function(choice, "tool_choice")
        elif isinstance(choice, dict) and isinstance(choice.get("tools"), list):
            choice = choice | {"tools": list(self._allowed(choice["tools"]))}
        toolbox = Toolbox.of(self._offered.values(), choice, parallel)
        toolbox.warnings.extend(self._warnings)
        return toolbox

    def _read(
        self, tools: Sequence[Json], within: str, namespace: str | None
    ) -> Iterator[tuple[Callee, OfferedTool]]:
        for index, given in enumerate(tools):
            kind: Any = given.get("type") or "function"
            path = f"{within}[{index}]"
            if next(self._definitions) > _MAX_DEFINITIONS:
                raise RequestError(path, f"tools may be defined at most {_MAX_DEFINITIONS} times")
            if kind == "namespace" and namespace is None:
                yield from self._read_namespace(_Namespace.parse(given, path), path)
            elif kind == "function":
                offered = OfferedTool.function(*unwrap(given, path))
                yield Callee(kind, offered.tool.name, namespace), _within(namespace, offered)
            elif kind == "custom":
                offered = _custom(_Custom.parse(given, path), path)
                yield Callee(kind, offered.tool.name, namespace), _within(namespace, offered)
            elif kind == TOOL_SEARCH and given.get("execution") == "client":
                definition, _ = unwrap({"name": kind, **given, "type": None, "execution": None}, "")
                yield Callee(kind, kind, None), OfferedTool.function(definition, path)
            elif _is_hosted(given):
                self._warnings.append(f"{path}: {kind!r:.40} is a hosted tool, so it is left out")
            else:
                raise RequestError(f"{path}.type", f"{kind!r:.40} is not supported")

    def _read_namespace(self, group: _Namespace, path: str) -> Iterator[tuple[Callee, OfferedTool]]:
        about = group.description and f"About the {group.name} tools: {group.description}"
        for callee, offered in self._read(group.tools, f"{path}.tools", group.name):
            if about:  # Said once, since an MCP server's may be long.
                own, about_all, about = offered.definition.get("description"), about, ""
                offered.definition["description"] = "\n\n".join(filter(None, [own, about_all]))
            yield callee, offered

    def _allowed(self, tools: Sequence[Any]) -> Iterator[Any]:
        if len(tools) > MAX_TOOLS:
            raise RequestError("tool_choice.tools", f"must have at most {MAX_TOOLS} entries")
        namespaces = []
        for index, given in enumerate(tools):
            if not isinstance(given, dict):
                yield given
            elif given.get("type") == "namespace":
                if (namespace := given.get("name")) not in namespaces:
                    namespaces.append(namespace)
                    callees = self.callees.items()
                    yield from ({"name": n} for n, each in callees if each.namespace == namespace)
            elif not _is_hosted(given) or self._is_client_search(given):
                yield self._as_function(given, f"tool_choice.tools[{index}]")

    def _as_function(self, choice: Json, path: str) -> Json:
        if self._is_client_search(choice):
            return {"name": TOOL_SEARCH}
        if _is_hosted(choice):
            raise RequestError(f"{path}.type", "a hosted tool cannot be called; offer a function")
        if "function" in choice or choice.get("type") not in (None, "function", "custom"):
            return choice
        chosen = _Chosen.parse(choice, path)
        name = function_name(chosen.name, chosen.namespace)
        if name in self.callees:
            return {"name": name}
        # OpenAI's tool_choice has no namespace, so a name that only one tool has is enough.
        alike = [each for each, callee in self.callees.items() if callee.name == name]
        if len(alike) != 1:
            reason = "is in several namespaces; give one" if alike else "is not one of the tools"
            raise RequestError(f"{path}.name", f"{chosen.name!r} {reason}")
        return {"name": alike[0]}

    def _is_client_search(self, choice: Json) -> bool:
        return choice.get("type") == TOOL_SEARCH and TOOL_SEARCH in self.callees


def _is_hosted(tool: Json) -> bool:
    kind = tool.get("type")
    return isinstance(kind, str) and kind.startswith((*_HOSTED, TOOL_SEARCH))


def _within(namespace: str | None, offered: OfferedTool) -> OfferedTool:
    name = function_name(offered.tool.name, namespace)
    definition = offered.definition | {"name": name}
    return offered._replace(definition=definition, tool=offered.tool._replace(name=name))


def _custom(custom: _Custom, path: str) -> OfferedTool:
    form, field, parameters = custom.format, f"{path}.format.definition", text_input_schema()
    grammar: Regex | Ebnf | None = None
    if form.type == "grammar":
        if form.syntax is None or form.definition is None:
            missing = "syntax" if form.syntax is None else "definition"
            raise RequestError(f"{path}.format.{missing}", "is required")
        grammar = (Regex if form.syntax == "regex" else Ebnf)(form.definition, field)
        # Codex describes its patches nowhere else.
        what = "regex" if form.syntax == "regex" else "Lark grammar"
        shown = form.definition
        if form.syntax == "lark":  # A model would copy the line ends of a file saved on Windows.
            shown = shown.removeprefix("\ufeff").replace("\r\n", "\n")
        described = f"Text that matches this {what}:\n{shown}"
        parameters["properties"][INPUT_KEY]["description"] = described
    definition = {"name": custom.name, "description": custom.description, "parameters": parameters}
    given = {key: value for key, value in definition.items() if value is not None}
    return OfferedTool(given, Tool.with_text_input(custom.name, grammar, field), path)
