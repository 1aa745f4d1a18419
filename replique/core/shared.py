"""Values that a request's choices have in common, which remember what is computed from them.

Each of up to 1,024 choices is a `GenerationRequest` of its own. They hold the same prompt and
biases, and `once` keeps each from checking, hashing or converting those again.
"""

import struct
from array import array
from collections.abc import Callable, Collection, Hashable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, TypeVar

FEWEST_PACKED_IDS = 256

_Result = TypeVar("_Result")


class _Shared:
    """Never change one, or what it remembers will be stale."""

    @cached_property
    def results(self) -> dict[Hashable, Any]:
        return {}


class SharedList(_Shared, list[int]):
    pass


class SharedArray(_Shared, array):  # type: ignore[type-arg]
    """Token ids in 4 bytes each, where a list takes 40. Equal to the list of them."""

    def __eq__(self, other: object) -> bool:
        return self.tolist() == other if isinstance(other, list) else super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        return not self == other


class SharedTuple(_Shared, tuple[int, ...]):
    pass


class SharedDict(_Shared, dict[int, float]):
    pass


def is_shared(value: object) -> bool:
    return isinstance(value, _Shared)


def shared_ids(token_ids: Sequence[int]) -> Sequence[int]:
    """A prompt as a request holds it."""
    if is_shared(token_ids):
        return token_ids
    if len(token_ids) >= FEWEST_PACKED_IDS:
        with suppress(OverflowError):  # `validate` names the id.
            return SharedArray("I", token_ids)
    return SharedList(token_ids)


def once(function: Callable[..., _Result], value: Any, *arguments: Hashable) -> _Result:
    """`function(value, *arguments)`, computed only the first time if `value` is shared."""
    if not isinstance(value, _Shared):
        return function(value, *arguments)
    key = (function, *arguments)
    if key not in value.results:
        value.results[key] = function(value, *arguments)
    return value.results[key]


def id_bytes(token_ids: Collection[int]) -> bytes:
    """As native uint32, to check or hash. Raises `struct.error` for an id that does not fit."""
    return token_ids.tobytes() if isinstance(token_ids, SharedArray) else once(_pack, token_ids)


def _pack(token_ids: Collection[int]) -> bytes:
    return struct.pack(f"{len(token_ids)}I", *token_ids)  # Four times as fast as `array`.
