"""A position's likeliest tokens, packed. As tuples they would take ten times the memory."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

Alternative = tuple[int, float]
"""A token id and its logprob."""

_FEWEST_PACKED = 4


def alternatives(token_ids: Sequence[int], logprobs: Sequence[float]) -> Sequence[Alternative]:
    if len(token_ids) < _FEWEST_PACKED or len(token_ids) != len(logprobs):
        return tuple(zip(token_ids, logprobs, strict=True))
    return _Packed(token_ids, logprobs)


class _Packed(Sequence[Alternative]):
    """Equal to the tuple of its pairs."""

    __slots__ = ("_logprobs", "_token_ids")

    def __init__(self, token_ids: Iterable[int], logprobs: Iterable[float]) -> None:
        self._token_ids, self._logprobs = array("I", token_ids), array("d", logprobs)

    def __len__(self) -> int:
        return len(self._token_ids)

    def __iter__(self) -> Iterator[Alternative]:
        return zip(self._token_ids, self._logprobs, strict=True)

    def __getitem__(self, index: Any) -> Any:
        return tuple(self)[index]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, tuple | _Packed) and tuple(self) == tuple(other)

    def __hash__(self) -> int:
        return hash(tuple(self))

    def __repr__(self) -> str:
        return repr(tuple(self))
