"""A /v1/responses request, read as a chat."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from replique.errors import RequestError
from replique.frontend import Chat, Options
from replique.frontend.chat import ChatSettings
from replique.frontend.fields import Fields, Flag, Text
from replique.frontend.messages import (
    MAX_CALLS_IN_A_MESSAGE,
    MAX_MESSAGES,
    CalledFunction,
    ChatMessage,
    Content,
    EarlierCall,
)
from replique.frontend.options import TopCount
from replique.frontend.structured import ResponseFormat
from replique.text.replies.base import Answer

NOT_STORED = "stored responses are not supported; send the whole conversation as input"


class _TextSettings(Fields):
    format: ResponseFormat | None = None


class _Reasoning(Fields):
    effort: Text | None = None


class _CallItem(CalledFunction):
    call_id: Text | None = None


class _OutputItem(Fields):
    call_id: Text | None = None
    output: Content = ""


def _items(value: Any) -> Any:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


class ResponsesRequest(Options, ChatSettings):
    input: Annotated[
        list[dict[str, Any]],
        Field(max_length=MAX_MESSAGES, fail_fast=True),
        BeforeValidator(_items),
    ]
    instructions: Text | None = None
    text: _TextSettings = Field(default_factory=_TextSettings)
    reasoning: _Reasoning = Field(default_factory=_Reasoning)
    include: list[Text] = Field(default_factory=list, fail_fast=True)
    top_logprobs: TopCount = 0
    n: Literal[1] = 1
    stream: Flag = False
    return_token_ids: Flag = False

    unsupported: ClassVar[Mapping[str, str]] = {
        **Options.unsupported,
        "store": NOT_STORED,
        "previous_response_id": NOT_STORED,
        "conversation": NOT_STORED,
        "background": NOT_STORED,
        "logprobs": "is for /v1/chat/completions; here, use top_logprobs",
        "prompt": "stored prompts are not supported; send instructions and input",
    }

    @property
    def wants_logprobs(self) -> bool:
        return self.top_logprobs > 0 or "message.output_text.logprobs" in self.include

    def as_chat(self) -> Chat:
        messages = []
        if self.instructions:
            messages.append(ChatMessage(role="system", content=self.instructions))
        for index, item in enumerate(self.input):
            _append(messages, item, f"input[{index}]")
        if not messages:
            raise RequestError("input", "must have at least one message")
        settings = {name: getattr(self, name) for name in ChatSettings.model_fields}
        settings["reasoning_effort"] = self.reasoning.effort or self.reasoning_effort
        return Chat.model_construct(messages=messages, **settings)

    def _answers(self, path: str) -> Iterator[Answer]:
        if self.text.format is not None:
            yield from self.text.format.answers("text.format")
        yield from super()._answers(path)


def _append(messages: list[ChatMessage], item: dict[str, Any], path: str) -> None:
    match item.get("type") or "message":
        case "message":
            messages.append(ChatMessage.parse(item, path))
        case "function_call":
            call = _CallItem.parse(item, path)
            if not messages or messages[-1].role != "assistant":
                messages.append(ChatMessage(role="assistant"))
            if len(messages[-1].tool_calls) == MAX_CALLS_IN_A_MESSAGE:
                raise RequestError(path, f"a turn may have at most {MAX_CALLS_IN_A_MESSAGE} calls")
            function = CalledFunction(name=call.name, arguments=call.arguments)
            messages[-1].tool_calls.append(EarlierCall(id=call.call_id, function=function))
        case "function_call_output":
            result = _OutputItem.parse(item, path)
            messages.append(
                ChatMessage(role="tool", content=result.output, tool_call_id=result.call_id)
            )
        case "reasoning":
            pass  # Another model's, carried along in the history.
        case "item_reference":
            raise RequestError(f"{path}.type", NOT_STORED)
        case other:
            raise RequestError(f"{path}.type", f"{other!r:.40} is not supported")
