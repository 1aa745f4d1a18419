"""The parts of a reply, in the order the model wrote them. Each protocol only renders these."""

from collections import Counter
from collections.abc import Callable
from copy import copy
from typing import Literal, NamedTuple

Kind = Literal["reasoning", "text", "call"]


class Chunk(NamedTuple):
    """What a parser yields: more text of one kind. A chunk with a `name` starts a call."""

    kind: Kind
    text: str
    name: str | None = None


class Part:
    """A run of reasoning, a run of text, or one tool call. Only its text changes as it grows."""

    __slots__ = ("_pieces", "id", "kind", "name", "position")

    def __init__(self, kind: Kind, position: int, name: str = "", call_id: str = "") -> None:
        self.kind = kind
        self.position = position
        """Its index among the parts of its kind."""
        self.name = name
        self.id = call_id
        self._pieces: list[str] = []

    @property
    def text(self) -> str:
        """For a call, its arguments as JSON, or the input of a tool that takes plain text."""
        self._pieces = ["".join(self._pieces)]  # A stream may ask after every token.
        return self._pieces[0]

    def append(self, text: str) -> None:
        self._pieces.append(text)

    def snapshot(self) -> "Part":
        frozen = copy(self)
        frozen._pieces = [self.text]
        return frozen

    def as_tool_call(self) -> dict[str, object]:
        """A call in the shape of OpenAI's chat API."""
        function = {"name": self.name, "arguments": self.text}
        return {"id": self.id, "type": "function", "function": function}


class PartDelta(NamedTuple):
    """Text that was added to a part. It is empty only in the first delta of a call."""

    part: Part
    text: str
    is_first: bool


class PartsBuilder:
    """Joins chunks into parts, and keeps the deltas that a stream has yet to send."""

    __slots__ = ("_call_id", "_counts", "_deltas", "parts")

    def __init__(self, call_id: Callable[[int], str]) -> None:
        """`call_id` gives the id of the call at a position."""
        self.parts: list[Part] = []
        self._call_id = call_id
        self._counts: Counter[Kind] = Counter()
        self._deltas: list[PartDelta] = []

    def add(self, kind: Kind, text: str, name: str | None = None) -> None:
        if not text and name is None:
            return
        is_first = name is not None or not self.parts or self.parts[-1].kind != kind
        if is_first:
            position = self._counts[kind]
            self._counts[kind] += 1
            call_id = self._call_id(position) if kind == "call" else ""
            self.parts.append(Part(kind, position, name or "", call_id))
        part = self.parts[-1]
        part.append(text)
        # One delta for each part: clients merge a call's entries across chunks, not within one.
        if self._deltas and not is_first:
            _, earlier, is_first = self._deltas.pop()
            text = earlier + text
        self._deltas.append(PartDelta(part, text, is_first))

    def take_deltas(self) -> list[PartDelta]:
        deltas, self._deltas = self._deltas, []
        return deltas
