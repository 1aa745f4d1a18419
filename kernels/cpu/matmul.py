"""x @ weight.T, for dense, quantised, gated and expert weights.

Each output is one fp32 sum over K in ascending order, and is rounded once, after its bias,
activation, scale and residual. Threads share the panels of one block of rows after another.
"""

from typing import Any, NamedTuple

from replique.kernels.cpu.activations import NO_ACTIVATION, activate, soft_cap
from replique.kernels.cpu.functions import round_up, widen
from replique.kernels.cpu.native import floats, helper, ints, longs, task
from replique.kernels.cpu.panels import PANEL, STRIP, TILE, multiply_panel, tile_height
from replique.kernels.cpu.vectors import FLOAT32, LANES, fma, load, load_as, splat, store, store_as
from replique.kernels.cpu.weights import Panels, panels_at

BLOCK = 96
"""Rows that meet a panel in one go. Their tiles stay in the second-level cache."""

# Offsets in scratch, after the number of the block whose tiles it holds.
_SUMS = 64
_SUM_BYTES = 4 * TILE * PANEL
_ROW = _SUMS + 2 * _SUM_BYTES


class Product(NamedTuple):
    x: int
    kind: int
    rows: int
    inputs: int
    table: int
    matrices: int
    outputs: int
    out: int
    out_kind: int
    out_stride: int
    scale: float = 1.0
    residual: int = 0
    residual_stride: int = 0
    activation: int = NO_ACTIVATION
    """Its `up` is the second matrix's sum, or else the residual."""
    limit: float = 0.0
    soft_cap: float = 0.0
    delta: int = 0
    """[rows, matrices, out_stride], added after the bias."""
    blocks: int = 0
    """With experts, int32 [blocks, 3]: an expert, and the start and length of a run of `picks`."""
    picks: int = 0
    """int32 rows of `out`, sorted by expert."""
    picks_per_row: int = 1
    """Rows of `out` for each row of `x`."""


def scratch_bytes(job: Product) -> int:
    return _ROW + 4 * (job.inputs + STRIP) * (1 + job.matrices * BLOCK)


@helper
def _out_row(job: Product, row: int) -> int:
    return ints(job.picks)[row] if job.picks else row


@helper
def _fill_tiles(job: Product, start: int, count: int, order: int, spare: int, tiles: int) -> None:
    """Widen a block of x into tiles. The last tile repeats its last row up to its height."""
    inputs = job.inputs
    for first in range(0, count, TILE):
        height = tile_height(count - first)
        tile = tiles + 4 * first * round_up(inputs, STRIP)
        for row in range(height):
            source = _out_row(job, start + min(first + row, count - 1)) // job.picks_per_row
            if order:
                widen(job.kind, job.x, source * inputs, inputs, spare)
                for column in range(inputs):
                    place = (column // STRIP * height + row) * STRIP + column % STRIP
                    floats(tile)[place] = floats(spare)[ints(order)[column]]
            else:
                for column in range(0, inputs, LANES):
                    place = (column // STRIP * height + row) * STRIP + column % STRIP
                    values = load_as(job.kind, job.x, source * inputs + column, inputs - column)
                    store(tile, place, values)


@helper
def _finish(
    job: Product, gate: Panels, up: Panels, sums: int, start: int, count: int, panel: int
) -> None:
    """Turn a tile's sums into outputs. A weight without a gate is its own `gate` and `up`."""
    for row in range(count):
        target = _out_row(job, start + row)
        for lane in range(0, min(PANEL, job.outputs - panel * PANEL), LANES):
            column = panel * PANEL + lane
            left = job.outputs - column
            value = load(sums, row * PANEL + lane)
            if gate.bias:
                value += load(gate.bias, column)
            place = target * job.matrices * job.out_stride + column
            if job.delta:
                value += load_as(job.kind, job.delta, place, left)
            other = splat(0.0)
            if job.matrices == 2:
                other = load(sums + _SUM_BYTES, row * PANEL + lane)
                if up.bias:
                    other += load(up.bias, column)
                if job.delta:
                    other += load_as(job.kind, job.delta, place + job.out_stride, left)
            elif job.residual:
                other = load_as(job.kind, job.residual, target * job.residual_stride + column, left)
            if job.activation != NO_ACTIVATION:
                value = activate(job.activation, job.limit, value * job.scale, other)
            elif job.residual:
                value = fma(value, job.scale, other)
            elif job.soft_cap:
                value = soft_cap(value * job.scale, job.soft_cap)
            else:
                value *= job.scale
            store_as(job.out_kind, job.out, target * job.out_stride + column, left, value)


@task(Product)
def multiply(jobs: Any, index: int, scratch: int) -> None:
    """One block of rows times one panel."""
    job = jobs[0]
    panels = (job.outputs + PANEL - 1) // PANEL
    block, panel = index // panels, index % panels
    if job.blocks:
        entry = ints(job.blocks + 12 * block)
        expert, start, count = entry[0], entry[1], entry[2]
    else:
        expert, start, count = 0, block * BLOCK, min(BLOCK, job.rows - block * BLOCK)
    gate = panels_at(job.table)[expert * job.matrices]
    up = panels_at(job.table)[(expert + 1) * job.matrices - 1]

    row_bytes = 4 * round_up(job.inputs, STRIP)
    tiles = scratch + _ROW + row_bytes
    up_tiles = tiles if up.order == gate.order else tiles + BLOCK * row_bytes
    if longs(scratch)[0] != block:
        longs(scratch)[0] = block
        for matrix in range(1 if up_tiles == tiles else 2):
            order, target = (up.order, up_tiles) if matrix else (gate.order, tiles)
            _fill_tiles(job, start, count, order, scratch + _ROW, target)

    for first in range(0, count, TILE):
        for matrix in range(job.matrices):
            weight = up if matrix else gate
            multiply_panel(
                weight.kind,
                tile_height(count - first),
                weight.slab_bytes,
                (up_tiles if matrix else tiles) + first * row_bytes,
                weight.values + panel * weight.panel_bytes,
                weight.scales + panel * weight.panel_scale_bytes,
                job.inputs,
                weight.group_strips,
                scratch + _SUMS + matrix * _SUM_BYTES,
            )
        _finish(job, gate, up, scratch + _SUMS, start + first, min(TILE, count - first), panel)


class Mixture(NamedTuple):
    products: int
    """fp32 [rows, top_k, width]."""
    weights: int
    top_k: int
    width: int
    scale: float
    kind: int
    residual: int
    """Or 0."""
    residual_stride: int
    out: int
    shared: int
    """fp32 [rows, width], or 0."""


@task(Mixture)
def mix(jobs: Any, row: int, scratch: int) -> None:
    """One row: a chain of fused multiply-adds over its experts, in the order they were chosen."""
    job = jobs[0]
    weights = floats(job.weights + 4 * row * (job.top_k + (job.shared != 0)))
    for column in range(0, job.width, LANES):
        left = job.width - column
        total = splat(0.0)
        for place in range(job.top_k):
            start = (row * job.top_k + place) * job.width
            total = fma(load_as(FLOAT32, job.products, start + column, left), weights[place], total)
        if job.shared:
            product = load_as(FLOAT32, job.shared, row * job.width + column, left)
            total = fma(product, weights[job.top_k], total)
        residual = splat(0.0)
        if job.residual:
            residual = load_as(job.kind, job.residual, row * job.residual_stride + column, left)
        store_as(job.kind, job.out, row * job.width + column, left, fma(total, job.scale, residual))
