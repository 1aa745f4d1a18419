"""Small pieces of compiled code that several kernels share.

`exp` and `log` are our own: a C library's differ between versions, and between a loop's vector body
and its tail.
"""

import math

from numba.core import types

from replique.kernels.cpu.native import floats, helper, instruction, ints, shorts
from replique.kernels.cpu.vectors import (
    FLOAT32,
    I64,
    LANES,
    Builder,
    Value,
    Vector,
    any_lane,
    fma,
    lane_max,
    lanes_between,
    larger,
    load,
    load_as,
    power_of_two,
    splat,
    store,
    where,
)

_LN2 = math.log(2)
_LN2_HEAD = 0.693359375  # Few enough bits that its product with an exponent is exact.
_ROUNDER = 1.5 * 2**23  # Adding this leaves an fp32 no bits for a fraction.


@helper
def round_up(count: int, multiple: int) -> int:
    return (count + multiple - 1) // multiple * multiple


@helper
def exp(x: Vector) -> Vector:
    """Within about one unit in the last place. Zero below -87, and constant above 88."""
    x = where(x > 88.0, 88.0, x)
    exponent = fma(x, 1 / _LN2, _ROUNDER) - _ROUNDER
    rest = fma(exponent, _LN2_HEAD - _LN2, fma(exponent, -_LN2_HEAD, x))
    series = fma(fma(fma(rest, 1 / 5040, 1 / 720), rest, 1 / 120), rest, 1 / 24)
    series = fma(fma(fma(fma(series, rest, 1 / 6), rest, 0.5), rest, 1.0), rest, 1.0)
    return where(x < -87.0, 0.0, series * power_of_two(larger(exponent, -126.0)))


@helper
def sigmoid(x: Vector) -> Vector:
    return 1.0 / (1.0 + exp(0.0 - x))


@instruction(types.int64, types.float64)
def _bits_of(builder: Builder, value: Value) -> Value:
    return builder.bitcast(value, I64)


@helper
def log(x: float) -> float:
    """In double precision, for x from 2**-62 to 2**62, by the series of atanh."""
    exponent = (_bits_of(x * math.sqrt(2.0)) >> 52) - 1023
    fraction = x / (1 << exponent) if exponent >= 0 else x * (1 << -exponent)
    ratio = (fraction - 1.0) / (fraction + 1.0)
    series = 0.0
    for power in range(21, 0, -2):
        series = series * ratio * ratio + 1.0 / power
    return exponent * _LN2 + 2.0 * ratio * series


@helper
def widen(kind: int, source: int, start: int, count: int, target: int) -> None:
    """Copy elements to fp32 scratch, with zeros up to a whole vector."""
    for index in range(0, count, LANES):
        store(target, index, load_as(kind, source, start + index, count - index))


@helper
def copy_element(kind: int, source: int, source_index: int, target: int, target_index: int) -> None:
    if kind == FLOAT32:
        ints(target)[target_index] = ints(source)[source_index]
    else:
        shorts(target)[target_index] = shorts(source)[source_index]


@helper
def load_scores(address: int, index: int, count: int) -> Vector:
    """A vector from a row of `count` fp32 values, with -inf past its end."""
    values = load_as(FLOAT32, address, index, count - index)
    return where(lanes_between(0, count - index), values, -math.inf)


@helper
def row_max(address: int, count: int) -> float:
    best = splat(-math.inf)
    for index in range(0, count, LANES):
        best = larger(load_scores(address, index, count), best)
    return lane_max(best)


@helper
def find(address: int, count: int, value: float) -> int:
    """The first index of a value that occurs in fp32 scratch."""
    index = 0
    while index + LANES < count and not any_lane(load(address, index) == value):
        index += LANES
    while index + 1 < count and floats(address)[index] != value:
        index += 1
    return index
