"""The tools of a /v1/messages request, and its `tool_choice`."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from pydantic import Field

from replique.api.encoding import Json
from replique.errors import RequestError
from replique.frontend.fields import Fields, Flag, Text, check_names
from replique.frontend.tools import MAX_TOOLS, OfferedTool, Toolbox, ToolName

# Such as web_search_20250305 or bash_20250124. Anthropic runs them, or alone knows their schemas.
_ANTHROPIC_TOOL = re.compile(r"\w+_\d{8}|mcp_toolset|tool_search_tool_(regex|bm25)")
_OTHER_SHAPES = dict.fromkeys(
    ("parameters", "function", "inputSchema"), "is not a known option; did you mean input_schema?"
)


class _Tool(Fields):
    type: Literal["custom"] = "custom"
    name: ToolName
    description: Text | None = None
    input_schema: Json | None = None
    input_examples: list[Json] = Field(default_factory=list, max_length=128, fail_fast=True)
    strict: Flag | None = None
    defer_loading: Flag = False
    allowed_callers: list[Text] = Field(default=["direct"], fail_fast=True)

    def offered(self, path: str) -> OfferedTool:
        examples = [
            f"Example: {json.dumps(each, ensure_ascii=False)}" for each in self.input_examples
        ]
        definition = {
            "name": self.name,
            "description": "\n".join(filter(None, [self.description, *examples])) or None,
            "parameters": self.input_schema,
            "strict": self.strict,
        }
        given = {key: value for key, value in definition.items() if value is not None}
        return OfferedTool.function(given, path, "input_schema")


class _Choice(Fields):
    type: Literal["auto", "any", "tool", "none"]
    name: ToolName | None = None
    disable_parallel_tool_use: Flag = False


class MessagesTools:
    """The conversation may load a deferred tool, define another or take one away."""

    def __init__(self, tools: Sequence[Json]) -> None:
        self._defined: dict[str, tuple[_Tool, str]] = {}
        self._is_shown: dict[str, bool] = {}
        self._left_out: set[str] = set()
        self._warnings: list[str] = []
        self._defers = True
        for index, tool in enumerate(tools):
            self.define(tool, f"tools[{index}]")

    def define(self, given: Mapping[str, Any], path: str, *, replaces: bool = False) -> None:
        if len(self._defined) + len(self._warnings) >= MAX_TOOLS:
            raise RequestError(path, f"a request may have at most {MAX_TOOLS} tools")
        kind = given.get("type")
        if isinstance(kind, str) and _ANTHROPIC_TOOL.fullmatch(kind):
            # With the search gone, nothing would ever load the deferred tools.
            self._defers &= not kind.startswith("tool_search")
            self._leave_out(given.get("name"), f"{path}: {kind!r:.60} is Anthropic's own tool")
            return
        check_names(given, _Tool.names(), _OTHER_SHAPES, path)
        tool = _Tool.parse(given, path)
        if tool.name in self._defined and not replaces:
            raise RequestError(f"{path}.name", f"{tool.name!r} names an earlier tool too")
        if "direct" not in tool.allowed_callers:
            self._leave_out(tool.name, f"{path}: only hosted code may call this tool")
            return
        self._defined[tool.name] = tool, path
        if replaces:
            self.show(tool.name)

    def show(self, name: str, is_shown: bool = True) -> None:
        self._is_shown[name] = is_shown

    def toolbox(self, tool_choice: Any, parallel: bool) -> Toolbox:
        choice = _Choice.parse(tool_choice, "tool_choice")
        chosen: str | Json = choice.type
        if choice.type == "tool":
            if choice.name is None:
                raise RequestError("tool_choice.name", "is required")
            if choice.name in self._left_out:
                raise RequestError("tool_choice.name", "Anthropic's own tools cannot be called")
            self._is_shown.setdefault(choice.name, True)
            chosen = {"name": choice.name}
        shown = (
            tool.offered(path)
            for name, (tool, path) in self._defined.items()
            if self._is_shown.get(name, not (tool.defer_loading and self._defers))
        )
        toolbox = Toolbox.of(shown, chosen, parallel and not choice.disable_parallel_tool_use)
        toolbox.warnings.extend(self._warnings)
        return toolbox

    def _leave_out(self, name: Any, reason: str) -> None:
        self._warnings.append(f"{reason}, so it is left out")
        if isinstance(name, str):
            self._left_out.add(name)
