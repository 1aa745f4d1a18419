"""A prompt's logprobs as arrays. As objects, each position would take microseconds to pass on."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from replique.core.alternatives import alternatives
from replique.core.request import TokenLogprobs


@dataclass(frozen=True, slots=True, eq=False)
class LogprobTable(Sequence[TokenLogprobs]):
    """A row for each position. Equal to the tuple of its entries."""

    token_ids: NDArray[np.uint32]
    logprobs: NDArray[np.floating[Any]]
    ranks: NDArray[np.uint32]
    """0 where there is none."""
    top_token_ids: NDArray[np.uint32]
    top_logprobs: NDArray[np.floating[Any]]

    @classmethod
    def of(cls, entries: Sequence[TokenLogprobs]) -> Self:
        """The entries must have equally many alternatives."""
        if isinstance(entries, cls):
            return entries
        shape = len(entries), len(entries[0].top) if entries else 0
        pairs = chain.from_iterable(entry.top for entry in entries)
        top = np.fromiter(chain.from_iterable(pairs), np.float64).reshape(*shape, 2)
        return cls(
            np.array([entry.token_id for entry in entries], np.uint32),
            np.array([entry.logprob for entry in entries], np.float64),
            np.array([entry.rank or 0 for entry in entries], np.uint32),
            top[..., 0].astype(np.uint32),
            top[..., 1].copy(),
        )

    @classmethod
    def joined(cls, parts: Iterable[Sequence[TokenLogprobs]]) -> Self:
        columns = zip(*(cls.of(part)._columns() for part in parts), strict=True)
        return cls(*map(np.concatenate, columns))

    def __len__(self) -> int:
        return len(self.token_ids)

    def __iter__(self) -> Iterator[TokenLogprobs]:
        for token_id, logprob, rank, top_ids, top_logprobs in zip(*self._columns(), strict=True):
            top = alternatives(top_ids.tolist(), top_logprobs.tolist())
            yield TokenLogprobs(int(token_id), float(logprob), top, int(rank) or None)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return LogprobTable(*(column[index] for column in self._columns()))
        start = range(len(self))[index]
        return next(iter(self[start : start + 1]))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and tuple(self) == tuple(other)

    def _columns(self) -> tuple[NDArray[Any], ...]:
        return self.token_ids, self.logprobs, self.ranks, self.top_token_ids, self.top_logprobs
