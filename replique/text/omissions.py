"""Finds the messages whose text a chat template would leave out, and moves it to where it shows.

What a template prints can depend on the whole conversation: some of Mistral's print the system
message only beside a last user message. So each shape of conversation is rendered once, with a
mark in place of every text.
"""

import re
from collections.abc import Collection, Sequence
from functools import lru_cache
from itertools import count
from typing import NamedTuple

from replique.text.probes import PROBE_TOOL, call_id
from replique.text.template import ChatTemplate, Message, TemplateRefusal

_ROLES = {"s": "system", "u": "user", "a": "assistant", "t": "tool"}
_MARK = re.compile(r"probe_text_(\d+)_")
_CALL_MARK = re.compile(r"probe_call_(\d+)_")


class Omissions(NamedTuple):
    texts: frozenset[int] = frozenset()
    """The indices of the messages."""
    calls: bool = False
    tools: bool = False


class OmissionFinder:
    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._omitted_in = lru_cache(maxsize=64)(self._render_shape)

    def mend(
        self, messages: list[Message], has_tools: bool, opens_reply: bool
    ) -> tuple[list[Message], Omissions]:
        """The messages to render, and what is still left out of them."""
        omitted = self._omitted_in(_shape(messages), has_tools, opens_reply) or Omissions()
        for move in (_system_text_to_user, _text_before_calls, _results_to_user):
            if not omitted.texts:
                break
            moved = move(messages, omitted.texts)
            still = self._omitted_in(_shape(moved), has_tools, opens_reply)
            if still is not None and len(still.texts) < len(omitted.texts):
                messages, omitted = moved, still
        return messages, omitted

    def _render_shape(self, shape: str, has_tools: bool, opens_reply: bool) -> Omissions | None:
        """None if the template refuses."""
        messages, calls, results = [], count(1), count(1)
        for index, entry in enumerate(shape.split()):
            text = f"probe_text_{index}_" if entry[0].isupper() else ""
            message: Message = {"role": _ROLES[entry[0].lower()], "content": text}
            if entry[1:]:
                function = {"name": f"probe_call_{index}_", "arguments": {}}
                ids = [next(calls) for _ in range(int(entry[1:]))]
                listed = [{"id": call_id(n), "type": "function", "function": function} for n in ids]
                message["tool_calls"], results = listed, count(ids[0])
            elif message["role"] == "tool":
                message["tool_call_id"] = call_id(next(results))
            messages.append(message)
        tools = [PROBE_TOOL] * has_tools
        try:
            prompt = self._template.render(messages, tools, add_generation_prompt=opens_reply)
        except TemplateRefusal:
            return None
        printed = set(map(int, _MARK.findall(prompt)))
        expected = {index for index, message in enumerate(messages) if message["content"]}
        calling = {index for index, message in enumerate(messages) if "tool_calls" in message}
        return Omissions(
            frozenset(expected - printed),
            calls=not calling <= set(map(int, _CALL_MARK.findall(prompt))),
            tools=has_tools and "probe_tool" not in prompt,
        )


def _shape(messages: Sequence[Message]) -> str:
    """For each message, its role's letter, in upper case if it has text, and its calls' count."""
    return " ".join(
        (message["role"][0].upper() if message["content"].strip() else message["role"][0])
        + str(len(message.get("tool_calls", ())) or "")
        for message in messages
    )


def _system_text_to_user(messages: list[Message], omitted: Collection[int]) -> list[Message]:
    """Into the last user message, which is where such templates print it when they do."""
    users = [index for index, message in enumerate(messages) if message["role"] == "user"]
    lost = {index for index in omitted if messages[index]["role"] == "system"}
    if not lost:
        return messages
    if not users:
        return [
            {**each, "role": "user"} if at in lost else each for at, each in enumerate(messages)
        ]
    text = "\n\n".join(messages[index]["content"] for index in (*sorted(lost), users[-1]))
    return [
        {**message, "content": text} if index == users[-1] else message
        for index, message in enumerate(messages)
        if index not in lost
    ]


def _text_before_calls(messages: list[Message], omitted: Collection[int]) -> list[Message]:
    moved: list[Message] = []
    for index, message in enumerate(messages):
        if index in omitted and "tool_calls" in message:
            moved.append({"role": "assistant", "content": message["content"]})
            message = {**message, "content": ""}
        moved.append(message)
    return moved


def _results_to_user(messages: list[Message], omitted: Collection[int]) -> list[Message]:
    return [
        result_as_user_text([message])
        if index in omitted and message["role"] == "tool"
        else message
        for index, message in enumerate(messages)
    ]


def result_as_user_text(results: Sequence[Message]) -> Message:
    texts = (f"<tool_response>\n{result['content']}\n</tool_response>" for result in results)
    return {"role": "user", "content": "\n".join(texts)}
