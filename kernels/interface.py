"""The arithmetic of a decoder, as every backend provides it.

The contract: the order of each floating-point sum depends on the weight's full shape and the
token's absolute position, and on nothing else. So a row's bits do not follow its neighbours, the
row count, the thread count, or which slice of a weight's outputs a rank holds.

Activations are contiguous `[rows, width]` tensors of the model's dtype, indices are int32, and all
live on `Kernels.device` unless their type is a NumPy array. No method waits for the device.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Packed: TypeAlias = Any
"""A weight in the layout that one backend reads fastest."""
KVLayer: TypeAlias = Any
"""One layer's pages of keys and values, in the backend's layout."""
AttentionPlan: TypeAlias = Any
"""What a backend derives from a `TokenLayout` once a step, for all layers."""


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


Weight: TypeAlias = DenseWeight | QuantizedWeight


@dataclass(frozen=True, slots=True)
class AttentionShape:
    """One rank's heads."""

    query_heads: int
    kv_heads: int
    head_dim: int


@dataclass(frozen=True, slots=True)
class TokenLayout:
    """Where each row of a step belongs.

    The first `single_rows` rows attend one by one; several may share a sequence. The rest form
    chunks of consecutive positions. Either way a position gets the same bits. A layout without
    chunks can be captured in a CUDA graph and replayed with other tensor contents.
    """

    slots: Tensor
    """[rows]: each row's sequence, as a row of `page_table`."""
    positions: Tensor
    """[rows]. A row that pads a graph has position 0 in a spare slot."""
    page_table: Tensor
    """[slots, pages per sequence]. Entries past a sequence's end are stale but valid pages."""
    single_rows: int
    chunks: NDArray[np.int32]
    """[chunks, 4]: first row, row count, slot and first position."""


SAMPLING_ROW = np.dtype(
    [
        ("seed", np.int64),
        ("choice", np.int32),
        ("slot", np.int32),
        ("position", np.int32),  # Of the token being sampled; history[slot, :position] precedes it.
        ("prompt_length", np.int32),
        ("mask_row", np.int32),  # -1 for no mask.
        ("top_k", np.int32),  # 0 keeps all.
        ("temperature", np.float32),  # 0 is greedy.
        ("top_p", np.float32),
        ("min_p", np.float32),
        ("repetition_penalty", np.float32),
        ("frequency_penalty", np.float32),
        ("presence_penalty", np.float32),
    ]
)
LOGIT_BIAS = np.dtype([("row", np.int32), ("token", np.int32), ("bias", np.float32)])


class Logprobs(NamedTuple):
    chosen: Tensor
    """fp32 [rows]."""
    top_ids: Tensor
    """int32 [rows, count], likeliest first; ties go to the lower id."""
    top_values: Tensor


class Kernels(Protocol):
    device: torch.device
    dtype: torch.dtype
    page_size: int
    """Tokens in a page of the KV cache."""

    def identity(self) -> Mapping[str, str]:
        """Whatever here may change bits, for the fingerprint. Final after `prepare`."""
        ...

    def prepare(self, max_rows: int) -> None:
        """Once weights and KV cache exist: compile for their shapes, and run any self-test."""
        ...

    def pack(self, parts: Sequence[Weight]) -> Packed:
        """One weight for `linear` and `logits` that has the outputs of all parts, side by side."""
        ...

    def pack_gated(self, gate: Weight, up: Weight) -> Packed:
        """A weight for `gated_linear`."""
        ...

    def pack_experts(self, experts: Sequence[Packed]) -> Packed:
        """Stack results of `pack_gated` for `expert_up`, or of `pack` for `expert_down`."""
        ...

    def embed(self, token_ids: Tensor, table: Packed, scale: float = 1.0) -> Tensor:
        """Rows of a packed dense weight, times `scale`. A tied LM head shares the weight."""
        ...

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor: ...

    def linear(
        self, x: Tensor, weight: Packed, residual: Tensor | None = None, scale: float = 1.0
    ) -> Tensor:
        """`residual + scale * (x @ weight.T + bias)`. The residual may be a slice of columns."""
        ...

    def gated_linear(self, x: Tensor, weight: Packed) -> Tensor:
        """`silu(x @ gate.T) * (x @ up.T)`, with their biases if they have any."""
        ...

    def logits(self, x: Tensor, weight: Packed, scale: float = 1.0) -> Tensor:
        """`scale * (x @ weight.T + bias)` in fp32: for the LM head and for routers."""
        ...

    def route(self, logits: Tensor, top_k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
        """Each row's experts (int32) and their softmax weights (fp32), both [rows, top_k].

        Ties go to the lower expert. With `renormalize` the chosen weights sum to one.
        """
        ...

    def expert_up(self, x: Tensor, experts: Tensor, weight: Packed) -> Tensor:
        """`gated_linear` of each row with each of its experts: [rows * top_k, N]."""
        ...

    def expert_down(
        self,
        x: Tensor,
        experts: Tensor,
        shares: Tensor,
        weight: Packed,
        residual: Tensor,
        scale: float = 1.0,
    ) -> Tensor:
        """`residual + scale * sum of shares * (x @ expert.T)`, summed in the order of `experts`."""
        ...

    def allocate_kv(self, layers: int, pages: int, shape: AttentionShape) -> list[KVLayer]:
        """A cache of `2 * layers * pages * page_size * kv_heads * head_dim` elements."""
        ...

    def plan_attention(self, layout: TokenLayout, shape: AttentionShape) -> AttentionPlan: ...

    def rotate_and_store(
        self,
        qkv: Tensor,
        rotary: Tensor,
        cache: KVLayer,
        plan: AttentionPlan,
        head_norms: tuple[Tensor, Tensor, float] | None = None,
    ) -> Tensor:
        """Rotate queries and keys, write keys and values to their pages, and return the queries.

        `qkv` holds query, key and value heads side by side and may be overwritten. `rotary` is fp32
        [positions, head_dim]: cosines, then sines, for pairs (i, i + head_dim / 2). `head_norms`
        are the weights and epsilon of an RMS norm over each query and key head, applied first.
        The result is for `attend` alone.
        """
        ...

    def attend(
        self, queries: Tensor, cache: KVLayer, plan: AttentionPlan, scale: float, window: int = 0
    ) -> Tensor:
        """Causal attention over the last `window` positions, or all: [rows, heads * head_dim]."""
        ...

    def fetch_masks(self, table: Tensor, wanted: Tensor, patience: float) -> tuple[Tensor, Tensor]:
        """The `wanted` rows of a `table` of bitsets, and `wanted` as the device found it.

        Both are in host memory, pinned for a GPU, and the host may go on filling them. A row of -1
        is yet to come: a GPU waits for up to `patience` seconds for each that is still so, and its
        mask is then empty.
        """
        ...

    def sample(
        self,
        logits: Tensor,
        rows: NDArray[np.void],
        biases: NDArray[np.void],
        history: Tensor,
        masks: Tensor,
    ) -> Tensor:
        """One token (int32) for each of the `SAMPLING_ROW` records. `logits` may be overwritten.

        In order: the repetition penalty over `history[slot, :position]`; frequency and presence
        penalties over its part from `prompt_length` on; the `LOGIT_BIAS` records (at most one for a
        row and token, possibly -inf); the row's bitset in `masks`; temperature; top-k, top-p and
        min-p, each keeping ties and at least one token. The token is the argmax of the scores plus
        Gumbel noise hashed from (seed, choice, position - prompt_length, token id). Ties go to the
        lower id. Even if logits are NaN, the token is one that the mask allows.

        Last, each token is written to `history[slot, position]`.
        """
        ...

    def logprobs(self, logits: Tensor, token_ids: Tensor, count: int) -> Logprobs:
        """The log-softmax of each row at its token, and at its `count` likeliest."""
        ...
