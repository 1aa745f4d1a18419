"""Paged causal attention, with one arithmetic for prefill and decode.

A score is one sum over the head's dimensions, and an output one sum over positions, both ascending.
Between them, the softmax sees all of a query's scores at once: lane i adds up the positions that
are i modulo 16, and a sink is added to their total. Queries that share a KV head go through in
tiles, which only saves loads. An FP8 cache's key scale joins the softmax's, and its value scale
multiplies the result.
"""

import math
from typing import Any, NamedTuple

from replique.kernels.cpu.functions import exp, round_up
from replique.kernels.cpu.native import floats, helper, ints, task
from replique.kernels.cpu.tiles import (
    Tile,
    accumulate,
    accumulate_seen,
    store_tile,
    zero_tile,
)
from replique.kernels.cpu.vectors import (
    E4M3,
    E4M3_UNIT,
    LANES,
    has_wide_registers,
    lane_max,
    lane_sum,
    lanes_between,
    larger,
    load,
    load_as,
    splat,
    store,
    store_as,
    where,
)

PAGE = LANES
_SHORT, _TALL = (4, 8) if has_wide_registers() else (3, 6)
_short_tile, _tall_tile = zero_tile(_SHORT), zero_tile(_TALL)
_HEADER = 64  # Bytes of scratch for a tile's softmax totals.
_COLUMN_BYTES = 4 * _TALL  # After them come queries and scores, as one tile for every 16 columns.


class Attention(NamedTuple):
    qkv: int
    kind: int
    query_heads: int
    kv_heads: int
    head_dim: int
    query_step: int
    """Heads from one query to the next: 2 if each has a gate after it."""
    block_stride: int
    cache_scales: int
    """fp32 [2] if the cache is FP8, or 0."""
    spans: int
    page_table: int
    page_stride: int
    keys: int
    values: int
    scale: float
    window: int
    """Never 0: the whole context is a window too."""
    out: int
    row_heads: int
    """Heads from one row of `qkv` to the next."""
    sinks: int
    """fp32 [query_heads], or 0."""


class _KeyRange(NamedTuple):
    """The keys and values that a tile of queries sees, and where its numbers lie in scratch."""

    pages: int
    kv_head: int
    start: int
    """A multiple of 16. Scores are stored from this position on."""
    stop: int
    shared_start: int
    shared_stop: int
    """Every query of the tile sees the positions between these two."""
    heads: int
    scores: int


def scratch_bytes(head_dim: int, context: int) -> int:
    return _HEADER + _COLUMN_BYTES * (round_up(head_dim, LANES) + round_up(context, LANES))


@helper
def _page_start(job: Attention, visible: _KeyRange, position: int) -> int:
    page = ints(visible.pages)[position // PAGE]
    return page * job.block_stride + visible.kv_head * PAGE * job.head_dim


@helper
def _cache_kind(job: Attention) -> int:
    return E4M3 if job.cache_scales else job.kind


@helper
def _score(job: Attention, visible: _KeyRange, zeros: Tile) -> None:
    """Queries times keys, a page at a time."""
    kind = _cache_kind(job)
    for page in range(visible.start, visible.stop, PAGE):
        start = _page_start(job, visible, page)
        tile = zeros
        for column in range(0, job.head_dim, LANES):
            queries = visible.heads + _COLUMN_BYTES * column
            count = min(LANES, job.head_dim - column)
            tile = accumulate(tile, queries, kind, job.keys, start + column * PAGE, PAGE, count)
        store_tile(tile, visible.scores + _COLUMN_BYTES * (page - visible.start))


@helper
def _softmax(scores: int, count: int, start: int, stop: int, scale: float, sink: int) -> float:
    """Turn scores from `start` to `stop` into weights and the rest into -1. Returns their sum.

    `sink` is the address of one more score, or 0. It has a weight, but no part in the maximum.
    """
    lane_maxima = splat(-math.inf)
    for index in range(0, count, LANES):
        values = load(scores, _TALL * index) * scale
        if index < start or index + LANES > stop:
            values = where(lanes_between(start - index, stop - index), values, -math.inf)
        lane_maxima = larger(values, lane_maxima)
    row_max = lane_max(lane_maxima)
    total = splat(0.0)
    for index in range(0, count, LANES):
        weights = exp(load(scores, _TALL * index) * scale - row_max)
        if index < start or index + LANES > stop:
            seen = lanes_between(start - index, stop - index)
            total += where(seen, weights, 0.0)
            weights = where(seen, weights, -1.0)
        else:
            total += weights
        store(scores, _TALL * index, weights)
    row_sum = lane_sum(total)
    if sink:
        row_sum += lane_max(exp(splat(floats(sink)[0]) - row_max))
    return row_sum


@helper
def _sum_values(job: Attention, visible: _KeyRange, zeros: Tile) -> None:
    """Weights times values, 16 dimensions at a time. The sums replace the queries."""
    kind, values, size = _cache_kind(job), job.values, job.head_dim
    for column in range(0, size, LANES):
        tile = zeros
        for page in range(visible.start, visible.stop, PAGE):
            start = _page_start(job, visible, page) + column
            weights = visible.scores + _COLUMN_BYTES * (page - visible.start)
            count = min(PAGE, visible.stop - page)
            if visible.shared_start <= page and page + count <= visible.shared_stop:
                tile = accumulate(tile, weights, kind, values, start, size, count)
            else:
                tile = accumulate_seen(tile, weights, kind, values, start, size, count)
        store_tile(tile, visible.heads + _COLUMN_BYTES * column)


@task(Attention)
def attend(jobs: Any, index: int, scratch: int) -> None:
    """One span's queries for one KV head. Query q is row `q // group` and head `q % group`."""
    job = jobs[0]
    span, kv_head = ints(job.spans + 16 * (index // job.kv_heads)), index % job.kv_heads
    first_row, rows, slot, first_position = span[0], span[1], span[2], span[3]
    size, group = job.head_dim, job.query_heads // job.kv_heads
    heads, scale, value_scale = scratch + _HEADER, job.scale, 1.0
    if job.cache_scales:
        scale *= E4M3_UNIT * floats(job.cache_scales)[0]
        value_scale = E4M3_UNIT * floats(job.cache_scales)[1]
    for first in range(0, rows * group, _TALL):
        count = min(_TALL, rows * group - first)
        height = _SHORT if count <= _SHORT else _TALL
        shared_stop = first_position + first // group + 1
        stop = first_position + (first + count - 1) // group + 1
        start = max(0, shared_stop - job.window) // PAGE * PAGE
        visible = _KeyRange(
            job.page_table + 4 * slot * job.page_stride,
            kv_head,
            start,
            stop,
            stop - job.window,
            shared_stop,
            heads,
            heads + _COLUMN_BYTES * round_up(size, LANES),
        )

        for number in range(height):
            query = first + min(number, count - 1)
            head = (first_row + query // group) * job.row_heads
            head += (kv_head * group + query % group) * job.query_step
            for column in range(0, size, LANES):
                values = load_as(job.kind, job.qkv, head * size + column, size - column)
                store(heads, _TALL * column + number * LANES, values)
        if height == _SHORT:
            _score(job, visible, _short_tile())
        else:
            _score(job, visible, _tall_tile())

        for number in range(count):
            end = first_position + (first + number) // group + 1 - start
            scores = visible.scores + 4 * number * LANES
            sink = job.sinks + 4 * (kv_head * group + (first + number) % group) if job.sinks else 0
            total = _softmax(scores, stop - start, end - job.window, end, scale, sink)
            floats(scratch)[number] = total
        if height == _SHORT:
            _sum_values(job, visible, _short_tile())
        else:
            _sum_values(job, visible, _tall_tile())

        for number in range(count):
            query = first + number
            head = (first_row + query // group) * job.query_heads + kv_head * group + query % group
            for column in range(0, size, LANES):
                result = load(heads, _TALL * column + number * LANES) / floats(scratch)[number]
                store_as(
                    job.kind, job.out, head * size + column, size - column, result * value_scale
                )
