"""Small conversations that show, once at start, what a chat template prints."""

from collections.abc import Mapping, Sequence
from typing import Any

from replique.text.template import ChatTemplate, Message, TemplateRefusal

PROBE_TOOL = {
    "type": "function",
    "function": {
        "name": "probe_tool",
        "description": "A tool.",
        "parameters": {"type": "object", "properties": {}},
    },
}


def call_id(number: int) -> str:
    return f"call{number:05}"  # Mistral's templates insist on nine letters and digits.


def probe_message(role: str, index: int = 0) -> Message:
    answers = {"tool_call_id": call_id(1)} if role == "tool" else {}
    return {"role": role, "content": f"probe_text_{index}", **answers}


def probe_call(*functions: Mapping[str, Any]) -> Message:
    """An assistant's message that makes these calls, each with a "name" and "arguments"."""
    calls = [
        {"id": call_id(number), "type": "function", "function": function}
        for number, function in enumerate(functions, 1)
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def try_render(
    template: ChatTemplate,
    messages: Sequence[Message],
    tools: Sequence[Mapping[str, Any]] = (PROBE_TOOL,),
    **settings: Any,
) -> str:
    """The prompt, or "" if the template refuses."""
    try:
        return template.render(messages, tools, **settings)
    except TemplateRefusal:
        return ""
