"""Splits a command line into flags and positional arguments. argparse writes the help."""

import argparse
import json
import os
import re
import sys
from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any, NoReturn

from replique.settings.flags import (
    Flag,
    address,
    addresses,
    count,
    count_or_auto,
    json_object,
    whole_number,
)
from replique.settings.foreign import ForeignFlag
from replique.settings.reader import CONFIG, read_settings
from replique.settings.table import FlagTable

_MODEL = Flag("--model --model-path", "The same as MODEL.")
_FLAG = re.compile(r"--?[a-zA-Z]|--$")
_PLACEHOLDERS: dict[object, str] = {
    **dict.fromkeys((count, count_or_auto, whole_number), "N"),
    **dict.fromkeys(("timeout", "ttl"), "SECONDS"),
    address: "HOST:PORT",
    addresses: "HOST:PORT,...",
    json_object: "JSON",
    "config": "FILE",
}


class Parser(argparse.ArgumentParser):
    def __init__(self, prog: str, description: str) -> None:
        super().__init__(prog, description=description, allow_abbrev=False)
        self._table = FlagTable()
        self._takes_model = False

    def add_model(self) -> None:
        """MODEL, as vLLM's positional or as either server's flag. It sets `model`."""
        self._takes_model = True
        self.usage = "%(prog)s MODEL [flags]"
        self.add_argument(
            "positional_model", nargs="?", metavar="MODEL", help="A folder or hub id."
        )
        self.add_flags("general", (_MODEL, CONFIG))

    def add_flags(self, title: str, flags: Sequence[Flag]) -> None:
        self._table.add(flags)
        group = self.add_argument_group(title)
        for flag in flags:
            options: dict[str, Any] = {"dest": flag.dest, "default": flag.default}
            text = flag.help
            if flag.parse is None:
                options |= {"action": "store_const", "const": flag.value}
            else:
                options |= {"type": flag.parse, "metavar": _placeholder(flag)}
                text += "" if flag.default is None else f" Default: {flag.default}."
            if flag.many:
                options["nargs"] = "+"
            if flag.variable:
                options["default"] = os.environ.get(flag.variable) or None
                text += f" Or set {flag.variable}."
            text = text.replace("%", "%%") if flag.help else argparse.SUPPRESS
            group.add_argument(*flag.names.split(), help=text, **options)

    def add_foreign_flags(self, flags: Iterable[ForeignFlag]) -> None:
        """Recognise other servers' flags that have no counterpart here."""
        self._table.add(flags)

    def parse(self, words: Sequence[str]) -> argparse.Namespace:
        """Exits with 2 after a line for each mistake."""
        given, positionals = self._split(words)
        arguments, surplus = self.parse_known_args(["--", *positionals] if positionals else [])
        for before, _, word in zip(words, words[1:], words[2:], strict=False):
            if word in surplus and (flag := self._table.find(before)) and flag.takes_value:
                self.error(f"{before} takes one value.")  # The other may be a second API key.
        if surplus:
            self.error(f"unrecognized arguments: {' '.join(surplus)}")
        if self._takes_model and (model := vars(arguments).pop("positional_model")):
            if any(self._table.find(name) is _MODEL and value != model for name, value in given):
                self.error("name one model, a folder or a hub id, before the flags.")
            given.append((_MODEL.name, model))
        reading = read_settings(self._table, given)
        if reading.errors:
            self.exit(2, "".join(f"{self.prog}: {error}\n" for error in reading.errors))
        vars(arguments).update(reading.settings)
        if self._takes_model and not arguments.model:
            self.error("name one model, a folder or a hub id, before the flags.")
        for notice in reading.notices:
            print(f"{self.prog}: {notice}", file=sys.stderr)
        return arguments

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}\n")

    def _split(self, words: Sequence[str]) -> tuple[list[tuple[str, Any]], list[str]]:
        given, positionals, queue = [], [], deque(words)
        while queue and (word := queue.popleft()) != "--":
            if word in ("-h", "--help"):
                self.print_help()
                self.exit()
            if _FLAG.match(word):
                given.append(self._take_flag(word, queue))
            else:
                positionals.append(word)
        return given, [*positionals, *queue]

    def _take_flag(self, word: str, queue: deque[str]) -> tuple[str, Any]:
        """A flag's name and its value, which may be in the next words."""
        name, equals, attached = word.partition("=")
        if (flag := self._table.find(name)) is None:
            hint = self._table.suggest(name) or f"see `{self.prog} --help`."
            self.error(f"{name} is not a flag of this command; {hint}")
        if not flag.takes_value:
            return name, attached if equals else True
        values = [attached] if equals else []
        while queue and not _FLAG.match(queue[0]) and (not values or (flag.many and not equals)):
            values.append(queue.popleft())
        if not values:
            self.error(f"{name} needs a value.")
        if "." not in name:
            return name, values if flag.many else values[0]
        if name.endswith("+"):
            return name.removesuffix("+"), values[0].split(",")
        return name, _json_value(values[0])


def _json_value(text: str) -> Any:
    """The value of a dotted flag: JSON, Python's True or False, a size such as 32K, or a string."""
    with suppress(ValueError):
        return json.loads({"True": "true", "False": "false"}.get(text, text))
    with suppress(argparse.ArgumentTypeError):
        return text if text.isdecimal() else whole_number(text)
    return text


def _placeholder(flag: Flag) -> str:
    last_word = flag.dest.rpartition("_")[2]
    return _PLACEHOLDERS.get(flag.parse) or _PLACEHOLDERS.get(last_word, last_word.upper())
