"""Builds a chat from an API that lists a turn's reasoning, text and calls as separate items."""

from typing import Any, Literal, NamedTuple, Self

from pydantic import InstanceOf

from replique.errors import RequestError
from replique.frontend import Chat
from replique.frontend.chat import ChatSettings
from replique.frontend.messages import (
    MAX_CALLS_IN_A_MESSAGE,
    MAX_MESSAGES,
    CalledFunction,
    ChatMessage,
    EarlierCall,
)
from replique.frontend.tools import Toolbox

Role = Literal["system", "user", "assistant"]


class TranslatedChat(Chat):
    """A chat whose tools were read from another API's shapes, so that errors have its paths."""

    tools_read: InstanceOf[Toolbox]

    @classmethod
    def of(
        cls, request: ChatSettings, messages: list[ChatMessage], toolbox: Toolbox, **changes: Any
    ) -> Self:
        settings = {name: getattr(request, name) for name in ChatSettings.model_fields}
        return cls.model_construct(messages=messages, tools_read=toolbox, **(settings | changes))

    def toolbox(self) -> Toolbox:
        return self.tools_read


class _Turn(NamedTuple):
    message: ChatMessage
    texts: list[str]
    reasoning: list[str]

    @property
    def has_calls(self) -> bool:
        return self.message.role == "assistant" and bool(self.message.tool_calls)

    @property
    def has_only_reasoning(self) -> bool:
        return bool(self.reasoning) and not self.texts and not self.has_calls


class History:
    """Text, reasoning and calls join the last message if it has their role.

    Every `path` is that of the item in the request, for errors.
    """

    def __init__(self) -> None:
        self._turns: list[_Turn] = []

    def add_message(self, message: ChatMessage, path: str) -> None:
        """Start a new message, even after one of the same role."""
        if len(self._turns) > MAX_MESSAGES:
            raise RequestError(path, f"a conversation may have at most {MAX_MESSAGES} messages")
        self._turns.append(_Turn(message, [message.content] if message.content else [], []))

    def add_reply(self, message: ChatMessage, path: str) -> None:
        """An assistant's message. After reasoning or calls, it is part of their turn."""
        last = self._turns[-1] if self._turns else None
        if last is None or not (last.reasoning or last.has_calls) or message.tool_calls:
            self.add_message(message, path)
        else:
            self.add_text("assistant", message.content or message.refusal or "", path)

    def add_text(self, role: Role, text: str, path: str) -> None:
        turn = self._turn(role, path)
        if text:
            turn.texts.append(text)

    def add_reasoning(self, text: str, path: str) -> None:
        if text:
            self._turn("assistant", path).reasoning.append(text)

    def add_call(self, call_id: str | None, name: str, arguments: Any, path: str) -> None:
        calls = self._turn("assistant", path).message.tool_calls
        if len(calls) == MAX_CALLS_IN_A_MESSAGE:
            raise RequestError(path, f"a turn may have at most {MAX_CALLS_IN_A_MESSAGE} calls")
        function = CalledFunction.model_construct(name=name, arguments=arguments)
        calls.append(EarlierCall(id=call_id, function=function))

    def add_result(self, call_id: str | None, text: str, path: str) -> None:
        self.add_message(ChatMessage(role="tool", content=text, tool_call_id=call_id), path)

    @property
    def ends_in_reasoning(self) -> bool:
        return bool(self._turns) and self._turns[-1].has_only_reasoning

    def messages(self) -> list[ChatMessage]:
        """A reply that was cut short while it reasoned is no turn, and is left out."""
        turns = [turn for turn in self._turns if not turn.has_only_reasoning]
        for message, texts, reasoning in turns:
            message.content = "\n".join(texts)
            if reasoning:
                message.reasoning_content = "\n".join(reasoning)
        return [turn.message for turn in turns]

    def _turn(self, role: Role, path: str) -> _Turn:
        if not self._turns or self._turns[-1].message.role != role:
            self.add_message(ChatMessage(role=role), path)
        return self._turns[-1]
