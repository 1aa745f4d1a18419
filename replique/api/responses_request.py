"""A /v1/responses request, read as a chat."""

from collections.abc import Iterator, Mapping
from itertools import dropwhile
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from replique.api.chat import ChatRequest
from replique.api.history import TranslatedChat
from replique.api.responses_input import NOT_STORED, read_input
from replique.api.responses_tools import Callee, ResponsesTools
from replique.api.thinking import ThinkingOptions
from replique.errors import RequestError
from replique.frontend import Chat, Options
from replique.frontend.chat import ChatSettings
from replique.frontend.fields import Fields, Flag, Text
from replique.frontend.messages import MAX_MESSAGES, ChatMessage
from replique.frontend.options import TopCount
from replique.frontend.structured import ResponseFormat
from replique.text.replies.grammar import Answer


class _TextSettings(Fields):
    format: ResponseFormat | None = None
    verbosity: Any = "medium"


class _Reasoning(Fields):
    effort: Text | None = None
    summary: Any = "auto"
    mode: Any = "standard"
    context: Any = "auto"


def _items(value: Any) -> Any:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


def _drop_earlier_reasoning(messages: list[ChatMessage]) -> None:
    for message in dropwhile(lambda each: each.role != "user", reversed(messages)):
        message.reasoning_content = None


class ResponsesRequest(ThinkingOptions, ChatSettings):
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
    truncation: Literal["auto", "disabled"] = "disabled"
    stream: Flag = False
    return_token_ids: Flag = False
    store: Flag = False
    context_management: Any = None
    moderation: Any = None

    unsupported: ClassVar[Mapping[str, str]] = {
        **Options.unsupported,
        "previous_response_id": NOT_STORED,
        "conversation": NOT_STORED,
        "background": NOT_STORED,
        "chat_template": ChatRequest.unsupported["chat_template"],
        "logprobs": "is for /v1/chat/completions; here, use top_logprobs",
        "prompt": "stored prompts are not supported; send instructions and input",
    }

    @property
    def wants_logprobs(self) -> bool:
        return self.top_logprobs > 0 or "message.output_text.logprobs" in self.include

    def as_chat(self) -> tuple[Chat, Mapping[str, Callee]]:
        """The chat, and the tool behind each function that the model may call."""
        tools = ResponsesTools(self.tools)
        messages = read_input(self.instructions, self.input, tools)
        if not messages:
            raise RequestError("input", "must have at least one message")
        if self.reasoning.context == "current_turn":
            _drop_earlier_reasoning(messages)
        toolbox = tools.toolbox(self.tool_choice, self.parallel_tool_calls)
        toolbox.warnings.extend(self._warnings())
        separates = self.separate_reasoning
        if separates is None and self._has_codex_tools():
            separates = True  # Other clients may expect reasoning in the text.
        chat = TranslatedChat.of(
            self,
            messages,
            toolbox,
            reasoning_effort=self.effort(self.reasoning.effort or self.reasoning_effort),
            include_reasoning=False if self.omits_thinking else self.include_reasoning,
            separate_reasoning=separates,
        )
        return chat, tools.callees

    def _has_codex_tools(self) -> bool:
        return any(tool.get("type") not in (None, "function") for tool in self.tools) or any(
            item.get("type") == "additional_tools" for item in self.input
        )

    def _warnings(self) -> Iterator[str]:
        if self.store:
            yield "store: nothing is stored; send the whole conversation each time"
        if self.text.verbosity != "medium":
            yield "text.verbosity: is not told to the model; ask for it in the instructions"
        if self.reasoning.summary != "auto":
            yield "reasoning.summary: none is written; a reasoning item has the whole reasoning"
        if self.reasoning.mode != "standard":
            yield "reasoning.mode: the model has only one; use reasoning.effort"
        if self.context_management:
            yield "context_management: is not applied; the input is never compacted"
        if self.moderation:
            yield "moderation: is not applied"

    def _answers(self, path: str) -> Iterator[Answer]:
        if self.text.format is not None:
            yield from self.text.format.answers("text.format")
        yield from super()._answers(path)
