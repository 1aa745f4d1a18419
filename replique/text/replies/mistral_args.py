"""The calls of Mistral's newer models: `[TOOL_CALLS]add[ARGS]{"a": 1}`, once for each call."""

import json
import re
from collections.abc import Mapping
from typing import Any

from replique.core.constraints import Concat, Constraint, Either, Regex
from replique.text.replies.parser import Reading, Scanner, Write
from replique.text.replies.tagged_calls import TaggedCalls
from replique.text.replies.tools import Tool

_CALL_ID = "[CALL_ID]"


class MistralArgs(TaggedCalls):
    name = "mistral_args"
    call_markers = ("[TOOL_CALLS]",)
    after_name = "[ARGS]"
    name_ends = ("[ARGS]", _CALL_ID)

    @classmethod
    def wrote(cls, prompt: str, call: Mapping[str, Any]) -> bool:
        return super().wrote(re.sub(rf"{re.escape(_CALL_ID)}\w+", "", prompt), call)

    @classmethod
    def _write_arguments(cls, arguments: Mapping[str, Any]) -> str:
        return json.dumps(arguments, ensure_ascii=False)

    def _after_name(self) -> list[Constraint]:
        # Some of these models make up an id. It is dropped, since ids follow from the request.
        call_id = Concat((*self._markers.constraints(_CALL_ID), Regex("[0-9A-Za-z]{9}", "tools")))
        return [Either((Concat(()), call_id)), *super()._after_name()]

    def _arguments(self, tool: Tool) -> Constraint:
        return tool.json_arguments

    def _parse_arguments(self, scanner: Scanner, tool: Tool, write: Write) -> Reading[None]:
        yield from scanner.skip_past(self._markers.scanned(self.after_name))
        yield from scanner.copy_json(write)
