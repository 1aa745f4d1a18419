"""Mixture of experts: routing, and each row's products with its own experts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from replique.kernels.linear import Packed


@dataclass(frozen=True, slots=True)
class Routing:
    """A softmax over all experts, of which each row takes the likeliest. Ties go to the lower."""

    experts: int
    top_k: int
    renormalize: bool
    """Whether the chosen experts' weights are scaled to sum to one."""


class Routes(NamedTuple):
    experts: Tensor
    """int32 [rows, top_k], likeliest first."""
    weights: Tensor
    """fp32 [rows, top_k]."""


class ExpertKernels(Protocol):
    def pack(self, experts: Sequence[Packed], routing: Routing) -> Packed:
        """Stack weights of `LinearKernels.pack`: gated ones for `up`, or fp32 ones for `down`."""
        ...

    def route(self, logits: Tensor, routing: Routing) -> Routes: ...

    def up(self, x: Tensor, routes: Routes, weight: Packed) -> Tensor:
        """Each row times each of its experts: [rows * top_k, outputs]."""
        ...

    def down(
        self, x: Tensor, routes: Routes, weight: Packed, residual: Tensor, scale: float = 1.0
    ) -> Tensor:
        """`residual + scale * sum(routes.weights * (x @ expert.T))`, likeliest expert first."""
        ...
