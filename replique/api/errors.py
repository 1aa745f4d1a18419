"""Errors in OpenAI's shape, and in Anthropic's."""

from typing import Any

from replique.core.adapters import UnknownAdapterError
from replique.errors import (
    ContextLengthError,
    Overflow,
    OverloadedError,
    RepliqueError,
    RequestError,
    UnavailableError,
)

_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = {
    **_TYPES,
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}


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
        case UnknownAdapterError():
            status, field = 404, error.field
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


def describe_for_anthropic(
    error: Exception, request_id: str | None = None
) -> tuple[int, dict[str, Any]]:
    """The same for the Messages API. It keeps `param` and `code`, which Anthropic's errors lack."""
    status, body = describe(error)
    details = body["error"] | {"type": _ANTHROPIC_TYPES.get(status, "invalid_request_error")}
    if isinstance(error, ContextLengthError):
        details["message"] += f" ({_in_anthropics_words(error.overflow)})"
    if details["param"] == "thread":  # On this, the SDK's tool runner goes on without a thread.
        details["details"] = {"error_code": "thread_unsupported_request"}
    return status, {"type": "error", "error": details, "request_id": request_id}


def _in_anthropics_words(overflow: Overflow | None) -> str:
    """Claude Code reads these, and then compacts its history or asks for fewer tokens."""
    if overflow is None:
        return "prompt is too long"
    prompt, output, context = overflow
    if prompt >= context:
        return f"prompt is too long: {prompt} tokens > {context - 1} maximum"
    return f"input length and `max_tokens` exceed context limit: {prompt} + {output} > {context}"
