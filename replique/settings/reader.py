"""Turns named values into settings: a command line, a config file or keyword arguments."""

from argparse import ArgumentTypeError
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from replique.errors import Message, StartupError
from replique.settings.config_file import read_config_file
from replique.settings.flags import Flag, NoEffect, as_text, json_object
from replique.settings.foreign import ForeignFlag
from replique.settings.table import AnyFlag, Entry, FlagTable

CONFIG = Flag("--config", "A YAML file of flags. One on the command line replaces the file's.")


@dataclass(slots=True)
class Reading:
    settings: dict[str, Any] = field(default_factory=dict)
    """Those that were given, by `Flag.dest`."""
    notices: list[Message] = field(default_factory=list)
    """One for each flag that has no effect."""
    errors: list[Message] = field(default_factory=list)


def read_settings(table: FlagTable, given: Iterable[tuple[str, Any]]) -> Reading:
    """`table` must know every name. A value of None leaves a setting at its default."""
    entries = [entry for name, value in given for entry in table.entries(name, value)]
    entries = [entry for entry in entries if entry.value is not None]
    reading = _Reader(table).read(entries)
    if path := reading.settings.pop(CONFIG.dest, None):
        stored = _read_file(table, path, replaced={entry.flag for entry in entries})
        reading.settings = stored.settings | reading.settings
        reading.notices += [Message(f"{path}: ", notice) for notice in stored.notices]
        reading.errors += [Message(f"{path}: ", error) for error in stored.errors]
    return reading


def _read_file(table: FlagTable, path: str, replaced: set[AnyFlag]) -> Reading:
    try:
        stored = read_config_file(path)
    except StartupError as error:
        return Reading(errors=[error.message])
    entries, errors = list[Entry](), []
    for name, value in stored:
        if (flag := table.find(name)) is None:
            errors.append(
                Message(f"{name} is not a flag here; {table.suggest(name) or 'drop it.'}")
            )
        elif flag is CONFIG:
            errors.append(Message("one config file cannot name another; copy its flags here."))
        else:
            entries += table.entries(name, value)
    kept = (each for each in entries if each.value is not None and each.flag not in replaced)
    reading = _Reader(table).read(kept)
    reading.errors[:0] = errors
    return reading


class _Reader:
    def __init__(self, table: FlagTable) -> None:
        self._table = table
        self._reading = Reading()
        self._set_by: dict[str, str] = {}
        self._reported: set[str] = set()

    def read(self, entries: Iterable[Entry]) -> Reading:
        for entry in entries:
            flag, name, value, _ = entry
            try:
                if isinstance(flag, ForeignFlag):
                    self._ignore_or_refuse(flag, entry)
                elif flag.parse is None:
                    self._read_switch(flag, entry)
                else:
                    self._set(flag, name, _parse(flag, name, value))
            except NoEffect as reason:
                self._reading.notices.append(Message(f"{_show(entry)} has no effect: {reason}"))
            except ArgumentTypeError as error:
                self._reading.errors.append(Message(f"{name} {error}."))
            except ValueError:
                self._reading.errors.append(Message(f"{name} cannot be {value!r}."))
        return self._reading

    def _read_switch(self, flag: Flag, entry: Entry) -> None:
        if _is_on(entry):
            self._set(flag, entry.name, flag.value)
        elif isinstance(opposite := self._table.opposite(entry.name), Flag):
            self._set(flag, entry.name, opposite.value)
        elif entry.negated or _on_command_line(entry.name):
            opposites = (self._table.opposite(name) for name in flag.names.split())
            values = (each.value for each in opposites if isinstance(each, Flag))
            self._set(flag, entry.name, next(values, flag.default))

    def _set(self, flag: Flag, name: str, setting: Any) -> None:
        """On a command line the last of two values wins. Elsewhere they must agree."""
        settings = self._reading.settings
        if flag.dest in settings:
            if "." in name and flag.parse is json_object:
                setting = _merge(settings[flag.dest], setting)
            elif _on_command_line(name) and flag.keyed:
                setting = _union([settings[flag.dest], setting])
            elif _on_command_line(name):
                setting = settings[flag.dest] + setting if flag.many else setting
            elif setting != settings[flag.dest]:
                raise ArgumentTypeError(f"and {self._set_by[flag.dest]} disagree; give one of them")
        settings[flag.dest], self._set_by[flag.dest] = setting, name

    def _ignore_or_refuse(self, flag: ForeignFlag, entry: Entry) -> None:
        name = entry.name
        is_default = not _on_command_line(name) and entry.value in (False, "", [], {}, set())
        if is_default or name in self._reported:
            return
        if flag.is_harmless(entry.value):
            self._reading.notices.append(Message(f"{name} has no effect: ", flag.reason))
        elif not flag.takes_value and not _is_on(entry):
            self._reading.notices.append(Message(f"{name} has no effect: that is always so."))
        else:
            # A value is shown only where it decides. Any other might be a secret.
            shown = _show(entry) if flag.harmless_values or not flag.takes_value else name
            self._reading.errors.append(Message(f"{shown} is not supported: ", flag.reason))
            self._reported.add(name)
        if isinstance(entry.value, Mapping):  # Each of its dotted keys comes by itself.
            self._reported.add(name)


def _parse(flag: Flag, name: str, value: Any) -> Any:
    assert flag.parse is not None
    if flag.parse is json_object:
        return json_object(as_text(value))
    items = value if isinstance(value, list | tuple) else [value]
    if flag.keyed:
        return _union(flag.parse(as_text(item)) for item in items)
    if not flag.many and len(items) != 1:  # vLLM takes a list of API keys, and most have one.
        raise ArgumentTypeError("takes one word or number, got a list")
    for item in items:
        if item is None or isinstance(item, bool | Mapping | list):
            takes = "words or numbers" if flag.many else "one word or number"
            got = "an empty entry" if item is None else f"a {type(item).__name__}"
            raise ArgumentTypeError(f"takes {takes}, got {got}")
    parsed = [flag.parse(as_text(item)) for item in items]
    return parsed if flag.many else parsed[0]


def _union(parts: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    union: dict[str, Any] = {}
    for key, value in (item for part in parts for item in part.items()):
        if union.setdefault(key, value) != value:
            raise ArgumentTypeError(f"has {key!r} twice; give each its own name")
    return union


def _is_on(entry: Entry) -> bool:
    states = {"true": True, "false": False, "1": True, "0": False}
    if (text := str(entry.value).lower()) not in states:
        raise ArgumentTypeError(f"must be True or False, got {entry.value!r}")
    return states[text] != entry.negated


def _merge(earlier: Any, later: Any) -> Any:
    """Dotted flags add up to one JSON object, and `key+` adds to a list."""
    if isinstance(earlier, dict) and isinstance(later, dict):
        return earlier | {key: _merge(earlier.get(key), item) for key, item in later.items()}
    return earlier + later if isinstance(earlier, list) and isinstance(later, list) else later


def _on_command_line(name: str) -> bool:
    return name.startswith("-")


def _show(entry: Entry) -> str:
    if not _on_command_line(entry.name):
        return f"{entry.name}={entry.value!r}"
    return f"{entry.name} {entry.value}" if entry.flag.takes_value else entry.name
