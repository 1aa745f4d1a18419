"""Sums that compiled loops keep in registers: a tuple with two vectors for each of some rows."""

from typing import Any, TypeAlias

from numba.core import cgutils, types
from numba.core.typing.templates import signature
from numba.extending import lower_builtin

from replique.kernels.cpu.native import declare, instruction
from replique.kernels.cpu.vectors import (
    F32,
    FLOATS,
    I64,
    LANES,
    Builder,
    Value,
    emit_fma,
    emit_pointer,
    emit_splat,
    store,
    vector,
)

Tile: TypeAlias = Any


def zero_tile(height: int) -> Any:
    """A function for compiled code that returns a tile of zeros."""
    return instruction(types.UniTuple(vector, 2 * height))(
        lambda builder: cgutils.pack_array(builder, [FLOATS(None)] * 2 * height)
    )


def _tile_instruction(*parameters: Any) -> Any:
    """Like `instruction`, from a tile of any height and the parameters to another such tile."""

    def define(emit: Any) -> Any:
        def lower(context: Any, builder: Builder, _: Any, values: Any) -> Value:
            sums = emit(builder, cgutils.unpack_tuple(builder, values[0]), *values[1:])
            return cgutils.pack_array(builder, sums)

        declare(emit, lambda tile, *_: signature(tile, tile, *parameters))
        lower_builtin(emit, types.UniTuple, *parameters)(lower)
        return emit

    return define


def _factors(builder: Builder, sums: list[Value], address: Value, stride: Value) -> list[Value]:
    """For each of the sums, its row's scalar in all lanes."""
    factors = []
    for row in range(len(sums) // 2):
        pointer = emit_pointer(builder, address, builder.mul(stride, I64(row)), F32)
        factors += [emit_splat(builder, builder.load(pointer))] * 2
    return factors


@_tile_instruction(types.int64, types.int64, vector, vector)
def accumulate(
    builder: Builder, sums: list[Value], address: Value, stride: Value, *pair: Value
) -> list[Value]:
    """Add to each row the pair of vectors times the fp32 at `address[row * stride]`."""
    terms = zip(_factors(builder, sums, address, stride), pair * len(sums), sums, strict=False)
    return [emit_fma(builder, *term) for term in terms]


@_tile_instruction(types.int64, types.int64, vector, vector)
def accumulate_seen(
    builder: Builder, sums: list[Value], address: Value, stride: Value, *pair: Value
) -> list[Value]:
    """The same, but a row with a negative factor stays as it is, even if the pair is NaN."""
    factors = _factors(builder, sums, address, stride)
    added = accumulate(builder, sums, address, stride, *pair)
    return [
        builder.select(builder.fcmp_ordered("<", factor, FLOATS(None)), old, new)
        for factor, old, new in zip(factors, sums, added, strict=True)
    ]


@_tile_instruction(types.int64, types.int64)
def store_tile(builder: Builder, sums: list[Value], address: Value, stride: Value) -> list[Value]:
    for number, value in enumerate(sums):
        index = builder.add(builder.mul(stride, I64(number // 2)), I64(number % 2 * LANES))
        store(builder, address, index, value)
    return sums
