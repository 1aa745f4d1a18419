"""Errors in OpenAI's shape."""

from typing import Any

from replique.errors import OverloadedError, RepliqueError, RequestError, UnavailableError

_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


class StatusError(RepliqueError):
    """A refusal that has a status of its own."""

    def __init__(self, status: int, code: str, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.field = field


def describe(error: Exception) -> tuple[int, dict[str, Any]]:
    """The HTTP status and the body for an error."""
    message, field = str(error), None
    match error:
        case StatusError():
            status, code, field = error.status, error.code, error.field
        case RequestError():
            # Agent frameworks look for this code to know that they must trim the history.
            too_long = "maximum context length" in error.reason
            status, code = 400, "context_length_exceeded" if too_long else "invalid_request"
            field = error.field or None
        case OverloadedError():
            status, code = 429, "overloaded"
        case UnavailableError():
            status, code = 503, "unavailable"
        case _:
            status, code = 500, "internal_error"
            message = "The server failed on this request; its log has the cause."
    kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    return status, {"error": {"message": message, "type": kind, "param": field, "code": code}}
