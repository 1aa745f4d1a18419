"""How another server's flag is declared."""

from dataclasses import dataclass
from typing import Any

from replique.errors import Message, Setting


@dataclass(frozen=True, slots=True)
class ForeignFlag:
    names: str
    reason: Message
    takes_value: bool
    many: bool
    harmless_values: tuple[str, ...] | None
    """None accepts the flag with any value."""

    def is_harmless(self, value: Any) -> bool:
        return self.harmless_values is None or str(value).lower() in self.harmless_values


def harmless(usage: str, *reason: str | Setting) -> list[ForeignFlag]:
    """Flags that have no effect. In `usage`, `--a` is a switch, `--b=` takes a value, and `--c=*`
    takes several. `--a|-b` is one flag with two names."""
    return [_flag(word, Message(*reason), None) for word in usage.split()]


def unsupported(usage: str, *way_out: str | Setting) -> list[ForeignFlag]:
    """Flags that are refused. `--b=auto,0` is accepted with those values alone."""
    words = usage.split()
    return [_flag(word, Message(*way_out), _listed_values(word)) for word in words]


def _flag(word: str, reason: Message, harmless_values: tuple[str, ...] | None) -> ForeignFlag:
    names, equals, values = word.partition("=")
    return ForeignFlag(
        names.replace("|", " "), reason, bool(equals), values == "*", harmless_values
    )


def _listed_values(word: str) -> tuple[str, ...]:
    return tuple(value for value in word.partition("=")[2].split(",") if value not in ("", "*"))
