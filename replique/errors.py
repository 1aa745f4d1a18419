"""Every error that Replique raises on purpose. Code tells them apart by type, never by wording."""

from collections.abc import Callable
from typing import NamedTuple, Self


class Setting(NamedTuple):
    """A setting that a message names. It reads `--device cpu` or, in `Engine`, `device='cpu'`."""

    flag: str
    value: str | int | None = None

    def as_flag(self) -> str:
        return self.flag if self.value is None else f"{self.flag} {self.value}"

    def as_keyword(self) -> str:
        name = self.flag.removeprefix("--").replace("-", "_")
        return name if self.value is None else f"{name}={self.value!r}"


class Message:
    """Text and settings, joined as they stand. `str` shows the settings as flags."""

    def __init__(self, *parts: "str | Setting | Message") -> None:
        self.parts: list[str | Setting] = []
        for part in parts:
            self.parts += part.parts if isinstance(part, Message) else [part]

    def __str__(self) -> str:
        return self._join(Setting.as_flag)

    def with_keywords(self) -> str:
        return self._join(Setting.as_keyword)

    def _join(self, show: Callable[[Setting], str]) -> str:
        return "".join(part if isinstance(part, str) else show(part) for part in self.parts)


class RepliqueError(Exception):
    """Base of the errors below. The message is written for the user."""

    code = "internal_error"
    """What the HTTP API and the protos call it."""


class StartupError(RepliqueError):
    """A service or an Engine cannot start. The message is one sentence with the way out.

    raise StartupError("No CUDA device is visible; use ", Setting("--device", "cpu"), ".")
    """

    def __init__(self, *parts: str | Setting | Message) -> None:
        super().__init__(*parts)
        self.message = Message(*parts)

    def __str__(self) -> str:
        return str(self.message)


class RequestError(RepliqueError, ValueError):
    """A request is refused. `field` is the path of the part at fault, as the caller wrote it."""

    code = "invalid_request"

    def __init__(self, field: str, reason: str | Message) -> None:
        self.field, self.reason, self._message = field, str(reason), reason
        super().__init__(field, self.reason)

    def __str__(self) -> str:
        return f"{self.field}: {self.reason}" if self.field else self.reason

    def at(self, field: str) -> Self:
        """The same error for another field."""
        return type(self)(field, self._message)

    def show_keywords(self) -> None:
        if isinstance(self._message, Message):
            self.reason = self._message = self._message.with_keywords()
            self.args = self.field, self.reason


class Overflow(NamedTuple):
    """In tokens."""

    prompt: int
    output: int
    context: int


class ContextLengthError(RequestError):
    """The prompt and its output do not fit. Agents trim their history when they see its code."""

    code = "context_length_exceeded"
    overflow: Overflow | None = None
    """None if the prompt was refused before it was counted."""

    @classmethod
    def of(cls, field: str, request: str, context: int, way_out: str) -> Self:
        # LiteLLM and others know an overflow by this phrase of OpenAI's.
        limit = f"this model's maximum context length is {context} tokens, output included"
        return cls(field, f"{request}, but {limit}; {way_out}")

    def counting(self, overflow: Overflow | None) -> Self:
        self.overflow = overflow
        return self

    def at(self, field: str) -> Self:
        return super().at(field).counting(self.overflow)


class GrammarError(RequestError):
    """A constraint is invalid, cannot be enforced, or is past a limit."""


class OverloadedError(RepliqueError):
    """The queue is full. The same request may succeed later."""

    code = "overloaded"


class UnavailableError(RepliqueError):
    """A worker or grammar pod that the request needs is gone, and no other can take over."""

    code = "unavailable"


def encodable(text: str) -> str:
    """Text that UTF-8 can hold, where it may quote a lone surrogate."""
    return text.encode(errors="backslashreplace").decode()
