"""Gemma 4's calls: `<|tool_call>call:add{a:1,b:[<|"|>text<|"|>]}<tool_call|>`."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from replique.core.constraints import Concat, Constraint
from replique.core.notation import PYTHON_LITERALS, BareKeys, is_bare_key
from replique.text.replies.parser import Reading, Scanner, Write
from replique.text.replies.tagged_calls import TaggedCalls, copy_raw_string
from replique.text.replies.tools import INPUT_KEY, Tool

_QUOTE = '<|"|>'


class Gemma4(TaggedCalls):
    name = "gemma4"
    call_markers = ("<|tool_call>",)
    before_name = "call:"
    name_ends = ("{",)
    after_arguments = "<tool_call|>"
    end_of_turn = "<|tool_response>"

    @classmethod
    def _write_arguments(cls, arguments: Mapping[str, Any]) -> str:
        return _written(arguments)

    def _arguments(self, tool: Tool) -> Constraint:
        if tool.input_grammar is not None:
            before = self._markers.constraints(f"{{{INPUT_KEY}:{_QUOTE}")
            text = self._markers.up_to(_QUOTE, tool.input_grammar)
            return Concat((*before, text, *self._markers.constraints(f"{_QUOTE}}}")))
        notation = BareKeys(self._markers.pieces(_QUOTE))
        return replace(tool.arguments, notation=notation, any_key_order=True)

    def _parse_arguments(self, scanner: Scanner, tool: Tool, write: Write) -> Reading[None]:
        quote = self._markers.scanned(_QUOTE)
        brackets: list[str] = []  # A stack, since a model may nest deeper than Python recurses.
        while True:
            scalar = yield from scanner.read_before(quote, *"{}[],")
            write(PYTHON_LITERALS.get(scalar, scalar))
            mark = yield from scanner.accept(quote, *"{}[],")
            if mark == quote:
                yield from copy_raw_string(scanner, quote, write)
                continue
            write(", " if mark == "," else mark)
            if mark in "{[":
                brackets.append(mark)
            elif mark in "}]":
                brackets.pop()
            if not brackets:
                return
            if mark in "{," and brackets[-1] == "{":
                yield from _parse_key(scanner, quote, write)


def _parse_key(scanner: Scanner, quote: str, write: Write) -> Reading[None]:
    if (yield from scanner.peek("}")):
        return
    if (yield from scanner.accept(quote)):
        yield from copy_raw_string(scanner, quote, write)
    else:
        write(json.dumps((yield from scanner.read_before(":")), ensure_ascii=False))
    yield from scanner.accept(":")
    write(": ")


def _written(value: Any) -> str:
    if isinstance(value, Mapping):
        keys = [key if is_bare_key(key) else _written(key) for key in value]
        entries = map("{}:{}".format, keys, map(_written, value.values()))
        return f"{{{','.join(entries)}}}"
    if isinstance(value, list):
        return f"[{','.join(map(_written, value))}]"
    return f"{_QUOTE}{value}{_QUOTE}" if isinstance(value, str) else json.dumps(value)
