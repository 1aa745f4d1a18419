"""A numba type for 16 fp32 lanes, with arithmetic, comparisons, loads and stores.

Every operation is one that IEEE 754 defines exactly. LLVM splits the lanes over whatever registers
the processor has, so the bits are the same on all of them.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.registry import cpu_target
from numba.core.typing.templates import signature
from numba.extending import lower_builtin, lower_cast, models, register_model

from replique.kernels.cpu.native import declare, instruction

Vector: TypeAlias = Any
Builder: TypeAlias = Any
Value: TypeAlias = Any

LANES = 16
FLOAT32, BFLOAT16, FLOAT16, INT8, INT4, E4M3, E2M1 = range(7)
KINDS = {torch.float32: FLOAT32, torch.bfloat16: BFLOAT16, torch.float16: FLOAT16}

I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
F16, F32 = ir.HalfType(), ir.FloatType()
FLOATS = ir.VectorType(F32, LANES)
_BYTES = ir.VectorType(I8, LANES)
_INTS, _SHORTS, _HALVES, _FLAGS = (ir.VectorType(lane, LANES) for lane in (I32, I16, F16, I1))


class VectorType(types.Type):  # type: ignore[misc]
    pass


class MaskType(types.Type):  # type: ignore[misc]
    pass


vector, mask = VectorType("Vector"), MaskType("Mask")
register_model(VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, FLOATS))
register_model(MaskType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _FLAGS))


def has_wide_registers() -> bool:
    """Whether numba compiles for AVX-512, with 32 registers that hold a vector each."""
    return "+avx512f" in cpu_target.target_context.codegen().magic_tuple()[2]


# Pieces of IR, for instructions here and elsewhere.


def emit_call(builder: Builder, name: str, result: Any, *values: Value) -> Value:
    prototype = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, prototype, name), values)


def emit_splat(builder: Builder, scalar: Value, lanes: int = LANES) -> Value:
    empty = ir.VectorType(scalar.type, lanes)(ir.Undefined)
    first = builder.insert_element(empty, scalar, I32(0))
    return builder.shuffle_vector(first, empty, ir.VectorType(I32, lanes)(None))


def emit_fma(builder: Builder, left: Value, right: Value, addend: Value) -> Value:
    return emit_call(builder, f"llvm.fma.v{left.type.count}f32", left.type, left, right, addend)


def emit_pointer(builder: Builder, address: Value, index: Value, kind: Any) -> Value:
    """A pointer to a value of `kind` that starts `index` lanes past the address."""
    lane = getattr(kind, "element", kind)
    start = builder.gep(builder.inttoptr(address, lane.as_pointer()), [index])
    return builder.bitcast(start, kind.as_pointer())


def _constant(kind: Any, value: float) -> Value:
    return kind([value] * LANES)


def _first_lanes(builder: Builder, count: Value) -> Value:
    limit = emit_splat(builder, builder.trunc(count, I32))
    return builder.icmp_signed("<", _INTS(list(range(LANES))), limit)


def _branch(builder: Builder, condition: Value, *arms: Callable[[], Value]) -> Value:
    """Emit `arms[0]() if condition else arms[1]()`."""
    ends = []
    with builder.if_else(condition) as blocks:
        for block, arm in zip(blocks, arms, strict=True):
            with block:
                ends.append((arm(), builder.block))
    if isinstance(ends[0][0].type, ir.VoidType):
        return ends[0][0]
    result = builder.phi(ends[0][0].type)
    for value, block in ends:
        result.add_incoming(value, block)
    return result


def _by_kind(builder: Builder, kind: Value, *arms: Callable[[], Value]) -> Value:
    """Emit one arm each for fp32, bf16 and fp16."""
    brain, single = (builder.icmp_signed("==", kind, I64(code)) for code in (BFLOAT16, FLOAT32))
    return _branch(builder, brain, arms[1], lambda: _branch(builder, single, arms[0], arms[2]))


# Operators. A scalar beside a vector stands for 16 copies of itself.


@lower_cast(types.Float, VectorType)
@lower_cast(types.Integer, VectorType)
def _spread(context: Any, builder: Builder, source: Any, _: Any, value: Value) -> Value:
    return emit_splat(builder, context.cast(builder, value, source, types.float32))


def _define(key: Any, operand: Any, result: Any, method: str, *options: str) -> None:
    declare(key, lambda *kinds: signature(result, operand, operand) if operand in kinds else None)
    lower_builtin(key, operand, operand)(
        lambda context, builder, _, values: getattr(builder, method)(*options, *values)
    )


for _name, _method in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _define(getattr(operator, _name), vector, vector, _method)
    _define(getattr(operator, f"i{_name}"), vector, vector, _method)
for _name, _symbol in {"lt": "<", "gt": ">", "ge": ">=", "eq": "=="}.items():
    _define(getattr(operator, _name), vector, mask, "fcmp_ordered", _symbol)
_define(operator.and_, mask, mask, "and_")


@instruction(vector, vector)
def splat(builder: Builder, value: Value) -> Value:
    return value


@instruction(vector, vector, vector, vector)
def fma(builder: Builder, left: Value, right: Value, addend: Value) -> Value:
    """`left * right + addend`, rounded once."""
    return emit_fma(builder, left, right, addend)


@instruction(vector, mask, vector, vector)
def where(builder: Builder, condition: Value, chosen: Value, other: Value) -> Value:
    return builder.select(condition, chosen, other)


@instruction(vector, vector, vector)
def larger(builder: Builder, value: Value, floor: Value) -> Value:
    """The larger in each lane; `floor` where `value` is NaN."""
    return builder.select(builder.fcmp_ordered(">", value, floor), value, floor)


@instruction(vector, vector)
def power_of_two(builder: Builder, exponent: Value) -> Value:
    """For whole exponents from -126 to 127."""
    shifted = builder.fadd(exponent, _constant(FLOATS, 2.0**23 + 127))
    bits = builder.shl(builder.bitcast(shifted, _INTS), _constant(_INTS, 23))
    return builder.bitcast(bits, FLOATS)


@instruction(mask, types.int64, types.int64)
def lanes_between(builder: Builder, start: Value, stop: Value) -> Value:
    return builder.and_(builder.not_(_first_lanes(builder, start)), _first_lanes(builder, stop))


@instruction(mask, types.int16)
def lanes_of(builder: Builder, bits: Value) -> Value:
    return builder.bitcast(bits, _FLAGS)


@instruction(types.boolean, mask)
def any_lane(builder: Builder, flags: Value) -> Value:
    return builder.icmp_unsigned("!=", builder.bitcast(flags, I16), I16(0))


def _fold(builder: Builder, value: Value, combine: Callable[[Value, Value], Value]) -> Value:
    for distance in (8, 4, 2, 1):
        partners = _INTS([lane ^ distance for lane in range(LANES)])
        value = combine(value, builder.shuffle_vector(value, value, partners))
    return builder.extract_element(value, I32(0))


@instruction(types.float32, vector)
def lane_sum(builder: Builder, value: Value) -> Value:
    """The sum as a fixed tree: lanes 8 apart first, then 4, 2 and 1."""
    return _fold(builder, value, builder.fadd)


@instruction(types.float32, vector)
def lane_max(builder: Builder, value: Value) -> Value:
    return _fold(builder, value, lambda left, right: larger(builder, left, right))


# Memory. An index counts elements from the address.


@instruction(vector, types.int64, types.int64)
def load(builder: Builder, address: Value, index: Value) -> Value:
    return builder.load(emit_pointer(builder, address, index, FLOATS), align=1)


@instruction(types.void, types.int64, types.int64, vector)
def store(builder: Builder, address: Value, index: Value, value: Value) -> None:
    builder.store(value, emit_pointer(builder, address, index, FLOATS), align=1)


@instruction(vector, types.int64, types.int64, types.int64, types.int64)
def load_as(builder: Builder, kind: Value, address: Value, index: Value, count: Value) -> Value:
    """Widen the first `count` elements, at most 16. The other lanes are zero."""

    def read(lanes: Any) -> Value:
        pointer = emit_pointer(builder, address, index, lanes)
        name = f"llvm.masked.load.v16i{lanes.element.width}.p0"
        flags = _first_lanes(builder, count)
        return _branch(
            builder,
            builder.icmp_signed(">=", count, I64(LANES)),
            lambda: builder.load(pointer, align=1),
            lambda: emit_call(builder, name, lanes, pointer, I32(1), flags, lanes(None)),
        )

    def brain() -> Value:
        bits = builder.shl(builder.zext(read(_SHORTS), _INTS), _constant(_INTS, 16))
        return builder.bitcast(bits, FLOATS)

    return _by_kind(
        builder,
        kind,
        lambda: builder.bitcast(read(_INTS), FLOATS),
        brain,
        lambda: builder.fpext(builder.bitcast(read(_SHORTS), _HALVES), FLOATS),
    )


@instruction(types.void, types.int64, types.int64, types.int64, types.int64, vector)
def store_as(
    builder: Builder, kind: Value, address: Value, index: Value, count: Value, value: Value
) -> None:
    """Round to nearest even and write the first `count` lanes, at most 16."""

    def write(lanes: Value) -> Value:
        pointer = emit_pointer(builder, address, index, lanes.type)
        name = f"llvm.masked.store.v16i{lanes.type.element.width}.p0"
        flags = _first_lanes(builder, count)
        return _branch(
            builder,
            builder.icmp_signed(">=", count, I64(LANES)),
            lambda: builder.store(lanes, pointer, align=1),
            lambda: emit_call(builder, name, ir.VoidType(), lanes, pointer, I32(1), flags),
        )

    def brain() -> Value:
        # By hand, because the processors that have an instruction for it flush subnormals.
        bits, half = builder.bitcast(value, _INTS), _constant(_INTS, 16)
        odd = builder.and_(builder.lshr(bits, half), _constant(_INTS, 1))
        rounded = builder.lshr(builder.add(builder.add(bits, odd), _constant(_INTS, 0x7FFF)), half)
        is_number = builder.fcmp_ordered("==", value, value)
        rounded = builder.select(is_number, rounded, _constant(_INTS, 0x7FC0))
        return write(builder.trunc(rounded, _SHORTS))

    _by_kind(
        builder,
        kind,
        lambda: write(builder.bitcast(value, _INTS)),
        brain,
        lambda: write(builder.bitcast(builder.fptrunc(value, _HALVES), _SHORTS)),
    )


E4M3_MAX = 448.0
E4M3_UNIT = 256.0
"""What the values from `emit_widen_e4m3` must be multiplied by."""


def emit_widen_e4m3(builder: Builder, codes: Value) -> Value:
    """Moved to their places in an fp16, sign, exponent and mantissa give the value over 256."""
    width = codes.type.count
    shorts = ir.VectorType(I16, width)
    moved = builder.shl(builder.sext(codes, shorts), shorts([7] * width))
    bits = builder.and_(moved, shorts([~0x4000] * width))
    halves = builder.bitcast(bits, ir.VectorType(F16, width))
    return builder.fpext(halves, ir.VectorType(F32, width))


def emit_load_e4m3(builder: Builder, address: Value, index: Value) -> Value:
    codes = builder.load(emit_pointer(builder, address, index, _BYTES), align=1)
    return emit_widen_e4m3(builder, codes)


@instruction(types.void, types.int64, types.int64, vector)
def store_e4m3(builder: Builder, address: Value, index: Value, value: Value) -> None:
    """Round numbers from -448 to 448 to nearest even, and write all 16 bytes."""

    def ints(number: int) -> Value:
        return _constant(_INTS, number)

    signed = builder.bitcast(value, _INTS)
    bits = builder.and_(signed, ints(0x7FFFFFFF))
    odd = builder.and_(builder.lshr(bits, ints(20)), ints(1))
    rounded = builder.lshr(builder.add(builder.add(bits, odd), ints(0x7FFFF)), ints(20))
    normal = builder.sub(rounded, ints((127 - 7) << 3))
    # Beside 2**14, the last bit of an fp32 is worth the smallest subnormal.
    size = builder.bitcast(bits, FLOATS)
    subnormal = builder.bitcast(builder.fadd(size, _constant(FLOATS, 2.0**14)), _INTS)
    is_small = builder.fcmp_ordered("<", size, _constant(FLOATS, 2.0**-6))
    sign = builder.and_(builder.lshr(signed, ints(24)), ints(0x80))
    codes = builder.trunc(builder.or_(builder.select(is_small, subnormal, normal), sign), _BYTES)
    builder.store(codes, emit_pointer(builder, address, index, _BYTES), align=1)
