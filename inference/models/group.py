"""The ranks that share a model, as the decoder sees them."""

from typing import Protocol

from torch import Tensor


class RankGroup(Protocol):
    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    def gather(self, x: Tensor) -> Tensor:
        """Every rank's `[rows, n]` tensor side by side, in rank order: `[rows, size * n]`."""
        ...


class SingleRank:
    rank = 0
    size = 1

    def gather(self, x: Tensor) -> Tensor:
        return x
