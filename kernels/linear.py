"""Matrix products: their weights, and what follows the sum."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypeAlias

from torch import Tensor

Packed: TypeAlias = Any
"""A weight with its epilogue, in the layout that one backend reads fastest."""
Operand: TypeAlias = Any
"""Rows to multiply: a tensor, or what `NormKernels.normalize` made for certain weights."""

FP8_BLOCK = 128


@dataclass(frozen=True, slots=True)
class DenseWeight:
    """N outputs of a linear layer over K inputs, on the host or the device."""

    values: Tensor
    """[N, K], in the model's dtype."""
    bias: Tensor | None = None


@dataclass(frozen=True, slots=True)
class QuantizedWeight:
    """The same for integer codes: `weight[n, j] = (codes[n, j] - zeros[n, g]) * scales[n, g]`.

    Here `g = j // group_size`, and column j multiplies input `order[j]`.
    """

    codes: Tensor
    """uint8 [N, K], one code a byte until it is packed."""
    scales: Tensor
    """[N, groups], in the model's dtype."""
    zeros: Tensor
    """int16 [N, groups], the true zero points."""
    bits: int
    group_size: int
    """A multiple of 32, or K."""
    order: Tensor | None = None
    """int32 [K]: the input permutation that makes `desc_act` groups contiguous."""
    bias: Tensor | None = None


@dataclass(frozen=True, slots=True)
class Fp8Weight:
    """The same in E4M3: `weight[n, j] = codes[n, j] * scales[n // block_rows, j // FP8_BLOCK]`."""

    codes: Tensor
    """uint8 [N, K]"""
    scales: Tensor
    """fp32"""
    block_rows: int
    """`FP8_BLOCK` if that divides N, or else 1."""
    fp8_inputs: bool
    """Whether the inputs may be quantised too, as the checkpoint was made for."""
    bias: Tensor | None = None

    def row_scales(self) -> Tensor:
        return self.scales.repeat_interleave(self.block_rows, 0)


Weight: TypeAlias = DenseWeight | QuantizedWeight | Fp8Weight


@dataclass(frozen=True, slots=True)
class Activation:
    """A gated linear unit: `function(gate) * up`."""

    function: Literal["silu"] = "silu"


@dataclass(frozen=True, slots=True)
class Epilogue:
    """What is done to a product's fp32 sums, after the bias and before the one rounding."""

    activation: Activation | None = None
    """With one, the weight has two parts, gate and up, and the other fields do not apply."""
    scale: float = 1.0
    residual: bool = False
    """Whether a residual is added, after the scale."""
    float32: bool = False
    """Whether the result stays in fp32, as logits do."""


class LinearKernels(Protocol):
    def pack(self, parts: Sequence[Weight], epilogue: Epilogue) -> Packed:
        """One weight that has the outputs of all parts, side by side."""
        ...

    def unpack(self, weight: Packed, expert: int = 0) -> DenseWeight:
        """The dense parts that went into `pack`, as one. Its bias is in fp32."""
        ...

    def multiply(self, x: Operand, weight: Packed, residual: Tensor | None = None) -> Tensor:
        """`x @ weight.T + bias`, then the epilogue. The residual may be a slice of columns."""
        ...

    def embed(self, token_ids: Tensor, table: Packed, scale: float = 1.0) -> Tensor:
        """Rows of a packed dense weight, times `scale`. A tied LM head shares the weight."""
        ...
