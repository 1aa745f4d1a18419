"""Gated DeltaNet as a plain recurrence, with one arithmetic for prefill and decode.

A step replays the tokens since the stored state, and then its own. A convolution is one chain over
its taps, oldest first. `S @ k` and `S @ q` are each one chain over the key's dimensions, ascending.
"""

import math
from typing import Any, NamedTuple

from replique.core.folding import MAX_UNFOLDED
from replique.kernels.cpu.functions import copy_element, exp, log, round_up, sigmoid
from replique.kernels.cpu.native import floats, helper, ints, task
from replique.kernels.cpu.rows import normalize_widened
from replique.kernels.cpu.vectors import (
    FLOAT32,
    LANES,
    fma,
    lane_max,
    lane_sum,
    load,
    load_as,
    splat,
    store,
    store_as,
)
from replique.kernels.layout import SPAN_FIELDS
from replique.kernels.recurrent import DeltaNetSpec


class DeltaRule(NamedTuple):
    qkv: int
    gates: int
    kind: int
    key_heads: int
    group: int
    key_dim: int
    value_dim: int
    conv_width: int
    convolution: int
    a_log: int
    dt_bias: int
    spans: int
    blocks: int
    block_bytes: int
    table: int
    table_stride: int
    first_unit: int
    units_per_block: int
    unit_bytes: int
    out: int


class GatedNorm(NamedTuple):
    heads: int
    z: int
    kind: int
    head_count: int
    size: int
    gains: int
    epsilon: float


class _Head(NamedTuple):
    """One key head of one sequence."""

    number: int
    origin: int
    """The row that position 0 would have."""
    start: int
    """Earlier positions are in the rings."""
    gate_ring: int
    input_ring: int


def state_floats(spec: DeltaNetSpec) -> int:
    """A unit starts with fp32 [group, value_dim / 16, key_dim, 16]."""
    return spec.group * round_up(spec.value_dim, LANES) * spec.key_dim


def unit_bytes(spec: DeltaNetSpec, itemsize: int) -> int:
    """The state, then rings by position: of gates, and of the convolution's inputs."""
    ring = MAX_UNFOLDED + spec.conv_width - 1
    entry = 8 * spec.group + itemsize * spec.channels // spec.key_heads
    return round_up(4 * state_floats(spec) + ring * entry, 64)


def scratch_bytes(spec: DeltaNetSpec) -> int:
    vectors = 2 * round_up(spec.key_dim, LANES) + round_up(spec.value_dim, LANES)
    return 4 * (state_floats(spec) + vectors)


@helper
def _channels(job: DeltaRule) -> int:
    return job.key_heads * (2 * job.key_dim + job.group * job.value_dim)


@helper
def _row_start(job: DeltaRule, head: _Head, position: int) -> int:
    return (head.origin + position) * _channels(job)


@helper
def _ring_entry(job: DeltaRule, position: int) -> int:
    return position % (MAX_UNFOLDED + job.conv_width - 1)


@helper
def _part(job: DeltaRule, head: _Head, part: int) -> tuple[int, int, int]:
    """The channel, place in a ring and size of the query (0), the key (1) or a value (2 on)."""
    if part < 2:
        return (part * job.key_heads + head.number) * job.key_dim, part * job.key_dim, job.key_dim
    within = (part - 2) * job.value_dim
    channel = 2 * job.key_heads * job.key_dim + head.number * job.group * job.value_dim + within
    return channel, 2 * job.key_dim + within, job.value_dim


@helper
def _convolve(job: DeltaRule, head: _Head, part: int, position: int, target: int) -> None:
    channel, place, size = _part(job, head, part)
    entry_size = _channels(job) // job.key_heads
    for column in range(0, size, LANES):
        total = splat(0.0)
        for tap in range(max(0, job.conv_width - 1 - position), job.conv_width):
            source = position + tap + 1 - job.conv_width
            if source < head.start:
                address, index = head.input_ring, _ring_entry(job, source) * entry_size + place
            else:
                address, index = job.qkv, _row_start(job, head, source) + channel
            x = load_as(job.kind, address, index + column, size - column)
            weight_index = tap * _channels(job) + channel + column
            total = fma(x, load_as(FLOAT32, job.convolution, weight_index, size - column), total)
        store(target, column, total * sigmoid(total))


@helper
def _l2_normalize(values: int, size: int, scale: float) -> None:
    squares = splat(0.0)
    for column in range(0, size, LANES):
        squares = fma(load(values, column), load(values, column), squares)
    factor = scale / math.sqrt(lane_sum(squares) + 1e-6)
    for column in range(0, size, LANES):
        store(values, column, load(values, column) * factor)


@helper
def _gate(job: DeltaRule, head: _Head, member: int, position: int, which: int) -> float:
    """b (0) or a (1) of one of the head's value heads."""
    if position < head.start:
        return floats(head.gate_ring)[(_ring_entry(job, position) * 2 + which) * job.group + member]
    heads = ((head.origin + position) * 2 + which) * job.key_heads
    return floats(job.gates)[(heads + head.number) * job.group + member]


@helper
def _update(
    job: DeltaRule, state: int, query: int, key: int, value: int, decay: float, beta: float
) -> None:
    """One token of the delta rule. The output replaces the value."""
    for column in range(0, job.value_dim, LANES):
        rows = state + 4 * column * job.key_dim
        recalled = splat(0.0)
        for dim in range(job.key_dim):
            recalled = fma(load(rows, dim * LANES), floats(key)[dim], recalled)
        delta = (load(value, column) - recalled * decay) * beta
        output = splat(0.0)
        for dim in range(job.key_dim):
            updated = fma(delta, floats(key)[dim], load(rows, dim * LANES) * decay)
            store(rows, dim * LANES, updated)
            output = fma(updated, floats(query)[dim], output)
        store(value, column, output)


@helper
def _write_output(job: DeltaRule, head: _Head, value_head: int, position: int, output: int) -> None:
    size = job.value_dim
    target = ((head.origin + position) * job.key_heads * job.group + value_head) * size
    for column in range(0, size, LANES):
        store_as(job.kind, job.out, target + column, size - column, load(output, column))


@helper
def _keep(job: DeltaRule, head: _Head, position: int) -> None:
    entry, row = _ring_entry(job, position), _row_start(job, head, position)
    for part in range(2 + job.group):
        channel, place, size = _part(job, head, part)
        place += entry * (_channels(job) // job.key_heads)
        for column in range(size):
            copy_element(job.kind, job.qkv, row + channel + column, head.input_ring, place + column)
    for index in range(2 * job.group):
        gate = _gate(job, head, index % job.group, position, index // job.group)
        floats(head.gate_ring)[entry * 2 * job.group + index] = gate


@task(DeltaRule)
def delta_rule(jobs: Any, index: int, scratch: int) -> None:
    """One sequence's rows, for one key head and its value heads."""
    job = jobs[0]
    span = ints(job.spans + 4 * SPAN_FIELDS * (index // job.key_heads))
    row, slot, folded, start, end, fold_to = span[0], span[1], span[2], span[3], span[4], span[5]
    number = job.first_unit + index % job.key_heads
    block = ints(job.table)[slot * job.table_stride + number // job.units_per_block]
    unit = job.blocks + block * job.block_bytes + number % job.units_per_block * job.unit_bytes
    state_size = round_up(job.value_dim, LANES) * job.key_dim
    gate_ring = unit + 4 * job.group * state_size
    input_ring = gate_ring + 8 * job.group * (MAX_UNFOLDED + job.conv_width - 1)
    head = _Head(index % job.key_heads, row - start, start, gate_ring, input_ring)
    query = scratch + 4 * job.group * state_size
    key = query + 4 * round_up(job.key_dim, LANES)
    value = key + 4 * round_up(job.key_dim, LANES)

    for place in range(0, job.group * state_size, LANES):
        store(scratch, place, load(unit, place) if folded else splat(0.0))
    for position in range(folded, end):
        for part in range(2):
            target = key if part else query
            _convolve(job, head, part, position, target)
            _l2_normalize(target, job.key_dim, 1.0 if part else 1.0 / math.sqrt(job.key_dim))
        for member in range(job.group):
            value_head = head.number * job.group + member
            _convolve(job, head, 2 + member, position, value)
            beta = lane_max(sigmoid(splat(_gate(job, head, member, position, 0))))
            a = _gate(job, head, member, position, 1) + floats(job.dt_bias)[value_head]
            softplus = log(1.0 + lane_max(exp(splat(a)))) if a < 20 else a
            decay = lane_max(exp(exp(splat(floats(job.a_log)[value_head])) * -softplus))
            _update(job, scratch + 4 * member * state_size, query, key, value, decay, beta)
            if position >= start:
                _write_output(job, head, value_head, position, value)
        if position + 1 == fold_to:
            for place in range(0, job.group * state_size, LANES):
                store(unit, place, load(scratch, place))
    for position in range(
        max(start, fold_to + 1 - job.conv_width), min(end, fold_to + MAX_UNFOLDED)
    ):
        _keep(job, head, position)


@task(GatedNorm)
def gated_norm(jobs: Any, row: int, scratch: int) -> None:
    job = jobs[0]
    size = job.size
    for start in range(row * job.head_count * size, (row + 1) * job.head_count * size, size):
        for column in range(0, size, LANES):
            store(scratch, column, load_as(job.kind, job.heads, start + column, size - column))
        normalize_widened(scratch, size, FLOAT32, job.gains, job.epsilon, False)
        for column in range(0, size, LANES):
            z = load_as(job.kind, job.z, start + column, size - column)
            gated = load(scratch, column) * z * sigmoid(z)
            store_as(job.kind, job.heads, start + column, size - column, gated)
