"""Moving packed weights into allocations of their own on a GPU.

torch's allocator would leave them scattered among the holes of the loader's temporary tensors. A
segment with one live tensor cannot be returned, and that strands up to a tenth of the memory.
"""

import dataclasses
from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

_ALIGNMENT = 512
LEAST_BYTES = 512 << 20
"""Of an allocation. torch rounds each up to 2 MiB, so small layers share one."""


class Compactor:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        # Each stream has segments of its own, so this one's never hold a temporary tensor.
        self._stream = torch.cuda.Stream(device)
        self._waiting: list[Tensor] = []

    def add(self, weights: Iterable[Any]) -> None:
        self._waiting += tensors_of(tuple(weights))
        if sum(each.nbytes for each in self._waiting) >= LEAST_BYTES:
            self.flush()

    def flush(self) -> None:
        """They move in place, so that whatever refers to the tensors still does."""
        tensors, self._waiting = self._waiting, []
        sizes = (-(-each.nbytes // _ALIGNMENT) * _ALIGNMENT for each in tensors)
        *starts, total = accumulate(sizes, initial=0)
        with torch.cuda.stream(self._stream):
            memory = torch.empty(total, dtype=torch.uint8, device=self._device)
        for tensor, start in zip(tensors, starts, strict=True):
            place = memory[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
            # Setting `data` would not do: a view would go on holding its base.
            torch.utils.swap_tensors(tensor, place.copy_(tensor))


def tensors_of(packed: Any) -> list[Tensor]:
    """Those that a packed weight, or a tuple of them, is made of. Each comes once."""
    return list({id(each): each for each in _tensors(packed)}.values())


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple):
        for each in value:
            yield from _tensors(each)
    elif dataclasses.is_dataclass(value):
        yield from _tensors(tuple(getattr(value, each.name) for each in dataclasses.fields(value)))
