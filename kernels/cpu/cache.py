"""The KV cache, and where a step's rows lie in it."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from replique.kernels.attention import AttentionShape, AttentionSpec
from replique.kernels.cpu.native import rows_of
from replique.kernels.cpu.paged_attention import PAGE
from replique.kernels.layout import TokenLayout

_SPAN_ROWS = 16


@dataclass(frozen=True, slots=True)
class LayerCache:
    keys: Tensor
    """A row a page: [kv_heads, head_dim, 16], so a vector holds one dimension of its keys."""
    values: Tensor
    """Likewise [kv_heads, 16, head_dim]."""
    spec: AttentionSpec
    scales: Tensor | None
    """Of the keys and values, if they are FP8."""


@dataclass(frozen=True, slots=True)
class StepPlan:
    shape: AttentionShape
    rows: int
    positions: Tensor
    pages: Tensor
    """[rows]: the page that holds each row's position."""
    spans: Tensor
    """[spans, 4]: short runs of consecutive positions, in the form of `TokenLayout.chunks`."""
    span_count: int
    page_table: Tensor
    page_stride: int
    context: int
    """One more than the highest position."""
    pages_needed: int
    """One more than the highest page."""


def plan(layout: TokenLayout, shape: AttentionShape) -> StepPlan:
    _, page_stride = rows_of(layout.page_table, torch.int32)
    table = layout.page_table.numpy()
    slots, positions = layout.slots.numpy(), layout.positions.numpy().astype(np.int32)
    spans = _spans(layout, slots, positions)
    context = int(positions.max(initial=0)) + 1
    visited = table[spans[:, 2], : -(-context // PAGE)].view(np.uint32)
    return StepPlan(
        shape=shape,
        rows=len(positions),
        positions=torch.from_numpy(positions),
        pages=torch.from_numpy(table[slots, positions // PAGE]),
        spans=torch.from_numpy(spans),
        span_count=len(spans),
        page_table=layout.page_table,
        page_stride=page_stride,
        context=context,
        pages_needed=int(visited.max(initial=0)) + 1,
    )


def _spans(
    layout: TokenLayout, slots: NDArray[np.int32], positions: NDArray[np.int32]
) -> NDArray[np.int32]:
    singles = zip(slots[: layout.single_rows].tolist(), positions.tolist(), strict=False)
    spans = [(row, 1, slot, position) for row, (slot, position) in enumerate(singles)]
    for row, count, slot, position in layout.chunks.tolist():
        # The longest contexts go first, so that threads end together.
        for first in reversed(range(0, count, _SPAN_ROWS)):
            spans.append((row + first, min(_SPAN_ROWS, count - first), slot, position + first))
    return np.array(spans, np.int32).reshape(-1, 4)
