"""The constraint that makes a model's tool calls well formed and their arguments valid."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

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
from replique.text.tools.formats import ToolFormat
from replique.text.tools.parser import Triggers


class Function(NamedTuple):
    name: str
    arguments: JsonSchema


@dataclass(frozen=True, slots=True)
class CallPlan:
    """How one request's output is constrained and read."""

    constraint: Constraint
    triggers: Triggers
    opening: str = ""
    """The start of a forced call. In the prompt, it costs no steps and none of max_tokens."""
    allows_free_text: bool = False


class CallGrammar:
    def __init__(self, tool_format: ToolFormat, control_tokens: Mapping[str, int]) -> None:
        self._format = tool_format
        self._controls = control_tokens
        markers = tool_format.markers
        self._marker_ids = [control_tokens[each] for each in markers if each in control_tokens]
        self._marker_text = next((each for each in markers if each not in control_tokens), None)

    def forced(self, functions: Sequence[Function], *, parallel: bool) -> CallPlan:
        """At least one call and nothing else."""
        opening = self._format.opening + self._format.name_prefixes[0]
        if len(functions) == 1:
            opening += self._head(functions[0])
            first: Constraint = Concat((_text(" "), functions[0].arguments, _text("}")))
        else:
            first = self._from_name(functions)
        if parallel:
            rest = self._after_first_call(functions, parallel=True)
        else:
            # Nothing can follow, so only the ending's first character is worth offering: the
            # model's usual token may hold both it and the closing brace.
            rest = [Choice(("", self._format.ending[0]))] if self._format.ending else []
        return CallPlan(Concat((first, *rest)), Triggers(), opening)

    def calls_or_text(self, functions: Sequence[Function], *, parallel: bool) -> CallPlan:
        """Free text, until the model opens a call."""
        calls = self._calls(functions, parallel)
        marked = self._after_control_markers(calls)
        token_ids = frozenset(self._marker_ids)
        if self._format.bare:
            # Only at the start: later on, JSON with a "name" is just part of an answer.
            starts = self._format.name_prefixes
            options = [calls, Regex(f"(?s){_not_starting_with(starts)}", "tools"), *marked]
            triggers = Triggers(token_ids, at_start=starts)
        elif self._marker_text:
            options = [FreeText(self._marker_text, calls), *marked]
            triggers = Triggers(token_ids, anywhere=(self._marker_text,))
        else:
            options = [FreeText(ControlToken(self._marker_ids[0]), calls), *marked[1:]]
            triggers = Triggers(token_ids)
        return CallPlan(_either(options), triggers, allows_free_text=True)

    def calls_or_answer(
        self, functions: Sequence[Function], answer: JsonSchema | Choice, *, parallel: bool
    ) -> CallPlan:
        """Either calls or a valid answer, told apart by how the output begins."""
        calls = self._calls(functions, parallel)
        options = [answer, *self._after_control_markers(calls)]
        starts = []
        if self._marker_text:
            options.append(Concat((_text(self._marker_text), calls)))
            starts.append(self._marker_text)
        if self._format.bare and not _may_have_key(answer, self._format.arguments_key):
            options.append(calls)
            prefixes = self._format.name_prefixes
            starts += [prefix + self._head(each) for prefix in prefixes for each in functions]
        triggers = Triggers(frozenset(self._marker_ids), at_start=tuple(starts))
        return CallPlan(_either(options), triggers)

    def _after_control_markers(self, calls: Constraint) -> list[Constraint]:
        return [Concat((ControlToken(token_id), calls)) for token_id in self._marker_ids]

    def _calls(self, functions: Sequence[Function], parallel: bool) -> Constraint:
        """Everything after the marker."""
        lead = [Choice(self._format.leads)] if any(self._format.leads) else []
        return Concat((*lead, self._call(functions), *self._after_first_call(functions, parallel)))

    def _after_first_call(self, functions: Sequence[Function], parallel: bool) -> list[Constraint]:
        another = Concat((*self._literal(self._format.separator), self._call(functions)))
        return [*([Repeat(another)] if parallel else []), *self._literal(self._format.ending)]

    def _call(self, functions: Sequence[Function]) -> Constraint:
        name_first = Concat((Choice(self._format.name_prefixes), self._from_name(functions)))
        if not self._format.arguments_first:
            return name_first
        named_last = (
            Concat((each.arguments, _text(f', "name": {_quoted(each.name)}}}')))
            for each in functions
        )
        key = _text(f'{{"{self._format.arguments_key}": ')
        return Either((name_first, Concat((key, _either(named_last)))))

    def _from_name(self, functions: Sequence[Function]) -> Constraint:
        return _either(
            Concat((_text(self._head(each) + " "), each.arguments, _text("}")))
            for each in functions
        )

    def _head(self, function: Function) -> str:
        # Ends before a space, since tokenizers attach a space to what follows it.
        return f' {_quoted(function.name)}, "{self._format.arguments_key}":'

    def _literal(self, text: str) -> list[Constraint]:
        """The format's own text, whose tags are control tokens in some vocabularies."""
        return [
            ControlToken(self._controls[piece]) if piece in self._controls else _text(piece)
            for piece in re.split(r"(<[^<>]+>)", text)
            if piece
        ]


def _text(text: str) -> Choice:
    return Choice((text,), "tools")


def _quoted(name: str) -> str:
    return json.dumps(name, ensure_ascii=False)


def _either(options: Iterable[Constraint]) -> Constraint:
    listed = tuple(options)
    return listed[0] if len(listed) == 1 else Either(listed)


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
