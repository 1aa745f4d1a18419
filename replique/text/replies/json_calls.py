"""The formats that write a marker and then JSON objects, each with a name and arguments."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar

from replique.core.constraints import (
    Choice,
    Concat,
    Constraint,
    ControlToken,
    Either,
    FreeText,
    JsonSchema,
    Regex,
    Repeat,
)
from replique.text.replies.base import ReplyFormat
from replique.text.replies.grammar import ReplyGrammar
from replique.text.replies.markers import either, literal, symbol_of
from replique.text.replies.parser import Reading, Scanner
from replique.text.replies.reasoning import ReasoningMarkers
from replique.text.replies.tools import Tool, start_call
from replique.text.tokenizer import Tokenizer


class JsonCalls(ReplyFormat):
    leads: ClassVar[tuple[str, ...]]
    """What may stand between the marker and the first object. Prompts use the first."""
    separator: ClassVar[str]
    ending: ClassVar[str]
    arguments_key: ClassVar[str] = "arguments"
    name_prefixes: ClassVar[tuple[str, ...]] = ('{"name":',)
    """How an object may begin, up to the name."""
    allows_arguments_first: ClassVar[bool] = False
    marker_is_optional: ClassVar[bool] = False
    """Whether the marker may be left out when the reply is nothing but calls."""

    def __init__(self, tokenizer: Tokenizer, reasoning: ReasoningMarkers | None = None) -> None:
        super().__init__(tokenizer, reasoning)
        controls, markers = tokenizer.control_tokens, self.call_markers
        self._control_markers = [ControlToken(controls[tag]) for tag in markers if tag in controls]
        self._symbols = [symbol_of(each.token_id) for each in self._control_markers]
        self._text_markers = [tag for tag in markers if tag not in controls][:1]

    @classmethod
    def write_calls(cls, calls: Iterable[Mapping[str, Any]]) -> str:
        objects = ({"name": call["name"], cls.arguments_key: call["arguments"]} for call in calls)
        written = (json.dumps(each, ensure_ascii=False) for each in objects)
        return cls._opening() + cls.separator.join(written) + cls.ending

    @classmethod
    def wrote(cls, prompt: str, call: Mapping[str, Any]) -> bool:
        # Templates differ in their spacing, in the order of the keys, and in adding an id.
        prompt = "".join(prompt.split())
        markers = [""] if cls.marker_is_optional else cls.call_markers
        keys = [f'"name":"{call["name"]}"', f'"{cls.arguments_key}":{{"{min(call["arguments"])}"']
        starts = [f"{marker}{cls.leads[0].strip()}{{{key}" for marker in markers for key in keys]
        return all(key in prompt for key in keys) and any(start in prompt for start in starts)

    @classmethod
    def _opening(cls) -> str:
        return ("" if cls.marker_is_optional else cls.call_markers[0]) + cls.leads[0]

    def _calls(self, tools: Sequence[Tool], parallel: bool) -> ReplyGrammar:
        texts = self._text_markers + [""] * self.marker_is_optional
        marker = either([*self._control_markers, *map(literal, texts)])
        calls = Concat((marker, self._after_marker(tools, parallel)))
        return ReplyGrammar(calls, partial(_parse_calls, tools=tools))

    def _prefilled_calls(self, tools: Sequence[Tool], parallel: bool) -> ReplyGrammar:
        begun = self.name_prefixes[0]
        if len(tools) == 1:
            begun += self._up_to_arguments(tools[0])
            first: Constraint = Concat((literal(" "), tools[0].json_arguments, literal("}")))
        else:
            first = self._from_name(tools)
        if parallel:
            rest = self._after_first_call(tools, parallel=True)
        else:
            # Nothing can follow, so only the ending's first character is worth offering: the
            # model's usual token may hold both it and the closing brace.
            rest = [Choice(("", self.ending[0]))] if self.ending else []

        def parse(scanner: Scanner) -> Reading[None]:
            scanner.unread(begun)
            return _parse_calls(scanner, tools)

        prefill = self._opening() + self._escape(begun)
        return ReplyGrammar(Concat((first, *rest)), parse, prefill=prefill)

    def _calls_or_text(self, tools: Sequence[Tool], parallel: bool) -> ReplyGrammar:
        calls = self._after_marker(tools, parallel)
        marked: list[Constraint] = [Concat((marker, calls)) for marker in self._control_markers]
        starts: Sequence[str] = ()
        anywhere = self._symbols + self._text_markers
        if self.marker_is_optional:
            # Only at the start: later on, JSON with a "name" is just part of an answer.
            starts, anywhere = self.name_prefixes, self._symbols
            options = [calls, Regex(f"(?s){_not_starting_with(starts)}", "tools"), *marked]
        elif self._text_markers:
            options = [FreeText(self._text_markers[0], calls), *marked]
        else:
            options = [FreeText(self._control_markers[0], calls), *marked[1:]]
        parse = partial(_parse_text_and_calls, tools=tools, starts=starts, anywhere=anywhere)
        return ReplyGrammar(
            either(options), parse, allows_free_text=True, keeps_leading_space=bool(starts)
        )

    def _calls_or_answer(
        self, tools: Sequence[Tool], parallel: bool, answer: JsonSchema | Choice
    ) -> ReplyGrammar:
        calls = self._after_marker(tools, parallel)
        markers: list[Constraint] = [*self._control_markers, *map(literal, self._text_markers)]
        options: list[Constraint] = [answer, *(Concat((marker, calls)) for marker in markers)]
        starts = self._symbols + self._text_markers
        if self.marker_is_optional and not _may_have_key(answer, self.arguments_key):
            options.append(calls)
            heads = list(map(self._up_to_arguments, tools))
            starts += [prefix + head for prefix in self.name_prefixes for head in heads]
        parse = partial(_parse_text_and_calls, tools=tools, starts=starts, anywhere=())
        return ReplyGrammar(either(options), parse)

    def _after_marker(self, tools: Sequence[Tool], parallel: bool) -> Constraint:
        lead = [Choice(self.leads)] if any(self.leads) else []
        return Concat((*lead, self._call(tools), *self._after_first_call(tools, parallel)))

    def _after_first_call(self, tools: Sequence[Tool], parallel: bool) -> list[Constraint]:
        another = Concat((*self._markers.constraints(self.separator), self._call(tools)))
        return [*([Repeat(another)] if parallel else []), *self._markers.constraints(self.ending)]

    def _call(self, tools: Sequence[Tool]) -> Constraint:
        name_first = Concat((Choice(self.name_prefixes), self._from_name(tools)))
        if not self.allows_arguments_first:
            return name_first
        name_last = (
            Concat((tool.json_arguments, literal(f', "name": {_quoted(tool.name)}}}')))
            for tool in tools
        )
        key = literal(f'{{"{self.arguments_key}": ')
        return Either((name_first, Concat((key, either(name_last)))))

    def _from_name(self, tools: Sequence[Tool]) -> Constraint:
        return either(
            Concat((literal(self._up_to_arguments(tool) + " "), tool.json_arguments, literal("}")))
            for tool in tools
        )

    def _up_to_arguments(self, tool: Tool) -> str:
        # Ends before a space, since tokenizers attach a space to what follows it.
        return f' {_quoted(tool.name)}, "{self.arguments_key}":'


def _parse_text_and_calls(
    scanner: Scanner, tools: Sequence[Tool], starts: Sequence[str], anywhere: Sequence[str]
) -> Reading[None]:
    """Calls open with one of `starts` at the very beginning, or with one of `anywhere`."""
    if not (yield from scanner.peek(*starts)):
        yield from scanner.copy_until(anywhere, scanner.write_text)
    yield from _parse_calls(scanner, tools)


def _parse_calls(scanner: Scanner, tools: Sequence[Tool]) -> Reading[None]:
    name_key = '"name": '
    while True:
        early_arguments = ""  # If they come first, they wait for the name.
        if (yield from scanner.skip_past(name_key, '{"arguments": ')) != name_key:
            early_arguments = yield from scanner.read_json()
            yield from scanner.skip_past(name_key)
        write = start_call(scanner, json.loads((yield from scanner.read_json())), tools)
        if early_arguments:
            write(early_arguments)
        else:
            yield from scanner.skip_past(": ")
            yield from scanner.copy_json(write)


def _quoted(name: str) -> str:
    return json.dumps(name, ensure_ascii=False)


def _not_starting_with(prefixes: Sequence[str]) -> str:
    """A pattern for all text that begins with none of the prefixes."""
    firsts = sorted({prefix[0] for prefix in prefixes})
    branches = [f"[^{''.join(map(re.escape, firsts))}].*"]
    for first in firsts:
        rests = [prefix[1:] for prefix in prefixes if prefix[0] == first]
        if all(rests):
            branches.append(re.escape(first) + _not_starting_with(rests))
    return f"(?:{'|'.join(branches)})?"


def _may_have_key(answer: JsonSchema | Choice, key: str) -> bool:
    """False only if no answer has this key, and so none can be taken for a call."""
    if isinstance(answer, Choice):
        return any(key in option for option in answer.options)
    schema = json.loads(answer.source)
    if not isinstance(schema, dict) or not schema.get("properties") or f'"{key}"' in answer.source:
        return True
    return schema.get("additionalProperties", False) is not False or "patternProperties" in schema
