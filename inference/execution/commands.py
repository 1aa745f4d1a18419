"""What rank 0 sends the other ranks: a `Step`, or a control command that runs between steps."""

import json
import struct
from dataclasses import asdict, dataclass
from typing import BinaryIO, Literal, TypeAlias, get_args

from replique.inference.execution.step import DraftStep, Step

Resource: TypeAlias = Literal["weights", "cache", "graphs"]
RESOURCES: tuple[Resource, ...] = get_args(Resource)


@dataclass(frozen=True, slots=True)
class Release:
    """Free device memory. Weights move to the host, and graphs go with either of the others."""

    resources: tuple[Resource, ...] = RESOURCES


@dataclass(frozen=True, slots=True)
class Rebuild:
    """Make again what was released. Graphs are captured only once the others are there."""

    resources: tuple[Resource, ...] = RESOURCES


@dataclass(frozen=True, slots=True)
class ReadWeights:
    """Replace the weights with a checkpoint's. A trial only finds out whether that would work."""

    folder: str
    trial: bool = False


@dataclass(frozen=True, slots=True)
class TakeTensors:
    """The same for some weights, which rank 0 has and broadcasts."""

    headers: dict[str, tuple[str, tuple[int, ...]]]
    """Each tensor's dtype and shape, by name."""
    tied: bool
    trial: bool = False


@dataclass(frozen=True, slots=True)
class PlaceAdapter:
    """Fill a slot with an adapter that rank 0 has and broadcasts. Steps may be in flight."""

    slot: int
    ranks: dict[str, int]


Control: TypeAlias = Release | Rebuild | ReadWeights | TakeTensors | PlaceAdapter
Command: TypeAlias = Step | DraftStep | Control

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
    return kind.from_bytes(body) if issubclass(kind, Step) else kind(**json.loads(body))
