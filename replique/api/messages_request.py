"""A /v1/messages request, read as a chat."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Literal

from pydantic import AliasChoices, Field

from replique.api.chat import ChatRequest
from replique.api.encoding import Json
from replique.api.history import TranslatedChat
from replique.api.messages_content import Blocks, ContentReader, Effort, InputMessage
from replique.api.messages_tools import MessagesTools
from replique.api.thinking import ThinkingOptions
from replique.errors import RequestError
from replique.frontend import Chat, Options
from replique.frontend.chat import ChatSettings
from replique.frontend.fields import Fields, Flag
from replique.frontend.messages import MAX_MESSAGES
from replique.frontend.options import StopStrings
from replique.frontend.structured import ResponseFormat
from replique.text.replies.grammar import Answer


class _OutputConfig(Effort):
    format: ResponseFormat | None = None
    task_budget: Any = None


class _ContextManagement(Fields):
    edits: list[Json] = Field(default_factory=list, max_length=64, fail_fast=True)


class _Resumption(Fields):
    type: Literal["disabled"]


class MessagesRequest(ThinkingOptions, ChatSettings):
    messages: list[InputMessage] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    system: Blocks = Field(default_factory=list)
    stop: StopStrings = Field(
        default_factory=list, validation_alias=AliasChoices("stop_sequences", "stop")
    )
    tool_choice: Any = Field(default_factory=lambda: {"type": "auto"})
    output_config: _OutputConfig = Field(default_factory=_OutputConfig)
    output_format: ResponseFormat | None = None
    """The older name of `output_config.format`."""
    context_management: _ContextManagement = Field(default_factory=_ContextManagement)
    resumption: _Resumption | None = None
    speed: Literal["standard", "fast"] = "standard"
    """There is one speed. Unless it were declared, it would be taken for a typo of seed."""
    n: Literal[1] = 1
    stream: Flag = False
    return_token_ids: Flag = False

    unsupported: ClassVar[Mapping[str, str]] = {
        **Options.unsupported,
        "chat_template": ChatRequest.unsupported["chat_template"],
        **dict.fromkeys(
            ("logprobs", "top_logprobs", "prompt_logprobs"), "is for /v1/chat/completions"
        ),
        "thread": "nothing is stored; send the whole conversation as messages",
        "compaction": "is not supported; ask the model for a summary",
        "container": "no code is run here; offer a tool that your program runs",
        "mcp_servers": "no other server is called from here; offer their tools in tools",
    }

    def as_chat(self) -> Chat:
        tools = MessagesTools(self.tools)
        messages = ContentReader(tools).read(self.system, self.messages)
        if not messages:
            raise RequestError("messages", "must have some content")
        toolbox = tools.toolbox(self.tool_choice, self.parallel_tool_calls)
        toolbox.warnings.extend(self._warnings())
        last = messages[-1]
        is_prefill = last.role == "assistant" and not last.tool_calls
        return TranslatedChat.of(
            self,
            messages,
            toolbox,
            continue_final_message=self.continue_final_message
            or (is_prefill and self.add_generation_prompt is None),
            reasoning_effort=self._effort(),
            separate_reasoning=self.separate_reasoning is not False,
        )

    def _effort(self) -> str | None:
        # A system message's effort holds from there on.
        configs = [self.output_config, *(message.output_config for message in self.messages)]
        efforts = [self.reasoning_effort, *(config.effort for config in configs if config)]
        return self.effort(next(filter(None, reversed(efforts)), None))

    def _warnings(self) -> Iterator[str]:
        for index, edit in enumerate(self.context_management.edits):
            if edit.get("keep") not in ("all", {"type": "all"}):
                yield f"context_management.edits[{index}]: is not applied; the history is kept"
        if self.output_config.task_budget:
            yield "output_config.task_budget: is not told to the model; max_tokens is the limit"

    def _answers(self, path: str) -> Iterator[Answer]:
        if self.output_config.format is not None:
            yield from self.output_config.format.answers("output_config.format")
        if self.output_format is not None:
            yield from self.output_format.answers("output_format")
        yield from super()._answers(path)
