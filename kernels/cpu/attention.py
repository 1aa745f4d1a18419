"""Causal attention over pages, with one arithmetic for prefill and decode.

A score is one sum over the head's dimensions, and an output one sum over positions, both ascending.
Between them, the softmax sees all of a query's scores at once: lane i adds up the positions that
are i modulo 16. Queries that share a KV head go through in tiles, which only saves loads.
"""

import math
from typing import Any, NamedTuple

from replique.kernels.cpu.functions import exp, round_up, widen
from replique.kernels.cpu.native import floats, helper, ints, task
from replique.kernels.cpu.tiles import (
    Tile,
    accumulate,
    accumulate_seen,
    store_tile,
    zero_tile,
)
from replique.kernels.cpu.vectors import (
    LANES,
    Vector,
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
_PAIR = 2 * LANES
_SHORT, _TALL = (4, 8) if has_wide_registers() else (1, 3)
_short_tile, _tall_tile = zero_tile(_SHORT), zero_tile(_TALL)
_HEADER = 64  # Bytes of scratch for a tile's softmax totals.


class Attention(NamedTuple):
    qkv: int
    kind: int
    query_heads: int
    kv_heads: int
    head_dim: int
    spans: int
    page_table: int
    page_stride: int
    keys: int
    values: int
    scale: float
    window: int
    """Never 0: the whole context is a window too."""
    out: int


class _Reach(NamedTuple):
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
    head_stride: int
    scores: int
    score_stride: int


def scratch_bytes(head_dim: int, context: int) -> int:
    return _HEADER + 4 * _TALL * (head_dim + context + 4 * _PAIR)


@helper
def _page_start(job: Attention, reach: _Reach, position: int) -> int:
    page = ints(reach.pages)[position // PAGE]
    return (page * job.kv_heads + reach.kv_head) * PAGE * job.head_dim


@helper
def _score(job: Attention, reach: _Reach, zeros: Tile) -> None:
    """Queries times keys, two pages at a time."""
    for position in range(reach.start, reach.stop, _PAIR):
        first = _page_start(job, reach, position)
        second = _page_start(job, reach, min(position + PAGE, reach.stop - 1))
        tile = zeros
        for column in range(job.head_dim):
            left = load_as(job.kind, job.keys, first + column * PAGE, LANES)
            right = load_as(job.kind, job.keys, second + column * PAGE, LANES)
            tile = accumulate(tile, reach.heads + 4 * column, reach.head_stride, left, right)
        store_tile(tile, reach.scores + 4 * (position - reach.start), reach.score_stride)


@helper
def _soften(scores: int, count: int, start: int, stop: int, scale: float) -> float:
    """Turn scores from `start` to `stop` into weights and the rest into -1. Returns their sum."""
    highest = splat(-math.inf)
    for index in range(0, count, LANES):
        seen = lanes_between(start - index, stop - index)
        highest = larger(where(seen, load(scores, index) * scale, -math.inf), highest)
    peak = lane_max(highest)
    total = splat(0.0)
    for index in range(0, count, LANES):
        seen = lanes_between(start - index, stop - index)
        weights = exp(load(scores, index) * scale - peak)
        total += where(seen, weights, 0.0)
        store(scores, index, where(seen, weights, -1.0))
    return lane_sum(total)


@helper
def _load_pair(job: Attention, index: int) -> tuple[Vector, Vector]:
    left = load_as(job.kind, job.values, index, LANES)
    return left, load_as(job.kind, job.values, index + LANES, LANES)


@helper
def _weigh(job: Attention, reach: _Reach, zeros: Tile) -> None:
    """Weights times values, 32 dimensions at a time. The sums replace the queries."""
    for column in range(0, job.head_dim, _PAIR):
        tile = zeros
        for page in range(reach.start, reach.stop, PAGE):
            start = _page_start(job, reach, page) + column
            weights, stride = reach.scores + 4 * (page - reach.start), reach.score_stride
            count = min(PAGE, reach.stop - page)
            if reach.shared_start <= page and page + count <= reach.shared_stop:
                for offset in range(count):
                    left, right = _load_pair(job, start + offset * job.head_dim)
                    tile = accumulate(tile, weights + 4 * offset, stride, left, right)
            else:
                for offset in range(count):
                    left, right = _load_pair(job, start + offset * job.head_dim)
                    tile = accumulate_seen(tile, weights + 4 * offset, stride, left, right)
        store_tile(tile, reach.heads + 4 * column, reach.head_stride)


@task(Attention)
def attend(jobs: Any, index: int, scratch: int) -> None:
    """One span's queries for one KV head. Query q is row `q // group` and head `q % group`."""
    job = jobs[0]
    span, kv_head = ints(job.spans + 16 * (index // job.kv_heads)), index % job.kv_heads
    first_row, rows, slot, first_position = span[0], span[1], span[2], span[3]
    size, group = job.head_dim, job.query_heads // job.kv_heads
    head_stride = round_up(size, _PAIR)
    heads = scratch + _HEADER
    for first in range(0, rows * group, _TALL):
        count = min(_TALL, rows * group - first)
        height = _SHORT if count <= _SHORT else _TALL
        shared_stop = first_position + first // group + 1
        stop = first_position + (first + count - 1) // group + 1
        start = max(0, shared_stop - job.window) // PAGE * PAGE
        reach = _Reach(
            job.page_table + 4 * slot * job.page_stride,
            kv_head,
            start,
            stop,
            stop - job.window,
            shared_stop,
            heads,
            head_stride,
            heads + 4 * _TALL * head_stride,
            round_up(stop - start, _PAIR) + LANES,
        )

        for number in range(height):
            query = first + min(number, count - 1)
            head = (first_row + query // group) * (job.query_heads + 2 * job.kv_heads)
            head += kv_head * group + query % group
            widen(job.kind, job.qkv, head * size, size, heads + 4 * number * head_stride)
        if height == _SHORT:
            _score(job, reach, _short_tile())
        else:
            _score(job, reach, _tall_tile())

        for number in range(count):
            end = first_position + (first + number) // group + 1 - start
            scores = reach.scores + 4 * number * reach.score_stride
            total = _soften(scores, stop - start, end - job.window, end, job.scale)
            floats(scratch)[number] = total
        if height == _SHORT:
            _weigh(job, reach, _short_tile())
        else:
            _weigh(job, reach, _tall_tile())

        for number in range(count):
            query = first + number
            head = (first_row + query // group) * job.query_heads + kv_head * group + query % group
            for column in range(0, size, LANES):
                result = load(heads, number * head_stride + column) / floats(scratch)[number]
                store_as(job.kind, job.out, head * size + column, size - column, result)
