"""A `ControlState` to and from its protobuf message."""

from dataclasses import asdict

from replique.core.adapters import MAX_ADAPTERS, Adapter
from replique.core.control import ControlState, read_mode, read_tags
from replique.errors import RequestError
from replique.proto import worker_pb2 as messages

FIELD_TRAILER = "replique-field"
"""The trailing metadata in which a refusal of `Control` names its field."""


def control_to_message(state: ControlState) -> messages.ControlState:
    return messages.ControlState(**asdict(state))


def control_from_message(message: messages.ControlState) -> ControlState:
    if len(message.adapters) > MAX_ADAPTERS:
        raise RequestError("adapters", f"must have at most {MAX_ADAPTERS} entries")
    return ControlState(
        message.version,
        message.paused,
        read_tags(message.asleep),
        read_mode(message.mode or "keep"),
        message.weights_path,
        message.weights_digest,
        tuple(Adapter(each.name, each.path, each.digest) for each in message.adapters),
    )
