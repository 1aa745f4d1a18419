"""Hermes's calls, which Qwen2.5, Qwen3 and SmolLM3 write too.

<tool_call>
{"name": "add", "arguments": {"a": 1}}
</tool_call>
"""

from replique.text.replies.json_calls import JsonCalls


class Hermes(JsonCalls):
    name = "hermes"
    call_markers = ("<tool_call>",)
    leads = ("\n",)
    separator = "\n</tool_call>\n<tool_call>\n"
    ending = "\n</tool_call>"
