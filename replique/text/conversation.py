"""Rewrites a conversation so that a chat template prints all of it.

Templates drop or refuse what their model was not trained on: tools, earlier calls, a second system
message. Each template is probed once, and only what it cannot print is rewritten, so every other
prompt is the one that transformers builds.
"""

import json
from collections.abc import Mapping, Sequence
from itertools import count, groupby
from typing import Any

from replique.text.replies.base import ReplyFormat
from replique.text.template import ChatTemplate, Message, TemplateRefusal

_Tools = Sequence[Mapping[str, Any]]

_PROBE_TOOL = {
    "type": "function",
    "function": {
        "name": "probe_tool",
        "description": "A tool.",
        "parameters": {"type": "object", "properties": {}},
    },
}


class ConversationAdapter:
    def __init__(self, template: ChatTemplate, reply_format: ReplyFormat) -> None:
        self._template = template
        self._format = reply_format
        self._prints_system = self._prints("system", "user")
        self._prints_later_system = self._prints(
            "system", "system", "user", "assistant", "system", "user"
        )
        self._prints_repeated_roles = self._prints("user", "user", "assistant", "assistant", "user")
        self._prints_tools = "probe_tool" in self._try([_probe("user", 0)], [_PROBE_TOOL])
        # A template that knows no tools may still print any role, to a model that never saw it.
        self._prints_results = self._prints_tools and self._prints("user", "call", "tool")
        self._prints_calls = self._prints_tools and self._prints_call_names(1)
        self._prints_parallel_calls = self._prints_call_names(2)

    def adapt(self, messages: Sequence[Message], tools: _Tools) -> tuple[list[Message], _Tools]:
        """The messages and tools to render."""
        adapted = _with_canonical_call_ids(messages)
        if not self._prints_calls:
            adapted = [self._with_calls_as_text(message) for message in adapted]
        elif not self._prints_parallel_calls:
            adapted = [single for message in adapted for single in _one_call_each(message)]
        if not self._prints_results:
            adapted = _with_results_as_user_text(adapted)
        if not self._prints_later_system:
            adapted = _with_one_system_message(adapted)
        if tools and not self._prints_tools:
            adapted, tools = self._with_tools_as_text(adapted, tools), ()
        if not self._prints_system and adapted[0]["role"] == "system":
            adapted = _with_roles_merged([{**adapted[0], "role": "user"}, *adapted[1:]])
        elif not self._prints_repeated_roles:
            adapted = _with_roles_merged(adapted)
        return adapted, tools

    def _with_calls_as_text(self, message: Message) -> Message:
        if "tool_calls" not in message:
            return message
        calls = self._format.write_calls([call["function"] for call in message["tool_calls"]])
        return {
            "role": "assistant",
            "content": "\n".join(filter(None, [message["content"], calls])),
        }

    def _with_tools_as_text(self, messages: list[Message], tools: _Tools) -> list[Message]:
        listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        call = {"name": "TOOL_NAME", "arguments": {"PARAMETER": "VALUE"}}
        example = self._format.write_calls([call])
        guide = (
            f"You can call these tools:\n{listed}\n\nTo call a tool, reply like this:\n{example}"
        )
        if messages[0]["role"] != "system":
            return [{"role": "system", "content": guide}, *messages]
        return [{**messages[0], "content": f"{messages[0]['content']}\n\n{guide}"}, *messages[1:]]

    def _prints(self, *roles: str) -> bool:
        messages = [_probe(role, index) for index, role in enumerate(roles)]
        prompt = self._try(messages, [_PROBE_TOOL] if "tool" in roles else [])
        return all(message["content"] in prompt for message in messages)

    def _prints_call_names(self, calls: int) -> bool:
        messages = [_probe("user", 0), _probe("call", 1, calls), _probe("tool", 2)]
        return f"probe_call_{calls - 1}" in self._try(messages, [_PROBE_TOOL])

    def _try(self, messages: list[Message], tools: _Tools) -> str:
        try:
            return self._template.render(messages, tools)
        except TemplateRefusal:
            return ""


def _probe(role: str, index: int, calls: int = 1) -> Message:
    if role != "call":
        answers = {"tool_call_id": _call_id(1)} if role == "tool" else {}
        return {"role": role, "content": f"probe_text_{index}", **answers}
    functions = [{"name": f"probe_call_{number}", "arguments": {}} for number in range(calls)]
    listed = [{"id": _call_id(1), "type": "function", "function": each} for each in functions]
    return {"role": "assistant", "content": "", "tool_calls": listed}


def _call_id(number: int) -> str:
    return f"call{number:05}"  # Mistral's templates insist on nine letters and digits.


def _with_canonical_call_ids(messages: Sequence[Message]) -> list[Message]:
    """Number the calls in order, so that ids made up by a client never reach the model."""
    numbers = count(1)
    unanswered: list[tuple[str | None, str]] = []
    renamed = []
    for message in messages:
        if "tool_calls" in message:
            calls = [{**call, "id": _call_id(next(numbers))} for call in message["tool_calls"]]
            pairs = zip(message["tool_calls"], calls, strict=True)
            unanswered = [(given.get("id"), call["id"]) for given, call in pairs]
            message = {**message, "tool_calls": calls}
        elif message["role"] == "tool":
            given_ids = [given for given, _ in unanswered]
            answered = message.get("tool_call_id")
            place = given_ids.index(answered) if answered in given_ids else 0
            call_id = unanswered.pop(place)[1] if unanswered else _call_id(0)
            message = {**message, "tool_call_id": call_id}
        renamed.append(message)
    return renamed


def _one_call_each(message: Message) -> list[Message]:
    if "tool_calls" not in message:
        return [message]
    return [
        {**message, "content": "" if index else message["content"], "tool_calls": [call]}
        for index, call in enumerate(message["tool_calls"])
    ]


def _with_results_as_user_text(messages: list[Message]) -> list[Message]:
    rewritten: list[Message] = []
    for role, run in groupby(messages, key=lambda message: message["role"]):
        turn = list(run)
        if role == "tool":
            results = (f"<tool_response>\n{each['content']}\n</tool_response>" for each in turn)
            turn = [{"role": "user", "content": "\n".join(results)}]
        rewritten += turn
    return rewritten


def _with_one_system_message(messages: list[Message]) -> list[Message]:
    system = [message for message in messages if message["role"] == "system"]
    others = [message for message in messages if message["role"] != "system"]
    return [_joined(system), *others] if system else others


def _with_roles_merged(messages: list[Message]) -> list[Message]:
    merged: list[Message] = []
    for (role, calls), run in groupby(messages, lambda each: (each["role"], "tool_calls" in each)):
        turn = list(run)
        merged += turn if calls or role == "tool" else [_joined(turn)]
    return merged


def _joined(messages: list[Message]) -> Message:
    return {**messages[0], "content": "\n\n".join(message["content"] for message in messages)}
