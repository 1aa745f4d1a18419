"""Rewrites a conversation so that a chat template prints all of it.

Templates drop or refuse what their model was not trained on: tools, earlier calls, a second system
message. Each template is probed once, and only what it cannot print is rewritten, so every other
prompt is the one that transformers builds.
"""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from replique.text.history import with_results_in_order
from replique.text.omissions import OmissionFinder, Omissions, result_as_user_text
from replique.text.probes import PROBE_TOOL, probe_call, probe_message, try_render
from replique.text.replies.base import ReplyFormat
from replique.text.template import ChatTemplate, Message

_Tools = Sequence[Mapping[str, Any]]

_REASONING = "reasoning_content"
_REASONING_KEYS = (_REASONING, "reasoning", "thinking")


class ConversationAdapter:
    def __init__(self, template: ChatTemplate, reply_format: ReplyFormat) -> None:
        self._template = template
        self._format = reply_format
        self._omissions = OmissionFinder(template)
        self._prints_system = self._prints("system", "user")
        self._prints_later_system = self._prints(
            "system", "system", "user", "assistant", "system", "user"
        )
        self._prints_repeated_roles = self._prints("user", "user", "assistant", "assistant", "user")
        self._prints_tools = "probe_tool" in try_render(template, [probe_message("user")])
        # A template that knows no tools may still print any role, to a model that never saw it.
        self._prints_results = self._prints_tools and self._prints("user", "call", "tool")
        self._prints_stray_results = self._prints("user", "tool")
        self._prints_calls = self._prints_tools and self._prints_call_names(1)
        self._prints_parallel_calls = self._prints_call_names(2)
        # A template may print reasoning only when one of its variables asks for that.
        mentioned = _REASONING if _REASONING in "".join(template.sources.values()) else None
        self._reasoning_key = next(filter(self._prints_reasoning, _REASONING_KEYS), mentioned)
        both = {"content": "So", self._reasoning_key or _REASONING: "Hm"}
        self._refuses_both = bool(self._render_calls(1)) and not self._render_calls(1, **both)
        """Whether it refuses calls that come with both text and reasoning."""
        after_result = self._render_calls(1, content="probe_said").rpartition("probe_text")[2]
        self._text_ends_turn = self._prints_results and "probe_said" in after_result
        """Whether, like Gemma 4's, it prints text after its calls' results and opens no reply."""
        cut_short = probe_call({"name": "probe_call", "arguments": '{"probe_key'})
        self._prints_text_arguments = "probe_key" in try_render(
            template, [probe_message("user"), cut_short, probe_message("tool")]
        )
        bare_tool = {"type": "function", "function": {"name": "probe_tool"}}
        self._prints_bare_tools = bool(try_render(template, [probe_message("user")], [bare_tool]))

    def adapt(
        self, messages: Sequence[Message], tools: _Tools, opens_reply: bool
    ) -> tuple[list[Message], _Tools, Omissions]:
        """The messages and tools to render, and what of them cannot be made to show."""
        adapted = self._with_reasoning_printed(with_results_in_order(messages))
        if self._prints_calls and not self._prints_text_arguments:
            adapted = list(map(_with_object_arguments, adapted))
        if self._prints_tools and not self._prints_bare_tools:
            tools = list(map(_with_every_field, tools))
        if not self._prints_calls:
            adapted = [self._with_calls_as_text(message) for message in adapted]
        elif not self._prints_parallel_calls:
            adapted = _with_one_call_a_message(adapted)
        if not self._prints_results:
            adapted = _with_results_as_user_text(adapted, only_strays=False)
        elif self._prints_calls and not self._prints_stray_results:
            adapted = _with_results_as_user_text(adapted, only_strays=True)
        if not self._prints_later_system:
            adapted = _with_one_system_message(adapted)
        if tools and not self._prints_tools:
            adapted, tools = self._with_tools_as_text(adapted, tools), ()
        if not self._prints_system and adapted[0]["role"] == "system":
            adapted = _with_roles_merged([{**adapted[0], "role": "user"}, *adapted[1:]])
        elif not self._prints_repeated_roles:
            adapted = _with_roles_merged(adapted)
        adapted, omitted = self._omissions.mend(adapted, bool(tools), opens_reply)
        return adapted, tools, omitted

    def _with_calls_as_text(self, message: Message) -> Message:
        if "tool_calls" not in message:
            return message
        calls = self._format.write_calls([call["function"] for call in message["tool_calls"]])
        rest = {key: value for key, value in message.items() if key != "tool_calls"}
        return {**rest, "content": "\n".join(filter(None, [message["content"], calls]))}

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

    def _with_reasoning_printed(self, messages: list[Message]) -> list[Message]:
        last_user = max(
            (at for at, each in enumerate(messages) if each["role"] == "user"), default=0
        )
        return [self._move_reasoning(each, at > last_user) for at, each in enumerate(messages)]

    def _move_reasoning(self, message: Message, is_in_last_turn: bool) -> Message:
        message = dict(message)
        reasoning, content = message.pop(_REASONING, None), message["content"]
        if self._reasoning_key is not None and content and "tool_calls" in message:
            is_refused = self._refuses_both and reasoning
            if is_in_last_turn and (is_refused or self._text_ends_turn):
                reasoning, message["content"] = "\n\n".join(filter(None, [reasoning, content])), ""
            elif is_refused:  # Its reasoning is no longer printed, but its text must be.
                return message
        if not reasoning:
            return message
        if self._reasoning_key is not None:
            return {**message, self._reasoning_key: reasoning}
        # Models are trained to see their reasoning only until the user speaks again.
        if is_in_last_turn and self._format.reasoning is not None:
            start, end, separator = self._format.reasoning.texts
            message["content"] = f"{start.strip()}\n{reasoning}\n{end}{separator}{content}"
        return message

    def _prints(self, *roles: str) -> bool:
        messages = [
            probe_call(_probe_function(0)) if role == "call" else probe_message(role, index)
            for index, role in enumerate(roles)
        ]
        prompt = try_render(self._template, messages, [PROBE_TOOL] * ("tool" in roles))
        return all(message["content"] in prompt for message in messages)

    def _prints_call_names(self, calls: int) -> bool:
        return f"probe_call_{calls - 1}" in self._render_calls(calls)

    def _prints_reasoning(self, key: str) -> bool:
        return "probe_thought" in self._render_calls(1, **{key: "probe_thought"})

    def _render_calls(self, calls: int, **fields: str) -> str:
        message = probe_call(*map(_probe_function, range(calls))) | fields
        return try_render(self._template, [probe_message("user"), message, probe_message("tool")])


def _probe_function(number: int) -> dict[str, Any]:
    return {"name": f"probe_call_{number}", "arguments": {}}


def _with_object_arguments(message: Message) -> Message:
    """Arguments that are not JSON, as when a limit cut them short, become one string argument."""
    if "tool_calls" not in message:
        return message
    calls = []
    for call in message["tool_calls"]:
        if isinstance(text := call["function"]["arguments"], str):
            call = {**call, "function": {**call["function"], "arguments": {"arguments": text}}}
        calls.append(call)
    return {**message, "tool_calls": calls}


def _with_every_field(tool: Mapping[str, Any]) -> Mapping[str, Any]:
    defaults = {"description": "", "parameters": {"type": "object", "properties": {}}}
    missing = {name: value for name, value in defaults.items() if name not in tool["function"]}
    return {**tool, "function": {**tool["function"], **missing}}


def _with_one_call_a_message(messages: list[Message]) -> list[Message]:
    """Each call is followed by its own results, which such templates give to the last call."""
    results = defaultdict(list)
    for message in messages:
        if message["role"] == "tool":
            results[message["tool_call_id"]].append(message)
    rewritten = []
    for message in messages:
        for index, call in enumerate(message.get("tool_calls", ())):
            single = {"role": "assistant", "content": ""} if index else message
            rewritten += [{**single, "tool_calls": [call]}, *results.pop(call["id"], ())]
        is_moved = message["role"] == "tool" and message["tool_call_id"] not in results
        if not is_moved and "tool_calls" not in message:
            rewritten.append(message)
    return rewritten


def _with_results_as_user_text(messages: list[Message], only_strays: bool) -> list[Message]:
    """Strays follow no call, as when a client has cut its history between the two."""
    rewritten: list[Message] = []
    for role, run in groupby(messages, key=lambda message: message["role"]):
        turn = list(run)
        stays = role != "tool" or (only_strays and rewritten and "tool_calls" in rewritten[-1])
        rewritten += turn if stays else [result_as_user_text(turn)]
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
