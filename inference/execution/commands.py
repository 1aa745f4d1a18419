"""What rank 0 sends the other ranks: a `Step`, or a control command that runs between steps."""

import json
import struct
from dataclasses import asdict, dataclass
from typing import BinaryIO, Literal, TypeAlias, get_args

from replique.inference.execution.step import Step

Resource: TypeAlias = Literal["weights", "cache", "graphs"]
RESOURCES: tuple[Resource, ...] = get_args(Resource)


@dataclass(frozen=True, slots=True)
class Release:
    """Free device memory. Graphs hold the addresses of the others, so they go with either."""

    resources: tuple[Resource, ...] = RESOURCES


@dataclass(frozen=True, slots=True)
class Rebuild:
    """Make again what was released. Graphs are captured only once the others are there."""

    resources: tuple[Resource, ...] = RESOURCES


Control: TypeAlias = Release | Rebuild
Command: TypeAlias = Step | Control

_KINDS = get_args(Command)
_HEADER = struct.Struct("<BI")
"""The command's kind and its size."""


def encode(command: Command) -> bytes:
    body = command.to_bytes() if isinstance(command, Step) else json.dumps(asdict(command)).encode()
    return _HEADER.pack(_KINDS.index(type(command)), len(body)) + body


def read_command(pipe: BinaryIO) -> Command | None:
    """None once the pipe has closed."""
    if not (header := pipe.read(_HEADER.size)):
        return None
    index, size = _HEADER.unpack(header)
    kind, body = _KINDS[index], pipe.read(size)
    return Step.from_bytes(body) if kind is Step else kind(**json.loads(body))
