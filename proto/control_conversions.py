"""A `ControlState` to and from its protobuf message."""

from dataclasses import asdict

from replique.core.control import ControlState, read_mode, read_tags
from replique.proto import worker_pb2 as messages

FIELD_TRAILER = "replique-field"
"""The trailing metadata in which a refusal of `Control` names its field."""


def control_to_message(state: ControlState) -> messages.ControlState:
    fields = asdict(state)
    del fields["adapters"]
    return messages.ControlState(**fields)


def control_from_message(message: messages.ControlState) -> ControlState:
    return ControlState(
        message.version,
        message.paused,
        read_tags(message.asleep),
        read_mode(message.mode or "keep"),
        message.weights_path,
        message.weights_digest,
    )
