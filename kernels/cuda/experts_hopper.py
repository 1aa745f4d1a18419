"""matmul.py's product for many rows of narrow experts' `down` on Hopper: a grouped GEMM in Gluon.

It is persistent and warp-specialised. One warp group gathers rows and has the copy engine fetch
weights, and runs on into the next tile while the other two store the last. The sums are so short
that a program for each tile spends much of its time starting and ending. They and their order are
matmul.py's.
"""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from replique.kernels.cuda import routing
from replique.kernels.cuda.launch import ALIGNMENT, Launcher, ceil_div
from replique.kernels.cuda.matmul import locate_tile, split_columns
from replique.kernels.cuda.primitives import wait
from replique.kernels.cuda.tiles import Tile
from replique.kernels.cuda.weights import Matrix
from replique.kernels.experts import Routes
from replique.kernels.linear import Epilogue

ROWS = gl.constexpr(128)
OUTPUTS = gl.constexpr(256)
DEPTH = gl.constexpr(64)
GROUP_ROWS = gl.constexpr(64)
"""Of one warp group."""
GROUP_THREADS = gl.constexpr(128)
MOST_INPUTS = 1536
SHARED_LAYOUT = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=2)
GATHER_LAYOUT = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
SUMS_LAYOUT = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 256, 16]))
STORED_LAYOUT = gl.constexpr(gl.BlockedLayout([1, 4], [4, 8], [4, 1], [1, 0]))


@gluon.jit
def _load(
    x: gl.tensor, weight: tma.tensor_descriptor, ring: gl.tuple, routes: gl.tuple, sizes: gl.tuple
) -> None:
    x_tiles, weight_tiles, filled, emptied = ring
    pairs, tile_experts = routes
    row_tiles, outputs, inputs = sizes
    STAGES: gl.constexpr = x_tiles.shape[0]
    output_tiles, inputs = gl.cdiv(outputs, OUTPUTS), gl.multiple_of(inputs, DEPTH)
    places = gl.arange(0, ROWS, gl.SliceLayout(1, GATHER_LAYOUT))
    columns = gl.arange(0, DEPTH, gl.SliceLayout(0, GATHER_LAYOUT))[None, :]
    count = 0
    for index in range(gl.program_id(0), row_tiles * output_tiles, gl.num_programs(0)):
        row_tile, output_tile = locate_tile(index, row_tiles, output_tiles)
        expert = gl.load(tile_experts + row_tile)
        rows = gl.load(pairs + row_tile * ROWS + places)[:, None]
        sources = x + rows.to(gl.int64) * inputs + columns
        for start in range(0, gl.where(expert < 0, 0, inputs), DEPTH):
            stage = count % STAGES
            mbarrier.wait(emptied.index(stage), (count // STAGES & 1) ^ 1)
            arrival = filled.index(stage)
            mbarrier.expect(arrival, weight.block_type.nbytes)
            place = [expert * outputs + output_tile * OUTPUTS, start]
            tma.async_copy_global_to_shared(weight, place, arrival, weight_tiles.index(stage))
            async_copy.async_copy_global_to_shared(x_tiles.index(stage), sources + start, rows >= 0)
            async_copy.mbarrier_arrive(arrival, increment_count=False)
            count += 1


@gluon.jit
def _multiply(
    ring: gl.tuple,
    routes: gl.tuple,
    sizes: gl.tuple,
    out: gl.tensor,
    GROUP: gl.constexpr,
    STRIPS: gl.constexpr,
) -> None:
    x_tiles, weight_tiles, filled, emptied = ring
    pairs, tile_experts = routes
    row_tiles, outputs, inputs = sizes
    STAGES: gl.constexpr = x_tiles.shape[0]
    WIDTH: gl.constexpr = OUTPUTS // STRIPS
    output_tiles, outputs = gl.cdiv(outputs, OUTPUTS), gl.multiple_of(outputs, 16)
    places = gl.arange(0, GROUP_ROWS, gl.SliceLayout(1, STORED_LAYOUT))[:, None]
    columns = gl.arange(0, WIDTH, gl.SliceLayout(0, STORED_LAYOUT))[None, :]
    count = 0
    for index in range(gl.program_id(0), row_tiles * output_tiles, gl.num_programs(0)):
        row_tile, output_tile = locate_tile(index, row_tiles, output_tiles)
        own_pairs = pairs + row_tile * ROWS + GROUP * GROUP_ROWS
        expert, first_pair = gl.load(tile_experts + row_tile), gl.load(own_pairs)
        rows, steps = gl.load(own_pairs + places), gl.where(expert < 0, 0, inputs // DEPTH)
        if (expert < 0) | (first_pair < 0):  # This group's rows are all padding.
            for _ in range(steps):
                mbarrier.wait(filled.index(count % STAGES), count // STAGES & 1)
                gl.thread_barrier()  # One thread arrives for all.
                mbarrier.arrive(emptied.index(count % STAGES))
                count += 1
        else:
            zeros = gl.zeros((GROUP_ROWS, OUTPUTS), gl.float32, SUMS_LAYOUT)
            pending = hopper.warpgroup_mma_init(zeros)
            for step in range(steps):
                stage = count % STAGES
                mbarrier.wait(filled.index(stage), count // STAGES & 1)
                x_tile = x_tiles.index(stage).slice(GROUP * GROUP_ROWS, GROUP_ROWS)
                weight_tile = weight_tiles.index(stage).permute((1, 0))
                pending = hopper.warpgroup_mma(x_tile, weight_tile, pending, is_async=True)
                pending = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(1, [pending]))
                mbarrier.arrive(emptied.index((count + STAGES - 1) % STAGES), pred=step > 0)
                count += 1
            strips = split_columns(hopper.warpgroup_mma_wait(0, [pending]), STRIPS)
            mbarrier.arrive(emptied.index((count - 1) % STAGES))
            for strip in gl.static_range(STRIPS):
                targets = output_tile * OUTPUTS + strip * WIDTH + columns
                gl.store(
                    out + rows.to(gl.int64) * outputs + targets,
                    gl.convert_layout(strips[strip], STORED_LAYOUT),
                    (rows >= 0) & (targets < outputs),
                )


@gluon.jit(do_not_specialize=["tile_experts", "row_tiles"])
def experts_hopper_matmul(
    x: gl.tensor,
    weight: tma.tensor_descriptor,
    out: gl.tensor,
    pairs: gl.tensor,
    tile_experts: gl.tensor,
    row_tiles: gl.tensor,
    outputs: gl.tensor,
    inputs: gl.tensor,
    STAGES: gl.constexpr,
    STRIPS: gl.constexpr,
    DEPENDENT: gl.constexpr,
) -> None:
    """Row r of the result is row r of x times the expert of r's tile."""
    filled = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    emptied = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(filled.index(stage), GROUP_THREADS + 1)  # The gathers, and the copy engine.
        mbarrier.init(emptied.index(stage), 2)
    ring = (
        gl.allocate_shared_memory(weight.dtype, [STAGES, ROWS, DEPTH], weight.layout),
        gl.allocate_shared_memory(weight.dtype, [STAGES, OUTPUTS, DEPTH], weight.layout),
        filled,
        emptied,
    )
    routes, sizes = (pairs, tile_experts), (row_tiles, outputs, inputs)
    wait(DEPENDENT)
    gl.warp_specialize(
        [
            (_multiply, (ring, routes, sizes, out, 0, STRIPS)),
            (_multiply, (ring, routes, sizes, out, 1, STRIPS)),
            (_load, (x, weight, ring, routes, sizes)),
        ],
        [4, 4],
        [216, 72],
    )


def fits(matrix: Matrix) -> bool:
    plain = matrix.epilogue == Epilogue(float32=True) and matrix.bias is None
    whole = not (matrix.inputs % DEPTH.value or matrix.outputs % ALIGNMENT)
    return plain and whole and matrix.inputs <= MOST_INPUTS


def multiply(
    launch: Launcher, x: Tensor, matrix: Matrix, out: Tensor, routes: Routes, tile: Tile
) -> None:
    pairs, tile_experts = routing.group(launch, routes, matrix.experts, ROWS.value)
    tiles = len(tile_experts) * ceil_div(matrix.outputs, OUTPUTS.value)
    launch(
        experts_hopper_matmul,
        (min(tiles, launch.chip.processors),),
        x,
        TensorDescriptor.from_tensor(matrix.values, [OUTPUTS.value, DEPTH.value], SHARED_LAYOUT),
        *(out, pairs, tile_experts, len(tile_experts), matrix.outputs, matrix.inputs),
        STAGES=tile.stages,
        STRIPS=tile.strips,
    )
