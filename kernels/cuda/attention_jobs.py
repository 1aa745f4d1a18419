"""What attention's planners write and its kernels read.

A job is a tile of queries with a run of pages, and is run once for each KV head. A chunk's job has
consecutive rows. A job of single rows lists its rows after its fields, and then the split to which
each one's result goes, or -1 for a final result.
"""

import triton.language as tl

from replique.kernels.attention import AttentionShape
from replique.kernels.cuda.launch import power_of_two
from replique.kernels.cuda.tiles import AttentionTile

ROW, TOKENS, SLOT, POSITION, FIRST_PAGE, END_PAGE = map(tl.constexpr, range(6))
FIELDS = tl.constexpr(6)

LONG_JOBS, OTHER_JOBS, TAKEN = map(tl.constexpr, range(3))
"""The counters of the single rows' queue. It grows both ways from the job whose index is the count
of rows, with the long jobs in front, so that none is left running alone."""
COUNTERS = tl.constexpr(3)

NO_WINDOW = tl.constexpr(1 << 30)


def tile_rows(tile: AttentionTile, shape: AttentionShape) -> int:
    return max(tile.rows, power_of_two(shape.query_heads // shape.kv_heads))


def tile_tokens(tile: AttentionTile, shape: AttentionShape) -> int:
    return tile_rows(tile, shape) // (shape.query_heads // shape.kv_heads)
