"""Chooses and launches the matmul kernel for a weight and a row count."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from replique.kernels.cuda import (
    experts_hopper,
    few_rows,
    few_rows_tiles,
    fp8_hopper,
    routing,
    rowwise,
)
from replique.kernels.cuda.fp8 import Fp8Rows, fp8_matmul, quantize
from replique.kernels.cuda.launch import ALIGNMENT, aligned, ceil_div
from replique.kernels.cuda.matmul import dequantize, pointer_matmul, tma_matmul
from replique.kernels.cuda.selftest import ROWS, SKIPPED, Comparison, Gpu, Inputs
from replique.kernels.cuda.tiles import HOPPER, PORTABLE, Table, Tile, Tiles, choose
from replique.kernels.cuda.weights import Matrix
from replique.kernels.experts import Routes, Routing
from replique.kernels.linear import FP8_BLOCK

DEQUANTIZE_TILE = Tile(rows=0, outputs=16, depth=512, stages=1)


@dataclass(frozen=True, slots=True)
class Format:
    """What a kernel must know of a weight when it is compiled."""

    ragged: bool
    """The inputs end inside a step."""
    bits: int
    block_words: int
    group_size: int
    scale_rows: int
    gated: bool
    span: int
    """Inputs of a step that are sure to share a group."""
    assembly: bool
    e4m3: bool
    e2m1: bool
    wgmma_registers: bool
    """Hopper's tensor cores read the unpacked weight from registers."""


def _table(tiles: Tiles, matrix: Matrix, adapted: bool = False) -> Table:
    if matrix.fp8_inputs:
        table = tiles.fp8_experts if matrix.routed else tiles.fp8
        fits_gluon = fp8_hopper.fits(matrix) and not adapted
        return tuple(line for line in table if fits_gluon or not line[2].persistent)
    if tiles is HOPPER and matrix.inputs % (ALIGNMENT // 2):
        tiles = PORTABLE  # The copy engine needs aligned rows.
    if tiles is HOPPER and matrix.routed and matrix.bits > 4:
        tiles = PORTABLE  # Hopper's tiles were tuned for four bits.
    if not matrix.routed:
        return tiles.quantized if matrix.bits else tiles.dense
    table = tiles.quantized_experts if matrix.bits else tiles.dense_experts
    return tuple(line for line in table if experts_hopper.fits(matrix) or not line[2].persistent)


def _tile(gpu: Gpu, matrix: Matrix, rows: int, fanout: int, adapted: bool) -> Tile:
    """For `rows` of a step, each of which takes `fanout` experts."""
    tile = None
    if gpu.tiles is HOPPER and not gpu.launch.interpreted:
        tile = few_rows_tiles.choose(matrix, rows, fanout, gpu.launch.chip.processors)
    table = _table(gpu.tiles, matrix, adapted)
    return tile or choose(table, ceil_div(rows * fanout, matrix.experts), matrix.outputs)


def can_route(gpu: Gpu, matrix: Matrix, rows: int, spec: Routing) -> bool:
    plain = rows == 1 and matrix.order is None and not spec.shared
    return plain and _tile(gpu, matrix, 1, spec.top_k, adapted=False).streamed


def multiply(
    gpu: Gpu,
    x: Tensor | Fp8Rows,
    weight: Matrix,
    residual: Tensor | None = None,
    routes: Routes | None = None,
    tile: Tile | None = None,
    delta: Tensor | None = None,
    choice: routing.Choice | None = None,
) -> Tensor:
    """A row for each row of x, or with `routes` for each of its experts.

    With a `choice`, which needs `can_route`, the routes are filled in by the same launch.
    """
    rows = (
        len(x.codes if isinstance(x, Fp8Rows) else x) if routes is None else routes.experts.numel()
    )
    dtype = torch.float32 if weight.epilogue.float32 else gpu.dtype
    if weight.gated:
        out = gpu.launch.activations(rows, weight.outputs // 2, dtype)
    else:
        out = gpu.launch.empty(rows, weight.outputs, dtype=dtype)
    if not rows:
        return out
    if tile is None:
        fanout = 1 if routes is None else routes.experts.shape[1]
        tile = _tile(gpu, weight, rows // fanout, fanout, adapted=delta is not None)
    if residual is not None and not _fits_kernel(residual):
        residual = residual.clone(memory_format=torch.contiguous_format)
    if weight.fp8_inputs:
        quantized = x if isinstance(x, Fp8Rows) else quantize(gpu.launch, x)
        if tile.persistent and not gpu.launch.interpreted:
            fp8_hopper.multiply(gpu.launch, quantized, weight, out, residual, tile.stages)
        else:
            _fp8(gpu, quantized, weight, out, residual, routes, tile, delta)
        return out
    given = x.values if isinstance(x, Fp8Rows) else x
    assert given is not None
    plain = aligned(given)
    if weight.order is not None:
        experts = None if routes is None else routes.experts.contiguous()
        plain = rowwise.permute(gpu.launch, plain, weight.order, experts)
    early = delta is not None and plain is given and _may_start_early(weight, tile)
    if tile.streamed:
        form = _format(gpu, weight, tile)
        few_rows.multiply(
            gpu.launch, plain, weight, out, residual, routes, tile, form, delta, early, choice
        )
    elif tile.tma and routes is None:
        _tma(gpu, plain, _dense(gpu, weight), out, residual, tile, delta, early)
    elif routes is not None and tile.persistent and not gpu.launch.interpreted:
        experts_hopper.multiply(gpu.launch, plain, weight, out, routes, tile)
    else:
        _pointer(gpu, plain, weight, out, residual, routes, tile, delta, early)
    return out


def compare_tiles(
    gpu: Gpu, matrix: Matrix, inputs: Inputs, adapted: bool = False, fanout: int = 1
) -> Iterator[Comparison]:
    """Every tile that serving can reach, against the fixed one."""
    x = inputs.random(ROWS, matrix.inputs)
    residual = inputs.random(ROWS, matrix.outputs) if matrix.epilogue.residual else None
    experts = inputs.arange(ROWS)[:, None] % matrix.experts
    delta = inputs.random(ROWS, matrix.outputs) if adapted else None

    def run(first: int, tile: Tile, delta: Tensor | None = delta) -> Tensor:
        routes = Routes(experts[first:], x) if matrix.routed else None
        added = None if residual is None else residual[first:]
        own = None if delta is None else aligned(delta[first:])
        return multiply(gpu, x[first:], matrix, added, routes, tile, own)

    fixed, table = choose(_table(gpu.fixed_tiles, matrix), 1, 1), _table(gpu.tiles, matrix, adapted)
    expected = run(0, fixed)[SKIPPED:]
    if delta is not None:
        fault = "a row without an adapter changes beside rows that have one"
        yield Comparison(fault, run(0, fixed, None), run(0, fixed, torch.full_like(delta, -0.0)))
    tiles = {choose(table, min(rows, inputs.max_rows), matrix.outputs) for rows, _, _ in table}
    for tile in tiles | {_tile(gpu, matrix, rows, fanout, adapted) for rows in (1, 2)}:
        fault = f"a product with a {matrix.outputs}x{matrix.inputs} weight changes under {tile}"
        yield Comparison(fault, expected, run(SKIPPED, tile))


def _may_start_early(matrix: Matrix, tile: Tile) -> bool:
    """No kernel may have to unpack the weight first, and x must be read past the L1 cache.

    The copy engine and pipelined loads of 16 bytes do so.
    """
    if tile.tma:
        return not tile.persistent and not matrix.bits
    return tile.stages > 1 and matrix.inputs % ALIGNMENT == 0


def _row_tiles(
    gpu: Gpu, out: Tensor, matrix: Matrix, routes: Routes | None, tile: Tile
) -> tuple[tuple[int], tuple[Tensor | None, Tensor | None, int]]:
    """The grid for one tile a program, and the kernel's `pairs`, `tile_experts` and `row_count`."""
    pairs, tile_experts, rows = None, None, len(out)
    if routes is not None:
        pairs, tile_experts = routing.group(gpu.launch, routes, matrix.experts, tile.rows)
        rows = len(pairs)
    programs = ceil_div(rows, tile.rows) * ceil_div(matrix.outputs, tile.outputs)
    return (programs,), (pairs, tile_experts, rows)


def _fp8(
    gpu: Gpu,
    x: Fp8Rows,
    matrix: Matrix,
    out: Tensor,
    residual: Tensor | None,
    routes: Routes | None,
    tile: Tile,
    delta: Tensor | None,
) -> None:
    assert matrix.scales is not None
    grid, rows = _row_tiles(gpu, out, matrix, routes, tile)
    codes = matrix.values.view(torch.float8_e4m3fn)
    gpu.launch(
        fp8_matmul,
        grid,
        _operand(x.codes, tile.rows, FP8_BLOCK) if tile.tma and routes is None else x.codes,
        x.scales,
        _blocks(codes, tile.outputs, FP8_BLOCK) if tile.tma else codes,
        codes,
        matrix.scales,
        matrix.bias,
        residual,
        out,
        *rows,
        len(out) // len(x.codes),
        matrix.outputs,
        len(x.scales),
        codes.shape[1],
        x.scales.stride(0),
        matrix.scale_stride,
        _stride(residual),
        float(matrix.epilogue.scale),
        delta,
        warps=tile.warps,
        stages=tile.stages,
        registers=tile.registers,
        TILE=tile,
        SCALE_ROWS=matrix.scale_rows,
        RAGGED=codes.shape[1] % FP8_BLOCK != 0,
        EPILOGUE=matrix.epilogue,
    )


def _pointer(
    gpu: Gpu,
    x: Tensor,
    matrix: Matrix,
    out: Tensor,
    residual: Tensor | None,
    routes: Routes | None,
    tile: Tile,
    delta: Tensor | None,
    early: bool,
) -> None:
    grid, rows = _row_tiles(gpu, out, matrix, routes, tile)
    values = matrix.values
    gpu.launch(
        pointer_matmul,
        grid,
        x,
        _blocks(values, tile.outputs, tile.depth) if tile.tma else values,
        matrix.groups,
        matrix.bias,
        residual,
        out,
        *rows,
        out.shape[0] // x.shape[0],
        matrix.outputs,
        matrix.inputs,
        values.shape[-2],
        _stride(residual),
        float(matrix.epilogue.scale),
        delta,
        warps=tile.warps,
        stages=tile.stages,
        registers=tile.registers,
        TILE=tile,
        FORMAT=_format(gpu, matrix, tile),
        EPILOGUE=matrix.epilogue,
        EARLY=early,
    )


def _tma(
    gpu: Gpu,
    x: Tensor,
    matrix: Matrix,
    out: Tensor,
    residual: Tensor | None,
    tile: Tile,
    delta: Tensor | None,
    early: bool,
) -> None:
    rows = x.shape[0]
    programs = ceil_div(rows, tile.rows) * ceil_div(matrix.outputs, tile.outputs)
    target = out
    if tile.persistent:
        if matrix.outputs % ALIGNMENT:  # Unaligned rows need more shared memory to store.
            tile = replace(tile, strips=2 * tile.strips)
        programs = min(programs, gpu.launch.chip.processors)
        if out.itemsize == 2 and out.shape[1] * 2 % ALIGNMENT == 0:
            target = _blocks(out, tile.rows, tile.outputs // tile.strips // (1 + matrix.gated))
    gpu.launch(
        tma_matmul,
        (programs,),
        _operand(x, tile.rows, tile.depth),
        _blocks(matrix.values, tile.outputs, tile.depth),
        matrix.bias,
        residual,
        target,
        rows,
        matrix.outputs,
        matrix.inputs,
        _stride(residual),
        float(matrix.epilogue.scale),
        delta,
        warps=tile.warps,
        stages=tile.stages,
        TILE=tile,
        EPILOGUE=matrix.epilogue,
        EARLY=early,
    )


def _dense(gpu: Gpu, matrix: Matrix) -> Matrix:
    """With many rows, unpacking a weight once beats unpacking it for each tile of rows."""
    if not matrix.bits:
        return matrix
    tile = DEQUANTIZE_TILE
    values = gpu.launch.empty(matrix.outputs, matrix.inputs, dtype=gpu.dtype)
    gpu.launch(
        dequantize,
        (ceil_div(matrix.inputs, tile.depth), ceil_div(matrix.outputs, tile.outputs)),
        matrix.values,
        matrix.groups,
        values,
        matrix.outputs,
        matrix.inputs,
        TILE=tile,
        FORMAT=_format(gpu, matrix, tile),
    )
    return replace(matrix, values=values, bits=0, groups=None)


def _format(gpu: Gpu, matrix: Matrix, tile: Tile) -> Format:
    group_size = 1 << 30 if matrix.group_size >= matrix.inputs else matrix.group_size
    tensor_cores = gpu.dtype.itemsize == 2 and not gpu.launch.interpreted
    return Format(
        ragged=matrix.inputs % tile.depth != 0,
        bits=matrix.bits,
        block_words=matrix.values.shape[-1] if matrix.bits else 0,
        group_size=group_size,
        scale_rows=matrix.scale_rows,
        gated=matrix.gated and matrix.scale_rows > 1,
        span=math.gcd(group_size, tile.depth // 2),  # A lone column would load badly.
        e4m3=matrix.e4m3,
        e2m1=matrix.e2m1,
        assembly=matrix.bits == 4 and tensor_cores,
        wgmma_registers=matrix.bits > 0 and tensor_cores and gpu.launch.chip.capability == 90,
    )


def _blocks(tensor: Tensor, rows: int, columns: int) -> Any:
    return TensorDescriptor(tensor, tensor.shape, tensor.stride(), [rows, columns])


def _operand(x: Tensor, tile_rows: int, depth: int) -> Any:
    """The copy engine is slow to fill in missing rows, so it reads on wherever x's storage does.

    What it finds there reaches only rows of the result that are never stored.
    """
    rows, width = x.shape
    room = (x.untyped_storage().nbytes() // x.itemsize - x.storage_offset()) // width
    rows = min(ceil_div(rows, tile_rows) * tile_rows, room)
    return TensorDescriptor(x, [rows, width], [width, 1], [tile_rows, depth])


def _stride(residual: Tensor | None) -> int:
    return 0 if residual is None else residual.stride(0)


def _fits_kernel(residual: Tensor) -> bool:
    """Whether a slice of columns runs the same binary as a whole tensor of its width."""
    same_class = (residual.stride(0) % ALIGNMENT == 0) == (residual.shape[1] % ALIGNMENT == 0)
    return same_class and residual.stride(1) == 1 and residual.data_ptr() % ALIGNMENT == 0
