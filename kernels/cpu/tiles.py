"""Sums that attention keeps in registers: a tuple with a vector for each of some rows.

In memory a tile is fp32 [rows, 16], so that the inner loop finds every row at a constant offset.
"""

import functools
from typing import Any, TypeAlias

from numba.core import cgutils, types
from numba.core.typing.templates import signature
from numba.extending import lower_builtin

from replique.kernels.cpu.native import declare, instruction
from replique.kernels.cpu.vectors import (
    E4M3,
    F32,
    FLOATS,
    I64,
    KINDS,
    LANES,
    Builder,
    Value,
    emit_fma,
    emit_load_e4m3,
    emit_pointer,
    emit_splat,
    load_as,
    store,
    vector,
)

Tile: TypeAlias = Any


def zero_tile(height: int) -> Any:
    """A function for compiled code that returns a tile of zeros."""
    return instruction(types.UniTuple(vector, height))(
        lambda builder: cgutils.pack_array(builder, [FLOATS(None)] * height)
    )


def _tile_instruction(emit: Any, integers: int) -> Any:
    """Like `instruction`, from a tile of any height and some integers to another such tile."""

    def lower(context: Any, builder: Builder, _: Any, values: Any) -> Value:
        sums = emit(builder, cgutils.unpack_tuple(builder, values[0]), *values[1:])
        return cgutils.pack_array(builder, sums)

    def key() -> None: ...

    parameters = [types.int64] * integers
    declare(key, lambda tile, *_: signature(tile, tile, *parameters))
    lower_builtin(key, types.UniTuple, *parameters)(lower)
    return key


def _accumulate(builder: Builder, sums: list[Value], *operands: Value, masked: bool) -> list[Value]:
    factors, kind, address, start, stride, count = operands
    totals = [cgutils.alloca_once_value(builder, value) for value in sums]
    # A loop for each, since LLVM would test the dtype at every step.
    for code in (*KINDS.values(), E4M3):
        is_code = builder.icmp_signed("==", kind, I64(code))
        with builder.if_then(is_code), cgutils.for_range(builder, count) as step:
            index = builder.add(start, builder.mul(step.index, stride))
            if code == E4M3:
                values = emit_load_e4m3(builder, address, index)
            else:
                values = load_as(builder, I64(code), address, index, I64(LANES))
            for row, total in enumerate(totals):
                place = builder.add(step.index, I64(row * LANES))
                factor = emit_splat(
                    builder, builder.load(emit_pointer(builder, factors, place, F32))
                )
                old = builder.load(total)
                new = emit_fma(builder, factor, values, old)
                if masked:
                    new = builder.select(builder.fcmp_ordered("<", factor, FLOATS(None)), old, new)
                builder.store(new, total)
    return [builder.load(total) for total in totals]


def _store(builder: Builder, sums: list[Value], address: Value) -> list[Value]:
    for row, total in enumerate(sums):
        store(builder, address, I64(row * LANES), total)
    return sums


accumulate = _tile_instruction(functools.partial(_accumulate, masked=False), 6)
"""With `tile, factors, kind, address, start, stride, count`: for each i below `count`, in order,
add to each row `factors[row, i]` times the vector at `address[start + i * stride]`."""
accumulate_seen = _tile_instruction(functools.partial(_accumulate, masked=True), 6)
"""The same, but a negative factor leaves its row as it is, even if the vector is NaN."""
store_tile = _tile_instruction(_store, 1)
