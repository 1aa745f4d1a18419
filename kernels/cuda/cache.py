"""The paged KV cache, and the kernel that rotates heads and writes to it."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from replique.kernels.attention import AttentionSpec
from replique.kernels.cuda.launch import Chip, Launcher, aligned, power_of_two
from replique.kernels.cuda.primitives import await_inputs, finite, prefetch, release, wait
from replique.kernels.layout import TokenLayout
from replique.kernels.norm import Gains

PAGE = tl.constexpr(64)
"""Tokens in a page, which is also attention's tile of keys."""
_COMPILED = tl.constexpr(not triton.knobs.runtime.interpret)


@dataclass(frozen=True, slots=True)
class RotaryPairs:
    pairs: int
    turning: int

    @classmethod
    def of(cls, spec: AttentionSpec) -> "RotaryPairs":
        return cls(spec.rotary_dim // 2, spec.turning_pairs)


class Pages(NamedTuple):
    """Keys and values are rows of `head_dim`. A page is [kv_heads, PAGE] rows of each.

    Values are always finite. Attention gives stale ones a weight of zero, which would not hide a
    NaN that another request left behind.
    """

    keys: Tensor
    values: Tensor
    spec: AttentionSpec
    page_rows: int
    """From one page to the next."""
    scales: Tensor | None
    """Of FP8 keys and of FP8 values, which are held as bytes."""

    def readable(self, chip: Chip) -> tuple[Tensor, Tensor]:
        """Keys and values for `widen`: as FP8 where the chip has that type."""
        if self.spec.fp8 and chip.capability >= 89:
            return self.keys.view(torch.float8_e4m3fn), self.values.view(torch.float8_e4m3fn)
        return self.keys, self.values

    def by_page(self) -> tuple[Tensor, Tensor]:
        """Keys and values as [pages, kv_heads, PAGE, head_dim]."""
        heads, size = self.spec.shape.kv_heads, self.spec.shape.head_dim
        shape = (-(-len(self.keys) // self.page_rows), heads, PAGE.value, size)
        strides = (self.page_rows * size, PAGE.value * size, size, 1)
        return self.keys.as_strided(shape, strides), self.values.as_strided(shape, strides)


def attach(spec: AttentionSpec, pages: Tensor, scales: Tensor | None) -> Pages:
    size, rows = spec.shape.head_dim, spec.shape.kv_heads * PAGE.value
    page_rows = pages.stride(0) // size
    shape = ((len(pages) - 1) * page_rows + rows, size)
    keys, values = (half.as_strided(shape, (size, 1)) for half in pages.chunk(2, 1))
    return Pages(keys, values, spec, page_rows, scales)


@triton.jit
def widen(page: tl.tensor) -> tl.tensor:
    """FP8 as float16, which is exact."""
    if page.dtype == tl.uint8:
        codes = page.to(tl.uint16)
        # Moved to their places in a float16, the bits of an E4M3 give its value over 256.
        bits = ((codes & 0x7F) << 7) | ((codes & 0x80) << 8)
        page = bits.to(tl.float16, bitcast=True) * 256.0
    page = page.to(tl.float16)
    if _COMPILED:
        # An opaque copy. If Triton sees that an operand came from bytes, it deals the inputs out
        # to `mma` in another order than to `wgmma`, and the bits follow the tile.
        page = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [page], tl.float16, False, 2)
    return page


@triton.jit
def _e4m3(x: tl.tensor) -> tl.tensor:
    """The byte of the nearest value, ties to even. Chips before Ada have no instruction for it."""
    x = finite(x, 448.0)
    size = tl.abs(x)
    bits = size.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - ((127 - 7) << 3)
    # Beside 2**14, a float's last bit is worth the smallest E4M3, so the addition rounds.
    subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 0xF
    sign = (x.to(tl.int32, bitcast=True) >> 24) & 0x80
    return (tl.where(size < 0.015625, subnormal, normal) | sign).to(tl.uint8)


@triton.jit
def _store(
    target: tl.tensor, x: tl.tensor, mask: tl.tensor, scale: tl.tensor, DTYPE: tl.constexpr
) -> None:
    """`scale` points to that of an FP8 cache, or is None."""
    if scale is None:
        tl.store(target, x, mask)
    else:
        tl.store(target, _e4m3(tl.div_rn(x.to(DTYPE).to(tl.float32), tl.load(scale))), mask)


@triton.jit
def _load_dims(
    source: tl.tensor,
    gains: tl.tensor,
    factor: tl.tensor,
    dims: tl.tensor,
    wanted: tl.tensor,
    live: tl.tensor,
    NORM: tl.constexpr,
) -> tl.tensor:
    x = tl.load(source + dims, live & wanted, 0.0).to(tl.float32)
    if gains is not None:
        gain = tl.load(gains + dims, wanted, 0.0).to(tl.float32)
        x = x * factor * (gain + 1.0 if NORM.zero_centered else gain)
    return x


@triton.jit
def _rotate(
    source: tl.tensor,
    source_stride: tl.constexpr,
    target: tl.tensor,
    target_stride: tl.constexpr,
    angles: tl.tensor,
    gains: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    ROTARY: tl.constexpr,
    NORM: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = source.dtype.element_ty
    heads = tl.arange(0, triton.next_power_of_2(HEADS))[:, None]
    source += heads * source_stride
    target += heads * target_stride
    live = heads < HEADS
    factor = 1.0
    if gains is not None:
        factor = _inverse_rms(source, live, DIM, NORM)

    HALF: tl.constexpr = ROTARY.pairs
    dims = tl.arange(0, triton.next_power_of_2(HALF))[None, :]
    low = _load_dims(source, gains, factor, dims, dims < HALF, live, NORM)
    high = _load_dims(source, gains, factor, HALF + dims, dims < HALF, live, NORM)
    cosines = tl.load(angles + dims, dims < ROTARY.turning, 1.0)
    sines = tl.load(angles + ROTARY.turning + dims, dims < ROTARY.turning, 0.0)
    if 2 * HALF < DIM:
        rest = 2 * HALF + tl.arange(0, triton.next_power_of_2(DIM - 2 * HALF))[None, :]
        unrotated = _load_dims(source, gains, factor, rest, rest < DIM, live, NORM)
        _store(target + rest, unrotated, live & (rest < DIM), scale, DTYPE)
    _store(target + dims, low * cosines - high * sines, live & (dims < HALF), scale, DTYPE)
    _store(target + HALF + dims, high * cosines + low * sines, live & (dims < HALF), scale, DTYPE)


@triton.jit
def _inverse_rms(
    heads: tl.tensor, live: tl.tensor, DIM: tl.constexpr, NORM: tl.constexpr
) -> tl.tensor:
    dims = tl.arange(0, triton.next_power_of_2(DIM // 2))[None, :]
    low = _load_dims(heads, None, 1.0, dims, dims < DIM // 2, live, NORM)
    high = _load_dims(heads, None, 1.0, DIM // 2 + dims, dims < DIM // 2, live, NORM)
    return tl.rsqrt(_sum_of_halves(low * low + high * high) / DIM + NORM.epsilon)


@triton.jit
def _sum_of_halves(values: tl.tensor) -> tl.tensor:
    """Row sums in a fixed tree. `tl.sum` would follow the number of heads on this rank."""
    for _ in tl.static_range(8):
        if values.shape[1] > 1:
            values = tl.sum(values.reshape(values.shape[0], values.shape[1] // 2, 2), 2)
    return values


@triton.jit(do_not_specialize=["slots", "positions", "page_table", "table_stride", "page_rows"])
def _rotate_and_store(
    qkv: tl.tensor,
    rotary: tl.tensor,
    query_gains: tl.tensor,
    key_gains: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    page_table: tl.tensor,
    table_stride: tl.tensor,
    page_rows: tl.tensor,
    SHAPE: tl.constexpr,
    ROTARY: tl.constexpr,
    QUERY_STRIDE: tl.constexpr,
    NORM: tl.constexpr,
    VALUE_NORM: tl.constexpr,
    LARGEST: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    release(DEPENDENT)
    DIM: tl.constexpr = SHAPE.head_dim
    QUERY_HEADS: tl.constexpr = SHAPE.query_heads
    KV_HEADS: tl.constexpr = SHAPE.kv_heads
    row = tl.program_id(0).to(tl.int64)
    position = tl.load(positions + row, cache_modifier=".cg")
    slot = tl.load(slots + row, cache_modifier=".cg").to(tl.int64)
    page = tl.load(page_table + slot * table_stride + position // PAGE, cache_modifier=".cg")
    place = (page.to(tl.int64) * page_rows + position % PAGE) * DIM
    angles = rotary + position.to(tl.int64) * 2 * ROTARY.turning
    qkv += row * (QUERY_HEADS * QUERY_STRIDE + 2 * KV_HEADS * DIM)
    key_source = qkv + QUERY_HEADS * QUERY_STRIDE
    # The layout was whole before the product that makes `qkv` let this kernel start.
    if tl.num_programs(0) <= 32:
        one = tl.zeros((1,), tl.int32)
        prefetch(angles + one, 8 * ROTARY.turning, 1024, DEPENDENT)
        if query_gains is not None:
            prefetch(query_gains + one, 2 * DIM, 1024, DEPENDENT)
            prefetch(key_gains + one, 2 * DIM, 1024, DEPENDENT)
    wait(DEPENDENT)

    # Three programs to a row, so that their loads do not wait for one another's stores.
    if tl.program_id(1) == 0:
        target = queries + row * QUERY_HEADS * DIM
        _rotate(
            qkv,
            QUERY_STRIDE,
            target,
            DIM,
            angles,
            query_gains,
            None,
            QUERY_HEADS,
            DIM,
            ROTARY,
            NORM,
        )
    elif tl.program_id(1) == 1:
        target = keys + place
        _rotate(
            key_source,
            DIM,
            target,
            PAGE * DIM,
            angles,
            key_gains,
            scales,
            KV_HEADS,
            DIM,
            ROTARY,
            NORM,
        )
    else:
        heads = tl.arange(0, triton.next_power_of_2(KV_HEADS))[:, None]
        dims = tl.arange(0, triton.next_power_of_2(DIM))[None, :]
        inside = (heads < KV_HEADS) & (dims < DIM)
        value = tl.load(key_source + (KV_HEADS + heads) * DIM + dims, inside).to(tl.float32)
        if VALUE_NORM:
            value *= _inverse_rms(
                key_source + (KV_HEADS + heads) * DIM, heads < KV_HEADS, DIM, NORM
            )
        targets = values + place + heads * PAGE * DIM + dims
        scale = None if scales is None else scales + 1
        _store(targets, finite(value, LARGEST), inside, scale, qkv.dtype.element_ty)


@triton.jit(do_not_specialize=["positions"])
def _rotate_queries(
    source: tl.tensor,
    rotary: tl.tensor,
    gains: tl.tensor,
    target: tl.tensor,
    positions: tl.tensor,
    SHAPE: tl.constexpr,
    ROTARY: tl.constexpr,
    NORM: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    await_inputs(DEPENDENT)
    DIM: tl.constexpr = SHAPE.head_dim
    HEADS: tl.constexpr = SHAPE.query_heads
    start = tl.program_id(0).to(tl.int64) * HEADS * DIM
    angles = rotary + tl.load(positions + tl.program_id(0)).to(tl.int64) * 2 * ROTARY.turning
    _rotate(source + start, DIM, target + start, DIM, angles, gains, None, HEADS, DIM, ROTARY, NORM)


def rotate_queries(
    launch: Launcher,
    queries: Tensor,
    rotary: Tensor,
    spec: AttentionSpec,
    layout: TokenLayout,
    head_norm: Gains | None,
) -> Tensor:
    out = launch.empty(*queries.shape, dtype=queries.dtype)
    launch(
        _rotate_queries,
        (len(queries),),
        aligned(queries),
        aligned(rotary),
        head_norm.values if head_norm else None,
        out,
        layout.positions,
        warps=_warps(out),
        SHAPE=spec.shape,
        ROTARY=RotaryPairs.of(spec),
        NORM=spec.head_norm,
    )
    return out


def rotate_and_store(
    launch: Launcher,
    qkv: Tensor,
    rotary: Tensor,
    cache: Pages,
    layout: TokenLayout,
    head_norms: tuple[Gains, Gains] | None,
) -> Tensor:
    rows, shape = qkv.shape[0], cache.spec.shape
    queries = launch.empty(rows, shape.query_heads * shape.head_dim, dtype=qkv.dtype)
    gains = [each.values for each in head_norms] if head_norms else [None, None]
    launch(
        _rotate_and_store,
        (rows, 3),
        aligned(qkv),
        aligned(rotary),
        *gains,
        queries,
        cache.keys,
        cache.values,
        cache.scales,
        layout.slots,
        layout.positions,
        layout.page_table,
        layout.page_table.stride(0),
        cache.page_rows,
        warps=_warps(queries),
        SHAPE=shape,
        ROTARY=RotaryPairs.of(cache.spec),
        QUERY_STRIDE=(1 + cache.spec.gated) * shape.head_dim,
        NORM=cache.spec.head_norm,
        VALUE_NORM=cache.spec.value_norm,
        LARGEST=torch.finfo(qkv.dtype).max,
    )
    return queries


def _warps(queries: Tensor) -> int:
    """With fewer than four, Triton moves heads of 128 through shared memory."""
    return min(max(power_of_two(queries.shape[1]) // 2048, 4), 8)
