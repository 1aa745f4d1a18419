"""LoRA's two products: shrink, `x @ a.T`, and expand, `shrunk @ b`.

Shrinking is one fp32 sum, ascending, within each segment of 1,024 inputs, so that a few rows still
fill the chip. Expanding adds the segments left to right, rounds, and takes one fp32 sum over the
rank, ascending. A tile is multiplied by each adapter that any of its rows has, and only that
adapter's rows are kept. So a row's sums follow neither its neighbours nor its slot.
"""

import triton
import triton.language as tl

from replique.kernels.cuda.matmul import zeros_tile
from replique.kernels.cuda.primitives import await_inputs, release, wait

SEGMENT = tl.constexpr(1024)
RANKS = tl.constexpr(16)
"""Those that one tensor-core product takes."""


@triton.jit
def _tile_slots(slots: tl.tensor, rows: tl.tensor, row_count: tl.tensor) -> tl.tuple:
    """Each row's slot, the first that this program looks at, and the end of them.

    The programs along the grid's last axis take a tile's slots in turn.
    """
    own = tl.load(slots + rows, rows < row_count, -1)
    lowest = tl.min(tl.where(own < 0, 1 << 30, own))
    return own, lowest + tl.program_id(2), tl.max(own) + 1


@triton.jit(do_not_specialize=["slots", "row_count", "highest_rank"])
def shrink(
    x: tl.tensor,
    a: tl.tensor,
    ranks: tl.tensor,
    slots: tl.tensor,
    partials: tl.tensor,
    row_count: tl.tensor,
    inputs: tl.tensor,
    highest_rank: tl.tensor,
    PARTS: tl.constexpr,
    TILE: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """`partials` are [rows, parts, steps of RANKS, segments, RANKS]."""
    # In this order, so that x is whole before any later kernel starts: see `EARLY` in matmul.py.
    wait(DEPENDENT)
    release(DEPENDENT)
    HEIGHT: tl.constexpr = TILE.rows
    steps, segments = tl.cdiv(highest_rank, RANKS), tl.cdiv(inputs, SEGMENT)
    group, segment = tl.program_id(0) % (PARTS * steps), tl.program_id(0) // (PARTS * steps)
    part, own_ranks = group // steps, group % steps * RANKS + tl.arange(0, RANKS)
    rows = tl.program_id(1) * TILE.rows + tl.arange(0, TILE.rows)
    own, first, end = _tile_slots(slots, rows, row_count)
    rows = rows.to(tl.int64)[:, None]
    targets = ((rows * PARTS * steps + group) * segments + segment) * RANKS + tl.arange(0, RANKS)

    for slot in range(first, end, tl.num_programs(2)):
        rank, mine = tl.load(ranks + slot * PARTS + part), own == slot
        if (group % steps * RANKS < rank) & (tl.max(mine.to(tl.int32)) > 0):
            a_rows = (((slot - 1) * PARTS + part) * highest_rank + own_ranks).to(tl.int64)[:, None]
            sums = tl.zeros((HEIGHT, RANKS), tl.float32)
            for step in range(tl.cdiv(tl.minimum(inputs - segment * SEGMENT, SEGMENT), TILE.depth)):
                columns = segment * SEGMENT + step * TILE.depth + tl.arange(0, TILE.depth)[None, :]
                inside = columns < inputs
                x_tile = tl.load(x + rows * inputs + columns, mine[:, None] & inside, 0.0)
                used = (own_ranks < rank)[:, None] & inside
                a_tile = tl.load(a + a_rows * inputs + columns, used, 0.0)
                sums = tl.dot(x_tile, a_tile.T, sums, input_precision="ieee")
            tl.store(partials + targets, sums, mine[:, None])


@triton.jit
def _locate_columns(starts: tl.tensor, PARTS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    """This program's part, its first column, and the part's end. No tile spans two parts."""
    index, part, first, stop = tl.program_id(0), 0, 0, 0
    for each in tl.static_range(PARTS):
        start, end, reached = tl.load(starts + each), tl.load(starts + each + 1), index >= 0
        part = tl.where(reached, each, part)
        first = tl.where(reached, start + index * WIDTH, first)
        stop = tl.where(reached, end, stop)
        index -= tl.cdiv(end - start, WIDTH)
    return part, first, stop


@triton.jit(do_not_specialize=["slots", "row_count", "highest_rank"])
def expand(
    partials: tl.tensor,
    b: tl.tensor,
    starts: tl.tensor,
    ranks: tl.tensor,
    slots: tl.tensor,
    out: tl.tensor,
    row_count: tl.tensor,
    outputs: tl.tensor,
    highest_rank: tl.tensor,
    PARTS: tl.constexpr,
    UNIT: tl.constexpr,
    SEGMENTS: tl.constexpr,
    TILE: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """UNIT divides the size of every part."""
    part, first_column, stop = _locate_columns(starts, PARTS, TILE.outputs)
    columns = first_column // UNIT * UNIT + tl.arange(0, TILE.outputs)[None, :]
    inside = columns < stop // UNIT * UNIT
    await_inputs(DEPENDENT)
    rows = tl.program_id(1) * TILE.rows + tl.arange(0, TILE.rows)
    own, first, end = _tile_slots(slots, rows, row_count)
    rows, lanes = rows.to(tl.int64)[:, None], tl.arange(0, RANKS)
    partials += (rows * PARTS + part) * tl.cdiv(highest_rank, RANKS) * SEGMENTS * RANKS + lanes

    for slot in range(first, end, tl.num_programs(2)):
        rank, mine = tl.load(ranks + slot * PARTS + part), own == slot
        if tl.max(mine.to(tl.int32)) > 0:
            sums = zeros_tile(TILE)
            for step in range(tl.cdiv(rank, RANKS)):
                own_ranks = (lanes + step * RANKS)[:, None]
                b_rows = ((slot - 1) * highest_rank + own_ranks).to(tl.int64)
                b_tile = tl.load(b + b_rows * outputs + columns, (own_ranks < rank) & inside, 0.0)
                sources = partials + step * SEGMENTS * RANKS
                shrunk = tl.load(sources, mine[:, None], 0.0)
                for segment in tl.static_range(1, SEGMENTS):
                    shrunk += tl.load(sources + segment * RANKS, mine[:, None], 0.0)
                sums = tl.dot(shrunk.to(b_tile.dtype), b_tile, sums, input_precision="ieee")
            # Triton reads the literal -0.0 as 0.
            sign = tl.where(rank > 0, 1.0, -1.0)
            result = (sums * sign).to(out.dtype.element_ty)
            tl.store(out + rows * outputs + columns, result, mine[:, None] & inside)
