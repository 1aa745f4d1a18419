"""JSON and server-sent events on the wire."""

import json
import sys
from codecs import BOM_UTF8
from typing import Any

import orjson
from pydantic_core import from_json, to_json

from replique.errors import RequestError, encodable
from replique.frontend.fields import join_path

MAX_DEPTH = 200
"""The parser's own limit on nesting."""
_TOO_DEEP = f"The body is nested more than {MAX_DEPTH} deep."

END_OF_STREAM = b"data: [DONE]\n\n"

Json = dict[str, Any]


def decode(body: bytes) -> Json:
    # Not orjson, which rounds large integers such as a schema's bounds. NaN is let through so
    # that its field can refuse it by name.
    try:
        value = from_json(body.removeprefix(BOM_UTF8), cache_strings="keys")
    except ValueError as error:
        _refuse_if_valid_json(body)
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
        return orjson.dumps(value)
    except TypeError:  # An integer past 64 bits, in something echoed from the request.
        return to_json(value, inf_nan_mode="null")


def event(value: Json) -> bytes:
    return b"data: %b\n\n" % encode(value)


def named_event(value: Json) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (value["type"].encode(), encode(value))


def _refuse_if_valid_json(body: bytes) -> None:
    """Name what the parser refuses in JSON that is well formed: deep nesting, a lone surrogate."""
    try:
        value = json.loads(body)
    except RecursionError:
        raise RequestError("", _TOO_DEEP) from None
    except ValueError:
        return
    _check_value(value, [])


def _check_value(value: Any, path: list[str | int]) -> None:
    if len(path) > MAX_DEPTH:
        raise RequestError("", _TOO_DEEP)
    # JavaScript makes lone surrogates by cutting text inside an emoji.
    if isinstance(value, str) and encodable(value) != value:
        field = encodable(join_path("", *path)[:200])
        raise RequestError(field, "is not valid Unicode: it has a lone surrogate")
    if isinstance(value, dict | list):
        for step, item in value.items() if isinstance(value, dict) else enumerate(value):
            path.append(step)
            _check_value(item, path)
            path.pop()
