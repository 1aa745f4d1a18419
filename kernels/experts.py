"""Mixture of experts: routing, and each row's products with its own experts."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import Tensor

from replique.kernels.linear import Operand, Packed


@dataclass(frozen=True, slots=True)
class Routing:
    """A softmax over all experts, of which each row takes the likeliest. Ties go to the lower."""

    experts: int
    top_k: int
    renormalize: bool
    """Whether the chosen experts' weights are scaled to sum to one."""
    shared: bool = False
    """Whether one more logit follows the experts'. Its sigmoid weighs a shared expert."""
    scaled: bool = False
    """Whether each expert has a scale, which multiplies its weight last of all."""


@dataclass(frozen=True, slots=True)
class Routes:
    experts: Tensor
    """int32 [rows, top_k], likeliest first."""
    weights: Tensor
    """fp32 [rows, top_k], and then a column for a shared expert."""
    grouped: dict[int, Any] = field(default_factory=dict)
    """The backend's sorting of rows by expert, which `up` leaves for `down`."""


class ExpertKernels(Protocol):
    def pack(self, experts: Sequence[Packed], routing: Routing) -> Packed:
        """Stack weights of `LinearKernels.pack`: gated ones for `up`, or fp32 ones for `down`."""
        ...

    def route(self, logits: Tensor, routing: Routing, scales: Tensor | None = None) -> Routes:
        """`scales` is fp32 [experts]."""
        ...

    def up(self, x: Operand, routes: Routes, weight: Packed) -> Tensor:
        """Each row times each of its experts: [rows * top_k, outputs]."""
        ...

    def route_up(
        self, x: Operand, logits: Tensor, routing: Routing, weight: Packed, scales: Tensor | None
    ) -> tuple[Routes, Tensor]:
        """`route` and then `up`, which a backend may do in one launch."""
        routes = self.route(logits, routing, scales)
        return routes, self.up(x, routes, weight)

    def down(
        self,
        x: Tensor,
        routes: Routes,
        weight: Packed,
        residual: Tensor | None,
        scale: float = 1.0,
        shared: Tensor | None = None,
    ) -> Tensor:
        """`residual + scale * sum(routes.weights * (x @ expert.T))`, likeliest expert first.

        `shared` is a shared expert's fp32 output, which is added last.
        """
        ...
