"""Where a step's rows belong, for the kernels that look back along a sequence."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

SPAN_FIELDS = 6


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
    """[slots, pages per sequence]. Entries past a sequence's end are stale but valid pages.

    Sequences that hold the same full page have the same keys and values in all before it too.
    """
    single_rows: int
    chunks: NDArray[np.int32]
    """[chunks, 4]: first row, row count, slot and first position."""
    spans: Tensor | None = None
    """For recurrent layers, one for each sequence, with those of `chunks` last:

    [first row, slot, folded, start, end, fold_to]. The rows are positions `start` to `end`. The
    stored state is at `folded`, and the step moves it to `fold_to`. Zeros pad a graph.
    """
