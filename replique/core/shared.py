"""Values that a request's choices have in common, which remember what is computed from them.

Each of up to 1,024 choices is a `GenerationRequest` of its own. They hold the same prompt and
biases, and `once` keeps each from checking, hashing or converting those again.
"""

from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any, TypeVar

_Result = TypeVar("_Result")


class _Shared:
    """Never change one, or what it remembers will be stale."""

    @cached_property
    def results(self) -> dict[Hashable, Any]:
        return {}


class SharedList(_Shared, list[int]):
    pass


class SharedTuple(_Shared, tuple[int, ...]):
    pass


class SharedDict(_Shared, dict[int, float]):
    pass


def is_shared(value: object) -> bool:
    return isinstance(value, _Shared)


def once(function: Callable[..., _Result], value: Any, *arguments: Hashable) -> _Result:
    """`function(value, *arguments)`, computed only the first time if `value` is shared."""
    if not isinstance(value, _Shared):
        return function(value, *arguments)
    key = (function, *arguments)
    if key not in value.results:
        value.results[key] = function(value, *arguments)
    return value.results[key]
