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
from replique.kernels.cuda.primitives import await_inputs, finite
from replique.kernels.cuda.segments import segment_shift
from replique.kernels.cuda.tiles import AttentionTile

UNROLL = tl.constexpr(8)
STATISTICS = tl.constexpr(4)
"""Floats after a split's accumulator: its `row_max`, its `row_sum`, and padding."""


@triton.jit
def _load_page(
    cache: tl.tensor, first: tl.tensor, written: tl.tensor, query: tl.tensor, DIM: tl.constexpr
) -> tl.tensor:
    """One head's page, from the cache's row `first`. `cache` is a pointer or a TMA descriptor."""
    if isinstance(cache, tl.tensor):
        tokens = tl.arange(0, PAGE)[:, None]
        dims = tl.arange(0, query.shape[1])[None, :]
        cache += first.to(tl.int64) * DIM
        page = tl.load(cache + (tokens * DIM + dims), (tokens < written) & (dims < DIM), 0.0)
    else:
        page = cache.load([first, 0])
    if page.dtype.primitive_bitwidth == 8:
        page = widen(page)
    return page.to(query.dtype)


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
) -> None:
    """A tile's ROWS are tokens times the GROUP of query heads that share the KV head.

    WIDTH is the head size, padded to a power of two. For a chunk, `partials` is None.
    """
    DIM: tl.constexpr = SHAPE.head_dim
    GROUP: tl.constexpr = SHAPE.query_heads // SHAPE.kv_heads
    page_table, table_stride, page_rows, window, scale = settings
    tokens = tl.arange(0, ROWS) // GROUP
    heads = kv_head * GROUP + tl.arange(0, ROWS) % GROUP
    dims = tl.arange(0, WIDTH)[None, :]
    count = tl.load(job + TOKENS)
    position = tl.load(job + POSITION)
    pages = page_table + tl.load(job + SLOT).to(tl.int64) * table_stride
    first_page = tl.maximum(tl.load(job + FIRST_PAGE), (position - window + 1) // PAGE)
    end_page = tl.load(job + END_PAGE)
    if partials is None:
        rows = tl.load(job + ROW) + tokens
    else:
        rows = tl.load(job + FIELDS + tokens, tokens < ROWS // GROUP, 0)
    offsets = ((rows.to(tl.int64) * SHAPE.query_heads + heads) * DIM)[:, None] + dims
    inside = (tokens < count)[:, None] & (dims < DIM)
    query = tl.load(queries + offsets, inside, 0.0)
    if cache_scales is not None:
        scale *= tl.load(cache_scales)
        if query.dtype == tl.bfloat16:  # FP8 becomes float16 in one instruction, bfloat16 in four.
            query = finite(query.to(tl.float32), 65504.0).to(tl.float16)

    # The totals are of the finished segments, and the other three of the current one.
    total_max, total_sum, total_acc = empty_softmax(ROWS, WIDTH)
    row_max, row_sum, acc = empty_softmax(ROWS, WIDTH)
    next_page = tl.load(pages + first_page, first_page < end_page, 0)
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

    if partials is not None and tl.load(job + FIELDS + ROWS // GROUP) >= 0:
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
    await_inputs(DEPENDENT)
    settings = (page_table, table_stride, page_rows, window, scale)
    task = tl.program_id(0)
    if partials is None:
        job, kv_head = jobs + task // SHAPE.kv_heads * FIELDS, task % SHAPE.kv_heads
        _run_job(
            job, kv_head, queries, keys, values, cache_scales, sinks, out, None, settings,
            SHAPE, ROWS, WIDTH, DOT_SUM,
        )  # fmt: skip
    else:
        SIZE: tl.constexpr = FIELDS + 2 * (ROWS // (SHAPE.query_heads // SHAPE.kv_heads))
        long_jobs = tl.load(counters + LONG_JOBS)
        tasks = (long_jobs + tl.load(counters + OTHER_JOBS)) * SHAPE.kv_heads
        jobs += (row_count - long_jobs) * SIZE
        queued = tasks > tl.num_programs(0)
        if queued:
            task = tl.atomic_add(counters + TAKEN, 1, sem="relaxed")
        while task < tasks:
            job, kv_head = jobs + task // SHAPE.kv_heads * SIZE, task % SHAPE.kv_heads
            _run_job(
                job, kv_head, queries, keys, values, cache_scales, sinks, out, partials, settings,
                SHAPE, ROWS, WIDTH, DOT_SUM,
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
    await_inputs(DEPENDENT)
    DIM: tl.constexpr = SHAPE.head_dim
    HEADS: tl.constexpr = 4
    row = tl.program_id(0)
    if row + tl.program_id(1) == 0:
        tl.store(counters + TAKEN, 0)  # The next layer runs the same queue.
    first = tl.load(cuts + 2 * row)
    count = tl.load(cuts + 2 * row + 1)
    if count == 0:
        return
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


def attend(
    launch: Launcher, queries: Tensor, cache: Pages, plan: Plan, sinks: Tensor | None
) -> Tensor:
    spec, shape, table = cache.spec, cache.spec.shape, plan.layout.page_table
    width = max(power_of_two(shape.head_dim), 16)
    out = launch.activations(len(queries), queries.shape[1], queries.dtype)
    window, scale = spec.window or NO_WINDOW.value, spec.scale * math.log2(math.e)
    settings = (table, table.stride(0), cache.page_rows, window, scale)

    def run(tile: AttentionTile, programs: int, *work: Tensor | int | None) -> None:
        block, halves = [PAGE.value, width], cache.readable(launch.chip)
        # Triton cannot pipeline `widen` ahead of the tensor cores of Blackwell's server chips.
        is_serial = spec.fp8 and 100 <= launch.chip.capability < 120 and tile.rows >= 64
        launch(
            _attend,
            (programs,),
            queries,
            *(TensorDescriptor.from_tensor(half, block) if tile.tma else half for half in halves),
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
