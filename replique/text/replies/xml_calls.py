"""The formats that put each argument between tags, with strings unescaped and the rest as JSON."""

import json
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any, ClassVar

import regex

from replique.core.constraints import Concat, Constraint
from replique.core.notation import PYTHON_LITERALS, TaggedArguments, non_string_pattern
from replique.text.replies.parser import Reading, Scanner, Write
from replique.text.replies.tagged_calls import TaggedCalls, copy_raw_string
from replique.text.replies.tools import INPUT_KEY, Tool
from replique.text.replies.value_types import value_types


class XmlCalls(TaggedCalls):
    before_key: ClassVar[str]
    after_key: ClassVar[str]
    value_end: ClassVar[str]
    after_value: ClassVar[str] = ""

    @classmethod
    def _write_arguments(cls, arguments: Mapping[str, Any]) -> str:
        return "".join(
            f"{cls.before_key}{key}{cls.after_key}"
            f"{value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}"
            f"{cls.value_end}{cls.after_value}"
            for key, value in arguments.items()
        )

    def _arguments(self, tool: Tool) -> Constraint:
        if tool.input_grammar is not None:
            before = self._markers.constraints(self.before_key + INPUT_KEY + self.after_key)
            after = self._markers.constraints(self.value_end + self.after_value)
            text = self._markers.up_to(self.value_end, tool.input_grammar)
            return Concat((*before, text, *after))
        tags = self.before_key, self.after_key, self.value_end, self.after_value
        before_key, after_key, value_end, after_value = map(self._markers.pieces, tags)
        listed, others = value_types(tool.arguments.source)
        notation = TaggedArguments(
            before_key, after_key, value_end, after_value, tuple(listed.items()), others
        )
        return replace(tool.arguments, notation=notation, any_key_order=True)

    def _parse_arguments(self, scanner: Scanner, tool: Tool, write: Write) -> Reading[None]:
        scanned, (listed, others) = self._markers.scanned, value_types(tool.arguments.source)
        before_key, ending, comma = scanned(self.before_key), scanned(self.after_arguments), ""
        write("{")
        while (yield from scanner.skip_past(before_key, ending)) == before_key:
            key = yield from scanner.read_before(scanned(self.after_key))
            yield from scanner.accept(scanned(self.after_key))
            write(f"{comma}{json.dumps(key, ensure_ascii=False)}: ")
            yield from self._parse_value(scanner, listed.get(key, others), write)
            comma = ", "
        write("}")

    def _parse_value(self, scanner: Scanner, types: Collection[str], write: Write) -> Reading[None]:
        end = self._markers.scanned(self.value_end)
        if "string" in types and not (yield from _is_json(scanner, tuple(types), end)):
            # An empty string may share its one line break between the tags on both sides.
            if (yield from scanner.accept(end.removeprefix("\n"))):
                write('""')
            else:
                yield from copy_raw_string(scanner, end, write)
            return
        if (yield from scanner.peek("{", "[")):
            yield from scanner.copy_json(write)
        else:
            scalar = yield from scanner.read_before(end)
            write(PYTHON_LITERALS.get(scalar, scalar))
        yield from scanner.skip_past(end)


def _is_json(scanner: Scanner, types: tuple[str, ...], end: str) -> Reading[bool]:
    """Waits only while the text could still be a number, a boolean or null."""
    pattern = _non_strings(types, end)
    while (found := pattern.match(scanner.buffer, partial=True)) and found.partial:
        yield from scanner.more()
    return found is not None


@lru_cache(maxsize=256)
def _non_strings(types: tuple[str, ...], end: str) -> regex.Pattern[str]:
    return regex.compile(non_string_pattern(types, regex.escape(end)) or "(?!)")
