"""The part of delta_rule.py that needs the state: a sequence's chunks in turn.

A slice is DIMS of one head's value dimensions, and so of its state's rows. Slices are independent.
"""

import triton
import triton.language as tl

from replique.kernels.cuda.delta_rule import PLACES, load_queries_and_keys, load_rows
from replique.kernels.cuda.primitives import await_inputs
from replique.kernels.cuda.states import (
    CHUNK,
    END,
    FIELDS,
    FOLD_TO,
    FOLDED,
    RING,
    ROW,
    SLOT,
    START,
    locate,
)


@triton.jit
def _high_half(state: tl.tensor) -> tl.tensor:
    """Rounded to bf16, with ties away from zero, so that the low half can undo it exactly."""
    return ((state.to(tl.int32, bitcast=True) + 0x8000) >> 16).to(tl.int16)


@triton.jit
def _operand(state: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return _high_half(state).to(DTYPE, bitcast=True) if tl.bfloat16 == DTYPE else state.to(DTYPE)


@triton.jit
def _high_offsets(first: tl.tensor, SPEC: tl.constexpr, DIMS: tl.constexpr) -> tl.tensor:
    """Within its unit, of the slice that begins at the value dimension `first` of all heads."""
    head, dim = first // SPEC.value_dim, tl.multiple_of(first % SPEC.value_dim, DIMS)
    rows = head % SPEC.group * 2 * SPEC.value_dim + dim + tl.arange(0, DIMS)
    return rows[:, None] * SPEC.key_dim + tl.arange(0, SPEC.key_dim)[None, :]


@triton.jit
def _scan_chunk(
    operand: tl.tensor,
    first: tl.tensor,
    position: tl.tensor,
    sequence: tl.tuple,
    SPEC: tl.constexpr,
    UNIT: tl.constexpr,
) -> tl.tuple:
    """Write one chunk's outputs for one slice. Returns what folding the chunk needs."""
    qkv, out, factors, log_decays, unit, start, end = sequence
    DIMS: tl.constexpr = operand.shape[0]
    KEY_HEAD_VALUES: tl.constexpr = SPEC.group * SPEC.value_dim
    offsets = tl.arange(0, CHUNK)
    positions = position + offsets
    is_new, live = positions >= start, positions < end
    qkv += positions.to(tl.int64) * SPEC.channels
    key_head = first // KEY_HEAD_VALUES
    queries, keys = load_queries_and_keys(qkv, unit, key_head, positions, is_new, live, SPEC, UNIT)
    step = qkv + 2 * SPEC.key_heads * SPEC.key_dim + first
    ring = (unit + UNIT.values).to(tl.pointer_type(operand.dtype))
    ring += positions % RING * KEY_HEAD_VALUES + first % KEY_HEAD_VALUES
    values = load_rows(step, ring, is_new, live, DIMS).T

    entry = tl.cast(position // CHUNK, tl.int64) * SPEC.value_heads + first // SPEC.value_dim
    square = factors + (entry * 2 * CHUNK + offsets[:, None]) * CHUNK + offsets[None, :]
    solved, scores = tl.load(square), tl.load(square + CHUNK * CHUNK)  # T and P.
    log_decay = tl.load(log_decays + entry * CHUNK + offsets)
    last = tl.load(log_decays + entry * CHUNK + CHUNK - 1)

    # `operand` is S, and `updates` is U. Tokens are columns here, so each formula is transposed.
    decay = tl.exp(log_decay)[None, :]
    errors = values.to(tl.float32) - decay * tl.dot(operand, keys.T, input_precision="ieee")
    updates = tl.dot(errors.to(operand.dtype), solved.T, input_precision="ieee")
    output = decay * tl.dot(operand, queries.T, input_precision="ieee")
    output = tl.dot(updates.to(operand.dtype), scores.T, output, input_precision="ieee")
    out += positions.to(tl.int64)[:, None] * (SPEC.value_heads * SPEC.value_dim) + first
    wanted = (is_new & live)[:, None]
    tl.store(out + tl.arange(0, DIMS)[None, :], output.to(operand.dtype).T, wanted)
    return (updates * tl.exp(last - log_decay)[None, :]).to(operand.dtype), keys, tl.exp(last)


@triton.jit
def _scan_and_fold(
    first: tl.tensor,
    folded: tl.tensor,
    fold_to: tl.tensor,
    sequence: tl.tuple,
    SPEC: tl.constexpr,
    UNIT: tl.constexpr,
    DIMS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    qkv, _, _, _, unit, _, end = sequence
    DTYPE: tl.constexpr = qkv.dtype.element_ty
    open_chunk = (end - 1) // CHUNK * CHUNK
    high = unit.to(tl.pointer_type(tl.int16)) + _high_offsets(first, SPEC, DIMS)
    low = high + SPEC.value_dim * SPEC.key_dim
    bits = (tl.load(high, folded > 0, 0).to(tl.int32) << 16) + tl.load(low, folded > 0, 0)
    state = bits.to(tl.float32, bitcast=True)
    # The chunks up to `fold_to` are stored. Those after it may yet be taken back.
    for tentative in range(2):
        start = tl.where(tentative == 0, folded, fold_to)
        stop = tl.where(tentative == 0, fold_to, open_chunk)
        for position in tl.range(start, stop, CHUNK, num_stages=STAGES):
            operand = _operand(state, DTYPE)
            updates, keys, decay = _scan_chunk(operand, first, position, sequence, SPEC, UNIT)
            state = tl.dot(updates, keys, state * decay, input_precision="ieee")
        if (tentative == 0) & (fold_to > folded):
            tl.store(high, _high_half(state))
            tl.store(low, state.to(tl.int32, bitcast=True).to(tl.int16))
    if fold_to < end:
        _scan_chunk(_operand(state, DTYPE), first, open_chunk, sequence, SPEC, UNIT)


@triton.jit(do_not_specialize=["spans", "first_chunks", *PLACES])
def scan(
    qkv: tl.tensor,
    out: tl.tensor,
    spans: tl.tensor,
    first_chunks: tl.tensor,
    factors: tl.tensor,
    log_decays: tl.tensor,
    blocks: tl.tensor,
    table: tl.tensor,
    first_unit: tl.tensor,
    units_per_block: tl.tensor,
    block_bytes: tl.tensor,
    table_stride: tl.tensor,
    SPEC: tl.constexpr,
    UNIT: tl.constexpr,
    DIMS: tl.constexpr,
    STAGES: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """A program takes one slice of one sequence."""
    await_inputs(DEPENDENT)
    span = spans + tl.program_id(1) * FIELDS
    folded, fold_to = tl.load(span + FOLDED), tl.load(span + FOLD_TO)
    start, end = tl.load(span + START), tl.load(span + END)
    if end == 0:
        return
    first = tl.program_id(0) * DIMS
    places = (blocks, table, first_unit, units_per_block, block_bytes, table_stride)
    key_head = first // (SPEC.group * SPEC.value_dim)
    unit = locate(places, tl.load(span + SLOT), key_head, UNIT)

    # These pointers are moved back to where position 0 would be.
    origin = (tl.load(span + ROW) - start).to(tl.int64)
    entry = (tl.load(first_chunks + tl.program_id(1)) - folded // CHUNK).to(tl.int64)
    sequence = (
        qkv + origin * SPEC.channels,
        out + origin * SPEC.value_heads * SPEC.value_dim,
        factors + entry * SPEC.value_heads * 2 * CHUNK * CHUNK,
        log_decays + entry * SPEC.value_heads * CHUNK,
        unit,
        start,
        end,
    )
    IS_BF16: tl.constexpr = qkv.dtype.element_ty == tl.bfloat16
    if (end > folded + CHUNK) | (fold_to > folded) | (not IS_BF16):
        _scan_and_fold(first, folded, fold_to, sequence, SPEC, UNIT, DIMS, STAGES)
    elif IS_BF16:  # Most decoding: the high half is the operand, and no state is written.
        high = unit.to(tl.pointer_type(tl.bfloat16)) + _high_offsets(first, SPEC, DIMS)
        # This runs once. As a pipelined loop it issues all of its loads together.
        for position in tl.range(folded, end, CHUNK, num_stages=2):
            _scan_chunk(tl.load(high, position > 0, 0.0), first, position, sequence, SPEC, UNIT)
