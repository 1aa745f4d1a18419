"""Paged FlashAttention (online softmax), with one arithmetic for prefill and decode.

A sequence's pages form segments at fixed positions. Within a segment the softmax runs over pages in
ascending order. Each segment starts afresh and is merged into the total, left to right, so segments
may run side by side and give the same bits. A page that a query cannot see changes none of its
bits, so queries at different positions may share a tile. A sink joins the softmax's total after the
last segment. FP8 pages are widened to float16, and their scales multiply the scores and the result.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from replique.kernels.cuda import attention_hopper
from replique.kernels.cuda.attention_jobs import (
    END_PAGE,
    FIELDS,
    FIRST_PAGE,
    LONG_JOBS,
    NO_WINDOW,
    OTHER_JOBS,
    POSITION,
    ROW,
    SLOT,
    TAKEN,
    TOKENS,
    tile_rows,
)
from replique.kernels.cuda.attention_plan import Plan
from replique.kernels.cuda.cache import PAGE, Pages, widen
from replique.kernels.cuda.launch import Launcher, power_of_two
from replique.kernels.cuda.online_softmax import (
    FLOOR,
    add_sinks,
    empty_softmax,
    hide_unseen,
    merge,
    normalize,
    weigh,
)
from replique.kernels.cuda.primitives import finite, prefetch, release, wait, wait_if
from replique.kernels.cuda.segments import segment_shift
from replique.kernels.cuda.tiles import AttentionTile

UNROLL = tl.constexpr(8)
STATISTICS = tl.constexpr(4)
"""Floats after a split's accumulator: its `row_max`, its `row_sum`, and padding."""


@triton.jit
def _load_page(
    cache: tl.tensor, first: tl.tensor, written: tl.tensor, query: tl.tensor, DIM: tl.constexpr
) -> tl.tensor:
    """One head's page, from the cache's row `first`, with zeros for the rows not yet written.

    `cache` is a pointer, or a descriptor from `_overlapping_pages`. That reads the cache's very
    first page whole, and the causal mask then hides its stale rows.
    """
    if isinstance(cache, tl.tensor):
        tokens = tl.arange(0, PAGE)[:, None]
        dims = tl.arange(0, query.shape[1])[None, :]
        cache += first.to(tl.int64) * DIM
        page = tl.load(cache + (tokens * DIM + dims), (tokens < written) & (dims < DIM), 0.0)
    else:
        # The end of the page that starts this much earlier. What lies beyond it is not read.
        unwritten = tl.minimum(tl.maximum(PAGE - written, 0), first)
        page = cache.load([first - unwritten, unwritten, 0]).reshape(PAGE, query.shape[1])
    if page.dtype.primitive_bitwidth == 8:
        page = widen(page)
    return page.to(query.dtype)


@triton.jit
def _read_early(pointer: tl.tensor, mask: tl.tensor = True) -> tl.tensor:
    """A plan is whole before attention starts, so it may be read ahead of `wait`, past the L1."""
    return tl.load(pointer, mask, 0, cache_modifier=".cg")


@triton.jit
def _pages_of(job: tl.tensor, settings: tl.tuple) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Its page table, and the first page and the end of its run there."""
    page_table, table_stride, _, window, _ = settings
    pages = page_table + _read_early(job + SLOT).to(tl.int64) * table_stride
    oldest = (_read_early(job + POSITION) - window + 1) // PAGE
    return pages, tl.maximum(_read_early(job + FIRST_PAGE), oldest), _read_early(job + END_PAGE)


@triton.jit
def _prefetch_pages(
    job: tl.tensor,
    kv_head: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    settings: tl.tuple,
    SHAPE: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """Start its first four pages towards the L2 cache, while its queries are being made."""
    pages, first_page, end_page = _pages_of(job, settings)
    blocks = _read_early(pages + tl.minimum(first_page + tl.arange(0, 4), end_page - 1))
    starts = (blocks.to(tl.int64) * settings[2] + kv_head * PAGE) * SHAPE.head_dim
    BYTES: tl.constexpr = keys.dtype.element_ty.primitive_bitwidth // 8 * PAGE
    prefetch(keys + starts, BYTES * SHAPE.head_dim, BYTES * WIDTH, DEPENDENT)
    prefetch(values + starts, BYTES * SHAPE.head_dim, BYTES * WIDTH, DEPENDENT)


@triton.jit
def _run_job(
    job: tl.tensor,
    kv_head: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    cache_scales: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    settings: tl.tuple,
    SHAPE: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    DOT_SUM: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """A tile's ROWS are tokens times the GROUP of query heads that share the KV head.

    WIDTH is the head size, padded to a power of two. For a chunk, `partials` is None.
    """
    DIM: tl.constexpr = SHAPE.head_dim
    GROUP: tl.constexpr = SHAPE.query_heads // SHAPE.kv_heads
    _, _, page_rows, window, scale = settings
    tokens = tl.arange(0, ROWS) // GROUP
    heads = kv_head * GROUP + tl.arange(0, ROWS) % GROUP
    dims = tl.arange(0, WIDTH)[None, :]
    count = _read_early(job + TOKENS)
    position = _read_early(job + POSITION)
    pages, first_page, end_page = _pages_of(job, settings)
    if partials is None:
        rows = _read_early(job + ROW) + tokens
    else:
        rows = _read_early(job + FIELDS + tokens, tokens < ROWS // GROUP)
        is_split = _read_early(job + FIELDS + ROWS // GROUP) >= 0
    offsets = ((rows.to(tl.int64) * SHAPE.query_heads + heads) * DIM)[:, None] + dims
    inside = (tokens < count)[:, None] & (dims < DIM)
    next_page = _read_early(pages + first_page, first_page < end_page)
    wait(DEPENDENT)
    query = tl.load(queries + offsets, inside, 0.0)
    if cache_scales is not None:
        scale *= tl.load(cache_scales)
        if query.dtype == tl.bfloat16:  # FP8 becomes float16 in one instruction, bfloat16 in four.
            query = finite(query.to(tl.float32), 65504.0).to(tl.float16)

    # The totals are of the finished segments, and the other three of the current one.
    total_max, total_sum, total_acc = empty_softmax(ROWS, WIDTH)
    row_max, row_sum, acc = empty_softmax(ROWS, WIDTH)
    for page in range(first_page, end_page):
        first = next_page * page_rows + kv_head * PAGE
        next_page = tl.load(pages + page + 1, page + 1 < end_page, 0)
        start = page * PAGE
        written = position + count - start  # Keys from this page's first to the last query's.
        key = _load_page(keys, first, written, query, DIM)
        scores = tl.dot(query, key.T, input_precision="ieee")
        # Only a page on the diagonal or at the window's edge needs the mask. No shared one does.
        if (start + PAGE - 1 > position) | (written > window):
            distances = (position - start + tokens)[:, None] - tl.arange(0, PAGE)[None, :]
            scores = hide_unseen(scores, distances, window)

        # This page begins a segment.
        if (page & ((1 << segment_shift(page)) - 1) == 0) & (page > first_page):
            total_max, total_sum, total_acc = merge(
                total_max, total_sum, total_acc, row_max, row_sum, acc
            )
            row_max, row_sum, acc = empty_softmax(ROWS, WIDTH)
        probs, row_max, rescale = weigh(scores, row_max, scale)
        if DOT_SUM:
            # Outside the tensor cores' layout, the order of `tl.sum` is the compiler's choice.
            ones = tl.full((PAGE, 16), 1.0, query.dtype)
            page_sum = tl.max(tl.dot(probs.to(query.dtype), ones, input_precision="ieee"), 1)
        else:
            page_sum = tl.sum(probs, 1)
        row_sum = tl.fma(row_sum, rescale, page_sum)
        value = _load_page(values, first, written, query, DIM)
        acc *= rescale[:, None]
        acc = tl.dot(probs.to(value.dtype), value, acc, input_precision="ieee")
    row_max, row_sum, acc = merge(total_max, total_sum, total_acc, row_max, row_sum, acc)

    if partials is not None and is_split:
        splits = tl.load(job + FIELDS + ROWS // GROUP + tokens, tokens < count, 0)
        partial = partials + (splits * SHAPE.query_heads + heads) * (DIM + STATISTICS)
        tl.store(partial[:, None] + dims, acc, inside)
        tl.store(partial + DIM, row_max, tokens < count)
        tl.store(partial + DIM + 1, row_sum, tokens < count)
    else:
        if sinks is not None:
            row_sum = add_sinks(row_max, row_sum, tl.load(sinks + heads))
        result = normalize(row_sum, acc, cache_scales)
        tl.store(out + offsets, result.to(out.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["page_table", "table_stride", "page_rows", "window", "row_count"])
def _attend(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    key_rows: tl.tensor,
    value_rows: tl.tensor,
    cache_scales: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    page_table: tl.tensor,
    table_stride: tl.tensor,
    page_rows: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    jobs: tl.tensor,
    partials: tl.tensor,
    counters: tl.tensor,
    row_count: tl.tensor,
    SHAPE: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    DOT_SUM: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """A task is a job and a KV head. A program takes one of a chunk, or any of the single rows'."""
    release(DEPENDENT)
    settings = (page_table, table_stride, page_rows, window, scale)
    task = tl.program_id(0)
    if partials is None:
        job, kv_head = jobs + task // SHAPE.kv_heads * FIELDS, task % SHAPE.kv_heads
        _run_job(
            job, kv_head, queries, keys, values, cache_scales, sinks, out, None, settings,
            SHAPE, ROWS, WIDTH, DOT_SUM, DEPENDENT,
        )  # fmt: skip
    else:
        SIZE: tl.constexpr = FIELDS + 2 * (ROWS // (SHAPE.query_heads // SHAPE.kv_heads))
        long_jobs = _read_early(counters + LONG_JOBS)
        tasks = (long_jobs + _read_early(counters + OTHER_JOBS)) * SHAPE.kv_heads
        jobs += (row_count - long_jobs) * SIZE
        if (2 * tasks <= tl.num_programs(0)) & (task < tasks):  # So few leave memory idle.
            job, kv_head = jobs + task // SHAPE.kv_heads * SIZE, task % SHAPE.kv_heads
            _prefetch_pages(job, kv_head, key_rows, value_rows, settings, SHAPE, WIDTH, DEPENDENT)
        queued = tasks > tl.num_programs(0)
        wait_if(queued, DEPENDENT)  # The layer before resets the queue.
        if queued:
            task = tl.atomic_add(counters + TAKEN, 1, sem="relaxed")
        while task < tasks:
            job, kv_head = jobs + task // SHAPE.kv_heads * SIZE, task % SHAPE.kv_heads
            _run_job(
                job, kv_head, queries, keys, values, cache_scales, sinks, out, partials, settings,
                SHAPE, ROWS, WIDTH, DOT_SUM, DEPENDENT,
            )  # fmt: skip
            task = tasks
            if queued:
                task = tl.atomic_add(counters + TAKEN, 1, sem="relaxed")


@triton.jit
def _merge_splits(
    partials: tl.tensor,
    cuts: tl.tensor,
    counters: tl.tensor,
    cache_scales: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    SHAPE: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """Finish each row that was cut, for four of its heads: merge its splits, left to right."""
    release(DEPENDENT)
    DIM: tl.constexpr = SHAPE.head_dim
    HEADS: tl.constexpr = 4
    row = tl.program_id(0)
    first = _read_early(cuts + 2 * row)
    count = _read_early(cuts + 2 * row + 1)
    if row + tl.program_id(1) == 0:
        wait(DEPENDENT)
        tl.store(counters + TAKEN, 0)  # The next layer runs the same queue.
    if count == 0:
        return
    wait(DEPENDENT)
    heads = tl.program_id(1) * HEADS + tl.arange(0, HEADS)
    dims = tl.arange(0, WIDTH)[None, :]
    row_max, row_sum, acc = empty_softmax(HEADS, WIDTH)
    for start in range(0, count, UNROLL):
        for step in tl.static_range(UNROLL):
            live = (heads < SHAPE.query_heads) & (start + step < count)
            place = (first + start + step) * SHAPE.query_heads + heads
            partial = partials + place * (DIM + STATISTICS)
            next_max = tl.load(partial + DIM, live, FLOOR)
            next_sum = tl.load(partial + DIM + 1, live, 0.0)
            next_acc = tl.load(partial[:, None] + dims, live[:, None] & (dims < DIM), 0.0)
            row_max, row_sum, acc = merge(row_max, row_sum, acc, next_max, next_sum, next_acc)
    if sinks is not None:
        sink = tl.load(sinks + heads, heads < SHAPE.query_heads, 0.0)
        row_sum = add_sinks(row_max, row_sum, sink)
    offsets = (row.to(tl.int64) * SHAPE.query_heads + heads)[:, None] * DIM + dims
    inside = (heads < SHAPE.query_heads)[:, None] & (dims < DIM)
    tl.store(out + offsets, normalize(row_sum, acc, cache_scales), inside)


def _overlapping_pages(rows: Tensor, width: int) -> TensorDescriptor:
    """[first row, PAGE, head size]: a page from every row, so that a load can end at any row."""
    size = rows.shape[1]
    return TensorDescriptor(
        rows, [len(rows), PAGE.value, size], [size, size, 1], [1, PAGE.value, width]
    )


def attend(
    launch: Launcher, queries: Tensor, cache: Pages, plan: Plan, sinks: Tensor | None
) -> Tensor:
    spec, shape, table = cache.spec, cache.spec.shape, plan.layout.page_table
    width = max(power_of_two(shape.head_dim), 16)
    out = launch.activations(len(queries), queries.shape[1], queries.dtype)
    window, scale = spec.window or NO_WINDOW.value, spec.scale * math.log2(math.e)
    settings = (table, table.stride(0), cache.page_rows, window, scale)

    def run(tile: AttentionTile, programs: int, *work: Tensor | int | None) -> None:
        halves = cache.readable(launch.chip)
        # Triton cannot pipeline `widen` ahead of the tensor cores of Blackwell's server chips.
        is_serial = spec.fp8 and 100 <= launch.chip.capability < 120 and tile.rows >= 64
        launch(
            _attend,
            (programs,),
            queries,
            *(_overlapping_pages(half, width) if tile.tma else half for half in halves),
            *halves,
            cache.scales,
            sinks,
            out,
            *settings,
            *work,
            warps=tile.warps,
            stages=1 if is_serial else tile.stages,
            SHAPE=shape,
            ROWS=tile_rows(tile, shape),
            WIDTH=width,
            DOT_SUM=tile.dot_sum,
        )

    if (chunks := plan.chunks) and chunks.tile.specialized and not launch.interpreted:
        attention_hopper.attend(launch, queries, cache, chunks, sinks, out, settings)
    elif chunks:
        run(chunks.tile, len(chunks.jobs) * shape.kv_heads, chunks.jobs, None, None, None)
    if singles := plan.singles:
        rows, counters = plan.layout.single_rows, singles.counters
        size = (singles.max_splits, shape.query_heads, shape.head_dim + STATISTICS.value)
        partials = launch.empty(*size, dtype=torch.float32)
        run(singles.tile, singles.programs, singles.jobs, partials, counters, rows)
        tensors = (partials, singles.cuts, counters, cache.scales, sinks, out)
        grid = (rows, -(-shape.query_heads // 4))
        launch(_merge_splits, grid, *tensors, SHAPE=shape, WIDTH=width)
    return out
