"""The paged KV cache, and the kernel that rotates heads and writes to it."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from replique.kernels.attention import AttentionSpec
from replique.kernels.cuda.launch import Launcher, aligned, power_of_two
from replique.kernels.cuda.primitives import await_inputs
from replique.kernels.layout import TokenLayout
from replique.kernels.norm import Gains

PAGE = tl.constexpr(64)
"""Tokens in a page, which is also attention's tile of keys."""


class Pages(NamedTuple):
    """Keys and values are [pages * kv_heads * PAGE, head_dim].

    Values are always finite. Attention gives stale ones a weight of zero, which would not hide a
    NaN that another request left behind.
    """

    keys: Tensor
    values: Tensor
    spec: AttentionSpec


def allocate(device: torch.device, dtype: torch.dtype, pages: int, spec: AttentionSpec) -> Pages:
    size = (pages * spec.shape.kv_heads * PAGE.value, spec.shape.head_dim)
    keys = torch.zeros(size, dtype=dtype, device=device)
    return Pages(keys, torch.zeros_like(keys), spec)


@triton.jit
def _rotate(
    source: tl.tensor,
    target: tl.tensor,
    target_stride: tl.constexpr,
    angles: tl.tensor,
    gains: tl.tensor,
    eps: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    HALF: tl.constexpr = DIM // 2
    heads = tl.arange(0, triton.next_power_of_2(HEADS))[:, None]
    dims = tl.arange(0, triton.next_power_of_2(HALF))[None, :]
    inside = (heads < HEADS) & (dims < HALF)
    low = tl.load(source + heads * DIM + dims, inside, 0.0).to(tl.float32)
    high = tl.load(source + heads * DIM + HALF + dims, inside, 0.0).to(tl.float32)
    cosines = tl.load(angles + dims, dims < HALF, 0.0)
    sines = tl.load(angles + HALF + dims, dims < HALF, 0.0)
    if gains is not None:
        factor = tl.rsqrt(_sum_of_halves(low * low + high * high) / DIM + eps)
        low = low * factor * tl.load(gains + dims, dims < HALF, 0.0).to(tl.float32)
        high = high * factor * tl.load(gains + HALF + dims, dims < HALF, 0.0).to(tl.float32)
    target += heads * target_stride + dims
    tl.store(target, low * cosines - high * sines, inside)
    tl.store(target + HALF, high * cosines + low * sines, inside)


@triton.jit
def _sum_of_halves(values: tl.tensor) -> tl.tensor:
    """Row sums in a fixed tree. `tl.sum` would follow the number of heads on this rank."""
    for _ in tl.static_range(8):
        if values.shape[1] > 1:
            values = tl.sum(values.reshape(values.shape[0], values.shape[1] // 2, 2), 2)
    return values


@triton.jit(do_not_specialize=["slots", "positions", "page_table", "table_stride"])
def _rotate_and_store(
    qkv: tl.tensor,
    rotary: tl.tensor,
    query_gains: tl.tensor,
    key_gains: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    page_table: tl.tensor,
    table_stride: tl.tensor,
    eps: tl.tensor,
    SHAPE: tl.constexpr,
    LARGEST: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    await_inputs(DEPENDENT)
    DIM: tl.constexpr = SHAPE.head_dim
    QUERY_HEADS: tl.constexpr = SHAPE.query_heads
    KV_HEADS: tl.constexpr = SHAPE.kv_heads
    row = tl.program_id(0).to(tl.int64)
    position = tl.load(positions + row)
    slot = tl.load(slots + row).to(tl.int64)
    page = tl.load(page_table + slot * table_stride + position // PAGE).to(tl.int64)
    place = (page * KV_HEADS * PAGE + position % PAGE) * DIM
    angles = rotary + position.to(tl.int64) * DIM
    qkv += row * (QUERY_HEADS + 2 * KV_HEADS) * DIM

    # Three programs to a row, so that their loads do not wait for one another's stores.
    if tl.program_id(1) == 0:
        target = queries + row * QUERY_HEADS * DIM
        _rotate(qkv, target, DIM, angles, query_gains, eps, QUERY_HEADS, DIM)
    elif tl.program_id(1) == 1:
        source = qkv + QUERY_HEADS * DIM
        _rotate(source, keys + place, PAGE * DIM, angles, key_gains, eps, KV_HEADS, DIM)
    else:
        heads = tl.arange(0, triton.next_power_of_2(KV_HEADS))[:, None]
        dims = tl.arange(0, triton.next_power_of_2(DIM))[None, :]
        inside = (heads < KV_HEADS) & (dims < DIM)
        value = tl.load(qkv + (QUERY_HEADS + KV_HEADS + heads) * DIM + dims, inside).to(tl.float32)
        value = tl.minimum(tl.maximum(tl.where(value == value, value, 0.0), -LARGEST), LARGEST)
        tl.store(values + place + heads * PAGE * DIM + dims, value, inside)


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
        layout.slots,
        layout.positions,
        layout.page_table,
        layout.page_table.stride(0),
        float(head_norms[0].spec.epsilon) if head_norms else 0.0,
        warps=min(max(power_of_two(queries.shape[1]) // 2048, 1), 8),
        SHAPE=shape,
        LARGEST=torch.finfo(qkv.dtype).max,
    )
    return queries
