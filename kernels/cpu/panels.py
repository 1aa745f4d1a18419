"""The inner loop of every matrix product: a tile of rows times a panel of 32 outputs.

It is written as LLVM IR, once for each weight format and tile height, so that all sums stay in
registers. Each output is one chain of fused multiply-adds over K in ascending order, in every
variant, so the height may follow the row count.

A tile is fp32 [K / 32, height, 32]. A panel is [K, 32 outputs]; `weights` describes its formats.
"""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types

from replique.kernels.cpu.native import helper, instruction
from replique.kernels.cpu.vectors import (
    BFLOAT16,
    E2M1,
    E4M3,
    F16,
    F32,
    FLOAT16,
    FLOAT32,
    I8,
    I16,
    I32,
    I64,
    INT4,
    INT8,
    LANES,
    Builder,
    Value,
    emit_call,
    emit_fma,
    emit_pointer,
    emit_splat,
    emit_widen_e4m3,
    has_wide_registers,
)

PANEL = 2 * LANES
STRIP = 32
"""Inputs in one strip of a tile. Quantisation groups are whole strips."""
STEP_BYTES = {FLOAT32: 128, BFLOAT16: 64, FLOAT16: 64, INT8: 32, INT4: 16, E4M3: 32, E2M1: 16}
"""What a panel holds for one input."""
_SCALED = (INT8, INT4, E4M3)
SLABS = 8
"""Input k of every panel lies in slab k % 8: a core reads eight streams faster than one."""

# For each height, the lanes to work on at once. Two sums a row must fit the registers: AVX2 and
# NEON go over a panel twice for the taller tiles.
_WIDTHS = (
    {1: 16, 2: 16, 4: 16, 8: 16, 12: 16} if has_wide_registers() else {1: 16, 2: 16, 4: 8, 6: 8}
)
_HEIGHTS = tuple(_WIDTHS)
TILE = _HEIGHTS[-1]
_PREFETCH_BYTES = 512


@helper
def tile_height(rows: int) -> int:
    for height in _HEIGHTS:
        if rows <= height:
            return height
    return TILE


def _offset(builder: Builder, address: Value, index: Value, stride: int) -> Value:
    return builder.add(address, builder.mul(index, I64(stride)))


def _read(builder: Builder, address: Value, index: int, lane: Any, width: int) -> Value:
    pointer = emit_pointer(builder, address, I64(index), ir.VectorType(lane, width))
    return builder.load(pointer, align=1)


def _prefetch(builder: Builder, address: Value, distance: int, locality: int) -> None:
    pointer = emit_pointer(builder, address, I64(distance), I8)
    emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(locality), I32(1))


def _decode(builder: Builder, kind: int, step: Value, lane: int, width: int) -> Sequence[Value]:
    """One input's weights or codes as fp32, from outputs `lane` and `lane + 16` on."""
    floats, words = ir.VectorType(F32, width), ir.VectorType(I32, width)
    halves = (lane, lane + LANES)
    if kind == FLOAT32:
        return [_read(builder, step, half, F32, width) for half in halves]
    if kind == FLOAT16:
        return [builder.fpext(_read(builder, step, half, F16, width), floats) for half in halves]
    if kind == BFLOAT16:
        pairs = _read(builder, step, lane, I32, width)
        low = builder.shl(pairs, words([16] * width))
        high = builder.and_(pairs, words([-0x10000] * width))
        return [builder.bitcast(bits, floats) for bits in (low, high)]
    if kind == E4M3:
        return [emit_widen_e4m3(builder, _read(builder, step, half, I8, width)) for half in halves]
    if kind == E2M1:
        pairs = builder.zext(_read(builder, step, lane, I8, width), ir.VectorType(I16, width))
        return [_widen_e2m1(builder, pairs, first_bit) for first_bit in (0, 4)]
    if kind == INT8:
        codes = [builder.zext(_read(builder, step, half, I8, width), words) for half in halves]
    else:
        pairs = builder.zext(_read(builder, step, lane, I8, width), words)
        codes = [builder.and_(pairs, words([15] * width)), builder.lshr(pairs, words([4] * width))]
    return [builder.sitofp(code, floats) for code in codes]


def _widen_e2m1(builder: Builder, pairs: Value, first_bit: int) -> Value:
    """Moved to their places in an fp16, a code's bits give its value over 2**14."""
    shorts, width = pairs.type, pairs.type.count
    magnitude, sign = (
        builder.and_(
            builder.shl(pairs, shorts([shift - first_bit] * width)), shorts([bits] * width)
        )
        for shift, bits in ((9, 0x0E00), (12, -0x8000))
    )
    halves = builder.bitcast(builder.or_(magnitude, sign), ir.VectorType(F16, width))
    return builder.fpext(halves, ir.VectorType(F32, width))


def _e2m1_slope(builder: Builder, exponents: Value) -> Value:
    """A scale as fp32, times the 2**14 that `_widen_e2m1` leaves out."""
    width = exponents.type.count
    words = ir.VectorType(I32, width)
    raised = builder.add(builder.zext(exponents, words), words([14] * width))
    return builder.bitcast(builder.shl(raised, words([23] * width)), ir.VectorType(F32, width))


def _emit_pass(
    builder: Builder, kind: int, height: int, lane: int, operands: Sequence[Value]
) -> None:
    places, tile, panel, scales, inputs, group_strips, out = operands
    width = _WIDTHS[height]
    floats = ir.VectorType(F32, width)
    halves = (lane, lane + LANES)
    sums = {
        (row, half): cgutils.alloca_once_value(builder, floats(None))
        for row in range(height)
        for half in halves
    }
    strips = builder.udiv(builder.add(inputs, I64(STRIP - 1)), I64(STRIP))
    with cgutils.for_range(builder, strips) as strip:
        rows = _offset(builder, tile, strip.index, 4 * STRIP * height)
        steps = _offset(builder, panel, strip.index, STRIP // SLABS * STEP_BYTES[kind])
        if kind in _SCALED:
            group = _offset(builder, scales, builder.udiv(strip.index, group_strips), 8 * PANEL)
            slopes = [_read(builder, group, half, F32, width) for half in halves]
            offsets = [_read(builder, group, PANEL + half, F32, width) for half in halves]
        elif kind == E2M1:  # Its blocks are strips.
            group = _offset(builder, scales, strip.index, PANEL)
            slopes = [_e2m1_slope(builder, _read(builder, group, at, I8, width)) for at in halves]
        left = _offset(builder, inputs, strip.index, -STRIP)
        count = builder.select(builder.icmp_signed("<", left, I64(STRIP)), left, I64(STRIP))
        with cgutils.for_range(builder, count) as column:
            step = builder.add(steps, builder.load(builder.gep(places, [column.index])))
            for line in range(0, STEP_BYTES[kind], 64):
                _prefetch(builder, step, _PREFETCH_BYTES + line, locality=3)
            weights = _decode(builder, kind, step, lane, width)
            if kind in _SCALED:
                terms = zip(weights, slopes, offsets, strict=True)
                weights = [emit_fma(builder, *term) for term in terms]
            elif kind == E2M1:
                weights = [builder.fmul(*term) for term in zip(weights, slopes, strict=True)]
            for row in range(height):
                index = builder.add(column.index, I64(row * STRIP))
                x = emit_splat(
                    builder, builder.load(emit_pointer(builder, rows, index, F32)), width
                )
                for half, weight in zip(halves, weights, strict=True):
                    total = sums[row, half]
                    builder.store(emit_fma(builder, x, weight, builder.load(total)), total)
    for (row, half), total in sums.items():
        pointer = emit_pointer(builder, out, I64(row * PANEL + half), floats)
        builder.store(builder.load(total), pointer, align=1)


@instruction(types.void, *[types.int64] * 9)
def multiply_panel(
    builder: Builder, kind: Value, height: Value, slab_bytes: Value, *operands: Value
) -> None:
    """With `tile, panel, scales, inputs, group_strips, out`, write fp32 [height, 32] to `out`."""
    # A table of where a strip's inputs lie keeps arithmetic off the ports that multiply.
    places = cgutils.alloca_once(builder, I64, STRIP)
    step_bytes = builder.extract_element(
        ir.VectorType(I64, len(STEP_BYTES))([size for _, size in sorted(STEP_BYTES.items())]), kind
    )
    for column in range(STRIP):
        slab = builder.mul(slab_bytes, I64(column % SLABS))
        place = _offset(builder, slab, step_bytes, column // SLABS)
        builder.store(place, builder.gep(places, [I64(column)]))
    done = builder.append_basic_block()
    switch = builder.switch(_offset(builder, height, kind, TILE + 1), done)
    for case_kind in STEP_BYTES:
        for case_height, width in _WIDTHS.items():
            block = builder.append_basic_block()
            switch.add_case(I64(case_height + case_kind * (TILE + 1)), block)
            builder.position_at_end(block)
            for lane in range(0, LANES, width):
                _emit_pass(builder, case_kind, case_height, lane, (places, *operands))
            builder.branch(done)
    builder.position_at_end(done)
