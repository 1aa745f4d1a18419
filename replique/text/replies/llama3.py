"""Llama 3's calls: `{"name": "add", "parameters": {"a": 1}}`, perhaps after `<|python_tag|>`."""

from replique.text.replies.json_calls import JsonCalls


class Llama3(JsonCalls):
    name = "llama3_json"
    call_markers = ("<|python_tag|>",)
    leads = ("",)
    separator = "; "
    ending = ""
    arguments_key = "parameters"
    name_prefixes = ('{"name":', '{"type": "function", "name":')
    marker_is_optional = True
