"""The gated delta rule in its chunked (WY) form, with one arithmetic for prefill and decode.

Chunks are 16 positions at absolute boundaries. With G the running sum of log decays in a chunk,
`decay[i, j] = exp(G[i] - G[j])`, S the state before it and ' a transpose:

    T = inverse(I + strictly_lower(beta * K K' * decay)) * beta     P = lower(Q K' * decay)
    U = T (V - exp(G) * K S')         output = exp(G) * Q S' + P U
    S = exp(G[-1]) * S + (exp(G[-1] - G) * U)' K

Every product is one fp32 sum in ascending order, over operands rounded to the model's dtype.
Decoding computes its open chunk again with the later rows zeroed, which changes no earlier row.
"""

import triton
import triton.language as tl

from replique.kernels.cuda.primitives import await_inputs, finite
from replique.kernels.cuda.states import (
    CHUNK,
    END,
    FIELDS,
    FOLDED,
    RING,
    ROW,
    SLOT,
    START,
    locate,
)

LEAST_LOG_DECAY = tl.constexpr(-30.0)
"""A floor for g. This already wipes the state, and a lower g would cost G its precision."""
PLACES = ["table", "first_unit", "units_per_block", "table_stride"]
"""The arguments of `locate` on which a kernel must not be specialised."""


@triton.jit
def load_rows(
    step: tl.tensor, ring: tl.tensor, is_new: tl.tensor, live: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """A chunk's rows: from `step` if this step computes them, and else from the unit's `ring`."""
    rows = tl.multiple_of(tl.where(is_new, step, ring), 16)
    return tl.load(rows[:, None] + tl.arange(0, WIDTH)[None, :], live[:, None], 0.0)


@triton.jit
def load_queries_and_keys(
    qkv: tl.tensor,
    unit: tl.tensor,
    key_head: tl.tensor,
    positions: tl.tensor,
    is_new: tl.tensor,
    live: tl.tensor,
    SPEC: tl.constexpr,
    UNIT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """`qkv` points to each row. Rows of earlier steps need no query."""
    DIM: tl.constexpr = SPEC.key_dim
    queries = qkv + key_head * DIM
    ring = (unit + UNIT.keys).to(tl.pointer_type(qkv.dtype.element_ty)) + positions % RING * DIM
    keys = load_rows(queries + SPEC.key_heads * DIM, ring, is_new, live, DIM)
    queries = queries[:, None] + tl.arange(0, DIM)[None, :]
    return tl.load(queries, (is_new & live)[:, None], 0.0), keys


@triton.jit
def _invert(lower: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """inverse(I + lower), by doubling the size of the diagonal blocks that are inverted."""
    rows, columns = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    inverse = tl.where(rows == columns, 1.0, tl.where((rows ^ columns) == 1, -lower, 0.0))
    for level in tl.static_range(1, 4):
        between = tl.where((rows ^ columns) >> level == 1, lower, 0.0)
        half = tl.dot(inverse, between, input_precision=PRECISION)
        inverse -= tl.dot(half, inverse, input_precision=PRECISION)
    return inverse


@triton.jit(do_not_specialize=["chunks", "gates", "a_log", "dt_bias", *PLACES])
def prepare_chunks(
    qkv: tl.tensor,
    gates: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    chunks: tl.tensor,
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
    PRECISION: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """For one chunk and value head: T and P into `factors`, and G into `log_decays`.

    None of them needs the state, so all chunks run side by side. delta_scan.py does the rest.
    """
    await_inputs(DEPENDENT)
    index, head = tl.program_id(0) // SPEC.value_heads, tl.program_id(0) % SPEC.value_heads
    key_head, member = head // SPEC.group, head % SPEC.group
    chunk = chunks + index * FIELDS
    start, end = tl.load(chunk + START), tl.load(chunk + END)
    if end == 0:
        return
    places = (blocks, table, first_unit, units_per_block, block_bytes, table_stride)
    unit = locate(places, tl.load(chunk + SLOT), key_head, UNIT)
    offsets = tl.arange(0, CHUNK)
    positions = tl.load(chunk + FOLDED) + offsets
    rows = (tl.load(chunk + ROW) - start + positions).to(tl.int64)
    is_new, live = positions >= start, positions < end
    qkv += rows * SPEC.channels
    queries, keys = load_queries_and_keys(qkv, unit, key_head, positions, is_new, live, SPEC, UNIT)

    ring = (unit + UNIT.gates).to(tl.pointer_type(tl.float32)) + positions % RING * 2 * SPEC.group
    gates += rows * 2 * SPEC.value_heads
    later = offsets[:, None] - offsets[None, :]
    b = tl.load(tl.where(is_new, gates + head, ring + 2 * member), live, 0.0)
    a = tl.load(tl.where(is_new, gates + SPEC.value_heads + head, ring + 2 * member + 1), live, 0.0)
    beta = tl.where(live, tl.sigmoid(finite(b, 1e30)), 0.0)
    a = finite(a, 1e30) + tl.load(dt_bias + head)
    g = -tl.exp(tl.load(a_log + head)) * tl.where(a > 20, a, tl.log(1.0 + tl.exp(a)))
    log_decay = tl.cumsum(tl.where(live, tl.maximum(g, LEAST_LOG_DECAY), 0.0), 0)
    decay = tl.exp(tl.where(later >= 0, log_decay[:, None] - log_decay[None, :], -float("inf")))
    overlaps = tl.dot(keys, keys.T, input_precision="ieee")
    scores = tl.dot(queries, keys.T, input_precision="ieee")
    inverse = _invert(tl.where(later > 0, overlaps * decay * beta[:, None], 0.0), PRECISION)

    entry = tl.program_id(0).to(tl.int64)
    square = factors + (entry * 2 * CHUNK + offsets[:, None]) * CHUNK + offsets[None, :]
    tl.store(square, inverse * beta[None, :])
    tl.store(square + CHUNK * CHUNK, scores * decay)
    tl.store(log_decays + entry * CHUNK + offsets, log_decay)
