"""Gated DeltaNet: linear attention that keeps a matrix for each head, in place of keys and values.

With q, k and v after a short causal convolution and SiLU, and q and k normalised, each token does

    S = exp(g) * S;  S += beta * outer(v - S @ k, k);  output = S @ q

A sequence's cache is S at a chunk boundary, and the inputs of the tokens since. A step may so start
again at any of those tokens, which is how a rejected draft is taken back.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

from torch import Tensor

from replique.kernels.layout import TokenLayout

StateCache: TypeAlias = Any
"""One layer's states, in the backend's layout. It has its `spec`."""
RecurrentPlan: TypeAlias = Any
"""What a backend derives from a `TokenLayout` once a step, for all layers."""


@dataclass(frozen=True, slots=True)
class DeltaNetSpec:
    """One rank's heads. Each key head serves a run of consecutive value heads."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int
    epsilon: float
    """Of the RMS norm over each head's output."""

    @property
    def group(self) -> int:
        return self.value_heads // self.key_heads

    @property
    def channels(self) -> int:
        """Queries, keys and values side by side."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim


class DeltaNetWeights(NamedTuple):
    """All fp32. The decay is `g = -exp(a_log) * softplus(a + dt_bias)`."""

    convolution: Tensor
    """[conv_width, channels]. The last row multiplies the token itself."""
    a_log: Tensor
    dt_bias: Tensor


class StateMemory(NamedTuple):
    """Where a layer's states are. A unit is one key head's state, and a block holds several."""

    blocks: Tensor
    """uint8 [blocks, bytes]: the cache's whole pool."""
    table: Tensor
    """[slots, blocks for each]. Unit u of a slot is in its block `u // units_per_block`."""
    first_unit: int
    units_per_block: int


class RecurrentKernels(Protocol):
    def unit_bytes(self, spec: DeltaNetSpec) -> int: ...

    def attach(self, spec: DeltaNetSpec, memory: StateMemory) -> StateCache:
        """The memory may hold anything: a state that is folded to position 0 is not read."""
        ...

    def plan(self, layout: TokenLayout) -> RecurrentPlan: ...

    def delta_rule(
        self,
        qkv: Tensor,
        gates: Tensor,
        weights: DeltaNetWeights,
        cache: StateCache,
        plan: RecurrentPlan,
    ) -> Tensor:
        """Each head's output: [rows, value_heads * value_dim].

        `qkv` has q, k and v side by side. `gates` is fp32: each value head's b, from which
        `beta = sigmoid(b)`, and then each one's a. `TokenLayout.spans` says what the cache keeps.
        """
        ...

    def gated_norm(self, heads: Tensor, z: Tensor, gains: Tensor, spec: DeltaNetSpec) -> Tensor:
        """`rms_norm(head) * gains * silu(z)`, in place of `heads`. `gains` is fp32 [value_dim]."""
        ...
