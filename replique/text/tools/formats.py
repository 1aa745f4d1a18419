"""How each model family writes a tool call.

All of them write a marker and then JSON objects with a name and arguments, so a format is data.
"""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from replique.errors import StartupError


@dataclass(frozen=True, slots=True)
class ToolFormat:
    name: str
    markers: tuple[str, ...]
    """What opens the calls, as text or as a control token. Prompts use the first."""
    leads: tuple[str, ...]
    """What may stand between the marker and the first object. Prompts use the first."""
    separator: str
    ending: str
    arguments_key: str = "arguments"
    name_prefixes: tuple[str, ...] = ('{"name":',)
    """How an object may begin, up to the name."""
    arguments_first: bool = False
    """Whether the arguments may also come before the name."""
    bare: bool = False
    """Whether the marker may be left out, when the reply is nothing but calls."""

    @property
    def opening(self) -> str:
        """What a prompt writes before the first object."""
        return ("" if self.bare else self.markers[0]) + self.leads[0]

    def write(self, calls: Iterable[Mapping[str, Any]]) -> str:
        """Calls, each with a "name" and "arguments", as the model would have written them."""
        objects = ({"name": call["name"], self.arguments_key: call["arguments"]} for call in calls)
        written = (json.dumps(each, ensure_ascii=False) for each in objects)
        return self.opening + self.separator.join(written) + self.ending


HERMES = ToolFormat(
    "hermes",
    markers=("<tool_call>",),
    leads=("\n",),
    separator="\n</tool_call>\n<tool_call>\n",
    ending="\n</tool_call>",
)
LLAMA3 = ToolFormat(
    "llama3_json",
    markers=("<|python_tag|>",),
    leads=("",),
    separator="; ",
    ending="",
    arguments_key="parameters",
    name_prefixes=('{"name":', '{"type": "function", "name":'),
    bare=True,
)
MISTRAL = ToolFormat(
    "mistral", markers=("[TOOL_CALLS]",), leads=("[", " ["), separator=", ", ending="]"
)
GRANITE = ToolFormat(
    "granite",
    markers=("<tool_call>", "<|tool_call|>"),
    leads=("[",),
    separator=", ",
    ending="]",
    arguments_first=True,
)

# The names that vLLM and SGLang give these formats.
_BY_NAME = {
    "hermes": HERMES,
    "qwen": HERMES,
    "qwen25": HERMES,
    "llama3": LLAMA3,
    "llama3_json": LLAMA3,
    "mistral": MISTRAL,
    "granite": GRANITE,
}
_BY_TEMPLATE_TEXT = {
    "[TOOL_CALLS]": MISTRAL,
    "<tool_call>": HERMES,
    "<|tool_call|>": GRANITE,
    "<|start_header_id|>": LLAMA3,
}


def choose_format(name: str | None, template_source: str) -> ToolFormat:
    """The named format, or else the one that the template mentions, or else Hermes."""
    if name in (None, "auto"):
        mentioned = (each for text, each in _BY_TEMPLATE_TEXT.items() if text in template_source)
        return next(mentioned, HERMES)
    if name not in _BY_NAME:
        raise StartupError(f"There is no tool call parser {name!r}; use {', '.join(_BY_NAME)}.")
    return _BY_NAME[name]
