"""The calls of Mistral's older models: `[TOOL_CALLS][{"name": "add", "arguments": {"a": 1}}]`."""

from replique.text.replies.json_calls import JsonCalls


class Mistral(JsonCalls):
    name = "mistral"
    call_markers = ("[TOOL_CALLS]",)
    leads = ("[", " [")
    separator = ", "
    ending = "]"
