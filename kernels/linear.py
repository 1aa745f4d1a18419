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
MXFP4_BLOCK = 32
MXFP4_LARGEST_SCALE = 240
"""The backends add 14 to a scale's exponent, which must stay that of a finite fp32."""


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
    """fp32. A single column serves all inputs."""
    block_rows: int
    """It divides both N and `FP8_BLOCK`."""
    fp8_inputs: bool
    """Whether the inputs may be quantised too, as the checkpoint was made for."""
    bias: Tensor | None = None

    def row_scales(self) -> Tensor:
        """[N, blocks of inputs]"""
        blocks = -(-self.codes.shape[1] // FP8_BLOCK)
        return self.scales.repeat_interleave(self.block_rows, 0).expand(-1, blocks)


@dataclass(frozen=True, slots=True)
class Mxfp4Weight:
    """The same in E2M1: `weight[n, j] = codes[n, j] * 2 ** (scales[n, j // MXFP4_BLOCK] - 127)`."""

    codes: Tensor
    """uint8 [N, K], one code a byte until it is packed: a sign bit, two of exponent, and one."""
    scales: Tensor
    """uint8 [N, K / MXFP4_BLOCK]"""
    bias: Tensor | None = None


Weight: TypeAlias = DenseWeight | QuantizedWeight | Fp8Weight | Mxfp4Weight


@dataclass(frozen=True, slots=True)
class Activation:
    """A gated linear unit: `function(gate) * up`. GELU is its approximation by tanh.

    "clamped" is gpt-oss's: `gate * sigmoid(1.702 * gate) * (up + 1)`, after `gate` is held below
    `limit`, and `up` within it.
    """

    function: Literal["silu", "gelu", "clamped"] = "silu"
    limit: float = 0.0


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
    soft_cap: float = 0.0
    """If not 0, the scaled sum x becomes `soft_cap * tanh(x / soft_cap)`. It takes no residual."""
    gating: Activation | None = None
    """With one, the residual is not added. It is this unit's `up`, and the scaled sum its gate."""


class LinearKernels(Protocol):
    def pack(self, parts: Sequence[Weight], epilogue: Epilogue) -> Packed:
        """One weight that has the outputs of all parts, side by side."""
        ...

    def unpack(self, weight: Packed, expert: int = 0) -> DenseWeight:
        """The dense parts that went into `pack`, as one. Its bias is in fp32."""
        ...

    def multiply(
        self,
        x: Operand,
        weight: Packed,
        residual: Tensor | None = None,
        delta: Tensor | None = None,
    ) -> Tensor:
        """`x @ weight.T + bias + delta`, then the epilogue. The residual may be a slice of columns.

        `delta` is what `LoraKernels.delta` has made of the same x.
        """
        ...

    def embed(self, token_ids: Tensor, table: Packed, scale: float = 1.0) -> Tensor:
        """Rows of a packed dense weight, times `scale`. A tied LM head shares the weight."""
        ...
