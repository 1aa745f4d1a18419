"""Requests that take each field of the worker's messages to its limit, found from the descriptors.

They are written straight in protobuf's wire format, where a later field is merged into an earlier.
"""

import struct
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from google.protobuf.descriptor import FieldDescriptor

from replique.frontend.options import MAX_CHOICES
from replique.inference.server import MAX_CONTROL_BYTES
from replique.proto.worker_commands import MAX_COMMANDS_BYTES, MAX_REQUEST_BYTES
from replique.proto.worker_pb2 import Commands, ControlRequest, GenerateRequest

_MAX_DEPTH = 3
_BYTES_FOR_EACH = MAX_COMMANDS_BYTES // MAX_CHOICES
_TEXT = (FieldDescriptor.TYPE_STRING, FieldDescriptor.TYPE_BYTES)


class GrpcCase(NamedTuple):
    name: str
    requests: int | None
    """How many a `Commands` submits. None for a call of `Generate`."""
    payload: Callable[[int], bytes]
    largest_size: int


def grpc_cases():
    """For each field of a request: alone, shared and copied 1,024 times. Then `Commands`' own."""
    plain = GenerateRequest(prompt_ids=[5], sampling={"max_tokens": 1}).SerializeToString()
    for name, fill in _fillers(GenerateRequest.DESCRIPTOR, 0):

        def alone(size, fill=fill):
            return plain + fill(size)

        def many(size, fill=fill):
            request = plain + fill(size)
            ids = (_delimited(1, b"%d" % number) for number in range(MAX_CHOICES))
            return b"".join(_delimited(1, request_id + request) for request_id in ids)

        def shared(size, fill=fill):
            ids = (_delimited(1, b"%d" % number) for number in range(MAX_CHOICES))
            submissions = (_delimited(1, each + plain + _delimited(9, b"\0")) for each in ids)
            return b"".join(submissions) + _delimited(3, fill(size))

        whole, each = _largest(fill, MAX_REQUEST_BYTES), _largest(fill, _BYTES_FOR_EACH)
        yield [
            GrpcCase(f"Generate {name}", None, alone, whole),
            GrpcCase(f"Multiplex shared.{name} × n", MAX_CHOICES, shared, whole),
            GrpcCase(f"Multiplex submit.{name} × n", MAX_CHOICES, many, each),
        ]
    for name, fill in _fillers(Commands.DESCRIPTOR, _MAX_DEPTH):
        for room in (MAX_COMMANDS_BYTES, MAX_COMMANDS_BYTES + 2**12):
            yield [GrpcCase(f"Multiplex {name}", 0, fill, _largest(fill, room))]


def control_messages():
    """A name, a size and a payload for each field of `Control`. Most are read and unused."""
    for name, fill in _fillers(ControlRequest.DESCRIPTOR, 0):
        for room in (MAX_CONTROL_BYTES, MAX_COMMANDS_BYTES):
            yield f"Control {name}", _largest(fill, room), fill


def _largest(fill, room):
    small, large = len(fill(2**9)), len(fill(2**10))
    if large < 2**9:  # A number.
        return 2**32 - 1
    return (room - 2**8) // -((small - large) // 2**9)


def _fillers(message, depth):
    """For each field below a message, its path and a function from a size to its bytes."""
    for field in message.fields:
        number, inner = field.number, field.message_type
        if inner and inner.GetOptions().map_entry:
            yield field.name, lambda size, number=number: _map(number, size)
        elif inner:
            if field.is_repeated:
                yield field.name, lambda size, number=number: _delimited(number, b"") * size
            for name, fill in _fillers(inner, depth + 1) if depth < _MAX_DEPTH else ():
                yield f"{field.name}.{name}", lambda size, n=number, f=fill: _delimited(n, f(size))
        elif field.type in _TEXT:
            yield field.name, lambda size, number=number: _delimited(number, b"a" * size)
            if field.is_repeated:
                yield f"{field.name}[]", lambda size, n=number: _delimited(n, b"ab") * size
        elif field.is_repeated:
            yield field.name, lambda size, number=number: _delimited(number, _varint(300) * size)
        elif field.type == FieldDescriptor.TYPE_DOUBLE:
            yield field.name, lambda size, n=number: _varint(n << 3 | 1) + struct.pack("<d", size)
        else:
            yield field.name, lambda size, number=number: _varint(number << 3) + _varint(size)


def _map(number, size):
    """Keys are padded to four bytes, so that all entries are of one length."""
    keys = np.arange(size, dtype="<u4")
    entries = np.empty((size, 4), np.uint8)
    for byte in range(4):
        entries[:, byte] = keys >> 7 * byte & 127 | 128 * (byte < 3)
    head = np.frombuffer(_delimited(number, b"\x08four")[:-4], np.uint8)
    return np.hstack([np.broadcast_to(head, (size, len(head))), entries]).tobytes()


def _delimited(number, content):
    return _varint(number << 3 | 2) + _varint(len(content)) + content


def _varint(value):
    groups = [value >> shift & 127 for shift in range(0, max(value.bit_length(), 1), 7)]
    return bytes([*(group | 128 for group in groups[:-1]), groups[-1]])
