"""A `ControlState` to and from its protobuf message."""

from collections.abc import Mapping
from dataclasses import asdict

from replique.core.adapters import MAX_ADAPTERS, Adapter, UnknownAdapterError
from replique.core.control import ControlState, read_mode, read_tags
from replique.errors import RequestError
from replique.proto import worker_pb2 as messages

_FIELD_TRAILER, _CODE_TRAILER = "replique-field", "replique-code"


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


def refusal_to_trailers(error: RequestError) -> list[tuple[str, str]]:
    """What a refusal of `Control` has beside the reason, which is its status's text."""
    return [(_FIELD_TRAILER, error.field), (_CODE_TRAILER, error.code)]


def refusal_from_trailers(trailers: Mapping[str, str], reason: str) -> RequestError:
    is_unknown = trailers.get(_CODE_TRAILER) == UnknownAdapterError.code
    kind = UnknownAdapterError if is_unknown else RequestError
    return kind(trailers.get(_FIELD_TRAILER, ""), reason)
