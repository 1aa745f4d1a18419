"""Flags as data, so that `serve` can both read them and hand them on to the services it starts."""

import dataclasses
import difflib
import json
import math
import os
import re
from argparse import ArgumentTypeError, Namespace
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from datetime import date
from typing import Any, TypeVar

from replique.errors import StartupError

Config = TypeVar("Config")

_SIZE = re.compile(r"(\d+(?:\.\d+)?)([kmgKMG])")


class NoEffect(Exception):
    """Raised by a flag's `parse` for a value that is accepted and ignored. It holds the reason."""


@dataclass(frozen=True, slots=True)
class Flag:
    names: str
    """Ours first, then its aliases, with spaces between."""
    help: str
    parse: Callable[[str], Any] | None = str
    """None makes it a switch, which sets `value`."""
    default: Any = None
    value: Any = True
    setting: str = ""
    """The attribute that it sets, if that differs from the flag's name."""
    variable: str = ""
    """The environment variable that may hold it, for a secret."""
    many: bool = False
    """Whether it takes several values."""
    keyed: bool = False
    """With `many`: each value parses to a dict, and the setting is their union."""

    @property
    def name(self) -> str:
        return self.names.split()[0]

    @property
    def takes_value(self) -> bool:
        return self.parse is not None

    @property
    def dest(self) -> str:
        return self.setting or self.name.removeprefix("--").replace("-", "_")


def command_line(flags: Iterable[Flag], arguments: Namespace) -> list[str]:
    """The words that would set `flags` as they are in `arguments`. Secrets are left out."""
    words = []
    for flag in flags:
        value = getattr(arguments, flag.dest)
        if flag.variable or value == flag.default:
            continue
        if flag.parse is None:
            words += [flag.name] if value == flag.value else []
        elif flag.keyed:
            words += [f"{flag.name}={as_text({key: item})}" for key, item in value.items()]
        else:
            words += [f"{flag.name}={as_text(item)}" for item in (value if flag.many else [value])]
    return words


def as_text(value: Any) -> str:
    """A value as a command line would give it."""
    if not isinstance(value, Mapping):
        return str(value)
    try:
        return json.dumps(dict(value), default=_path_as_text)
    except TypeError as error:
        raise ArgumentTypeError(f"must hold only JSON values ({error})") from None


def _path_as_text(value: Any) -> Any:
    if not isinstance(value, os.PathLike):
        raise TypeError(f"it has a {type(value).__name__}")
    return os.fspath(value)


def secret_variables(flags: Iterable[Flag], arguments: Namespace) -> dict[str, str]:
    """The secrets among `flags`, as environment variables, where `ps` does not show them."""
    values = {flag.variable: getattr(arguments, flag.dest) for flag in flags if flag.variable}
    return {name: value for name, value in values.items() if value}


def build(config: type[Config], arguments: Namespace, prefix: str = "", **given: Any) -> Config:
    """Fill a dataclass from the arguments that have its fields' names, or from `given`."""
    names = (field.name for field in dataclasses.fields(config))  # type: ignore[arg-type]
    prefix = prefix.replace("-", "_")
    taken = {name: getattr(arguments, prefix + name) for name in names if name not in given}
    return config(**taken, **given)


def suggest(word: str, known: Iterable[str]) -> str:
    """A question that offers the nearest known word, or nothing if none is near."""
    nearest = difflib.get_close_matches(word, list(known), n=1, cutoff=0.7)
    return f"did you mean {nearest[0]}?" if nearest else ""


def whole_number(text: str) -> int:
    """As in vLLM, 8k is 8,000 and 8K is 8,192."""
    if size := _SIZE.fullmatch(text):
        base = 1000 if size[2].islower() else 1024
        return int(float(size[1]) * base ** ("kmg".index(size[2].lower()) + 1))
    if not re.fullmatch(r"\d+(_\d+)*", text):
        raise ArgumentTypeError(f"must be a whole number, got {text!r}")
    return int(text)


def count(text: str) -> int:
    if (number := whole_number(text)) < 1:
        raise ArgumentTypeError(f"must be at least 1, got {text}")
    return number


def count_or_auto(text: str) -> int | None:
    return None if text in ("auto", "-1") else count(text)


def port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise ArgumentTypeError(f"must be a port from 0 to 65535, got {text!r}")
    return int(text)


def number_between(low: float, high: float = math.inf) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not low <= float(text) <= high or math.isinf(float(text)):
            bounds = f"at least {low}" if math.isinf(high) else f"between {low} and {high}"
            raise ArgumentTypeError(f"must be {bounds}, got {text}")
        return float(text)

    return number


seconds = number_between(0)


def one_of(*choices: str, aliases: Mapping[str, str] | None = None) -> Callable[[str], str]:
    def choice(text: str) -> str:
        chosen = (aliases or {}).get(text.lower(), text.lower())
        if chosen not in choices:
            raise ArgumentTypeError(f"must be one of {', '.join(choices)}; got {text!r}")
        return chosen

    return choice


def json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise ArgumentTypeError(f"must be a JSON object, got {text!r:.80}")
    return value


def day(text: str) -> date:
    try:
        return date.fromisoformat(text)
    except ValueError:
        raise ArgumentTypeError(f"must be a date as YYYY-MM-DD, got {text!r}") from None


def address(text: str) -> str:
    from replique.runtime.discovery import split_address

    try:
        split_address(text)
    except StartupError as error:
        raise ArgumentTypeError(str(error)) from error
    return text


def addresses(text: str) -> list[str]:
    return [address(part.strip()) for part in text.split(",")]


log_level = one_of("debug", "info", "warning", "error", "critical", aliases={"warn": "warning"})
