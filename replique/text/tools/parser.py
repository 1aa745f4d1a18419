"""Splits output into text and tool calls as it arrives.

The grammar has already enforced the syntax, so the parser only has to find the parts.
"""

import json
import re
from dataclasses import dataclass
from typing import NamedTuple

from replique.text.stops import StopScanner

_NAME = re.compile(r'"name": ("(?:[^"\\]|\\.)*")$')


class CallDelta(NamedTuple):
    """News of one call. The first has its name, and no later one does."""

    position: int
    name: str | None
    arguments: str


@dataclass(frozen=True, slots=True)
class Triggers:
    """What tells that the output has turned from text to calls."""

    token_ids: frozenset[int] = frozenset()
    anywhere: tuple[str, ...] = ()
    at_start: tuple[str, ...] = ()


class CallParser:
    def __init__(self, triggers: Triggers, opening: str = "") -> None:
        """`opening` is the start of a forced call, which the prompt has already written."""
        self._token_ids = triggers.token_ids
        self._anywhere = StopScanner(triggers.anywhere)
        self._at_start = triggers.at_start
        self._start = ""
        self._objects = _ObjectScanner()
        self._objects.feed(opening)
        self.in_calls = bool(opening)

    def feed(self, token_id: int, text: str) -> str:
        """Read one token, and return the plain text that it releases."""
        if self.in_calls:
            self._objects.feed(text)
            return ""
        if token_id in self._token_ids:
            held = self.flush()
            self.in_calls = True
            return held
        if self._at_start:
            text, self._start = self._start + text, ""
            if text.startswith(self._at_start):
                self._open(text)
                return ""
            if any(trigger.startswith(text) for trigger in self._at_start):
                self._start = text
                return ""
            self._at_start = ()
        text = self._anywhere.feed(text)
        if self._anywhere.matched:
            self._open(self._anywhere.flush())
        return text

    def take_calls(self) -> list[CallDelta]:
        """What has been read of calls since the last time."""
        return self._objects.take()

    def flush(self) -> str:
        """The text held back as a possible trigger."""
        held, self._start = self._start + self._anywhere.flush(), ""
        return held

    def _open(self, text: str) -> None:
        self.in_calls = True
        self._objects.feed(text)


class _ObjectScanner:
    """Reads call objects. The arguments are the only nested value, so depth alone finds them."""

    def __init__(self) -> None:
        self._deltas: list[CallDelta] = []
        self._position = -1
        self._depth = 0
        self._in_string = self._escaped = False
        self._outer = self._arguments = ""
        self._named = False

    def feed(self, text: str) -> None:
        for character in text:
            if self._depth:
                self._read(character)
            elif character == "{":
                self._report()
                self._position += 1
                self._depth = 1
                self._outer = self._arguments = ""
                self._named = False

    def take(self) -> list[CallDelta]:
        self._report()
        deltas, self._deltas = self._deltas, []
        return deltas

    def _read(self, character: str) -> None:
        nested = self._depth > 1
        if self._escaped:
            self._escaped = False
        elif character == '"':
            self._in_string = not self._in_string
        elif self._in_string:
            self._escaped = character == "\\"
        elif character in "{[":
            self._depth += 1
        elif character in "}]":
            self._depth -= 1

        if nested or self._depth > 1:
            self._arguments += character
        elif not self._named:
            self._outer += character
            if not self._in_string and (name := _NAME.search(self._outer)):
                self._deltas.append(CallDelta(self._position, json.loads(name[1]), ""))
                self._named = True

    def _report(self) -> None:
        # Arguments that come before the name wait for it.
        if not self._named or not self._arguments:
            return
        # One entry for each call: clients merge entries across chunks, but not within one.
        just_named = self._deltas and self._deltas[-1].position == self._position
        name = self._deltas.pop().name if just_named else None
        self._deltas.append(CallDelta(self._position, name, self._arguments))
        self._arguments = ""
