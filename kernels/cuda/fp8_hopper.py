"""fp8.py's product for many rows on Hopper: a persistent, warp-specialised kernel, in Gluon.

One warp feeds a ring of tiles through the copy engine. Two warp groups each multiply half the rows
by two blocks of outputs, so one scales its last product while the other has the tensor cores.
Triton's own pipeliner holds the groups in step, and runs out of registers at this tile. The sums
and their order are fp8.py's.
"""

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from replique.kernels.cuda.fp8 import BLOCK, Fp8Rows
from replique.kernels.cuda.launch import Launcher, ceil_div
from replique.kernels.cuda.matmul import locate_tile
from replique.kernels.cuda.primitives import activate, wait
from replique.kernels.cuda.weights import Matrix
from replique.kernels.linear import Activation

ROWS = gl.constexpr(128)
OUTPUTS = gl.constexpr(256)
GROUP_ROWS = gl.constexpr(64)
"""Of one warp group."""
SHARED_LAYOUT = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=8, rank=2)
SUMS_LAYOUT = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 32]))


@gluon.jit
def _load(
    x: tma.tensor_descriptor, weight: tma.tensor_descriptor, ring: gl.tuple, sizes: gl.tuple
) -> None:
    x_tiles, weight_tiles, filled, emptied = ring
    row_count, outputs, blocks = sizes
    STAGES: gl.constexpr = x_tiles.shape[0]
    row_tiles, output_tiles = gl.cdiv(row_count, ROWS), gl.cdiv(outputs, OUTPUTS)
    count = 0
    for index in range(gl.program_id(0), row_tiles * output_tiles, gl.num_programs(0)):
        row_tile, output_tile = locate_tile(index, row_tiles, output_tiles)
        for block in range(blocks):
            stage = count % STAGES
            mbarrier.wait(emptied.index(stage), (count // STAGES & 1) ^ 1)
            arrival = filled.index(stage)
            mbarrier.expect(arrival, (ROWS + OUTPUTS) * BLOCK)
            tma.async_copy_global_to_shared(
                x, [row_tile * ROWS, block * BLOCK], arrival, x_tiles.index(stage)
            )
            place = [output_tile * OUTPUTS, block * BLOCK]
            tma.async_copy_global_to_shared(weight, place, arrival, weight_tiles.index(stage))
            count += 1


@gluon.jit
def _add_product(
    sums: gl.tensor,
    product: gl.tensor,
    row_scales: gl.tensor,
    even: gl.tensor,
    odd: gl.tensor,
    GATED: gl.constexpr,
) -> gl.tensor:
    """`even` and `odd` are the scales of alternate outputs: gate and up."""
    both = (row_scales * even)[:, None]
    if GATED:
        columns = gl.arange(0, BLOCK, gl.SliceLayout(0, SUMS_LAYOUT))[None, :]
        both = gl.where(columns % 2 == 0, both, (row_scales * odd)[:, None])
    # Not pure, so that the compiler does not put it off until after the next product.
    return gl.inline_asm_elementwise(
        "fma.rn.f32 $0, $1, $2, $3;", "=f,f,f,f", [product, both, sums], gl.float32, False, 1
    )


@gluon.jit
def _finish(
    sums: gl.tensor,
    epilogue: gl.tuple,
    first_row: gl.tensor,
    first: gl.tensor,
    sizes: gl.tuple,
    BIASED: gl.constexpr,
    GATED: gl.constexpr,
    ADDED: gl.constexpr,
    ACTIVATION: gl.constexpr,
) -> None:
    """As `matmul.finish_tile`."""
    bias, residual, out, residual_stride, scale = epilogue
    row_count, outputs, _ = sizes
    if BIASED:
        columns = first + gl.arange(0, BLOCK, gl.SliceLayout(0, SUMS_LAYOUT))
        sums += gl.load(bias + columns, columns < outputs, 0.0)[None, :]
    if GATED:
        gate, up = sums.reshape(GROUP_ROWS, BLOCK // 2, 2).split()
        result = activate(gate, up, ACTIVATION)
        first, outputs = first // 2, outputs // 2
    else:
        result = sums * scale
    WIDTH: gl.constexpr = result.shape[1]
    COALESCED: gl.constexpr = gl.BlockedLayout([1, 8], [256 // WIDTH, WIDTH // 8], [4, 1], [1, 0])
    # An fp32 result fills whole sectors as it lies.
    LAYOUT: gl.constexpr = SUMS_LAYOUT if out.dtype.element_ty == gl.float32 else COALESCED
    rows = (first_row + gl.arange(0, GROUP_ROWS, gl.SliceLayout(1, LAYOUT))).to(gl.int64)[:, None]
    targets = gl.multiple_of(first, WIDTH) + gl.arange(0, WIDTH, gl.SliceLayout(0, LAYOUT))[None, :]
    outputs = gl.multiple_of(outputs, BLOCK)
    inside = (rows < row_count) & (targets < outputs)
    if ADDED:
        added = gl.load(
            residual + rows * gl.multiple_of(residual_stride, 16) + targets, inside, 0.0
        )
        result += gl.convert_layout(added, SUMS_LAYOUT).to(gl.float32)
    gl.store(
        out + rows * outputs + targets,
        gl.convert_layout(result.to(out.dtype.element_ty), LAYOUT),
        inside,
    )


@gluon.jit
def _multiply(
    ring: gl.tuple,
    sizes: gl.tuple,
    scaling: gl.tuple,
    epilogue: gl.tuple,
    GROUP: gl.constexpr,
    BIASED: gl.constexpr,
    GATED: gl.constexpr,
    ADDED: gl.constexpr,
    ACTIVATION: gl.constexpr,
) -> None:
    x_tiles, weight_tiles, filled, emptied = ring
    row_count, outputs, blocks = sizes
    x_scales, x_scale_stride, scales, scale_stride = scaling
    STAGES: gl.constexpr = x_tiles.shape[0]
    row_tiles, output_tiles = gl.cdiv(row_count, ROWS), gl.cdiv(outputs, OUTPUTS)
    count = 0
    for index in range(gl.program_id(0), row_tiles * output_tiles, gl.num_programs(0)):
        row_tile, output_tile = locate_tile(index, row_tiles, output_tiles)
        first_row, first = row_tile * ROWS + GROUP * GROUP_ROWS, output_tile * OUTPUTS
        rows = first_row + gl.arange(0, GROUP_ROWS, gl.SliceLayout(1, SUMS_LAYOUT))
        # A tile has two scales for each block: those of gate and up, or of its two halves.
        pair = 2 * output_tile, gl.minimum(2 * output_tile + 1, outputs // BLOCK - 1)
        upcoming = gl.load(x_scales + rows), gl.load(scales + pair[0]), gl.load(scales + pair[1])
        zeros = gl.zeros((GROUP_ROWS, BLOCK), gl.float32, SUMS_LAYOUT)
        left, right = zeros, zeros
        for block in range(blocks):
            row_scales, one, other = upcoming
            following = gl.minimum(block + 1, blocks - 1)
            upcoming = (
                gl.load(x_scales + following * x_scale_stride + rows),
                gl.load(scales + following * scale_stride + pair[0]),
                gl.load(scales + following * scale_stride + pair[1]),
            )
            stage, phase = count % STAGES, count // STAGES & 1
            x_tile = x_tiles.index(stage).slice(GROUP * GROUP_ROWS, GROUP_ROWS)
            weights = weight_tiles.index(stage)
            mbarrier.wait(filled.index(stage), phase)
            product = hopper.warpgroup_mma(
                x_tile, weights.slice(0, BLOCK).permute((1, 0)), zeros, use_acc=False
            )
            left = _add_product(left, product, row_scales, one, other, GATED)
            # This passes at once. It is a loop, so ptxas cannot start the next product before it.
            mbarrier.wait(filled.index(stage), phase)
            product = hopper.warpgroup_mma(
                x_tile, weights.slice(BLOCK, BLOCK).permute((1, 0)), zeros, use_acc=False
            )
            mbarrier.arrive(emptied.index(stage))
            right = _add_product(right, product, row_scales, one if GATED else other, other, GATED)
            count += 1
        _finish(left, epilogue, first_row, first, sizes, BIASED, GATED, ADDED, ACTIVATION)
        _finish(right, epilogue, first_row, first + BLOCK, sizes, BIASED, GATED, ADDED, ACTIVATION)


@gluon.jit(do_not_specialize=["row_count"])
def fp8_hopper_matmul(
    x: tma.tensor_descriptor,
    weight: tma.tensor_descriptor,
    x_scales: gl.tensor,
    scales: gl.tensor,
    bias: gl.tensor,
    residual: gl.tensor,
    out: gl.tensor,
    row_count: gl.tensor,
    outputs: gl.tensor,
    blocks: gl.tensor,
    x_scale_stride: gl.tensor,
    scale_stride: gl.tensor,
    residual_stride: gl.tensor,
    scale: gl.tensor,
    STAGES: gl.constexpr,
    BIASED: gl.constexpr,
    GATED: gl.constexpr,
    ADDED: gl.constexpr,
    ACTIVATION: gl.constexpr,
    DEPENDENT: gl.constexpr,
) -> None:
    filled = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    emptied = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(filled.index(stage), 1)
        mbarrier.init(emptied.index(stage), 2)
    ring = (
        gl.allocate_shared_memory(x.dtype, [STAGES, ROWS, BLOCK], x.layout),
        gl.allocate_shared_memory(x.dtype, [STAGES, OUTPUTS, BLOCK], weight.layout),
        filled,
        emptied,
    )
    sizes = (row_count, outputs, blocks)
    scaling = (x_scales, x_scale_stride, scales, scale_stride)
    epilogue = (bias, residual, out, residual_stride, scale)
    wait(DEPENDENT)
    gl.warp_specialize(
        [
            (_multiply, (ring, sizes, scaling, epilogue, 0, BIASED, GATED, ADDED, ACTIVATION)),
            (_multiply, (ring, sizes, scaling, epilogue, 1, BIASED, GATED, ADDED, ACTIVATION)),
            (_load, (x, weight, ring, sizes)),
        ],
        [4, 1],
        [240, 24],
    )


def fits(matrix: Matrix) -> bool:
    """Blocks of outputs must share their scales. Two rare epilogues are left to fp8.py."""
    return matrix.shares_scales and not (matrix.epilogue.soft_cap or matrix.epilogue.gating)


def multiply(
    launch: Launcher, x: Fp8Rows, matrix: Matrix, out: Tensor, residual: Tensor | None, stages: int
) -> None:
    assert matrix.scales is not None
    tiles = ceil_div(len(out), ROWS.value) * ceil_div(matrix.outputs, OUTPUTS.value)
    codes = matrix.values.view(torch.float8_e4m3fn)
    launch(
        fp8_hopper_matmul,
        (min(tiles, launch.chip.processors),),
        TensorDescriptor.from_tensor(x.codes, [ROWS.value, BLOCK.value], SHARED_LAYOUT),
        TensorDescriptor.from_tensor(codes, [OUTPUTS.value, BLOCK.value], SHARED_LAYOUT),
        x.scales,
        matrix.scales,
        out if matrix.bias is None else matrix.bias,  # A partition takes no None.
        out if residual is None else residual,
        out,
        len(out),
        matrix.outputs,
        len(x.scales),
        x.scales.stride(0),
        matrix.scale_stride,
        0 if residual is None else residual.stride(0),
        float(matrix.epilogue.scale),
        STAGES=stages,
        BIASED=matrix.bias is not None,
        GATED=matrix.gated,
        ADDED=residual is not None,
        ACTIVATION=matrix.epilogue.activation or Activation(),
    )
