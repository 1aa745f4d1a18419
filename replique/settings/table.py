"""Finds a flag by any name that a user may write for it."""

from argparse import ArgumentTypeError
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from replique.settings.flags import Flag, json_object, suggest
from replique.settings.foreign import NESTED_ALIASES, ForeignFlag

AnyFlag = Flag | ForeignFlag


class Entry(NamedTuple):
    """One flag as it was given."""

    flag: AnyFlag
    name: str
    """As the user wrote it, such as `--max-model-len`, `max_model_len` or `-cc.mode`."""
    value: Any
    negated: bool = False


class FlagTable:
    """Names take dashes or underscores. As in vLLM, `no-` or `disable-` negates a switch."""

    def __init__(self, flags: Iterable[AnyFlag] = ()) -> None:
        self._flags: dict[str, AnyFlag] = {}
        self.add(flags)

    def add(self, flags: Iterable[AnyFlag]) -> None:
        """Our own flag wins over another server's of the same name."""
        for flag in flags:
            for key in map(_key, flag.names.split()):
                if not isinstance(self._flags.get(key), Flag):
                    self._flags[key] = flag

    def find(self, name: str) -> AnyFlag | None:
        """The flag that a name sets or negates. A dotted name sets one key of its flag."""
        key = _key(name.partition(".")[0])
        if key in self._flags:
            return self._flags[key]
        switches = (self._flags.get(each) for each in _opposites(key))
        return next((flag for flag in switches if flag and not flag.takes_value), None)

    def opposite(self, name: str) -> AnyFlag | None:
        """The switch named `no-NAME`, where that is a flag of its own."""
        return self._flags.get(f"no-{_key(name)}")

    def suggest(self, name: str) -> str:
        """A question that offers the nearest name, in the style of `name`."""
        keys = [key for key in self._flags if not key.startswith("-")]
        if name.startswith("-"):
            return suggest(f"--{_key(name).lstrip('-')}", (f"--{key}" for key in keys))
        return suggest(name, keys if "-" in name else (key.replace("-", "_") for key in keys))

    def entries(self, name: str, value: Any) -> Iterator[Entry]:
        """What a known name sets. Some keys of vLLM's JSON flags count as flags of their own."""
        flag = self.find(name)
        assert flag is not None
        base, *path = name.split(".")
        for key in reversed(path):
            value = {key: value}
        if isinstance(flag, Flag) or not flag.takes_value:
            yield Entry(flag, name, value, negated=_key(base) not in self._flags)
            return
        with suppress(ArgumentTypeError):
            value = json_object(value) if isinstance(value, str) else value
        if isinstance(value, Mapping):
            rest = {}
            for key, item in value.items():
                nested = f"{flag.names.split()[0]}.{key}"
                if own := self._flags.get(_key(NESTED_ALIASES.get(nested, nested))):
                    yield Entry(own, f"{base}.{key}", item)
                else:
                    rest[key] = item
            if len(rest) < len(value):  # What is said of the rest must not seem to be of all.
                yield from (Entry(flag, f"{base}.{key}", {key: rest[key]}) for key in rest)
                return
        yield Entry(flag, base, value)


def _key(name: str) -> str:
    """A short flag keeps its dash, so that no keyword can mean one."""
    base, dot, path = name.removeprefix("--").partition(".")
    return base.replace("_", "-") + dot + path


def _opposites(key: str) -> Iterator[str]:
    for prefix, opposite in (("no-", ""), ("disable-", "enable-"), ("enable-", "disable-")):
        if key.startswith(prefix):
            yield opposite + key.removeprefix(prefix)
