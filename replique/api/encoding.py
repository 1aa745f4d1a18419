"""JSON and server-sent events on the wire."""

import json
from codecs import BOM_UTF8
from typing import Any

import orjson
from pydantic_core import from_json, to_json

from replique.errors import RequestError
from replique.frontend.fields import join_path

MAX_DEPTH = 200
"""The parser's own limit on nesting."""

END_OF_STREAM = b"data: [DONE]\n\n"

Json = dict[str, Any]


def decode(body: bytes) -> Json:
    # Not orjson, which rounds large integers such as a schema's bounds. NaN is let through so
    # that its field can refuse it by name.
    try:
        value = from_json(body.removeprefix(BOM_UTF8), cache_strings="keys")
    except ValueError as error:
        if "recursion limit" in str(error):
            raise RequestError("", f"The body is nested more than {MAX_DEPTH} deep.") from None
        if "hex escape" in str(error) and (field := _find_lone_surrogate(body)):
            raise RequestError(field, "is not valid Unicode: it has a lone surrogate") from None
        raise RequestError("", f"The body is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise RequestError("", "The body must be a JSON object.")
    return value


def encode(value: Any) -> bytes:
    try:
        return orjson.dumps(value)
    except TypeError:  # An integer past 64 bits, in something echoed from the request.
        return to_json(value, inf_nan_mode="null")


def event(value: Json) -> bytes:
    return b"data: %b\n\n" % encode(value)


def named_event(value: Json) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (value["type"].encode(), encode(value))


def _find_lone_surrogate(body: bytes) -> str | None:
    """The path of the string at fault. JavaScript makes these by cutting text inside an emoji."""
    try:
        pending = [("", json.loads(body))]
    except (ValueError, RecursionError):
        return None
    while pending:
        path, value = pending.pop()
        if isinstance(value, str) and value.encode(errors="ignore").decode() != value:
            return path.encode(errors="replace").decode()
        if isinstance(value, dict | list):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            pending += [(join_path(path[:200], step), item) for step, item in items]
    return None
