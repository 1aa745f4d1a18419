"""The input items of a /v1/responses request, read as a chat's messages."""

from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from replique.api.encoding import Json
from replique.api.history import History
from replique.api.responses_tools import TOOL_SEARCH, ResponsesTools, Tools, function_name
from replique.errors import RequestError
from replique.frontend.fields import Fields, Text
from replique.frontend.messages import CalledFunction, ChatMessage, Content
from replique.text.replies.tools import INPUT_KEY

NOT_STORED = "stored responses are not supported; send the whole conversation as input"


class _Call(CalledFunction):
    call_id: Text | None = None
    namespace: Text | None = None


class _CustomCall(_Call):
    input: Text = ""


class _Output(Fields):
    call_id: Text | None = None
    output: Content = ""


class _MoreTools(Fields):
    call_id: Text | None = None
    tools: Tools


class _ReasoningText(Fields):
    text: Text = ""


def _reasoning_parts(value: Any) -> Any:
    return [{"text": value}] if isinstance(value, str) else value


class _Reasoning(Fields):
    content: Annotated[
        list[_ReasoningText],
        Field(max_length=1024, fail_fast=True),
        BeforeValidator(_reasoning_parts),
    ] = Field(default_factory=list)


class _AgentMessage(Fields):
    author: Text
    content: Content


def read_input(
    instructions: str | None, items: Sequence[Json], tools: ResponsesTools
) -> list[ChatMessage]:
    """Items that bring tools with them add those to `tools`."""
    history = History()
    if instructions:
        history.add_text("system", instructions, "instructions")
    for index, item in enumerate(items):
        _add(history, item, f"input[{index}]", tools)
    return history.messages()


def _add(history: History, item: Json, path: str, tools: ResponsesTools) -> None:
    match item.get("type") or "message":
        case "message":
            message = ChatMessage.parse(item, path)
            add = history.add_reply if message.role == "assistant" else history.add_message
            add(message, path)
        case "agent_message":  # Between Codex's agents.
            note = _AgentMessage.parse(item, path)
            text = f"From {note.author}:\n{note.content}"
            history.add_message(ChatMessage(role="user", content=text), path)
        case "reasoning":
            # A summary or encrypted content alone is another server's.
            for part in _Reasoning.parse(item, path).content:
                history.add_reasoning(part.text, path)
        case "function_call":
            call = _Call.parse(item, path)
            name = function_name(call.name, call.namespace)
            history.add_call(call.call_id, name, call.arguments, path)
        case "custom_tool_call":
            custom = _CustomCall.parse(item, path)
            name = function_name(custom.name, custom.namespace)
            history.add_call(custom.call_id, name, {INPUT_KEY: custom.input}, path)
        case "tool_search_call":
            call = _Call.parse(item | {"name": TOOL_SEARCH}, path)
            history.add_call(call.call_id, call.name, call.arguments, path)
        case "function_call_output" | "custom_tool_call_output":
            result = _Output.parse(item, path)
            history.add_result(result.call_id, result.output, path)
        case "tool_search_output":
            found = _MoreTools.parse(item, path)
            names = ", ".join(tools.add(found.tools, f"{path}.tools"))
            text = f"These tools can now be called: {names}" if names else "No tool was found."
            history.add_result(found.call_id, text, path)
        case "additional_tools":
            tools.add(_MoreTools.parse(item, path).tools, f"{path}.tools")
        case "item_reference":
            raise RequestError(f"{path}.type", NOT_STORED)
        case other:
            raise RequestError(f"{path}.type", f"{other!r:.40} is not supported")
