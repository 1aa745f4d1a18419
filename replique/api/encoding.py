"""JSON and server-sent events on the wire."""

import json
import sys
from array import array
from codecs import BOM_UTF8
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray
from pydantic_core import from_json, to_json

from replique.errors import RequestError
from replique.frontend.json_limits import check_depth, check_json_size, check_surrogates

END_OF_STREAM = b"data: [DONE]\n\n"

Json = dict[str, Any]
Deferred = Callable[[], Any]
"""A part of a reply that is built only as it is encoded, so that few are in memory at once.

If it gives bytes, they are its JSON. In an array they may be several items, with commas between.
If it gives an iterator, that has the same bytes in pieces.
"""
Body = bytes | Iterator[bytes]
"""Some of a reply. Pieces are written only as they are taken."""

_PIECE_BYTES = 2**20
_GAP = b"\0"
"""JSON never has this byte."""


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
        return orjson.dumps(value, default=_build)
    except TypeError:  # An integer past 64 bits, echoed in a reply whose parts give no bytes.
        return to_json(value, inf_nan_mode="null", fallback=_value)


def encode_numbers(values: NDArray[np.floating[Any]]) -> bytes:
    """The same as for `values.tolist()`, at a third of the cost."""
    doubles = np.ascontiguousarray(values, np.float64)
    return orjson.dumps(doubles, option=orjson.OPT_SERIALIZE_NUMPY)


def encode_in_pieces(value: Any) -> Iterator[bytes]:
    """The bytes of `encode`, so that a large reply is never whole in memory."""
    return gathered(_texts(value))


def gathered(texts: Iterable[bytes]) -> Iterator[bytes]:
    """In pieces that are worth a write, and are not empty."""
    pending: list[bytes] = []
    size = 0
    for text in texts:
        pending.append(text)
        if (size := size + len(text)) >= _PIECE_BYTES:
            yield b"".join(pending)
            pending, size = [], 0
    if size:
        yield b"".join(pending)


def _texts(value: Any) -> Iterator[bytes]:
    if type(value) is bytes:
        yield value
        return
    if isinstance(value, Iterator):
        yield from value
        return
    parts: list[Deferred] = []

    def leave_gap(part: Deferred) -> orjson.Fragment:
        parts.append(part)
        return orjson.Fragment(_GAP)

    try:
        first, *rest = orjson.dumps(value, default=leave_gap).split(_GAP)
    except TypeError:
        yield encode(value)
        return
    yield first
    for part, text in zip(parts, rest, strict=True):
        yield from _texts(_value(part))
        yield text


def _build(part: Deferred) -> Any:
    value = _value(part)
    if isinstance(value, Iterator):
        value = b"".join(value)
    return orjson.Fragment(value) if type(value) is bytes else value


def _value(part: Deferred) -> Any:
    """Packed token ids are deferred too."""
    return part.tolist() if isinstance(part, array) else part()


def built(value: Any) -> Any:
    """A reply as a client would read it, for a caller that has no wire."""
    return json.loads(encode(value))


def event(value: Json) -> bytes:
    return b"data: %b\n\n" % encode(value)


def event_in_pieces(value: Json) -> Iterator[bytes]:
    yield b"data: "
    yield from _texts(value)
    yield b"\n\n"


def named_event(value: Json) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (value["type"].encode(), encode(value))
