"""LoRA: what each row's own adapter adds to a product's sums, `(x @ a.T) @ b`."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Protocol, Self

import torch
from torch import Tensor

from replique.kernels.linear import Operand, Packed

NO_ADAPTER = 0
"""The slot of rows without one. Adapters have the slots from 1 on."""


@dataclass(frozen=True, eq=False)
class LoraStack:
    """One product's matrices, for every slot. Each part of the product has its own."""

    a: Tensor
    """[slots - 1, parts, highest rank, inputs]. Nothing past a part's own rank is read."""
    b: Tensor
    """[slots - 1, highest rank, outputs of all parts], times the adapter's scale."""
    ranks: Tensor
    """[slots, parts], with 0 for a part that is not adapted."""
    starts: Tensor
    """[parts + 1]: where each part's outputs begin."""
    sizes: tuple[int, ...]

    fp8_inputs = False
    """As a reader of a norm, it takes rows in the model's dtype."""

    @classmethod
    def empty(
        cls,
        sizes: Sequence[int],
        inputs: int,
        adapters: int,
        rank: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> Self:
        return cls(
            torch.empty(adapters, len(sizes), rank, inputs, dtype=dtype, device=device),
            torch.empty(adapters, rank, sum(sizes), dtype=dtype, device=device),
            torch.zeros(1 + adapters, len(sizes), dtype=torch.int32, device=device),
            torch.tensor([0, *accumulate(sizes)], dtype=torch.int32, device=device),
            tuple(sizes),
        )

    def put(self, slot: int, parts: Sequence[tuple[Tensor, Tensor] | None]) -> None:
        """Each part's a and b, with the rank as the first axis of both."""
        targets = self.b[slot - 1].split_with_sizes(self.sizes, 1)
        for index, (part, b) in enumerate(zip(parts, targets, strict=True)):
            rank = 0 if part is None else len(part[0])
            self.ranks[slot, index].fill_(rank)
            if part is not None:
                self.a[slot - 1, index, :rank].copy_(part[0])
                b[:rank].copy_(part[1])


class LoraKernels(Protocol):
    def attach(self, weight: Packed, stack: LoraStack) -> None:
        """Note that the weight will be multiplied with this stack's deltas."""
        ...

    def delta(self, x: Operand, stack: LoraStack, slots: Tensor) -> Tensor:
        """[rows, outputs of all parts], for `LinearKernels.multiply`. `slots` has each row's.

        `x @ a.T` is rounded to the model's dtype, and so is the result. Where nothing is adapted
        it is -0, the one value whose addition changes no sum's bits.
        """
        ...
