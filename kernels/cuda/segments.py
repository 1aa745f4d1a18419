"""The runs of pages over which attention's softmax starts afresh.

They lie at fixed positions: sixteen of 4 pages, then eight to each doubling of the length.
"""

import triton
import triton.language as tl


@triton.jit
def segment_shift(page: tl.tensor) -> tl.tensor:
    """log2 of the pages in this page's segment."""
    # The exponent of the float is floor(log2(page)).
    log2 = (tl.cast(page, tl.float32).to(tl.int32, bitcast=True) >> 23) - 127
    return tl.maximum(log2 - 3, 2)


@triton.jit
def segment_of(page: tl.tensor) -> tl.tensor:
    shift = segment_shift(page)
    return (page >> shift) + 8 * (shift - 2)


@triton.jit
def first_page_of(segment: tl.tensor) -> tl.tensor:
    doublings = tl.minimum(tl.maximum(segment // 8 - 1, 0), 20)
    return (segment - 8 * doublings) << (doublings + 2)
