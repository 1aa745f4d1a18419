"""Cuts single rows' attention into jobs, on the device, so that a CUDA graph can do it.

A row runs whole, or is cut into splits: a first run of segments, and then one for each segment.
A long row is cut to fill the chip, as in Flash-Decoding. Rows that share a prefix are cut so that
one job reads each shared split for a tile of them, as in cascade attention. The splits are merged
left to right wherever the cuts fall, so the cuts may follow the load.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from replique.kernels.attention import AttentionSpec
from replique.kernels.cuda.attention_jobs import (
    COUNTERS,
    FIELDS,
    LONG_JOBS,
    NO_WINDOW,
    OTHER_JOBS,
    TOKENS,
    tile_tokens,
)
from replique.kernels.cuda.cache import PAGE
from replique.kernels.cuda.launch import Launcher, ceil_div
from replique.kernels.cuda.primitives import await_inputs, publish, wait
from replique.kernels.cuda.segments import first_page_of, segment_of
from replique.kernels.cuda.tiles import AttentionTile
from replique.kernels.layout import TokenLayout

BLOCK = tl.constexpr(512)
"""Rows look for sharers within a block of this many. It is more than any sequence's segments."""
MAX_SPLITS = 4096
"""Rows whose splits would not fit run whole."""


class SingleJobs(NamedTuple):
    tile: AttentionTile
    jobs: Tensor
    counters: Tensor
    cuts: Tensor
    """[rows, 2]: each row's first split and their count, which is 0 if it runs whole."""
    max_splits: int
    programs: int
    """That fill the chip."""


@triton.jit
def _pages_seen(positions: tl.tensor, window: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return tl.maximum(positions - window + 1, 0) // PAGE, positions // PAGE + 1


@triton.jit
def _holders(
    tables: tl.tensor, own_table: tl.tensor, candidates: tl.tensor, page: tl.tensor
) -> tl.tensor:
    """Those with this row's block at `page`, and so with its keys and values up to there."""
    return tl.load(tables + page, candidates, -1) == tl.load(own_table + page)


@triton.jit(do_not_specialize=["slots", "positions", "page_table", "table_stride", "window"])
def _find_shared(
    slots: tl.tensor,
    positions: tl.tensor,
    page_table: tl.tensor,
    table_stride: tl.tensor,
    window: tl.tensor,
    depths: tl.tensor,
    loads: tl.tensor,
    counters: tl.tensor,
    TILE: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """One row's depth, the segments that it reads with others, and its load, in pages."""
    await_inputs(DEPENDENT)
    row, rows = tl.program_id(0), tl.num_programs(0)
    others = row // BLOCK * BLOCK + tl.arange(0, BLOCK)
    full_pages = tl.load(positions + others, others < rows, 0) // PAGE
    tables = page_table + tl.load(slots + others, others < rows, 0).to(tl.int64) * table_stride
    own_table = page_table + tl.load(slots + row).to(tl.int64) * table_stride
    first, end = _pages_seen(tl.load(positions + row), window)

    depth, saved = 0, 0.0
    searching = (window == NO_WINDOW) & (first_page_of(depth + 1) < end)
    while searching:
        bound = first_page_of(depth + 1)
        holders = _holders(tables, own_table, full_pages >= bound, bound - 1)
        readers = tl.minimum(tl.sum(holders.to(tl.int32)), TILE)
        saved += (bound - first_page_of(depth)) * (1.0 - 1.0 / readers)
        depth += (readers > 1).to(tl.int32)
        searching = (readers > 1) & (first_page_of(depth + 1) < end)
    # The row's own segments each become a split too, which a short prefix does not repay.
    pays = 4 * saved >= end - first_page_of(depth)
    tl.store(depths + row, tl.where(pays, depth, 0))
    tl.store(loads + row, end - first - tl.where(pays, saved, 0.0).to(tl.int32))
    if row == 0:
        tl.store(counters + tl.arange(0, 4), 0, tl.arange(0, 4) < COUNTERS)


@triton.jit
def _cut(
    positions: tl.tensor, depths: tl.tensor, rows: tl.tensor, balance: tl.tuple
) -> tuple[tl.tensor, tl.tensor]:
    """The segment at which each row's first run ends, and its count of splits if it is cut.

    A run is about 1.5 times an even share of all pages among the `wave_jobs` that fill the chip.
    A row that shares nothing may start late, so its run is at most twice the mean row.
    """
    row_count, pages, wave_jobs, window = balance
    first, end = _pages_seen(tl.load(positions + rows, rows < row_count, 0), window)
    depth = tl.load(depths + rows, rows < row_count, 0)
    shares = tl.where(depth > 0, wave_jobs, tl.maximum(wave_jobs, row_count * 3 // 4))
    run = segment_of(first + pages * 3 // (2 * shares)) + (row_count * 2 >= wave_jobs).to(tl.int32)
    run = tl.maximum(run, segment_of(first) + 1)
    run = tl.where(depth > 0, tl.minimum(run, depth), run)
    beyond = segment_of(end - 1) + 1 - run
    return run, tl.where(beyond > 0, beyond + 1, 0)


@triton.jit
def _write(job: tl.tensor, mask: tl.tensor, values: tl.tuple) -> None:
    """`values` are its TOKENS, SLOT, POSITION, FIRST_PAGE and END_PAGE."""
    for field in tl.static_range(len(values)):
        tl.store(job + TOKENS + field, values[field], mask)


@triton.jit
def _write_together(
    queue: tl.tuple,
    members: tl.tensor,
    splits: tl.tensor,
    place: tl.tuple,
    LONG: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Each TILE of the members gets one job, which the first of them writes."""
    middle, counters = queue
    slot, position, first_page, end_page = place
    row = tl.program_id(0)
    others = row // BLOCK * BLOCK + tl.arange(0, BLOCK)
    if tl.sum((members & (others < row)).to(tl.int32)) % TILE == 0:
        members &= others >= row
        ranks = tl.cumsum(members.to(tl.int32)) - 1
        members &= ranks < TILE
        if LONG:
            index = -1 - tl.atomic_add(counters + LONG_JOBS, 1, sem="relaxed")
        else:
            index = tl.atomic_add(counters + OTHER_JOBS, 1, sem="relaxed")
        job = middle + index * (FIELDS + 2 * TILE)
        _write(job, row >= 0, (tl.sum(members.to(tl.int32)), slot, position, first_page, end_page))
        tl.store(job + FIELDS + ranks, others, members)
        tl.store(job + FIELDS + TILE + ranks, splits, members)


@triton.jit(
    do_not_specialize=[
        "slots",
        "positions",
        "page_table",
        "table_stride",
        "window",
        "wave_jobs",
        "max_splits",
    ]
)
def _write_jobs(
    slots: tl.tensor,
    positions: tl.tensor,
    page_table: tl.tensor,
    table_stride: tl.tensor,
    window: tl.tensor,
    depths: tl.tensor,
    loads: tl.tensor,
    counters: tl.tensor,
    jobs: tl.tensor,
    cuts: tl.tensor,
    wave_jobs: tl.tensor,
    max_splits: tl.tensor,
    TILE: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """Queue one row's own jobs, and the shared ones in which it is the first row."""
    wait(DEPENDENT)  # No kernel starts before this one ends, as attention reads its jobs early.
    row, rows = tl.program_id(0), tl.num_programs(0)
    offsets = tl.arange(0, BLOCK)
    pages = 0
    for start in range(0, rows, BLOCK):
        pages += tl.sum(tl.load(loads + start + offsets, start + offsets < rows, 0))
    balance = (rows, pages, wave_jobs, window)

    # A row's splits come after those of the rows before it.
    earlier = 0
    for start in range(0, row // BLOCK * BLOCK, BLOCK):
        earlier += tl.sum(_cut(positions, depths, start + offsets, balance)[1])
    others = row // BLOCK * BLOCK + offsets
    runs, counts = _cut(positions, depths, others, balance)
    firsts = earlier + tl.cumsum(counts) - counts
    counts = tl.where(firsts + counts <= max_splits, counts, 0)
    other_depths = tl.load(depths + others, counts > 0, 0)

    run = tl.sum(tl.where(others == row, runs, 0))
    first = tl.sum(tl.where(others == row, firsts, 0))
    count = tl.sum(tl.where(others == row, counts, 0))
    depth = tl.sum(tl.where(others == row, other_depths, 0))
    slot, position = tl.load(slots + row), tl.load(positions + row)
    tl.store(cuts + 2 * row, first)
    tl.store(cuts + 2 * row + 1, count)

    queue = (jobs + rows * (FIELDS + 2 * TILE), counters)
    if count > 0:
        tables = page_table + tl.load(slots + others, others < rows, 0).to(tl.int64) * table_stride
        own_table = page_table + slot.to(tl.int64) * table_stride
        end = first_page_of(run)
        alike = (depth > 0) & (other_depths > 0) & (runs == run)
        members = _holders(tables, own_table, alike, end - 1) | (others == row)
        _write_together(queue, members, firsts, (slot, position, 0, end), True, TILE)
        for segment in range(run, depth):
            end = first_page_of(segment + 1)
            members = _holders(tables, own_table, other_depths > segment, end - 1)
            place = (slot, position, first_page_of(segment), end)
            _write_together(queue, members, firsts + 1 + segment - runs, place, False, TILE)

    # What is left is the whole row, or a job for each segment that it has to itself.
    segments = tl.maximum(run, depth) + offsets
    last_page = position // PAGE
    own_jobs = tl.where(count > 0, segment_of(last_page) + 1 - tl.maximum(run, depth), 1)
    index = tl.atomic_add(counters + OTHER_JOBS, own_jobs, sem="relaxed")
    places = index + own_jobs - 1 - offsets  # Later segments are longer, so they go first.
    job, wanted = queue[0] + places * (FIELDS + 2 * TILE), offsets < own_jobs
    begins = tl.where(count > 0, first_page_of(segments), 0)
    ends = tl.where(offsets == own_jobs - 1, last_page + 1, first_page_of(segments + 1))
    _write(job, wanted, (1, slot, position, begins, ends))
    tl.store(job + FIELDS, row, wanted)
    tl.store(job + FIELDS + TILE, tl.where(count > 0, first + 1 + segments - run, -1), wanted)
    if DEPENDENT:
        publish()


def plan(
    launch: Launcher, layout: TokenLayout, spec: AttentionSpec, tile: AttentionTile
) -> SingleJobs:
    rows, table, tokens = layout.single_rows, layout.page_table, tile_tokens(tile, spec.shape)
    max_splits = min(rows * ceil_div(table.shape[1], 4), MAX_SPLITS)
    programs = tile.resident * launch.chip.processors

    def integers(*shape: int) -> Tensor:
        return launch.empty(*shape, dtype=torch.int32)

    jobs, cuts = integers(2 * rows + max_splits, FIELDS.value + 2 * tokens), integers(rows, 2)
    counters = integers(COUNTERS.value)
    step = (layout.slots, layout.positions, table, table.stride(0), spec.window or NO_WINDOW.value)
    found = (integers(rows), integers(rows), counters)
    launch(_find_shared, (rows,), *step, *found, TILE=tokens)
    wave_jobs = ceil_div(programs, spec.shape.kv_heads)
    launch(_write_jobs, (rows,), *step, *found, jobs, cuts, wave_jobs, max_splits, TILE=tokens)
    return SingleJobs(tile, jobs, counters, cuts, max_splits, programs)
