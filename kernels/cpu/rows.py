"""Kernels for one row at a time: embedding, RMS norm, rotary with the KV write, gates."""

import math
from typing import Any, NamedTuple

from replique.kernels.cpu.functions import copy_element, sigmoid, widen
from replique.kernels.cpu.native import floats, helper, ints, octets, task
from replique.kernels.cpu.paged_attention import PAGE
from replique.kernels.cpu.panels import PANEL, SLABS
from replique.kernels.cpu.vectors import (
    BFLOAT16,
    E4M3_MAX,
    FLOAT32,
    LANES,
    fma,
    lane_sum,
    larger,
    load,
    load_as,
    splat,
    store,
    store_as,
    store_e4m3,
    where,
)
from replique.kernels.cpu.weights import panels_at


class Embedding(NamedTuple):
    token_ids: int
    table: int
    width: int
    scale: float
    out: int


@task(Embedding)
def embed(jobs: Any, row: int, scratch: int) -> None:
    job = jobs[0]
    weight = panels_at(job.table)[0]
    token = ints(job.token_ids)[row]
    panel, lane = weight.values + token // PANEL * weight.panel_bytes, token % PANEL
    if weight.kind == BFLOAT16:
        lane = lane % LANES * 2 + lane // LANES
    for column in range(job.width):
        slab = panel + column % SLABS * weight.slab_bytes
        copy_element(weight.kind, slab, column // SLABS * PANEL + lane, scratch, column)
    for column in range(0, job.width, LANES):
        values = load_as(weight.kind, scratch, column, LANES) * job.scale
        store_as(weight.kind, job.out, row * job.width + column, job.width - column, values)


@helper
def _inverse_rms(values: int, width: int, epsilon: float) -> float:
    """Of widened scratch. Lane i sums the squares of columns i, i + 16, ...; `lane_sum` ends it."""
    squares = splat(0.0)
    for column in range(0, width, LANES):
        squares = fma(load(values, column), load(values, column), squares)
    return 1.0 / math.sqrt(lane_sum(squares) / width + epsilon)


@helper
def normalize_widened(
    values: int, width: int, kind: int, weight: int, epsilon: float, zero_centered: int
) -> None:
    factor = _inverse_rms(values, width, epsilon)
    for column in range(0, width, LANES):
        gain = load_as(kind, weight, column, width - column)
        if zero_centered:
            gain += 1.0
        store(values, column, load(values, column) * factor * gain)


class Norm(NamedTuple):
    x: int
    kind: int
    width: int
    weight: int
    epsilon: float
    zero_centered: int
    out: int
    residual: int = 0
    scale: int = 0
    """The address of one fp32."""


@task(Norm)
def normalize(jobs: Any, row: int, scratch: int) -> None:
    job = jobs[0]
    widen(job.kind, job.x, row * job.width, job.width, scratch)
    normalize_widened(scratch, job.width, job.kind, job.weight, job.epsilon, job.zero_centered)
    for column in range(0, job.width, LANES):
        place, left, values = row * job.width + column, job.width - column, load(scratch, column)
        if job.residual:
            values += load_as(job.kind, job.residual, place, left)
        if job.scale:
            values *= floats(job.scale)[0]
        store_as(job.kind, job.out, place, left, values)


class Rotation(NamedTuple):
    qkv: int
    kind: int
    query_heads: int
    kv_heads: int
    """0 for queries alone."""
    head_dim: int
    query_step: int
    """Heads from one query to the next: 2 if each has a gate after it."""
    block_stride: int
    cache_scales: int
    """fp32 [2] if the cache is FP8, or 0."""
    rotary: int
    rotary_dim: int
    turning_pairs: int
    positions: int
    pages: int
    """int32 [rows]: the page that holds each row's position."""
    keys: int
    values: int
    query_norm: int = 0
    key_norm: int = 0
    epsilon: float = 0.0
    zero_centered: int = 0
    value_norm: int = 0


@helper
def _store_fp8(
    job: Rotation, head: int, scale: float, target: int, step: int, scratch: int
) -> None:
    """Quantise the head that starts at `qkv[head]` into bytes that lie `step` apart."""
    for column in range(0, job.head_dim, LANES):
        values = load_as(job.kind, job.qkv, head + column, job.head_dim - column) / scale
        values = larger(where(values == values, values, 0.0), -E4M3_MAX)
        store_e4m3(scratch, column, where(values > E4M3_MAX, E4M3_MAX, values))
    for column in range(job.head_dim):
        octets(target)[column * step] = octets(scratch)[column]


@task(Rotation)
def rotate_and_store(jobs: Any, row: int, scratch: int) -> None:
    """Rotate one row's queries and keys in place, then copy its keys and values to their page."""
    job = jobs[0]
    kind, size, half = job.kind, job.head_dim, job.rotary_dim // 2
    position, turning = ints(job.positions)[row], job.turning_pairs
    query_width = job.query_heads * job.query_step * size
    queries = row * (query_width + 2 * job.kv_heads * size)
    for head in range(job.query_heads + job.kv_heads):
        start = queries + (head + min(head, job.query_heads) * (job.query_step - 1)) * size
        widen(kind, job.qkv, start, size, scratch)
        if job.query_norm:
            weight = job.query_norm if head < job.query_heads else job.key_norm
            normalize_widened(scratch, size, kind, weight, job.epsilon, job.zero_centered)
        for column in range(0, turning, LANES):
            left = turning - column
            cosine = load_as(FLOAT32, job.rotary, position * 2 * turning + column, left)
            sine = load_as(FLOAT32, job.rotary, position * 2 * turning + turning + column, left)
            low = load_as(FLOAT32, scratch, column, left)
            high = load_as(FLOAT32, scratch, half + column, left)
            store_as(kind, job.qkv, start + column, left, low * cosine - high * sine)
            store_as(kind, job.qkv, start + half + column, left, high * cosine + low * sine)
        for column in range(turning, half, LANES):
            left = half - column
            low = load_as(FLOAT32, scratch, column, left)
            high = load_as(FLOAT32, scratch, half + column, left)
            store_as(kind, job.qkv, start + column, left, low - high * 0.0)
            store_as(kind, job.qkv, start + half + column, left, high + low * 0.0)
        for column in range(2 * half, size, LANES):
            left = size - column
            store_as(kind, job.qkv, start + column, left, load_as(FLOAT32, scratch, column, left))

    offset = position % PAGE
    for head in range(job.kv_heads):
        key = queries + query_width + head * size
        value = key + job.kv_heads * size
        if job.value_norm:
            widen(kind, job.qkv, value, size, scratch)
            factor = _inverse_rms(scratch, size, job.epsilon)
            for column in range(0, size, LANES):
                store_as(
                    kind, job.qkv, value + column, size - column, load(scratch, column) * factor
                )
        page = ints(job.pages)[row] * job.block_stride + head * PAGE * size
        if job.cache_scales:
            scales = floats(job.cache_scales)
            _store_fp8(job, key, scales[0], job.keys + page + offset, PAGE, scratch)
            _store_fp8(job, value, scales[1], job.values + page + offset * size, 1, scratch)
            continue
        for column in range(size):
            copy_element(kind, job.qkv, key + column, job.keys, page + column * PAGE + offset)
            copy_element(kind, job.qkv, value + column, job.values, page + offset * size + column)


class Gating(NamedTuple):
    heads: int
    qkv: int
    kind: int
    query_heads: int
    head_dim: int
    qkv_width: int


@task(Gating)
def gate(jobs: Any, row: int, scratch: int) -> None:
    job = jobs[0]
    kind, size = job.kind, job.head_dim
    for head in range(job.query_heads):
        for column in range(0, size, LANES):
            place, left = (row * job.query_heads + head) * size + column, size - column
            gates = load_as(
                kind, job.qkv, row * job.qkv_width + (2 * head + 1) * size + column, left
            )
            store_as(
                kind, job.heads, place, left, load_as(kind, job.heads, place, left) * sigmoid(gates)
            )
