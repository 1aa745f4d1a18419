"""Cuts a step's attention into jobs, once for all layers.

A sequence's pages fall into segments at fixed positions: sixteen of 4 pages, then eight to each
doubling of the length. A job is a tile of queries with a run of segments. A long single row is cut
into splits: a first run of segments, and then one job a segment. Segments are merged left to right
wherever the cuts fall, so the cuts may follow the load.
"""

from dataclasses import dataclass

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from replique.kernels.attention import AttentionShape
from replique.kernels.cuda.cache import PAGE
from replique.kernels.cuda.launch import Launcher, ceil_div, power_of_two
from replique.kernels.cuda.primitives import await_inputs
from replique.kernels.cuda.tiles import AttentionTile
from replique.kernels.layout import TokenLayout

ROW, TOKENS, SLOT, POSITION, FIRST_PAGE, END_PAGE, SPLIT, SPLITS = map(tl.constexpr, range(8))
"""A job's fields. SPLIT is where its partial result goes, or -1 for a final one. The job of a row
that was cut has no tokens, and its SPLIT and SPLITS name the partial results to merge."""
FIELDS = tl.constexpr(8)
BLOCK = tl.constexpr(256)
"""More than the segments of any sequence."""
MAX_SPLITS = 1024


@dataclass(frozen=True, slots=True)
class Plan:
    layout: TokenLayout
    shape: AttentionShape
    single_jobs: Tensor | None
    """One for each single row, then the splits of those that were cut."""
    split_count: Tensor | None
    max_splits: int
    chunk_jobs: Tensor | None


@triton.jit
def segment_shift(page: tl.tensor) -> tl.tensor:
    """log2 of the pages in this page's segment."""
    # The exponent of the float is floor(log2(page)).
    log2 = (tl.cast(page, tl.float32).to(tl.int32, bitcast=True) >> 23) - 127
    return tl.maximum(log2 - 3, 2)


@triton.jit
def _segment_of(page: tl.tensor) -> tl.tensor:
    shift = segment_shift(page)
    return (page >> shift) + 8 * (shift - 2)


@triton.jit
def _first_page(segment: tl.tensor) -> tl.tensor:
    doublings = tl.minimum(tl.maximum(segment // 8 - 1, 0), 20)
    return (segment - 8 * doublings) << (doublings + 2)


@triton.jit
def _split_counts(positions: tl.tensor, first_run: tl.tensor) -> tl.tensor:
    """0 for a row within `first_run` segments. Otherwise one for those, and one for each more."""
    beyond = _segment_of(positions // PAGE) + 1 - first_run
    return tl.where(beyond > 0, beyond + 1, 0)


@triton.jit
def _write(job: tl.tensor, mask: tl.tensor, values: tl.tuple) -> None:
    for field in tl.static_range(FIELDS):
        tl.store(job + field, values[field], mask)


@triton.jit(do_not_specialize=["slots", "positions", "wave_jobs", "max_splits"])
def _plan_single_rows(
    slots: tl.tensor,
    positions: tl.tensor,
    jobs: tl.tensor,
    split_count: tl.tensor,
    wave_jobs: tl.tensor,
    max_splits: tl.tensor,
    DEPENDENT: tl.constexpr,
) -> None:
    """Write one row's job, and the jobs of its splits.

    A row is cut if it has more than `first_run` segments. That is about 1.5 times an even share of
    all pages among the `wave_jobs` that fill the chip, or twice the mean row if that is less.
    """
    await_inputs(DEPENDENT)
    row = tl.program_id(0)
    rows = tl.num_programs(0)
    offsets = tl.arange(0, BLOCK)
    pages = 0
    for start in range(0, rows, BLOCK):
        others = tl.load(positions + start + offsets, start + offsets < rows, -PAGE)
        pages += tl.sum((others + PAGE) // PAGE)
    first_run = _segment_of(pages * 3 // (2 * tl.maximum(wave_jobs, rows * 3 // 4))) + 1
    if rows * 2 < wave_jobs:
        first_run = tl.maximum(first_run - 1, 1)
    first = 0  # This row's splits come after those of the rows before it.
    for start in range(0, row, BLOCK):
        others = tl.load(positions + start + offsets, start + offsets < row, 0)
        first += tl.sum(_split_counts(others, first_run))

    slot = tl.load(slots + row)
    position = tl.load(positions + row)
    end = position // PAGE + 1
    splits = _split_counts(position, first_run)
    cut = (splits > 0) & (first + splits <= max_splits)
    whole = 1 - cut.to(tl.int32)
    # Here and in `parts`: ROW, TOKENS, SLOT, POSITION, FIRST_PAGE, END_PAGE, SPLIT, SPLITS.
    own = (
        row,
        whole,
        slot,
        position,
        0,
        end * whole,
        tl.where(cut, first, -1),
        splits * (1 - whole),
    )
    _write(jobs + row * FIELDS, row >= 0, own)

    begins = tl.where(offsets == 0, 0, _first_page(first_run + offsets - 1))
    ends = tl.minimum(_first_page(first_run + offsets), end) * (1 - whole)
    places = first + offsets
    parts = (row, 1 - whole, slot, position, begins, ends, places, 0)
    _write(jobs + (rows + places) * FIELDS, (offsets < splits) & (places < max_splits), parts)
    if row == rows - 1:
        tl.store(split_count, tl.minimum(first + splits, max_splits))


def tile_rows(tile: AttentionTile, shape: AttentionShape) -> int:
    return max(tile.rows, power_of_two(shape.query_heads // shape.kv_heads))


def wave_jobs(launch: Launcher, shape: AttentionShape) -> int:
    """Jobs that fill the chip, each with a program for every KV head."""
    resident = 2 if shape.head_dim <= 128 else 1  # What a processor's shared memory holds.
    return ceil_div(resident * launch.chip.processors, shape.kv_heads)


def plan(launch: Launcher, layout: TokenLayout, shape: AttentionShape, tile: AttentionTile) -> Plan:
    rows = layout.single_rows
    max_splits = min(rows * ceil_div(layout.page_table.shape[1], 4), MAX_SPLITS)
    single_jobs = split_count = chunk_jobs = None
    if rows:
        single_jobs = launch.empty(rows + max_splits, FIELDS.value, dtype=torch.int32)
        split_count = launch.empty(1, dtype=torch.int32)
        tensors = (layout.slots, layout.positions, single_jobs, split_count)
        launch(_plan_single_rows, (rows,), *tensors, wave_jobs(launch, shape), max_splits)
    if len(layout.chunks):
        tokens = tile_rows(tile, shape) // (shape.query_heads // shape.kv_heads)
        chunk_jobs = launch.upload(_chunk_jobs(layout.chunks, tokens)).view(-1, FIELDS.value)
    return Plan(layout, shape, single_jobs, split_count, max_splits, chunk_jobs)


def _chunk_jobs(chunks: NDArray[np.int32], tokens: int) -> NDArray[np.int32]:
    """Jobs of at most `tokens` tokens, the longest first so that none is left running alone."""
    counts = -(-chunks[:, 1] // tokens)
    row, length, slot, position = np.repeat(chunks, counts, axis=0).T
    offset = (np.arange(len(row)) - np.repeat(np.cumsum(counts) - counts, counts)) * tokens
    size = np.minimum(length - offset, tokens)
    end = -(-(position + offset + size) // PAGE.value)
    zero = np.zeros_like(row)
    jobs = np.stack([row + offset, size, slot, position + offset, zero, end, zero - 1, zero], 1)
    return jobs[np.argsort(-end, kind="stable")].astype(np.int32)
