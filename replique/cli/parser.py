"""argparse, taught dashes or underscores, suggestions, and other servers' flags."""

import argparse
import os
import sys
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

from replique.settings.flags import (
    Flag,
    address,
    addresses,
    count,
    count_or_auto,
    suggest,
    whole_number,
)
from replique.settings.foreign import ForeignFlag

_PLACEHOLDERS: dict[object, str] = {
    **dict.fromkeys((count, count_or_auto, whole_number), "N"),
    **dict.fromkeys(("timeout", "ttl"), "SECONDS"),
    address: "HOST:PORT",
    addresses: "HOST:PORT,...",
}


class Parser(argparse.ArgumentParser):
    def __init__(self, prog: str, description: str) -> None:
        super().__init__(prog, description=description, allow_abbrev=False)
        self._foreign: dict[str, ForeignFlag] = {}
        self._takes_model = False

    def add_model(self) -> None:
        """MODEL, as vLLM's positional or as either server's flag. It sets `model`."""
        self._takes_model = True
        self.usage = "%(prog)s MODEL [flags]"
        self.add_argument(
            "positional_model", nargs="?", metavar="MODEL", help="A folder or hub id."
        )
        self.add_argument("--model", "--model-path", help="The same, as a flag.")

    def add_flags(self, title: str, flags: Iterable[Flag]) -> None:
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
                options |= {"action": "extend", "nargs": "+"}
            if flag.variable:
                options["default"] = os.environ.get(flag.variable) or None
                text += f" Or set {flag.variable}."
            text = text.replace("%", "%%") if flag.help else argparse.SUPPRESS
            group.add_argument(*flag.names.split(), help=text, **options)

    def add_foreign_flags(self, flags: Iterable[ForeignFlag]) -> None:
        """Recognise other servers' flags that have no counterpart here."""
        for flag in flags:
            for name in flag.names.split():
                self._foreign[name] = flag
                kind: Any = {} if flag.takes_value else {"action": "store_const", "const": ""}
                hidden = argparse.SUPPRESS
                self.add_argument(name, dest=name, default=hidden, help=hidden, **kind)

    def parse(self, words: Sequence[str]) -> argparse.Namespace:
        words = [_with_dashes(word) for word in words]
        self._refuse_unknown_flags(words)
        arguments = self.parse_args(words)
        for name, flag in self._foreign.items():
            if (value := vars(arguments).pop(name, None)) is None:
                continue
            if not flag.is_harmless(value):
                self.error(f"{name} {value}".rstrip() + f" is not supported: {flag.reason}")
            print(f"{self.prog}: {name} has no effect: {flag.reason}", file=sys.stderr)
        if self._takes_model:
            models = {vars(arguments).pop("positional_model"), arguments.model} - {None, ""}
            if len(models) != 1:
                self.error("name one model, a folder or a hub id, before the flags.")
            arguments.model = models.pop()
        return arguments

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}\n")

    def _refuse_unknown_flags(self, words: Sequence[str]) -> None:
        known = self._option_string_actions
        for word in words[: words.index("--")] if "--" in words else words:
            name = word.partition("=")[0]
            if name.startswith("--") and name not in known:
                hint = suggest(name, known) or f"see `{self.prog} --help`."
                self.error(f"{name} is not a flag of this command; {hint}")


def _placeholder(flag: Flag) -> str:
    last_word = flag.dest.rpartition("_")[2]
    return _PLACEHOLDERS.get(flag.parse) or _PLACEHOLDERS.get(last_word, last_word.upper())


def _with_dashes(word: str) -> str:
    name, equals, value = word.partition("=")
    return name.replace("_", "-") + equals + value if name.startswith("--") else word
