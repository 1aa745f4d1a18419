"""RMS norm."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor


@dataclass(frozen=True, slots=True)
class NormSpec:
    width: int
    epsilon: float


class Gains(NamedTuple):
    spec: NormSpec
    values: Tensor
    """[width], in the model's dtype."""


class NormKernels(Protocol):
    def pack(self, spec: NormSpec, values: Tensor) -> Gains: ...

    def normalize(self, x: Tensor, gains: Gains) -> Tensor:
        """`x / sqrt(mean(x ** 2) + epsilon) * gains` for each row, computed in fp32."""
        ...
