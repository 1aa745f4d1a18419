"""The arithmetic that all attention kernels share, and so the bits that they agree on.

A softmax over some keys is three values for each query: `row_max`, the greatest scaled score,
`row_sum`, the total of the weights under it, and `acc`, the weighted sum of the values. Scales
include log2(e), so the weights are powers of two.
"""

import triton
import triton.language as tl

FLOOR = tl.constexpr(-1e30)
"""The maximum of no scores. It is finite, so that the difference of two is not NaN."""


@triton.jit
def empty_softmax(
    ROWS: tl.constexpr, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    row_max = tl.full((ROWS,), FLOOR, tl.float32)
    return row_max, tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS, WIDTH), tl.float32)


@triton.jit
def hide_unseen(scores: tl.tensor, distances: tl.tensor, window: tl.tensor) -> tl.tensor:
    """The causal mask, given how far back each key lies."""
    return tl.where((distances >= 0) & (distances < window), scores, -float("inf"))


@triton.jit
def weigh(
    scores: tl.tensor, row_max: tl.tensor, scale: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A page's weights, the new maximum, and the factor that brings earlier sums under it."""
    new_max = tl.maximum(row_max, tl.max(scores, 1) * scale)
    rescale = tl.exp2(row_max - new_max)
    return tl.exp2(tl.fma(scores, scale, -new_max[:, None])), new_max, rescale


@triton.jit
def merge(
    row_max: tl.tensor,
    row_sum: tl.tensor,
    acc: tl.tensor,
    next_max: tl.tensor,
    next_sum: tl.tensor,
    next_acc: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The softmax over two runs of keys."""
    new_max = tl.maximum(row_max, next_max)
    old = tl.exp2(row_max - new_max)
    new = tl.exp2(next_max - new_max)
    row_sum = tl.fma(next_sum, new, row_sum * old)
    acc = tl.fma(next_acc, new[:, None], acc * old[:, None])
    return new_max, row_sum, acc


@triton.jit
def add_sinks(row_max: tl.tensor, row_sum: tl.tensor, sinks: tl.tensor) -> tl.tensor:
    """A sink far above the scores makes the total infinite, which rightly gives zeros."""
    return row_sum + tl.exp2(tl.fma(sinks, 1.4426950408889634, -row_max))


@triton.jit
def normalize(row_sum: tl.tensor, acc: tl.tensor, cache_scales: tl.tensor) -> tl.tensor:
    factor = 1.0 / row_sum
    if cache_scales is not None:
        factor *= tl.load(cache_scales + 1)
    # Adding zero turns -0 into +0, since a page that the query cannot see may flip that sign.
    return tl.fma(acc, factor[:, None], 0.0)
