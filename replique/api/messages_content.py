"""The content blocks of a /v1/messages request, read as a chat's messages."""

import base64
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from replique.api.encoding import Json
from replique.api.history import History, Role
from replique.api.messages_tools import MessagesTools
from replique.errors import RequestError
from replique.frontend.fields import Fields, Flag, Text
from replique.frontend.messages import MAX_MESSAGES, ChatMessage

_HOLDS_THINKING = "replique.1."
"""Starts a signature of version 1, whose rest is the thinking in base64."""
_BILLING_BLOCK = "x-anthropic-billing-header:"
"""Claude Code's first system block. It varies between requests, and would defeat the cache."""
_TEXT_ONLY = "is not supported: no images, audio or files, only text"


def _blocks(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _not_chat(calls: Any) -> None:
    if calls:
        raise ValueError("is for /v1/chat/completions; here, send tool_use blocks")


Blocks = Annotated[
    list[Json], Field(max_length=MAX_MESSAGES, fail_fast=True), BeforeValidator(_blocks)
]


class Effort(Fields):
    effort: Text | None = None


class InputMessage(Fields):
    role: Role
    content: Blocks = Field(default_factory=list)
    clear_at: Literal["never", "next_user_message"] = "never"
    output_config: Effort | None = None
    tool_calls: Annotated[None, BeforeValidator(_not_chat)] = None


class _Text(Fields):
    text: Text


class _Thinking(Fields):
    thinking: Text = ""
    signature: Text = ""


class _ToolUse(Fields):
    id: Text | None = None
    name: Text
    input: Json = Field(default_factory=dict)


class _ToolResult(Fields):
    tool_use_id: Text | None = None
    content: Blocks = Field(default_factory=list)
    is_error: Flag = False
    status: Literal["completed", "failed"] = "completed"


class _ToolReference(Fields):
    tool_name: Text


class _ChangedTool(Fields):
    type: Literal["tool_reference", "tool_definition"]
    name: Text = ""
    definition: Json = Field(default_factory=dict)


class _ToolChange(Fields):
    tool: _ChangedTool


class _Citations(Fields):
    enabled: Flag = False


class _Quoted(Fields):
    title: Text = ""
    context: Text = ""
    citations: _Citations = Field(default_factory=_Citations)


class _Source(Fields):
    type: Text
    data: Text = ""
    content: Blocks = Field(default_factory=list)


class _Document(_Quoted):
    source: _Source


class _SearchResult(_Quoted):
    source: Text
    content: Blocks


def signature_holding(thinking: str) -> str:
    """Brings thinking that is not displayed back in the next request, since nothing is stored."""
    return _HOLDS_THINKING + base64.b64encode(thinking.encode()).decode()


class ContentReader:
    """Reads one conversation, and tells `tools` of the blocks that load or change a tool."""

    def __init__(self, tools: MessagesTools) -> None:
        self._tools = tools
        self._history = History()

    def read(self, system: Sequence[Json], messages: Sequence[InputMessage]) -> list[ChatMessage]:
        self._system(system, "system")
        users = [index for index, message in enumerate(messages) if message.role == "user"]
        for index, message in enumerate(messages):
            path = f"messages[{index}].content"
            if message.role == "user":
                self._user(message.content, path)
            elif message.role == "assistant":
                self._assistant(message.content, path)
            elif message.clear_at == "never" or not users or index > users[-1]:
                self._system(message.content, path)
        if messages[-1].role == "assistant" and self._history.ends_in_reasoning:
            raise RequestError(
                f"messages[{len(messages) - 1}].content",
                "has only thinking, which cannot be continued; add text, or drop the message",
            )
        return self._history.messages()

    def _system(self, blocks: Sequence[Json], path: str) -> None:
        for kind, block, at in _each(blocks, path):
            if kind in ("tool_addition", "tool_removal"):
                tool = _ToolChange.parse(block, at).tool
                if tool.type == "tool_reference":
                    self._tools.show(tool.name, kind == "tool_addition")
                else:
                    self._tools.define(tool.definition, f"{at}.tool.definition", replaces=True)
            elif (text := _plain_text(kind, block, at)) and not text.startswith(_BILLING_BLOCK):
                self._history.add_text("system", text, at)

    def _user(self, blocks: Sequence[Json], path: str) -> None:
        texts = []  # They wait, since results must follow their calls directly.
        for kind, block, at in _each(blocks, path):
            if kind == "tool_result":
                self._tool_result(_ToolResult.parse(block, at), at)
            else:
                texts.append(self._text(kind, block, at))
        for text in texts if blocks else [""]:
            self._history.add_text("user", text, path)

    def _assistant(self, blocks: Sequence[Json], path: str) -> None:
        for kind, block, at in _each(blocks, path):
            if kind == "tool_use":
                call = _ToolUse.parse(block, at)
                self._history.add_call(call.id, call.name, call.input, at)
            elif kind == "thinking":
                self._history.add_reasoning(_thinking(_Thinking.parse(block, at), at), at)
            elif kind != "redacted_thinking":  # Only Anthropic can read that.
                self._history.add_text("assistant", _plain_text(kind, block, at), at)

    def _tool_result(self, result: _ToolResult, path: str) -> None:
        text = "\n".join(self._text(*each) for each in _each(result.content, f"{path}.content"))
        failed = result.is_error or result.status == "failed"
        self._history.add_result(result.tool_use_id, f"Error: {text}" if failed else text, path)

    def _text(self, kind: Any, block: Json, path: str) -> str:
        if kind == "tool_reference":
            name = _ToolReference.parse(block, path).tool_name
            self._tools.show(name)
            return f"The tool {name} can now be called."
        if kind == "search_result":
            found = _SearchResult.parse(block, path)
            return _quoted(found, [found.source, *_texts(found.content, f"{path}.content")], path)
        if kind == "document":
            document = _Document.parse(block, path)
            source = document.source
            if source.type not in ("text", "content"):
                raise RequestError(f"{path}.source.type", f"{source.type!r:.40} {_TEXT_ONLY}")
            texts = _texts(source.content, f"{path}.source.content")
            return _quoted(document, [source.data, *texts], path)
        return _plain_text(kind, block, path)


def _each(blocks: Sequence[Json], path: str) -> Iterator[tuple[Any, Json, str]]:
    for index, block in enumerate(blocks):
        yield block.get("type") or "text", block, f"{path}[{index}]"


def _texts(blocks: Sequence[Json], path: str) -> list[str]:
    return [_plain_text(*each) for each in _each(blocks, path)]


def _plain_text(kind: Any, block: Json, path: str) -> str:
    if kind != "text":
        reason = _TEXT_ONLY if kind in ("image", "container_upload") else "is not supported here"
        raise RequestError(f"{path}.type", f"{kind!r:.40} {reason}")
    return _Text.parse(block, path).text


def _quoted(block: _Quoted, texts: Sequence[str], path: str) -> str:
    if block.citations.enabled:
        raise RequestError(f"{path}.citations", "are not supported; ask for quotes in the prompt")
    return "\n".join(filter(None, [block.title, block.context, *texts]))


def _thinking(block: _Thinking, path: str) -> str:
    if block.thinking or not block.signature.startswith(_HOLDS_THINKING):
        return block.thinking
    try:
        held = block.signature.removeprefix(_HOLDS_THINKING)
        return base64.b64decode(held, validate=True).decode()
    except ValueError:
        raise RequestError(f"{path}.signature", "is damaged; send it back unchanged") from None
