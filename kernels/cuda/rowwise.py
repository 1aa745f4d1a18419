"""Kernels with no sum: embedding, a permutation of columns, and attention's output gate."""

import triton
import triton.language as tl
from torch import Tensor

from replique.kernels.cuda.launch import Launcher, aligned, ceil_div
from replique.kernels.cuda.primitives import await_inputs

BLOCK = tl.constexpr(1024)


@triton.jit(do_not_specialize=["token_ids"])
def _embed(
    token_ids: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    scale: tl.tensor,
    DEPENDENT: tl.constexpr,
) -> None:
    await_inputs(DEPENDENT)
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    token = tl.load(token_ids + row).to(tl.int64)
    values = tl.load(table + token * width + columns, columns < width).to(tl.float32)
    tl.store(out + row * width + columns, values * scale, columns < width)


def embed(launch: Launcher, token_ids: Tensor, table: Tensor, scale: float) -> Tensor:
    rows, width = token_ids.shape[0], table.shape[1]
    out = launch.empty(rows, width, dtype=table.dtype)
    grid = (rows, ceil_div(width, BLOCK.value))
    launch(_embed, grid, token_ids.contiguous(), table, out, width, float(scale))
    return out


@triton.jit(do_not_specialize=["experts", "fanout"])
def _permute(
    x: tl.tensor,
    order: tl.tensor,
    experts: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    fanout: tl.tensor,
    DEPENDENT: tl.constexpr,
) -> None:
    await_inputs(DEPENDENT)
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    if experts is not None:
        order += tl.load(experts + row) * width
    sources = tl.load(order + columns, columns < width, 0)
    values = tl.load(x + row // fanout * width + sources)
    tl.store(out + row * width + columns, values, columns < width)


def permute(launch: Launcher, x: Tensor, order: Tensor, experts: Tensor | None) -> Tensor:
    """The columns of x in a weight's order. With `experts`, a row for each of its entries."""
    rows, width = x.shape[0] if experts is None else experts.numel(), x.shape[1]
    out = launch.empty(rows, width, dtype=x.dtype)
    grid = (rows, ceil_div(width, BLOCK.value))
    launch(_permute, grid, x, order, experts, out, width, rows // x.shape[0])
    return out


@triton.jit
def _gate(
    heads: tl.tensor,
    qkv: tl.tensor,
    WIDTH: tl.constexpr,
    QKV_WIDTH: tl.constexpr,
    DIM: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    await_inputs(DEPENDENT)
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gates = tl.load(
        qkv + row * QKV_WIDTH + (2 * (columns // DIM) + 1) * DIM + columns % DIM, columns < WIDTH
    )
    values = tl.load(heads + row * WIDTH + columns, columns < WIDTH).to(tl.float32)
    tl.store(
        heads + row * WIDTH + columns, values * tl.sigmoid(gates.to(tl.float32)), columns < WIDTH
    )


def gate(launch: Launcher, heads: Tensor, qkv: Tensor, head_dim: int) -> Tensor:
    rows, width = heads.shape
    grid = (rows, ceil_div(width, BLOCK.value))
    launch(_gate, grid, heads, aligned(qkv), WIDTH=width, QKV_WIDTH=qkv.shape[1], DIM=head_dim)
    return heads
