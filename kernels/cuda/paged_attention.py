"""Paged FlashAttention (online softmax), with one kernel and one arithmetic for prefill and decode.

A sequence's pages form segments at fixed positions. Within a segment the softmax runs over pages in
ascending order. Each segment starts afresh and is merged into the total, left to right, so the
segments of a long row may run side by side, as in Flash-Decoding, and give the same bits. A page
that a query cannot see changes none of its bits, so queries at different positions may share a
tile. A sink joins the softmax's total after the last segment.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from replique.kernels.cuda.attention_plan import (
    END_PAGE,
    FIELDS,
    FIRST_PAGE,
    POSITION,
    ROW,
    SLOT,
    SPLIT,
    SPLITS,
    TOKENS,
    Plan,
    segment_shift,
    tile_rows,
    wave_jobs,
)
from replique.kernels.cuda.cache import PAGE, Pages
from replique.kernels.cuda.launch import Launcher, power_of_two
from replique.kernels.cuda.primitives import await_inputs
from replique.kernels.cuda.tiles import AttentionTile, Tiles

FLOOR = tl.constexpr(-1e30)
"""The maximum of no scores. It is finite, so that the difference of two is not NaN."""
UNROLL = tl.constexpr(8)
STATISTICS = tl.constexpr(4)
"""Floats after a split's accumulator: its `row_max`, its `row_sum`, and padding."""


@triton.jit
def _merge(
    row_max: tl.tensor,
    row_sum: tl.tensor,
    acc: tl.tensor,
    next_max: tl.tensor,
    next_sum: tl.tensor,
    next_acc: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The softmax over two runs of keys, from each one's maximum, sum and weighted values."""
    new_max = tl.maximum(row_max, next_max)
    old = tl.exp2(row_max - new_max)
    new = tl.exp2(next_max - new_max)
    row_sum = tl.fma(next_sum, new, row_sum * old)
    acc = tl.fma(next_acc, new[:, None], acc * old[:, None])
    return new_max, row_sum, acc


@triton.jit
def _empty_softmax(
    ROWS: tl.constexpr, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    row_max = tl.full((ROWS,), FLOOR, tl.float32)
    return row_max, tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS, WIDTH), tl.float32)


@triton.jit
def _add_sinks(row_max: tl.tensor, row_sum: tl.tensor, sinks: tl.tensor) -> tl.tensor:
    """A sink far above the scores makes the total infinite, which rightly gives zeros."""
    return row_sum + tl.exp2(tl.fma(sinks, 1.4426950408889634, -row_max))


@triton.jit
def _normalize(row_sum: tl.tensor, acc: tl.tensor) -> tl.tensor:
    # Adding zero turns -0 into +0, since a page that the query cannot see may flip that sign.
    return tl.fma(acc, (1.0 / row_sum)[:, None], 0.0)


@triton.jit
def _load_page(
    cache: tl.tensor, first: tl.tensor, written: tl.tensor, DIM: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """One head's page, from the cache's row `first`. `cache` is a pointer or a TMA descriptor."""
    if isinstance(cache, tl.tensor):
        tokens = tl.arange(0, PAGE)[:, None]
        dims = tl.arange(0, WIDTH)[None, :]
        cache += first.to(tl.int64) * DIM
        page = tl.load(cache + (tokens * DIM + dims), (tokens < written) & (dims < DIM), 0.0)
    else:
        page = cache.load([first, 0])
    return page


@triton.jit(
    do_not_specialize=[
        "page_table",
        "table_stride",
        "page_rows",
        "job_count",
        "split_programs",
        "window",
    ]
)
def _attend(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    jobs: tl.tensor,
    split_count: tl.tensor,
    page_table: tl.tensor,
    table_stride: tl.tensor,
    page_rows: tl.tensor,
    job_count: tl.tensor,
    split_programs: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    SHAPE: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    DOT_SUM: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """Run jobs of attention_plan.py, each for one KV head.

    A tile's ROWS are tokens times the GROUP of query heads that share the KV head. WIDTH is the
    head size, padded to a power of two. `scale` includes log2(e), so the softmax uses exp2.

    For chunks, `partials` is None and a program takes one job. For single rows, a KV head's first
    `split_programs` share the splits, and write them to `partials`. The rest take one row each.
    """
    await_inputs(DEPENDENT)
    DIM: tl.constexpr = SHAPE.head_dim
    GROUP: tl.constexpr = SHAPE.query_heads // SHAPE.kv_heads
    kv_head = tl.program_id(0) % SHAPE.kv_heads
    program = tl.program_id(0) // SHAPE.kv_heads
    if partials is None:
        first_job, end_job, stride = 0, 1, 1
        jobs += program * FIELDS
    else:
        takes_splits = program < split_programs
        first_job = tl.where(takes_splits, job_count + program, program - split_programs)
        end_job = tl.where(takes_splits, job_count + tl.load(split_count), first_job + 1)
        stride = split_programs

    tokens = tl.arange(0, ROWS) // GROUP
    heads = kv_head * GROUP + tl.arange(0, ROWS) % GROUP
    dims = tl.arange(0, WIDTH)[None, :]
    for index in range(first_job, end_job, stride):
        job = jobs + index * FIELDS
        count = tl.load(job + TOKENS)
        position = tl.load(job + POSITION)
        pages = page_table + tl.load(job + SLOT).to(tl.int64) * table_stride
        first_page = tl.maximum(tl.load(job + FIRST_PAGE), (position - window + 1) // PAGE)
        end_page = tl.load(job + END_PAGE)
        rows = tl.load(job + ROW).to(tl.int64) + tokens
        offsets = ((rows * SHAPE.query_heads + heads) * DIM)[:, None] + dims
        inside = (tokens < count)[:, None] & (dims < DIM)
        query = tl.load(queries + offsets, inside, 0.0)

        # The totals are of the finished segments, and the other three of the current one.
        total_max, total_sum, total_acc = _empty_softmax(ROWS, WIDTH)
        row_max, row_sum, acc = _empty_softmax(ROWS, WIDTH)
        next_page = tl.load(pages + first_page, first_page < end_page, 0)
        for page in range(first_page, end_page):
            first = next_page * page_rows + kv_head * PAGE
            next_page = tl.load(pages + page + 1, page + 1 < end_page, 0)
            start = page * PAGE
            written = position + count - start  # Keys from this page's first to the last query's.
            key = _load_page(keys, first, written, DIM, WIDTH)
            scores = tl.dot(query, key.T, input_precision="ieee")
            # Only a page on the diagonal or at the window's edge needs the causal mask.
            if (start + PAGE - 1 > position) | (written > window):
                distances = (position - start + tokens)[:, None] - tl.arange(0, PAGE)[None, :]
                scores = tl.where((distances >= 0) & (distances < window), scores, -float("inf"))

            # This page begins a segment.
            if (page & ((1 << segment_shift(page)) - 1) == 0) & (page > first_page):
                total_max, total_sum, total_acc = _merge(
                    total_max, total_sum, total_acc, row_max, row_sum, acc
                )
                row_max, row_sum, acc = _empty_softmax(ROWS, WIDTH)
            new_max = tl.maximum(row_max, tl.max(scores, 1) * scale)
            rescale = tl.exp2(row_max - new_max)
            row_max = new_max
            probs = tl.exp2(tl.fma(scores, scale, -new_max[:, None]))
            if DOT_SUM:
                # Outside the tensor cores' layout, the order of `tl.sum` is the compiler's choice.
                ones = tl.full((PAGE, 16), 1.0, query.dtype)
                page_sum = tl.max(tl.dot(probs.to(query.dtype), ones, input_precision="ieee"), 1)
            else:
                page_sum = tl.sum(probs, 1)
            row_sum = tl.fma(row_sum, rescale, page_sum)
            value = _load_page(values, first, written, DIM, WIDTH)
            acc *= rescale[:, None]
            acc = tl.dot(probs.to(value.dtype), value, acc, input_precision="ieee")
        row_max, row_sum, acc = _merge(total_max, total_sum, total_acc, row_max, row_sum, acc)

        if partials is not None:
            split = tl.load(job + SPLIT)
            if split >= 0:
                partial = partials + (split * SHAPE.query_heads + heads) * (DIM + STATISTICS)
                tl.store(partial[:, None] + dims, acc, inside)
                tl.store(partial + DIM, row_max, tokens < count)
                tl.store(partial + DIM + 1, row_sum, tokens < count)
            inside &= split < 0
        if sinks is not None:
            row_sum = _add_sinks(row_max, row_sum, tl.load(sinks + heads))
        tl.store(out + offsets, _normalize(row_sum, acc).to(query.dtype), inside)


@triton.jit
def _merge_splits(
    partials: tl.tensor,
    jobs: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    SHAPE: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """Finish each row that was cut, for four of its heads: merge its splits, left to right."""
    await_inputs(DEPENDENT)
    DIM: tl.constexpr = SHAPE.head_dim
    HEADS: tl.constexpr = 4
    row = tl.program_id(0)
    first = tl.load(jobs + row * FIELDS + SPLIT)
    count = tl.load(jobs + row * FIELDS + SPLITS)
    if count == 0:
        return
    heads = tl.program_id(1) * HEADS + tl.arange(0, HEADS)
    dims = tl.arange(0, WIDTH)[None, :]
    row_max, row_sum, acc = _empty_softmax(HEADS, WIDTH)
    for start in range(0, count, UNROLL):
        for step in tl.static_range(UNROLL):
            live = (heads < SHAPE.query_heads) & (start + step < count)
            place = (first + start + step) * SHAPE.query_heads + heads
            partial = partials + place * (DIM + STATISTICS)
            next_max = tl.load(partial + DIM, live, FLOOR)
            next_sum = tl.load(partial + DIM + 1, live, 0.0)
            next_acc = tl.load(partial[:, None] + dims, live[:, None] & (dims < DIM), 0.0)
            row_max, row_sum, acc = _merge(row_max, row_sum, acc, next_max, next_sum, next_acc)
    if sinks is not None:
        sink = tl.load(sinks + heads, heads < SHAPE.query_heads, 0.0)
        row_sum = _add_sinks(row_max, row_sum, sink)
    offsets = (row.to(tl.int64) * SHAPE.query_heads + heads)[:, None] * DIM + dims
    inside = (heads < SHAPE.query_heads)[:, None] & (dims < DIM)
    tl.store(out + offsets, _normalize(row_sum, acc), inside)


def attend(
    launch: Launcher,
    tiles: Tiles,
    queries: Tensor,
    cache: Pages,
    plan: Plan,
    sinks: Tensor | None,
) -> Tensor:
    shape, table, spec = plan.shape, plan.layout.page_table, cache.spec
    width = max(power_of_two(shape.head_dim), 16)
    out = launch.activations(len(queries), queries.shape[1], queries.dtype)

    def run(
        tile: AttentionTile, jobs: Tensor, count: int, split_programs: int, partials: Tensor | None
    ) -> None:
        block, halves = [PAGE.value, width], (cache.keys, cache.values)
        launch(
            _attend,
            ((split_programs + count) * shape.kv_heads,),
            queries,
            *(TensorDescriptor.from_tensor(half, block) if tile.tma else half for half in halves),
            sinks,
            out,
            partials,
            jobs,
            None if partials is None else plan.split_count,
            table,
            table.stride(0),
            cache.page_rows,
            count,
            split_programs,
            spec.window or 1 << 30,
            spec.scale * math.log2(math.e),
            warps=tile.warps,
            stages=tile.stages,
            SHAPE=shape,
            ROWS=tile_rows(tile, shape),
            WIDTH=width,
            DOT_SUM=tile.dot_sum,
        )

    if plan.chunk_jobs is not None:
        run(tiles.attention(shape).chunks, plan.chunk_jobs, plan.chunk_jobs.shape[0], 0, None)
    if plan.single_jobs is not None:
        rows = plan.layout.single_rows
        size = (plan.max_splits, shape.query_heads, shape.head_dim + STATISTICS.value)
        partials = launch.empty(*size, dtype=torch.float32)
        split_programs = min(wave_jobs(launch, shape), plan.max_splits)
        run(tiles.attention(shape).single_rows, plan.single_jobs, rows, split_programs, partials)
        grid = (rows, -(-shape.query_heads // 4))
        launch(
            _merge_splits, grid, partials, plan.single_jobs, sinks, out, SHAPE=shape, WIDTH=width
        )
    return out
