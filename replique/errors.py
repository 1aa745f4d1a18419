"""Every error that Replique raises on purpose."""


class RepliqueError(Exception):
    """Base of the errors below. The message is written for the user."""


class StartupError(RepliqueError):
    """A service or an Engine cannot start. The message is one sentence with the way out."""


class RequestError(RepliqueError, ValueError):
    """A request is refused. `field` is the path of the part at fault, as the caller wrote it."""

    def __init__(self, field: str, reason: str) -> None:
        super().__init__(field, reason)
        self.field = field
        self.reason = reason

    def __str__(self) -> str:
        return f"{self.field}: {self.reason}" if self.field else self.reason


class GrammarError(RequestError):
    """A constraint is invalid, cannot be enforced, or is past a limit."""


class OverloadedError(RepliqueError):
    """The queue is full. The same request may succeed later."""


class UnavailableError(RepliqueError):
    """A worker or grammar pod that the request needs is gone, and no other can take over."""


def encodable(text: str) -> str:
    """Text that UTF-8 can hold, where it may quote a lone surrogate."""
    return text.encode(errors="backslashreplace").decode()
