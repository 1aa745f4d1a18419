"""Causal attention over a paged KV cache, with rotary positions."""

from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import torch
from torch import Tensor

from replique.kernels.layout import TokenLayout
from replique.kernels.norm import Gains, NormSpec

KVCache: TypeAlias = Any
"""One layer's pages of keys and values, in the backend's layout. It has its `spec`."""
AttentionPlan: TypeAlias = Any
"""What a backend derives from a `TokenLayout` once a step, for layers of one shape and window."""


@dataclass(frozen=True, slots=True)
class AttentionShape:
    """One rank's heads."""

    query_heads: int
    kv_heads: int
    head_dim: int


@dataclass(frozen=True, slots=True)
class AttentionSpec:
    shape: AttentionShape
    scale: float
    window: int = 0
    """How many positions a query sees, its own included. 0 means all."""
    head_norm: NormSpec | None = None
    """Of each query and key head, before it is rotated."""
    unrotated: int = 0
    """The last dimensions of each head, which carry no position."""
    gated: bool = False
    """Whether each query head is followed by a gate, whose sigmoid multiplies the head's output."""
    sinks: bool = False
    """Whether each query head has one more score in its softmax, with a value of zero."""
    value_norm: bool = False
    """Whether each value head is normalised too, with `head_norm`'s epsilon and no gains."""
    shared: bool = False
    """Whether later layers attend to these keys and values, with queries from `rotate`."""
    fp8: bool = False
    """Whether a page has one e4m3 byte for each value, in place of the model's dtype."""
    still_pairs: int = 0
    """The last rotary pairs, if their angle is always 0. The table of angles leaves them out."""

    @property
    def rotary_dim(self) -> int:
        return self.shape.head_dim - self.unrotated

    @property
    def turning_pairs(self) -> int:
        return self.rotary_dim // 2 - self.still_pairs

    @property
    def query_width(self) -> int:
        return (1 + self.gated) * self.shape.query_heads * self.shape.head_dim

    @property
    def qkv_width(self) -> int:
        return self.query_width + self.values_per_token

    @property
    def values_per_token(self) -> int:
        return 2 * self.shape.kv_heads * self.shape.head_dim

    def value_bytes(self, dtype: torch.dtype) -> int:
        """Of one value in a page, for a model of this dtype."""
        return 1 if self.fp8 else dtype.itemsize


class AttentionKernels(Protocol):
    page_size: int
    """Tokens in a page of the KV cache."""

    def attach(self, spec: AttentionSpec, pages: Tensor, scales: Tensor | None = None) -> KVCache:
        """`pages` is uint8 [blocks, bytes of a page], and may be some columns of a wider matrix.

        A page must hold zeros, or keys and values, before it is first written.

        With `spec.fp8`, `scales` is fp32 [2], of keys and of values, and is read at every call.
        A value x, rounded to the model's dtype, is stored as `e4m3(clamp(x / scale, -448, 448))`,
        rounded to nearest even, and NaN as 0. Queries read the stored values, in prefill too.
        """
        ...

    def plan(self, layout: TokenLayout, spec: AttentionSpec) -> AttentionPlan: ...

    def rotate_and_store(
        self,
        qkv: Tensor,
        rotary: Tensor,
        cache: KVCache,
        plan: AttentionPlan,
        head_norms: tuple[Gains, Gains] | None = None,
    ) -> Tensor:
        """Rotate queries and keys, write keys and values to their pages, and return the queries.

        `qkv` holds query, key and value heads side by side and may be overwritten. `rotary` is fp32
        [positions, 2 * turning_pairs]: cosines, then sines, for pairs (i, i + rotary_dim / 2).
        `head_norms` are those of queries and keys. The result is for `attend` alone.
        """
        ...

    def rotate(
        self,
        queries: Tensor,
        rotary: Tensor,
        cache: KVCache,
        plan: AttentionPlan,
        head_norm: Gains | None = None,
    ) -> Tensor:
        """The same for query heads alone, in a layer that shares another's cache."""
        ...

    def attend(
        self, queries: Tensor, cache: KVCache, plan: AttentionPlan, sinks: Tensor | None = None
    ) -> Tensor:
        """[rows, query_heads * head_dim], under the spec that the cache was attached for.

        `sinks` is fp32 [query_heads]. A sink is not scaled, and joins the softmax's total last.
        """
        ...

    def gate(self, heads: Tensor, qkv: Tensor, spec: AttentionSpec) -> Tensor:
        """What `attend` gave, times the sigmoid of the gates in `qkv`. It may be overwritten."""
        ...
