"""Paged causal attention, with one kernel and one arithmetic for prefill and decode.

Within a segment the softmax runs over pages in ascending order. Each segment starts afresh and is
merged into the total, left to right. A page that a query cannot see changes none of its bits, so
queries at different positions may share a tile.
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
    PIECE,
    PIECES,
    POSITION,
    ROW,
    SLOT,
    TOKENS,
    Plan,
    lanes,
    segment_shift,
    tile_rows,
)
from replique.kernels.cuda.cache import PAGE, Pages
from replique.kernels.cuda.launch import Launcher, power_of_two
from replique.kernels.cuda.primitives import await_inputs
from replique.kernels.cuda.tiles import AttentionTile, Tiles

FLOOR = tl.constexpr(-1e30)
"""The peak of no scores. It is finite, so that the difference of two is not NaN."""
UNROLL = tl.constexpr(8)
STATISTICS = tl.constexpr(4)
"""Floats after a partial result's sums: its peak, its mass, and padding."""


@triton.jit
def _merge(
    peak: tl.tensor,
    mass: tl.tensor,
    sums: tl.tensor,
    next_peak: tl.tensor,
    next_mass: tl.tensor,
    next_sums: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    top = tl.maximum(peak, next_peak)
    old = tl.exp2(peak - top)
    new = tl.exp2(next_peak - top)
    mass = tl.fma(next_mass, new, mass * old)
    sums = tl.fma(next_sums, new[:, None], sums * old[:, None])
    return top, mass, sums


@triton.jit
def _nothing(ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    peak = tl.full((ROWS,), FLOOR, tl.float32)
    return peak, tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS, WIDTH), tl.float32)


@triton.jit
def _normalize(mass: tl.tensor, sums: tl.tensor) -> tl.tensor:
    # Adding zero clears the sign of a zero, which an unseen page may flip.
    return tl.fma(sums, (1.0 / mass)[:, None], 0.0)


@triton.jit
def _load_page(
    cache: tl.tensor, first: tl.tensor, written: tl.tensor, DIM: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    if isinstance(cache, tl.tensor):
        tokens = tl.arange(0, PAGE)[:, None]
        dims = tl.arange(0, WIDTH)[None, :]
        cache += first.to(tl.int64) * DIM
        page = tl.load(cache + (tokens * DIM + dims), (tokens < written) & (dims < DIM), 0.0)
    else:
        page = cache.load([first, 0])
    return page


@triton.jit(do_not_specialize=["page_table", "table_stride", "job_count", "helpers", "window"])
def _attend(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    jobs: tl.tensor,
    piece_count: tl.tensor,
    page_table: tl.tensor,
    table_stride: tl.tensor,
    job_count: tl.tensor,
    helpers: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    SHAPE: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    DOT_SUM: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """The first `helpers` programs of a KV head share the pieces. The rest take one job each."""
    await_inputs(DEPENDENT)
    DIM: tl.constexpr = SHAPE.head_dim
    GROUP: tl.constexpr = SHAPE.query_heads // SHAPE.kv_heads
    kv_head = tl.program_id(0) % SHAPE.kv_heads
    program = tl.program_id(0) // SHAPE.kv_heads
    if partials is None:
        first_job, end_job, stride = 0, 1, 1
        jobs += program * FIELDS
    else:
        helping = program < helpers
        first_job = tl.where(helping, job_count + program, program - helpers)
        end_job = tl.where(helping, job_count + tl.load(piece_count), first_job + 1)
        stride = helpers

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

        total_peak, total_mass, total = _nothing(ROWS, WIDTH)
        peak, mass, sums = _nothing(ROWS, WIDTH)
        upcoming = tl.load(pages + first_page, first_page < end_page, 0)
        for page in range(first_page, end_page):
            first = (upcoming * SHAPE.kv_heads + kv_head) * PAGE
            upcoming = tl.load(pages + page + 1, page + 1 < end_page, 0)
            start = page * PAGE
            written = position + count - start
            key = _load_page(keys, first, written, DIM, WIDTH)
            scores = tl.dot(query, key.T, input_precision="ieee")
            if (start + PAGE - 1 > position) | (written > window):
                ages = (position - start + tokens)[:, None] - tl.arange(0, PAGE)[None, :]
                scores = tl.where((ages >= 0) & (ages < window), scores, -float("inf"))

            if (page & ((1 << segment_shift(page)) - 1) == 0) & (page > first_page):
                total_peak, total_mass, total = _merge(
                    total_peak, total_mass, total, peak, mass, sums
                )
                peak, mass, sums = _nothing(ROWS, WIDTH)
            top = tl.maximum(peak, tl.max(scores, 1) * scale)
            decay = tl.exp2(peak - top)
            peak = top
            weights = tl.exp2(tl.fma(scores, scale, -top[:, None]))
            if DOT_SUM:
                # Outside the tensor cores' layout, the order of `tl.sum` is the compiler's choice.
                ones = tl.full((PAGE, 16), 1.0, query.dtype)
                added = tl.max(tl.dot(weights.to(query.dtype), ones, input_precision="ieee"), 1)
            else:
                added = tl.sum(weights, 1)
            mass = tl.fma(mass, decay, added)
            value = _load_page(values, first, written, DIM, WIDTH)
            sums *= decay[:, None]
            sums = tl.dot(weights.to(value.dtype), value, sums, input_precision="ieee")
        peak, mass, sums = _merge(total_peak, total_mass, total, peak, mass, sums)

        if partials is not None:
            piece = tl.load(job + PIECE)
            if piece >= 0:
                partial = partials + (piece * SHAPE.query_heads + heads) * (DIM + STATISTICS)
                tl.store(partial[:, None] + dims, sums, inside)
                tl.store(partial + DIM, peak, tokens < count)
                tl.store(partial + DIM + 1, mass, tokens < count)
            inside &= piece < 0
        tl.store(out + offsets, _normalize(mass, sums).to(query.dtype), inside)


@triton.jit
def _merge_pieces(
    partials: tl.tensor,
    jobs: tl.tensor,
    out: tl.tensor,
    SHAPE: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    await_inputs(DEPENDENT)
    DIM: tl.constexpr = SHAPE.head_dim
    HEADS: tl.constexpr = 4
    row = tl.program_id(0)
    first = tl.load(jobs + row * FIELDS + PIECE)
    count = tl.load(jobs + row * FIELDS + PIECES)
    if count == 0:
        return
    heads = tl.program_id(1) * HEADS + tl.arange(0, HEADS)
    dims = tl.arange(0, WIDTH)[None, :]
    peak, mass, sums = _nothing(HEADS, WIDTH)
    for start in range(0, count, UNROLL):
        for step in tl.static_range(UNROLL):
            live = (heads < SHAPE.query_heads) & (start + step < count)
            place = (first + start + step) * SHAPE.query_heads + heads
            partial = partials + place * (DIM + STATISTICS)
            next_peak = tl.load(partial + DIM, live, FLOOR)
            next_mass = tl.load(partial + DIM + 1, live, 0.0)
            next_sums = tl.load(partial[:, None] + dims, live[:, None] & (dims < DIM), 0.0)
            peak, mass, sums = _merge(peak, mass, sums, next_peak, next_mass, next_sums)
    offsets = (row.to(tl.int64) * SHAPE.query_heads + heads)[:, None] * DIM + dims
    inside = (heads < SHAPE.query_heads)[:, None] & (dims < DIM)
    tl.store(out + offsets, _normalize(mass, sums), inside)


def attend(
    launch: Launcher,
    tiles: Tiles,
    queries: Tensor,
    cache: Pages,
    plan: Plan,
    scale: float,
    window: int,
) -> Tensor:
    shape, table = plan.shape, plan.layout.page_table
    width = max(power_of_two(shape.head_dim), 16)
    out = launch.activations(len(queries), queries.shape[1], queries.dtype)

    def run(
        tile: AttentionTile, jobs: Tensor, count: int, helpers: int, partials: Tensor | None
    ) -> None:
        block = [PAGE.value, width]
        launch(
            _attend,
            ((helpers + count) * shape.kv_heads,),
            queries,
            *(TensorDescriptor.from_tensor(half, block) if tile.tma else half for half in cache),
            out,
            partials,
            jobs,
            None if partials is None else plan.piece_count,
            table,
            table.stride(0),
            count,
            helpers,
            window or 1 << 30,
            scale * math.log2(math.e),
            warps=tile.warps,
            stages=tile.stages,
            SHAPE=shape,
            ROWS=tile_rows(tile, shape),
            WIDTH=width,
            DOT_SUM=tile.dot_sum,
        )

    if plan.chunk_jobs is not None:
        run(tiles.chunks, plan.chunk_jobs, plan.chunk_jobs.shape[0], 0, None)
    if plan.single_jobs is not None:
        rows = plan.layout.single_rows
        size = (plan.most_pieces, shape.query_heads, shape.head_dim + STATISTICS.value)
        partials = launch.empty(*size, dtype=torch.float32)
        helpers = min(lanes(launch, shape), plan.most_pieces)
        run(tiles.single_rows, plan.single_jobs, rows, helpers, partials)
        grid = (rows, -(-shape.query_heads // 4))
        launch(_merge_pieces, grid, partials, plan.single_jobs, out, SHAPE=shape, WIDTH=width)
    return out
