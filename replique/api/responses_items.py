"""The output items of a response, one for each part of the reply, and their events."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator

from replique.api.encoding import Deferred, Json, decode_arguments
from replique.api.responses_tools import Callee
from replique.text.replies.parts import Part

ItemEvents = Iterator[tuple[str, Json]]
"""Each event's type, after "response.", and the fields that are its own."""


class Item(ABC):
    def __init__(self, part: Part, item_id: str) -> None:
        self.part = part
        self.id = item_id

    @abstractmethod
    def fields(self, is_written: bool) -> Json:
        """As the item ends, or as it begins."""

    def opening(self) -> ItemEvents:
        yield from ()

    def delta(self, text: str) -> ItemEvents:
        yield from ()

    def closing(self) -> ItemEvents:
        yield from ()

    def as_json(self, status: str) -> Json:
        return {"id": self.id, **self.fields(status != "in_progress"), "status": status}


class Reasoning(Item):
    def fields(self, is_written: bool) -> Json:
        content = [_reasoning_text(self.part.text)] if is_written else []
        return {"type": "reasoning", "summary": [], "content": content}

    def opening(self) -> ItemEvents:
        yield "content_part.added", {"content_index": 0, "part": _reasoning_text("")}

    def delta(self, text: str) -> ItemEvents:
        yield "reasoning_text.delta", {"content_index": 0, "delta": text}

    def closing(self) -> ItemEvents:
        yield "reasoning_text.done", {"content_index": 0, "text": self.part.text}
        yield "content_part.done", {"content_index": 0, "part": _reasoning_text(self.part.text)}


class Message(Item):
    def __init__(
        self,
        part: Part,
        item_id: str,
        logprobs: Callable[[], list[Deferred]],
        unsent_logprobs: Callable[[], list[Deferred]],
    ) -> None:
        super().__init__(part, item_id)
        self._logprobs = logprobs
        self._unsent_logprobs = unsent_logprobs

    def fields(self, is_written: bool) -> Json:
        content = [_output_text(self.part.text, self._logprobs())] if is_written else []
        return {"type": "message", "role": "assistant", "content": content}

    def opening(self) -> ItemEvents:
        yield "content_part.added", {"content_index": 0, "part": _output_text("", [])}

    def delta(self, text: str) -> ItemEvents:
        logprobs = self._unsent_logprobs()
        yield "output_text.delta", {"content_index": 0, "delta": text, "logprobs": logprobs}

    def closing(self) -> ItemEvents:
        text, logprobs = self.part.text, self._logprobs()
        yield "output_text.done", {"content_index": 0, "text": text, "logprobs": logprobs}
        yield "content_part.done", {"content_index": 0, "part": _output_text(text, logprobs)}


class _Call(Item):
    id_prefix: str

    def __init__(self, part: Part, callee: Callee) -> None:
        super().__init__(part, part.id.replace("call", self.id_prefix, 1))
        self._names = {"call_id": part.id, "name": callee.name}
        if callee.namespace:
            self._names["namespace"] = callee.namespace


class _FunctionCall(_Call):
    id_prefix = "fc"

    def fields(self, is_written: bool) -> Json:
        arguments = self.part.text if is_written else ""
        return {"type": "function_call", **self._names, "arguments": arguments}

    def delta(self, text: str) -> ItemEvents:
        yield "function_call_arguments.delta", {"delta": text}

    def closing(self) -> ItemEvents:
        call = {"name": self._names["name"], "arguments": self.part.text}
        yield "function_call_arguments.done", call


class _CustomCall(_Call):
    id_prefix = "ctc"

    def fields(self, is_written: bool) -> Json:
        text = self.part.text if is_written else ""
        return {"type": "custom_tool_call", **self._names, "input": text}

    def delta(self, text: str) -> ItemEvents:
        yield "custom_tool_call_input.delta", {"delta": text}

    def closing(self) -> ItemEvents:
        yield "custom_tool_call_input.done", {"input": self.part.text}


class _ToolSearchCall(_Call):
    id_prefix = "tsc"

    def fields(self, is_written: bool) -> Json:
        arguments = decode_arguments(self.part.text) if is_written else {}
        call = {"call_id": self.part.id, "execution": "client", "arguments": arguments}
        return {"type": "tool_search_call", **call}


_CALLS: dict[str, Callable[[Part, Callee], Item]] = {
    "function": _FunctionCall,
    "custom": _CustomCall,
    "tool_search": _ToolSearchCall,
}


def call_item(part: Part, callee: Callee) -> Item:
    return _CALLS[callee.type](part, callee)


def _reasoning_text(text: str) -> Json:
    return {"type": "reasoning_text", "text": text}


def _output_text(text: str, logprobs: list[Deferred]) -> Json:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}
