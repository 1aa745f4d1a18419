"""Poolers and pooling requests to and from their protobuf messages."""

from dataclasses import asdict
from typing import Any

from replique.core.pooling import Pooler, PoolingParams
from replique.proto import worker_pb2 as messages


def pooler_to_message(pooler: Pooler | None) -> messages.Pooler | None:
    return messages.Pooler(**asdict(pooler)) if pooler else None


def pooler_from_status(status: messages.WorkerStatus) -> Pooler | None:
    if not status.HasField("pooler"):
        return None
    values = _values(status.pooler)
    values.update(tasks=tuple(values["tasks"]), labels=tuple(values["labels"]))
    return Pooler(**values)


def pooling_to_message(params: PoolingParams | None) -> messages.Pooling | None:
    return messages.Pooling(**asdict(params)) if params else None


def pooling_from_request(request: messages.GenerateRequest) -> PoolingParams | None:
    return PoolingParams(**_values(request.pooling)) if request.HasField("pooling") else None


def _values(message: Any) -> dict[str, Any]:
    """An optional field that is absent is left to its default."""
    return {
        field.name: getattr(message, field.name)
        for field in message.DESCRIPTOR.fields
        if not field.has_presence or message.HasField(field.name)
    }
