"""RMS norm."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from replique.kernels.linear import Operand, Packed


@dataclass(frozen=True, slots=True)
class NormSpec:
    width: int
    epsilon: float
    zero_centered: bool = False
    """Whether the checkpoint stores `gain - 1`."""
    residual: bool = False
    """Whether the norm is for `add`, and not for `normalize`."""
    scaled: bool = False
    """Whether `add` is given a scale."""


class Gains(NamedTuple):
    spec: NormSpec
    values: Tensor
    """[width], in the model's dtype."""


class NormKernels(Protocol):
    def pack(self, spec: NormSpec, values: Tensor) -> Gains: ...

    def normalize(self, x: Tensor, gains: Gains, *readers: Packed) -> Operand:
        """`x / sqrt(mean(x ** 2) + epsilon) * gains` for each row, computed in fp32.

        Given all the weights that will multiply it, the result is in the form that they take.
        """
        ...

    def add(self, residual: Tensor, x: Tensor, gains: Gains, scale: Tensor | None = None) -> Tensor:
        """`(residual + normalize(x)) * scale`, rounded once. `scale` is fp32 [1]."""
        ...
