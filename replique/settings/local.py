"""The flags of a model in the caller's own process, as `Engine`, `batch` and `verify` load it."""

from replique.settings.model import ENGINE_FLAGS, LIMIT_FLAGS, MODEL_FLAGS, TEXT_FLAGS

LOCAL_MODEL_FLAGS = (
    *MODEL_FLAGS,
    *TEXT_FLAGS,
    # Its one caller paces itself, and would only lose work to a full queue.
    *(flag for flag in ENGINE_FLAGS if flag.dest != "max_queued_requests"),
    *LIMIT_FLAGS,
)
