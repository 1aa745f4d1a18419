"""Block-scaled FP8 (E4M3) products on tensor cores, as in DeepSeek-V3.

An activation has a scale for each 128 inputs of its own row. Each output is one fp32 sum over those
blocks in ascending order: a block's product, times its two scales, joins it in one fused
multiply-add. So tiles may follow the row count.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from replique.kernels.cuda.launch import ROW_ROOM, Launcher, aligned, ceil_div
from replique.kernels.cuda.matmul import finish_tile, locate_tile, zeros_tile
from replique.kernels.cuda.primitives import await_inputs, prefetch, release, wait
from replique.kernels.cuda.unpack import scale_columns
from replique.kernels.linear import FP8_BLOCK

BLOCK = tl.constexpr(FP8_BLOCK)
LARGEST = tl.constexpr(448.0)


class Fp8Rows(NamedTuple):
    codes: Tensor
    """[rows, inputs in whole blocks]"""
    scales: Tensor
    """fp32 [blocks, rows and room after them]"""
    values: Tensor | None = None
    """The same rows in the model's dtype, if another product needs those."""

    @classmethod
    def empty(
        cls, launch: Launcher, rows: int, width: int, values: Tensor | None = None
    ) -> "Fp8Rows":
        blocks = ceil_div(width, FP8_BLOCK)
        codes = launch.activations(rows, blocks * FP8_BLOCK, torch.float8_e4m3fn)
        scales = launch.empty(blocks, ceil_div(rows, ROW_ROOM) * ROW_ROOM, dtype=torch.float32)
        return cls(codes, scales, values)


@triton.jit
def store_quantized(
    values: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    scale_stride: tl.tensor,
    row: tl.tensor,
    first_block: tl.tensor,
    width: tl.tensor,
) -> None:
    """`values` are [blocks, BLOCK] of one row, with zeros past its width."""
    blocks, count = first_block + tl.arange(0, values.shape[0]), tl.cdiv(width, BLOCK)
    scale = tl.maximum(tl.max(tl.abs(values), 1), 1e-30) * (1.0 / LARGEST)
    tl.store(scales + blocks * scale_stride + row, scale, blocks < count)
    codes += (row * count + blocks)[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    scaled = values * (1.0 / scale[:, None])
    tl.store(codes, scaled.to(codes.dtype.element_ty), (blocks < count)[:, None])


@triton.jit
def _quantize(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    scale_stride: tl.tensor,
    width: tl.tensor,
    BLOCKS: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    await_inputs(DEPENDENT)
    programs = tl.cdiv(width, BLOCKS * BLOCK)
    row, first = (tl.program_id(0) // programs).to(tl.int64), tl.program_id(0) % programs * BLOCKS
    columns = (first + tl.arange(0, BLOCKS))[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    values = tl.load(x + row * width + columns, columns < width, 0.0).to(tl.float32)
    store_quantized(values, codes, scales, scale_stride, row, first, width)


def quantize(launch: Launcher, x: Tensor) -> Fp8Rows:
    rows, width = x.shape
    out = Fp8Rows.empty(launch, rows, width)
    blocks = 4 if width <= 4 * FP8_BLOCK else 16
    grid = (rows * ceil_div(width, blocks * FP8_BLOCK),)
    arguments = (aligned(x), out.codes, out.scales, out.scales.stride(0), width)
    launch(_quantize, grid, *arguments, warps=blocks // 4, BLOCKS=blocks)
    return out


@triton.jit
def _first_scales(
    scales: tl.tensor,
    base: tl.tensor,
    first: tl.tensor,
    outputs: tl.tensor,
    TILE: tl.constexpr,
    SCALE_ROWS: tl.constexpr,
    GATED: tl.constexpr,
) -> tl.tensor:
    """Where a tile's scales for the first block are: one place, if a block of outputs has one."""
    if SCALE_ROWS == BLOCK:
        PARTS: tl.constexpr = 2 if GATED else 1
        scales += (base + first % outputs) // (PARTS * BLOCK) * PARTS
    else:
        rows = base + (first + tl.arange(0, TILE.outputs)) % outputs
        scales += scale_columns(rows, SCALE_ROWS, GATED)
    return scales


@triton.jit
def _block_scales(
    x_scales: tl.tensor,
    scales: tl.tensor,
    TILE: tl.constexpr,
    SHARED: tl.constexpr,
    GATED: tl.constexpr,
) -> tl.tensor:
    """Each sum's two scales, multiplied. Where outputs share one, so do the multiplications."""
    outputs = tl.arange(0, TILE.outputs)
    outputs = outputs[:, None] if TILE.transposed else outputs[None, :]
    x_scales = x_scales[None, :] if TILE.transposed else x_scales[:, None]
    if not SHARED:
        both = x_scales * tl.load(scales).reshape(outputs.shape)
    elif GATED:
        both = tl.where(
            outputs % 2 == 0, x_scales * tl.load(scales), x_scales * tl.load(scales + 1)
        )
    else:
        both = x_scales * tl.load(scales)
    return both


@triton.jit(do_not_specialize=["row_count", "fanout", "tile_experts"])
def fp8_matmul(
    x: tl.tensor,
    x_scales: tl.tensor,
    weight: tl.tensor,
    weight_codes: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    pairs: tl.tensor,
    tile_experts: tl.tensor,
    row_count: tl.tensor,
    fanout: tl.tensor,
    outputs: tl.tensor,
    blocks: tl.tensor,
    width: tl.tensor,
    x_scale_stride: tl.tensor,
    scale_stride: tl.tensor,
    residual_stride: tl.tensor,
    scale: tl.tensor,
    delta: tl.tensor,
    TILE: tl.constexpr,
    SCALE_ROWS: tl.constexpr,
    RAGGED: tl.constexpr,
    EPILOGUE: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """One tile a program. `x` and `weight` are descriptors for the copy engine, or pointers.

    With `pairs`, row r of the result is row `r // fanout` of x times the expert of r's tile. A row
    of x is in whole blocks. One of the weight has `width` codes, which with RAGGED is fewer.
    """
    GATED: tl.constexpr = EPILOGUE.activation is not None
    SHARED: tl.constexpr = SCALE_ROWS == BLOCK
    row_tile, output_tile = locate_tile(
        tl.program_id(0), tl.cdiv(row_count, TILE.rows), tl.cdiv(outputs, TILE.outputs)
    )
    first, inputs = output_tile * TILE.outputs, blocks * BLOCK
    weight_rows = (first + tl.arange(0, TILE.outputs)) % outputs
    if TILE.prefetch and pairs is None:
        prefetch(weight_codes + weight_rows.to(tl.int64) * width, width, TILE.prefetch, DEPENDENT)
    wait(DEPENDENT)

    rows = row_tile * TILE.rows + tl.arange(0, TILE.rows)
    if pairs is None:
        base = 0
        live = rows < row_count
        sources = rows
    else:
        base = tl.load(tile_experts + row_tile) * outputs
        if base < 0:
            return
        rows = tl.load(pairs + rows)
        live = rows >= 0
        sources = tl.maximum(rows, 0) // fanout
        if bias is not None:
            bias += base
    columns = tl.arange(0, BLOCK)[None, :]
    if isinstance(x, tl.tensor):
        x += sources.to(tl.int64)[:, None] * inputs + columns
    if isinstance(weight, tl.tensor):
        weight += (base + weight_rows).to(tl.int64)[:, None] * width + columns
    scales = _first_scales(scales, base, first, outputs, TILE, SCALE_ROWS, GATED)

    sums = zeros_tile(TILE)
    # Naming the stages has the scales fetched ahead too.
    for block in tl.range(blocks, num_stages=TILE.stages, loop_unroll_factor=TILE.depth // BLOCK):
        start = block * BLOCK
        if isinstance(x, tl.tensor):
            x_tile = tl.load(x + start, live[:, None], 0.0)
        else:
            x_tile = x.load([row_tile * TILE.rows, start])
        if not isinstance(weight, tl.tensor):
            weight_tile = weight.load([base + first, start])
        elif RAGGED:
            weight_tile = tl.load(weight + start, start + columns < width, 0.0)
        else:
            weight_tile = tl.load(weight + start)
        row_scales = tl.load(x_scales + block * x_scale_stride + sources)
        both = _block_scales(row_scales, scales + block * scale_stride, TILE, SHARED, GATED)
        product = (
            tl.dot(weight_tile, x_tile.T) if TILE.transposed else tl.dot(x_tile, weight_tile.T)
        )
        sums = tl.fma(product, both, sums)
    release(DEPENDENT)
    sums = sums.T if TILE.transposed else sums
    finish_tile(
        sums,
        out,
        bias,
        residual,
        residual_stride,
        scale,
        rows,
        live,
        0,
        first,
        outputs,
        EPILOGUE,
        delta,
    )
