"""JSON and server-sent events on the wire."""

import json
import sys
from codecs import BOM_UTF8
from collections.abc import Callable
from operator import call
from typing import Any

import orjson
from pydantic_core import from_json, to_json

from replique.errors import RequestError
from replique.frontend.json_limits import check_depth, check_json_size, check_surrogates

END_OF_STREAM = b"data: [DONE]\n\n"

Json = dict[str, Any]
Deferred = Callable[[], Any]
"""A part of a reply that is built only as it is encoded, so that few are in memory at once."""


def decode(body: bytes) -> Json:
    body = body.removeprefix(BOM_UTF8)
    check_json_size(body)
    # Not orjson, which rounds large integers such as a schema's bounds. NaN is let through so
    # that its field can refuse it by name.
    try:
        value = from_json(body, cache_strings="keys")
    except ValueError as error:
        # The parser refuses these two in well-formed JSON, and names no field.
        check_depth(body)
        check_surrogates(body)
        raise RequestError("", f"The body is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise RequestError("", "The body must be a JSON object.")
    return value


def decode_arguments(text: str) -> Json:
    """A call's arguments as an object. Of a call that was cut short, those that are complete."""
    try:
        return json.loads(text, parse_float=_finite)
    except ValueError:
        return from_json(text, allow_partial=True) if text.strip() else {}


def _finite(number: str) -> float:
    """A model may write 1e999, which would be encoded again as null."""
    return max(-sys.float_info.max, min(float(number), sys.float_info.max))


def encode(value: Any) -> bytes:
    try:
        return orjson.dumps(value, default=call)
    except TypeError:  # An integer past 64 bits, in something echoed from the request.
        return to_json(value, inf_nan_mode="null", fallback=call)


def built(value: Any) -> Any:
    """A reply with each `Deferred` part in place, for a caller that does not encode it."""
    if isinstance(value, dict):
        return {key: built(item) for key, item in value.items()}
    if isinstance(value, list) and value and not isinstance(value[-1], int | float | str):
        return list(map(built, value))
    return value() if callable(value) else value


def event(value: Json) -> bytes:
    return b"data: %b\n\n" % encode(value)


def named_event(value: Json) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (value["type"].encode(), encode(value))
