"""LoRA adapters, as every service names them."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, Self

from replique.errors import RequestError

NAME, PATH = "lora_name", "lora_path"
"""The fields that errors name."""
MAX_ADAPTERS = 256
"""Loaded at one time. Each is listed in every report of a worker's state."""
MAX_NAME_LENGTH = 1024
MAX_PATH_LENGTH = 4096
MAX_RANK = 256


@dataclass(frozen=True, slots=True)
class Adapter:
    name: str
    path: str
    digest: str = ""
    """Of its content. Empty asks for whatever is at the path now."""


class AdapterReport(NamedTuple):
    """SGLang's result of loading or unloading one. A refusal raises, so it is always a success."""

    loaded_adapters: dict[str, str]
    """Each one's path, by name."""
    success: bool = True
    error_message: str = ""

    @classmethod
    def of(cls, adapters: Iterable[Adapter]) -> Self:
        return cls({each.name: each.path for each in adapters})


class UnknownAdapterError(RequestError):
    code = "model_not_found"

    @classmethod
    def of(cls, field: str, name: str) -> Self:
        return cls(field, f"no adapter named {name!r:.200} is loaded; load it first")


def adapter_fingerprint(worker_fingerprint: str, digest: str) -> str:
    """What makes the tokens of a request with this adapter. Its name is no part of that."""
    return hashlib.sha256(f"{worker_fingerprint}+{digest}".encode()).hexdigest()[:16]
