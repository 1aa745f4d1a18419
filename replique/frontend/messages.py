"""Chat messages as clients send them, and the plain form that templates expect."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, Field, PlainValidator, model_validator
from pydantic_core import from_json

from replique.errors import RequestError
from replique.frontend.fields import Fields, Text, join_path
from replique.text.template import Message

MAX_MESSAGES = 32_768
MAX_CALLS_IN_A_MESSAGE = 1024

_TEXT_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_REASONING_PARTS = ("reasoning", "thinking", "redacted_thinking")
_MEDIA_KEYS = frozenset(
    ("image", "images", "image_url", "image_pil", "image_embeds", "audio_url", "video_url")
)
"""vLLM takes these in a part with no type, and Ollama's clients put `images` in a message."""
_OTHER_NAMES_FOR_CONTENT = ("contents", "text", "parts", "message", "value", "output")
"""Other APIs and data sets use these. Dropping one would leave the model with an empty message."""
_ONLY_TEXT = "is not supported: no images, audio or files, only text"
_ROLES = {"developer": "system", "function": "tool", "ipython": "tool"}


def _content_text(content: Any) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise ValueError("must be a string or an array of content parts")
    return "\n".join(
        _part_text(part, f"[{index}]")
        for index, part in enumerate(content)
        if not (isinstance(part, dict) and part.get("type") in _REASONING_PARTS)
    )


def _refuse_media(value: dict[str, Any], path: str) -> None:
    for key in value:
        if key in _MEDIA_KEYS and value[key]:
            raise RequestError(join_path(path, key), _ONLY_TEXT)


def _part_text(part: Any, path: str) -> str:
    if isinstance(part, str):
        return part
    if not isinstance(part, dict):
        raise RequestError(path, "must be an object")
    kind = part.get("type", "text")
    key = _TEXT_KEYS.get(kind) if isinstance(kind, str) else None
    if key is None:
        raise RequestError(f"{path}.type", f"{kind!r:.40} {_ONLY_TEXT}")
    _refuse_media(part, path)
    if not isinstance(part.get(key), str):
        raise RequestError(f"{path}.{key}", "must be a string")
    return part[key]


def _reasoning_text(content: list[Any]) -> str:
    """The reasoning among content parts. Mistral nests its text in parts once more."""
    texts = []
    for part in content:
        if isinstance(part, dict) and part.get("type") in _REASONING_PARTS:
            text = part.get(part["type"]) or part.get("text") or ""
            texts.append(_content_text(text) if isinstance(text, str | list) else "")
    return "\n".join(filter(None, texts))


def _arguments(arguments: Any) -> Any:
    if not isinstance(arguments, str | dict):
        raise ValueError("must be a string of JSON")
    return arguments


def _parsed(arguments: Any) -> Any:
    """Templates expect an object. Text that is not one, such as a call cut short, stays text."""
    if not isinstance(arguments, str):
        return arguments
    try:
        parsed = from_json(arguments.strip() or "{}")
    except ValueError:
        return arguments
    return parsed if isinstance(parsed, dict) else arguments


Content = Annotated[str, PlainValidator(_content_text)]


class CalledFunction(Fields):
    name: Text
    arguments: Annotated[Any, PlainValidator(_arguments)] = Field(default_factory=dict)
    """Text is parsed only for the template, once all of a chat's has been checked for size."""

    def for_template(self) -> dict[str, Any]:
        return {"name": self.name, "arguments": _parsed(self.arguments)}


class EarlierCall(Fields):
    id: Text | None = None
    function: CalledFunction


class ChatMessage(Fields):
    """Fields that are not listed here, which clients copy from earlier replies, are dropped."""

    role: Literal["system", "developer", "user", "assistant", "tool", "function", "ipython"]
    content: Content = ""
    name: Text | None = Field(default=None, validation_alias=AliasChoices("name", "tool_name"))
    refusal: Text | None = None
    reasoning_content: Any = Field(
        default=None, validation_alias=AliasChoices("reasoning_content", "reasoning")
    )
    tool_calls: list[EarlierCall] = Field(
        default_factory=list, max_length=MAX_CALLS_IN_A_MESSAGE, fail_fast=True
    )
    function_call: CalledFunction | None = None
    tool_call_id: Text | None = None

    @model_validator(mode="before")
    @classmethod
    def _take_text_and_reasoning(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        _refuse_media(value, "")
        if value.get("content") is None and value.get("role") != "assistant":
            for name in _OTHER_NAMES_FOR_CONTENT:
                if value.get(name):
                    raise RequestError("content", f"is required, since {name} is not read")
        if not isinstance(value.get("content"), list):
            return value
        given = value.get("reasoning_content") or value.get("reasoning")
        return {**value, "reasoning_content": given or _reasoning_text(value["content"]) or None}

    def argument_texts(self) -> list[str]:
        if not self.tool_calls and self.function_call is None:
            return []
        functions = [*(call.function for call in self.tool_calls), self.function_call]
        return [each.arguments for each in functions if each and isinstance(each.arguments, str)]

    def for_template(self) -> Message:
        role = _ROLES.get(self.role, self.role)
        message: Message = {"role": role, "content": self.content or self.refusal or ""}
        if self.name:
            message["name"] = self.name
        if role == "tool":
            message["tool_call_id"] = self.tool_call_id
        if role == "assistant":
            if isinstance(self.reasoning_content, str):
                message["reasoning_content"] = self.reasoning_content
            calls = [(call.id, call.function) for call in self.tool_calls]
            if self.function_call and not calls:
                calls = [(None, self.function_call)]
            if calls:  # Templates test for the key, not for an empty list.
                message["tool_calls"] = [
                    {"id": call_id, "type": "function", "function": function.for_template()}
                    for call_id, function in calls
                ]
        return message
