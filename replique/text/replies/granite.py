"""Granite's calls: `<tool_call>[{"name": "add", "arguments": {"a": 1}}]`, keys in either order."""

from replique.text.replies.json_calls import JsonCalls


class Granite(JsonCalls):
    name = "granite"
    call_markers = ("<tool_call>", "<|tool_call|>")
    leads = ("[",)
    separator = ", "
    ending = "]"
    allows_arguments_first = True
