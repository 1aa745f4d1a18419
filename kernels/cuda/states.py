"""Where DeltaNet's states lie in the cache, and the chunks of a step."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from replique.core import folding
from replique.kernels.cuda.launch import Launcher, ceil_div
from replique.kernels.cuda.primitives import await_inputs
from replique.kernels.layout import SPAN_FIELDS, TokenLayout
from replique.kernels.recurrent import DeltaNetSpec

CHUNK = tl.constexpr(folding.CHUNK)
RING = tl.constexpr(folding.MAX_UNFOLDED)
FIELDS = tl.constexpr(SPAN_FIELDS)
ROW, SLOT, FOLDED, START, END, FOLD_TO = map(tl.constexpr, range(SPAN_FIELDS))
BLOCK = tl.constexpr(256)


@dataclass(frozen=True, slots=True)
class Unit:
    """One key head's state, with ring buffers of the tokens since. The fields are byte offsets.

    It starts with the fp32 state of each value head, as two int16 [value_dim, key_dim]: the values
    rounded to bf16, and what that rounding left out. Decoding in bf16 reads only the first.
    """

    keys: int
    """A ring of keys after the convolution. A token's entry is its position modulo RING."""
    values: int
    """The same for values."""
    inputs: int
    """A ring of q, k and v before the convolution, longer by the taps that look back."""
    gates: int
    """An fp32 ring of b and a."""
    size: int

    @classmethod
    def of(cls, spec: DeltaNetSpec, itemsize: int) -> "Unit":
        keys = 4 * spec.group * spec.value_dim * spec.key_dim
        values = keys + RING.value * spec.key_dim * itemsize
        inputs = values + RING.value * spec.group * spec.value_dim * itemsize
        entries = RING.value + spec.conv_width - 1
        gates = inputs + entries * spec.channels // spec.key_heads * itemsize
        return cls(
            keys, values, inputs, gates, ceil_div(gates + RING.value * spec.group * 8, 128) * 128
        )


class Plan(NamedTuple):
    layout: TokenLayout
    spans: Tensor
    chunks: Tensor
    """A span for each chunk to compute, whose FOLDED is the chunk's first position. Then zeros."""
    first_chunks: Tensor
    """For each span."""
    fold_ends: Tensor
    """For each row: one more than its span's FOLD_TO, or 0 if it only pads a graph."""


@triton.jit
def locate(places: tl.tuple, slot: tl.tensor, key_head: tl.tensor, UNIT: tl.constexpr) -> tl.tensor:
    """The byte address of a unit. `places` is a `StateMemory`, with its two strides after it."""
    blocks, table, first_unit, units_per_block, block_bytes, table_stride = places
    number = first_unit + key_head
    block = tl.load(table + slot.to(tl.int64) * table_stride + number // units_per_block)
    return blocks + block.to(tl.int64) * block_bytes + number % units_per_block * UNIT.size


@triton.jit
def _chunk_count(span: tl.tensor, live: tl.tensor) -> tl.tensor:
    return tl.cdiv(tl.load(span + END, live, 0) - tl.load(span + FOLDED, live, 0), CHUNK)


@triton.jit(do_not_specialize=["spans", "chunks", "first_chunks", "fold_ends"])
def _list_chunks(
    spans: tl.tensor,
    chunks: tl.tensor,
    first_chunks: tl.tensor,
    fold_ends: tl.tensor,
    DEPENDENT: tl.constexpr,
) -> None:
    await_inputs(DEPENDENT)
    index, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    first = 0
    for others in range(0, index, BLOCK):
        first += tl.sum(_chunk_count(spans + (others + lanes) * FIELDS, others + lanes < index))
    tl.store(first_chunks + index, first)

    span = spans + index * FIELDS
    count = _chunk_count(span, index >= 0)
    for done in range(0, count, BLOCK):
        numbers = done + lanes
        for field in tl.static_range(FIELDS):
            value = tl.load(span + field) + numbers * (CHUNK if field == FOLDED else 0)
            tl.store(chunks + (first + numbers) * FIELDS + field, value, numbers < count)
    rows = tl.load(span + END) - tl.load(span + START)
    for done in range(0, rows, BLOCK):
        targets = fold_ends + tl.load(span + ROW) + done + lanes
        tl.store(targets, tl.load(span + FOLD_TO) + 1, done + lanes < rows)


def plan(launch: Launcher, layout: TokenLayout) -> Plan:
    """On the device, so that a graph can replay it."""
    assert layout.spans is not None
    spans, rows = len(layout.spans), len(layout.slots)
    most_chunks = min(2 * rows, 3 * spans + rows // CHUNK.value)
    sizes = [most_chunks * SPAN_FIELDS, spans, rows]
    lists = torch.zeros(sum(sizes), dtype=torch.int32, device=launch.device).split_with_sizes(sizes)
    launch(_list_chunks, (spans,), layout.spans, *lists)
    return Plan(layout, layout.spans, lists[0].view(-1, SPAN_FIELDS), lists[1], lists[2])
