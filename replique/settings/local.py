"""The flags of a model in the caller's own process, as `Engine`, `batch` and `verify` load it."""

from replique.settings.foreign.flag import harmless
from replique.settings.model import ENGINE_FLAGS, LIMIT_FLAGS, MODEL_FLAGS, TEXT_FLAGS

LOCAL_MODEL_FLAGS = (
    *MODEL_FLAGS,
    *TEXT_FLAGS,
    # A local caller limits its own requests, so the queue needs no limit.
    *(flag for flag in ENGINE_FLAGS if flag.dest != "max_queued_requests"),
    *LIMIT_FLAGS,
)

SERVER_FLAGS = (
    *harmless(
        "--host= --port= --api-key= --served-model-name=* --allowed-origins=* --log-level= "
        "--uvicorn-log-level= --watchdog-timeout= --max-queued-requests= --enable-control-routes",
        "no server runs.",
    ),
    *harmless(
        "--enable-cache-report --enable-prompt-tokens-details",
        "it is for a server's replies.",
    ),
)
"""Accepted, so that one config file serves both a server and a local model."""
