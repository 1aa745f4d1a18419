"""The formats that write each call as a marker, the tool's bare name, and its arguments."""

import json
from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar

from replique.core.constraints import Choice, Concat, Constraint, Either, JsonSchema, Repeat
from replique.errors import RequestError
from replique.text.replies.base import ReplyFormat
from replique.text.replies.grammar import ReplyGrammar
from replique.text.replies.markers import either, literal
from replique.text.replies.parser import Reading, Scanner, Write, parse_text
from replique.text.replies.tools import Tool, start_call


class TaggedCalls(ReplyFormat):
    before_name: ClassVar[str] = ""
    after_name: ClassVar[str] = ""
    name_ends: ClassVar[tuple[str, ...]]
    """Whatever can come straight after a name."""
    after_arguments: ClassVar[str] = ""
    separator: ClassVar[str] = ""
    """Between one call and the next."""
    end_of_turn: ClassVar[str] = ""
    """What the model may write after its last call. It is usually one of its end tokens."""

    @classmethod
    @abstractmethod
    def _write_arguments(cls, arguments: Mapping[str, Any]) -> str: ...

    @abstractmethod
    def _arguments(self, tool: Tool) -> Constraint: ...

    @abstractmethod
    def _parse_arguments(self, scanner: Scanner, tool: Tool, write: Write) -> Reading[None]:
        """Read the arguments, and write them as JSON."""

    @classmethod
    def write_calls(cls, calls: Iterable[Mapping[str, Any]]) -> str:
        return cls.separator.join(map(cls._write_call, calls))

    @classmethod
    def _write_call(cls, call: Mapping[str, Any]) -> str:
        given = call["arguments"]  # Text, if an earlier call was cut short.
        arguments = given if isinstance(given, str) else cls._write_arguments(given)
        head = cls.call_markers[0] + cls.before_name + call["name"] + cls.after_name
        return head + arguments + cls.after_arguments

    def _calls(self, tools: Sequence[Tool], parallel: bool) -> ReplyGrammar:
        marker = self._markers.constraints(self.call_markers[0])
        calls = Concat((*marker, self._after_marker(tools, parallel)))
        return ReplyGrammar(calls, partial(self._parse_calls, tools=tools))

    def _prefilled_calls(self, tools: Sequence[Tool], parallel: bool) -> ReplyGrammar:
        prefill = self.call_markers[0]
        begun = self._markers.scanned(prefill)
        constraint = self._after_marker(tools, parallel)
        if len(tools) == 1:
            name, after_name = tools[0].name, self.after_name
            prefill += self.before_name + self._escape(name) + after_name
            begun += self.before_name + name + self._markers.scanned(after_name)
            constraint = Concat((self._arguments(tools[0]), *self._rest(tools, parallel)))

        def parse(scanner: Scanner) -> Reading[None]:
            scanner.unread(begun)
            return self._parse_calls(scanner, tools)

        return ReplyGrammar(constraint, parse, prefill=prefill)

    def _calls_or_text(self, tools: Sequence[Tool], parallel: bool) -> ReplyGrammar:
        marker = self._markers.scanned(self.call_markers[0])

        def parse(scanner: Scanner) -> Reading[None]:
            # The newlines before a call are the format's, and the template puts them back.
            starts = [f"\n\n{marker}", f"\n{marker}", marker]
            scanner.unread((yield from scanner.copy_until(starts, scanner.write_text)))
            yield from self._parse_calls(scanner, tools)

        calls = self._after_marker(tools, parallel)
        constraint = self._markers.free_text(self.call_markers[0], calls)
        return ReplyGrammar(constraint, parse, allows_free_text=True)

    def _calls_or_answer(
        self, tools: Sequence[Tool], parallel: bool, answer: JsonSchema | Choice
    ) -> ReplyGrammar:
        def parse(scanner: Scanner) -> Reading[None]:
            is_call = yield from scanner.peek(self._markers.scanned(self.call_markers[0]))
            yield from self._parse_calls(scanner, tools) if is_call else parse_text(scanner)

        marker = self._markers.constraints(self.call_markers[0])
        calls = Concat((*marker, self._after_marker(tools, parallel)))
        return ReplyGrammar(Either((answer, calls)), parse)

    def _after_marker(self, tools: Sequence[Tool], parallel: bool) -> Constraint:
        check_names(tools, self.name_ends)
        return Concat((*self._up_to_end_of_arguments(tools), *self._rest(tools, parallel)))

    def _up_to_end_of_arguments(self, tools: Sequence[Tool]) -> list[Constraint]:
        named = (
            Concat((literal(tool.name), *self._after_name(), self._arguments(tool)))
            for tool in tools
        )
        return [*self._markers.constraints(self.before_name), either(named)]

    def _after_name(self) -> list[Constraint]:
        return self._markers.constraints(self.after_name)

    def _rest(self, tools: Sequence[Tool], parallel: bool) -> list[Constraint]:
        """All that may follow the first call's arguments."""
        closing = self._markers.constraints(self.after_arguments)
        rest = list(closing)
        if parallel:
            opening = self._markers.constraints(self.separator + self.call_markers[0])
            another = (*opening, *self._up_to_end_of_arguments(tools), *closing)
            rest.append(Repeat(Concat(another)))
        if self.separator:
            # Nemotron ends its last call with it too, and must not be forced into another.
            rest.append(self._markers.optional(self.separator))
        return [*rest, self._markers.optional(self.end_of_turn)] if self.end_of_turn else rest

    def _parse_calls(self, scanner: Scanner, tools: Sequence[Tool]) -> Reading[None]:
        scanned, by_name = self._markers.scanned, {tool.name: tool for tool in tools}
        while True:
            yield from scanner.skip_past(scanned(self.call_markers[0] + self.before_name))
            name = yield from scanner.read_before(*map(scanned, self.name_ends))
            if tool := by_name.get(name):
                yield from self._parse_arguments(scanner, tool, start_call(scanner, name, tools))


def copy_raw_string(scanner: Scanner, end: str, write: Write) -> Reading[None]:
    """Pass on an unescaped string as a JSON string, and consume the marker that ends it."""

    def write_escaped(text: str) -> None:
        if not scanner.has_ended:  # Then it is the start of the marker, cut short.
            write(json.dumps(text, ensure_ascii=False)[1:-1])

    write('"')
    yield from scanner.copy_until([end], write_escaped)
    write('"')


def check_names(tools: Sequence[Tool], name_ends: Iterable[str]) -> None:
    """A bare name cannot hold what ends it."""
    for ending in name_ends:
        for tool in tools:
            if ending in tool.name:
                reason = f"this model cannot call {tool.name!r}; take {ending!r} out of the name"
                raise RequestError("tools", reason)
