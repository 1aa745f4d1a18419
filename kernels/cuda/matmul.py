"""x @ weight.T. Each output is one fp32 sum over the inputs in ascending order.

No sum is ever split, so tiles may follow the row count, and a quantised weight gives the bits of
its dequantised copy.
"""

import triton
import triton.language as tl

from replique.kernels.cuda.primitives import activate, await_inputs, release, soft_cap, wait
from replique.kernels.cuda.unpack import load_unpacked, scale_columns

BAND = tl.constexpr(16)
"""Row tiles that sweep the weight together, so that both operands stay in the L2 cache."""


@triton.jit
def locate_tile(
    index: tl.tensor, row_tiles: tl.tensor, output_tiles: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    first = index // (output_tiles * BAND) * BAND
    height = tl.minimum(row_tiles - first, BAND)
    within = index % (output_tiles * BAND)
    return first + within % height, within // height


@triton.jit
def _multiply(x: tl.tensor, weight: tl.tensor, sums: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    if TILE.transposed:
        sums = tl.dot(weight, x.T, sums, input_precision="ieee")
    else:
        sums = tl.dot(x, weight.T, sums, input_precision="ieee")
    return sums


@triton.jit
def _await_product(sums: tl.tensor) -> tl.tensor:
    """An empty use of the sums, so that no `wgmma` runs on into the next step.

    ptxas before 13.3 would give that step the registers that the `wgmma` is still reading.
    """
    return tl.inline_asm_elementwise("", "=f,0", [sums], tl.float32, is_pure=True, pack=1)


@triton.jit
def zeros_tile(TILE: tl.constexpr) -> tl.tensor:
    HEIGHT: tl.constexpr = TILE.outputs if TILE.transposed else TILE.rows
    WIDTH: tl.constexpr = TILE.rows if TILE.transposed else TILE.outputs
    return tl.zeros((HEIGHT, WIDTH), tl.float32)


@triton.jit
def split_columns(sums: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    """The columns in COUNT equal runs. COUNT is a power of two."""
    if COUNT == 1:
        strips = (sums,)
    else:
        left, right = sums.reshape(sums.shape[0], 2, sums.shape[1] // 2).permute(0, 2, 1).split()
        strips = split_columns(left, COUNT // 2) + split_columns(right, COUNT // 2)
    return strips


@triton.jit
def _load_delta(
    rows: tl.tensor, live: tl.tensor, first: tl.tensor, outputs: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    columns = first + tl.arange(0, WIDTH)[None, :]
    return tl.load(rows + columns, live[:, None] & (columns < outputs), 0.0).to(tl.float32)


@triton.jit
def finish_tile(
    sums: tl.tensor,
    out: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    residual_stride: tl.tensor,
    scale: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    first_row: tl.tensor,
    first: tl.tensor,
    outputs: tl.tensor,
    EPILOGUE: tl.constexpr,
    delta: tl.tensor = None,
) -> None:
    """Apply the bias, an adapter's delta and the epilogue in fp32, and store."""
    WIDTH: tl.constexpr = sums.shape[1]
    ACTIVATION: tl.constexpr = EPILOGUE.activation
    GATING: tl.constexpr = EPILOGUE.gating
    columns = first + tl.arange(0, WIDTH)
    rows = rows.to(tl.int64)[:, None]
    if bias is not None:
        sums += tl.load(bias + columns, columns < outputs, 0.0)[None, :]
    if ACTIVATION is not None:
        gate, up = sums.reshape(sums.shape[0], WIDTH // 2, 2).split()
        first = tl.multiple_of(first // 2, WIDTH // 2)
        outputs //= 2
        if delta is not None:
            delta += rows * outputs * 2
            gate += _load_delta(delta, live, first, outputs, WIDTH // 2)
            up += _load_delta(delta + outputs, live, first, outputs, WIDTH // 2)
        result = activate(gate, up, ACTIVATION)
    else:
        if delta is not None:
            sums += _load_delta(delta + rows * outputs, live, first, outputs, WIDTH)
        result = sums * scale
    if EPILOGUE.soft_cap > 0:
        result = soft_cap(result, EPILOGUE.soft_cap)
    targets = first + tl.arange(0, result.shape[1])[None, :]
    inside = live[:, None] & (targets < outputs)
    if residual is not None:
        other = tl.load(residual + rows * residual_stride + targets, inside, 0.0).to(tl.float32)
        if GATING is None:
            result += other
        else:
            result = activate(result, other, GATING)
    if isinstance(out, tl.tensor):
        tl.store(out + rows * outputs + targets, result.to(out.dtype.element_ty), inside)
    else:
        out.store([first_row, first], result.to(out.dtype))


@triton.jit(do_not_specialize=["row_count", "fanout", "tile_experts"])
def pointer_matmul(
    x: tl.tensor,
    weight: tl.tensor,
    groups: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    pairs: tl.tensor,
    tile_experts: tl.tensor,
    row_count: tl.tensor,
    fanout: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    stacked_outputs: tl.tensor,
    residual_stride: tl.tensor,
    scale: tl.tensor,
    delta: tl.tensor,
    TILE: tl.constexpr,
    FORMAT: tl.constexpr,
    EPILOGUE: tl.constexpr,
    EARLY: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """One tile a program, on any chip.

    With `pairs`, row r of the result is row `r // fanout` of x times the expert of r's tile.

    EARLY means that x is whole before the launch, and only the delta is awaited. The sums then run
    beside the kernels that make it.
    """
    row_tile, output_tile = locate_tile(
        tl.program_id(0), tl.cdiv(row_count, TILE.rows), tl.cdiv(outputs, TILE.outputs)
    )
    first = output_tile * TILE.outputs
    wait(DEPENDENT and not EARLY)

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
        sources = rows // fanout
        if bias is not None:
            bias += base
    weight_rows = base + (first + tl.arange(0, TILE.outputs)) % outputs
    x += sources.to(tl.int64)[:, None] * inputs
    if isinstance(weight, tl.tensor):
        weight += weight_rows.to(tl.int64) * (FORMAT.block_words if FORMAT.bits else inputs)

    sums = zeros_tile(TILE)
    for step in range(tl.cdiv(inputs, TILE.depth)):
        start = step * TILE.depth
        columns = start + tl.arange(0, TILE.depth)[None, :]
        if FORMAT.ragged:
            x_tile = tl.load(x + columns, live[:, None] & (columns < inputs), 0.0)
        else:
            x_tile = tl.load(x + columns, live[:, None], 0.0)
        if FORMAT.bits:
            weight_tile = load_unpacked(
                weight,
                groups + scale_columns(weight_rows, FORMAT.scale_rows, FORMAT.gated),
                start,
                inputs,
                stacked_outputs,
                x_tile.dtype,
                TILE.depth,
                FORMAT,
            )
        elif not isinstance(weight, tl.tensor):
            weight_tile = weight.load([base + first, start])
        elif FORMAT.ragged:
            weight_tile = tl.load(weight[:, None] + columns, columns < inputs, 0.0)
        else:
            weight_tile = tl.load(weight[:, None] + columns)
        sums = _multiply(x_tile, weight_tile, sums, TILE)
        if FORMAT.wgmma_registers:
            sums = _await_product(sums)
    wait(DEPENDENT and EARLY)
    release(DEPENDENT)
    finish_tile(
        sums.T if TILE.transposed else sums,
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


@triton.jit(do_not_specialize=["row_count"])
def tma_matmul(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    row_count: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    residual_stride: tl.tensor,
    scale: tl.tensor,
    delta: tl.tensor,
    TILE: tl.constexpr,
    EPILOGUE: tl.constexpr,
    EARLY: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """Dense operands through Hopper's copy engine.

    A persistent program takes many tiles, and loads the next while it stores the last.
    """
    row_tiles = tl.cdiv(row_count, TILE.rows)
    output_tiles = tl.cdiv(outputs, TILE.outputs)
    program = tl.program_id(0)
    wait(DEPENDENT and not EARLY)

    stored = program - tl.num_programs(0)
    for index in tl.range(
        program, row_tiles * output_tiles, tl.num_programs(0), flatten=TILE.persistent
    ):
        row_tile, output_tile = locate_tile(index, row_tiles, output_tiles)
        sums = zeros_tile(TILE)
        for step in range(tl.cdiv(inputs, TILE.depth)):
            x_tile = x.load([row_tile * TILE.rows, step * TILE.depth])
            weight_tile = weight.load([output_tile * TILE.outputs, step * TILE.depth])
            sums = _multiply(x_tile, weight_tile, sums, TILE)
        wait(DEPENDENT and EARLY)
        if not TILE.persistent:
            release(DEPENDENT)

        # A counter of its own keeps the store from holding up the next tile's loads.
        stored += tl.num_programs(0)
        row_tile, output_tile = locate_tile(stored, row_tiles, output_tiles)
        rows = row_tile * TILE.rows + tl.arange(0, TILE.rows)
        strips = split_columns(sums.T if TILE.transposed else sums, TILE.strips)
        for strip in tl.static_range(len(strips)):
            finish_tile(
                strips[strip],
                out,
                bias,
                residual,
                residual_stride,
                scale,
                rows,
                rows < row_count,
                row_tile * TILE.rows,
                output_tile * TILE.outputs + strip * (TILE.outputs // TILE.strips),
                outputs,
                EPILOGUE,
                delta,
            )


@triton.jit
def dequantize(
    words: tl.tensor,
    groups: tl.tensor,
    out: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    TILE: tl.constexpr,
    FORMAT: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    await_inputs(DEPENDENT)
    start = tl.program_id(0) * TILE.depth
    rows = tl.program_id(1) * TILE.outputs + tl.arange(0, TILE.outputs)
    sources = (rows % outputs).to(tl.int64)
    weights = load_unpacked(
        words + sources * FORMAT.block_words,
        groups + scale_columns(sources, FORMAT.scale_rows, FORMAT.gated),
        start,
        inputs,
        outputs,
        out.dtype.element_ty,
        TILE.depth,
        FORMAT,
    )
    columns = start + tl.arange(0, TILE.depth)[None, :]
    inside = (rows < outputs)[:, None] & (columns < inputs)
    tl.store(out + sources[:, None] * inputs + columns, weights, inside)
