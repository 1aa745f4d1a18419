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
    field = None
    match error:
        case StatusError():
            status, field = error.status, error.field
        case RequestError():
            status, field = 400, error.field or None
        case OverloadedError():
            status = 429
        case UnavailableError():
            status = 503
        case _:
            status = 500
            error = RepliqueError("The server failed on this request; its log has the cause.")
    kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    details = {"message": str(error), "type": kind, "param": field, "code": error.code}
    return status, {"error": details}
