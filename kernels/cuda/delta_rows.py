"""DeltaNet's work on single rows: the convolution before the delta rule, and the gated norm after.

A convolution is one chain over its taps, oldest first. A head's squares are summed in a fixed tree:
each kernel has one binary for every row count.
"""

import triton
import triton.language as tl

from replique.kernels.cuda.delta_rule import PLACES
from replique.kernels.cuda.primitives import await_inputs, finite, silu
from replique.kernels.cuda.states import RING, locate

ROWS = tl.constexpr(16)


@triton.jit
def _input_ring(
    unit: tl.tensor,
    positions: tl.tensor,
    DTYPE: tl.constexpr,
    SPEC: tl.constexpr,
    UNIT: tl.constexpr,
) -> tl.tensor:
    entries = positions % (RING + SPEC.conv_width - 1)
    return (unit + UNIT.inputs).to(tl.pointer_type(DTYPE)) + entries * (
        SPEC.channels // SPEC.key_heads
    )


@triton.jit
def _convolve_head(
    step: tl.tuple,
    key_head: tl.tensor,
    channel: tl.tensor,
    ring_column: tl.tensor,
    DIM: tl.constexpr,
    SPEC: tl.constexpr,
    UNIT: tl.constexpr,
) -> tl.tensor:
    inputs, weights, slots, positions, places, rows, live = step
    slot, position = tl.load(slots + rows, live, 0), tl.load(positions + rows, live, 0)
    unit = locate(places, slot, key_head, UNIT)
    dims = tl.arange(0, DIM)[None, :]
    total = tl.zeros((ROWS, DIM), tl.float32)
    TAPS: tl.constexpr = SPEC.conv_width
    for tap in tl.static_range(TAPS):
        back = TAPS - 1 - tap
        in_step = tl.load(slots + rows - back, live & (rows >= back), -1) == slot
        ring = _input_ring(unit, position - back, inputs.dtype.element_ty, SPEC, UNIT) + ring_column
        sources = tl.where(in_step, inputs + (rows - back) * SPEC.channels + channel, ring)
        x = tl.load(
            tl.multiple_of(sources, 16)[:, None] + dims, (live & (position >= back))[:, None], 0.0
        )
        # Loaded at x's shape, or x would go through shared memory into the weights' layout.
        taps = tl.broadcast_to(weights + tap * SPEC.channels + channel + dims, x.shape)
        total += x.to(tl.float32) * tl.load(taps)
    return silu(total)


@triton.jit(do_not_specialize=["slots", "positions", "row_count", *PLACES])
def convolve(
    inputs: tl.tensor,
    weights: tl.tensor,
    qkv: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    row_count: tl.tensor,
    blocks: tl.tensor,
    table: tl.tensor,
    first_unit: tl.tensor,
    units_per_block: tl.tensor,
    block_bytes: tl.tensor,
    table_stride: tl.tensor,
    SPEC: tl.constexpr,
    UNIT: tl.constexpr,
    LARGEST: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """One query, key or value head of some rows.

    Results are finite. A chunk's earlier rows give later ones a weight of zero, and that would not
    hide a NaN.
    """
    await_inputs(DEPENDENT)
    HEADS: tl.constexpr = 2 * SPEC.key_heads + SPEC.value_heads
    head = tl.program_id(0) % HEADS
    rows = (tl.program_id(0) // HEADS * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    live = rows < row_count
    places = (blocks, table, first_unit, units_per_block, block_bytes, table_stride)
    step = (inputs, weights, slots, positions, places, rows, live)
    qkv += rows[:, None] * SPEC.channels
    if head < 2 * SPEC.key_heads:
        is_key, channel = head // SPEC.key_heads, head * SPEC.key_dim
        key_head, column = head % SPEC.key_heads, is_key * SPEC.key_dim
        x = finite(_convolve_head(step, key_head, channel, column, SPEC.key_dim, SPEC, UNIT), 1e15)
        x *= (tl.rsqrt(tl.sum(x * x, 1) + 1e-6) * tl.where(is_key == 1, 1.0, SPEC.key_dim**-0.5))[
            :, None
        ]
        tl.store(qkv + channel + tl.arange(0, SPEC.key_dim)[None, :], x, live[:, None])
    else:
        head -= 2 * SPEC.key_heads
        channel = 2 * SPEC.key_heads * SPEC.key_dim + head * SPEC.value_dim
        column = 2 * SPEC.key_dim + head % SPEC.group * SPEC.value_dim
        v = _convolve_head(step, head // SPEC.group, channel, column, SPEC.value_dim, SPEC, UNIT)
        tl.store(
            qkv + channel + tl.arange(0, SPEC.value_dim)[None, :], finite(v, LARGEST), live[:, None]
        )


@triton.jit
def _load(rows: tl.tensor, wanted: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    return tl.load(rows[:, None] + tl.arange(0, DIM)[None, :], wanted[:, None], 0.0)


@triton.jit
def _store(rows: tl.tensor, values: tl.tensor, wanted: tl.tensor) -> None:
    dims = tl.arange(0, values.shape[1])[None, :]
    tl.store(tl.multiple_of(rows, 16)[:, None] + dims, values, wanted[:, None])


@triton.jit(do_not_specialize=["gates", "slots", "positions", "fold_ends", "row_count", *PLACES])
def keep_unfolded(
    inputs: tl.tensor,
    qkv: tl.tensor,
    gates: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    fold_ends: tl.tensor,
    row_count: tl.tensor,
    blocks: tl.tensor,
    table: tl.tensor,
    first_unit: tl.tensor,
    units_per_block: tl.tensor,
    block_bytes: tl.tensor,
    table_stride: tl.tensor,
    SPEC: tl.constexpr,
    UNIT: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """Write the rings for one value head, once the step's other kernels have read them."""
    await_inputs(DEPENDENT)
    KEY: tl.constexpr = SPEC.key_dim
    VALUE: tl.constexpr = SPEC.value_dim
    DTYPE: tl.constexpr = qkv.dtype.element_ty
    head = tl.program_id(0) % SPEC.value_heads
    rows = (tl.program_id(0) // SPEC.value_heads * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    live = rows < row_count
    slot, position = tl.load(slots + rows, live, 0), tl.load(positions + rows, live, 0)
    fold_to = tl.load(fold_ends + rows, live, 0) - 1
    looked_back = (
        (position > fold_to - SPEC.conv_width) & (position < fold_to + RING) & (fold_to >= 0)
    )
    unfolded = looked_back & (position >= fold_to)
    inputs += rows * SPEC.channels
    qkv += rows * SPEC.channels
    gates += rows * 2 * SPEC.value_heads + head

    # Every load comes before any store, so that none waits for another.
    key_head, member = head // SPEC.group, head % SPEC.group
    query, key = key_head * KEY, (SPEC.key_heads + key_head) * KEY
    value = 2 * SPEC.key_heads * KEY + head * VALUE
    raw_query = _load(inputs + query, looked_back & (member == 0), KEY)
    raw_key = _load(inputs + key, looked_back & (member == 0), KEY)
    raw_value = _load(inputs + value, looked_back, VALUE)
    keys = _load(qkv + key, unfolded & (member == 0), KEY)
    values = _load(qkv + value, unfolded, VALUE)
    b, a = tl.load(gates, unfolded), tl.load(gates + SPEC.value_heads, unfolded)

    places = (blocks, table, first_unit, units_per_block, block_bytes, table_stride)
    unit, entry = locate(places, slot, key_head, UNIT), position % RING * SPEC.group + member
    ring = _input_ring(unit, position, DTYPE, SPEC, UNIT)
    _store(ring, raw_query, looked_back & (member == 0))
    _store(ring + KEY, raw_key, looked_back & (member == 0))
    _store(ring + 2 * KEY + member * VALUE, raw_value, looked_back)
    ring = (unit + UNIT.keys).to(tl.pointer_type(DTYPE))
    _store(ring + position % RING * KEY, keys, unfolded & (member == 0))
    _store((unit + UNIT.values).to(tl.pointer_type(DTYPE)) + entry * VALUE, values, unfolded)
    gate_ring = (unit + UNIT.gates).to(tl.pointer_type(tl.float32)) + 2 * entry
    tl.store(gate_ring, b, unfolded)
    tl.store(gate_ring + 1, a, unfolded)


@triton.jit(do_not_specialize=["head_count"])
def gated_norm(
    heads: tl.tensor,
    z: tl.tensor,
    gains: tl.tensor,
    head_count: tl.tensor,
    epsilon: tl.tensor,
    DIM: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    await_inputs(DEPENDENT)
    numbers = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    live, dims = numbers < head_count, tl.arange(0, DIM)[None, :]
    x = _load(heads + numbers * DIM, live, DIM).to(tl.float32)
    gate = silu(_load(z + numbers * DIM, live, DIM).to(tl.float32))
    x *= tl.rsqrt(tl.sum(x * x, 1) / DIM + epsilon)[:, None]
    x *= tl.load(tl.broadcast_to(gains + dims, x.shape))
    # Adding zero turns -0 into +0, since a chunk's later rows may flip that sign.
    _store(heads + numbers * DIM, x * gate + 0.0, live)
