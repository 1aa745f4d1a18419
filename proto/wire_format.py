"""Walking a serialised message without parsing it, which can take 40 times its size in memory."""

from collections.abc import Iterator

from google.protobuf.message import DecodeError


def split_fields(data: memoryview) -> Iterator[tuple[int, memoryview]]:
    """The number and bytes of each field. The number is 0 for one that has no length prefix."""
    end = 0
    while end < len(data):
        tag, start = _varint(data, end)
        if tag & 7 == 2:
            length, start = _varint(data, start)
            end = start + length
        elif tag & 7 == 0:
            end = _varint(data, start)[1]
        else:
            end = start + {1: 8, 5: 4}.get(tag & 7, len(data))
        if end > len(data) or tag < 8:
            raise DecodeError("it is malformed")
        yield tag >> 3 if tag & 7 == 2 else 0, data[start:end]


def _varint(data: memoryview, start: int) -> tuple[int, int]:
    """Its value and its end."""
    value = 0
    for index, byte in enumerate(data[start : start + 10]):
        value |= (byte & 127) << 7 * index
        if byte < 128:
            return value, start + index + 1
    raise DecodeError("it is malformed")
