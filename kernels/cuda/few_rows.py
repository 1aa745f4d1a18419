"""matmul.py's product for a few rows on Hopper, in Gluon. The sums and their order are the same.

Such a product is as quick as its weight can be read, and a kernel that begins to read once its rows
are ready leaves memory idle for microseconds. This one has the copy engine fill a ring in shared
memory while the kernels ahead of it still run. Each warp takes 16 outputs through `mma`, so even a
small weight is spread over all the processors without splitting a sum.
"""

from typing import Any

import triton
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from replique.kernels.cuda import few_rows_tiles, routing
from replique.kernels.cuda.launch import Launcher, ceil_div
from replique.kernels.cuda.primitives import activate, publish, release, release_if, soft_cap, wait
from replique.kernels.cuda.routing import Choice, rank_experts, store_routes
from replique.kernels.cuda.tiles import Tile
from replique.kernels.cuda.unpack import unpack
from replique.kernels.cuda.weights import Matrix
from replique.kernels.experts import Routes

RUN_WORDS = 128
"""The copy engine is slow on short rows, so it sees a block's words in runs of this many."""
X_STAGES = gl.constexpr(few_rows_tiles.X_STAGES)
X_LAYOUT = gl.constexpr(gl.SwizzledSharedLayout(8, 1, 8, [1, 0]))


@gluon.jit
def _fetch_weights(
    weight: tma.tensor_descriptor,
    groups: tma.tensor_descriptor,
    first: gl.tensor,
    ring: gl.tuple,
    step: gl.tensor,
    wanted: gl.tensor,
) -> None:
    weight_tiles, group_tiles, filled = ring
    stage = step % filled.shape[0]
    arrival, blocks = filled.index(stage), step * weight.block_shape[0]
    if groups is None:
        mbarrier.expect(arrival, weight.block_type.nbytes, wanted)
        place = [blocks, first, 0]
    else:
        mbarrier.expect(arrival, weight.block_type.nbytes + groups.block_type.nbytes, wanted)
        own_groups = [step * groups.block_shape[0], first]
        tma.async_copy_global_to_shared(
            groups, own_groups, arrival, group_tiles.index(stage), wanted
        )
        place = [blocks, first // (groups.block_shape[1] // weight.block_shape[1]), 0]
    tma.async_copy_global_to_shared(weight, place, arrival, weight_tiles.index(stage), wanted)


@gluon.jit
def _fetch_rows(
    x: gl.tensor, live: gl.tensor, inputs: gl.tensor, x_tiles: gl.tensor, step: gl.tensor
) -> None:
    DEPTH: gl.constexpr = x_tiles.shape[2]
    columns = step * DEPTH + gl.arange(0, DEPTH, gl.SliceLayout(0, x.type.layout))[None, :]
    target = x_tiles.index(step % X_STAGES)
    async_copy.async_copy_global_to_shared(target, x + columns, live & (columns < inputs))
    async_copy.commit_group()


@gluon.jit
def _arange(COUNT: gl.constexpr) -> gl.tensor:
    return gl.arange(0, COUNT)


@gluon.jit
def _read_weights(
    ring: gl.tuple, stage: gl.tensor, DTYPE: gl.constexpr, FORMAT: gl.constexpr
) -> gl.tensor:
    """[outputs, depth], in whatever layout the caller then names."""
    weight_tiles, group_tiles, _ = ring
    values = weight_tiles.index(stage).load(gl.AutoLayout())
    if FORMAT.bits:
        values = values.reshape(values.shape[0], group_tiles.shape[2], FORMAT.block_words)
    values = values.permute(1, 0, 2).reshape(values.shape[1], values.shape[0] * values.shape[2])
    if FORMAT.bits:
        group = group_tiles.index(stage).load(gl.AutoLayout()).permute(1, 0)
        values = unpack(values, group, DTYPE, FORMAT, _arange)
    return values


@gluon.jit
def _multiply(left: gl.tensor, right: gl.tensor, sums: gl.tensor) -> gl.tensor:
    """A thread holds two adjacent inputs. With more, `mma` would take them in another order."""
    left = gl.set_auto_layout(left, gl.DotOperandLayout(0, sums.type.layout, 2))
    right = gl.set_auto_layout(right.permute(1, 0), gl.DotOperandLayout(1, sums.type.layout, 2))
    return mma_v2(left, right, sums)


@gluon.jit(do_not_specialize=["row_count", "fanout", "tile_experts", "lead", "routes_pending"])
def few_rows_matmul(
    x: gl.tensor,
    weight: tma.tensor_descriptor,
    groups: tma.tensor_descriptor,
    bias: gl.tensor,
    residual: gl.tensor,
    out: gl.tensor,
    pairs: gl.tensor,
    tile_experts: gl.tensor,
    row_count: gl.tensor,
    fanout: gl.tensor,
    outputs: gl.tensor,
    inputs: gl.tensor,
    residual_stride: gl.tensor,
    scale: gl.tensor,
    delta: gl.tensor,
    lead: gl.tensor,
    routes_pending: gl.tensor,
    logits: gl.tensor,
    expert_scales: gl.tensor,
    expert_weights: gl.tensor,
    TILE: gl.constexpr,
    FORMAT: gl.constexpr,
    EPILOGUE: gl.constexpr,
    EARLY: gl.constexpr,
    ROUTING: gl.constexpr,
    DEPENDENT: gl.constexpr,
) -> None:
    """One tile a program, with `pairs` and EARLY as in `pointer_matmul`.

    With ROUTING there is one row. Each program finds its expert from the `logits`, and the first
    stores all in `tile_experts`, and their `expert_weights`.
    """
    STAGES: gl.constexpr = TILE.stages
    ROWS: gl.constexpr = TILE.rows
    OUTPUTS: gl.constexpr = TILE.outputs
    DEPTH: gl.constexpr = TILE.depth
    ACTIVATION: gl.constexpr = EPILOGUE.activation
    GATING: gl.constexpr = EPILOGUE.gating
    HEIGHT: gl.constexpr = 8 if TILE.transposed else 16
    WARPS: gl.constexpr = [TILE.warps, 1] if TILE.transposed else [1, TILE.warps]
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([2, 0], WARPS, [16, 8])
    DOWN: gl.constexpr = min(TILE.rows, TILE.warps)
    FETCHED: gl.constexpr = gl.BlockedLayout([1, 8], [1, 32], [DOWN, TILE.warps // DOWN], [1, 0])
    STORED: gl.constexpr = gl.BlockedLayout([1, 2], [8, 4], [1, TILE.warps], [1, 0])
    DTYPE: gl.constexpr = x.dtype.element_ty

    filled = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for each in gl.static_range(STAGES):
        mbarrier.init(filled.index(each), 1)
    BOX: gl.constexpr = weight.block_shape
    weight_tiles = gl.allocate_shared_memory(
        weight.dtype, [STAGES, BOX[0], BOX[1], BOX[2]], weight.layout
    )
    group_tiles = weight_tiles  # A tuple takes no None.
    if groups is not None:
        GROUPS: gl.constexpr = groups.block_shape[0]
        group_tiles = gl.allocate_shared_memory(
            groups.dtype, [STAGES, GROUPS, TILE.outputs], groups.layout
        )
    x_tiles = gl.allocate_shared_memory(DTYPE, [X_STAGES, TILE.rows, TILE.depth], X_LAYOUT)
    ring = (weight_tiles, group_tiles, filled)

    first, first_row = gl.program_id(0) * TILE.outputs, gl.program_id(1) * TILE.rows
    fetched = first_row + gl.arange(0, TILE.rows, gl.SliceLayout(1, FETCHED))[:, None]
    places = gl.arange(0, HEIGHT, gl.SliceLayout(1, STORED))[:, None]
    rows, base = first_row + places, 0
    if pairs is None:
        fetched = gl.where(fetched < row_count, fetched, -1)
        rows = gl.where((rows < row_count) & (places < TILE.rows), rows, -1)
    else:
        if routes_pending:
            wait(DEPENDENT)
        fetched = gl.load(pairs + fetched, cache_modifier=".cg")
        rows = gl.load(pairs + rows, places < TILE.rows, -1, cache_modifier=".cg")
        if ROUTING is None:
            base = gl.load(tile_experts + gl.program_id(1), cache_modifier=".cg") * outputs
            if base < 0:
                return
        else:
            EVERY_WARP: gl.constexpr = gl.BlockedLayout([1, 1], [1, 32], [TILE.warps, 1], [1, 0])
            EXPERTS: gl.constexpr = max(triton.next_power_of_2(ROUTING.experts), 32)
            ids = gl.arange(0, EXPERTS, gl.SliceLayout(0, EVERY_WARP))
            scores, ranks = rank_experts(logits, ids, ROUTING.experts, ROUTING.top_k)
            base = gl.max(gl.where(ranks == gl.program_id(1), ids, 0), 0) * outputs
    steps = gl.cdiv(inputs, TILE.depth)
    for stage in range(gl.minimum(STAGES, steps)):
        _fetch_weights(weight, groups, base + first, ring, stage, True)
    if ROUTING is not None and gl.program_id(0) + gl.program_id(1) == 0:
        store_routes(
            scores, ranks, ids, expert_scales, tile_experts, expert_weights, ROUTING.renormalize
        )
        publish()  # The next product reads them before it waits.
        gl.thread_barrier()
    columns = first + gl.arange(0, TILE.outputs, gl.SliceLayout(0, STORED))[None, :]
    if bias is not None:
        biases = gl.load(bias + base + columns, columns < outputs, 0.0)
    x += (fetched // fanout).to(gl.int64) * inputs
    wait(DEPENDENT and not EARLY)

    for each in gl.static_range(X_STAGES - 1):
        _fetch_rows(x, fetched >= 0, inputs, x_tiles, gl.to_tensor(each))
    if residual is not None:
        inside = (rows >= 0) & (columns < outputs)
        other = gl.load(
            residual + rows * residual_stride + columns, inside, 0.0, cache_modifier=".cg"
        )
    sums = gl.zeros((OUTPUTS, HEIGHT) if TILE.transposed else (HEIGHT, OUTPUTS), gl.float32, SUMS)
    last = gl.maximum(steps - lead, 0)
    for step in range(steps):
        mbarrier.wait(filled.index(step % STAGES), step // STAGES & 1)
        async_copy.wait_group(X_STAGES - 2)
        release_if(step == last, DEPENDENT and not EARLY)
        x_tile = x_tiles.index(step % X_STAGES).load(gl.AutoLayout())[None, :, :]
        x_tile = x_tile.broadcast_to(HEIGHT // ROWS, ROWS, DEPTH).reshape(HEIGHT, DEPTH)
        weight_tile = _read_weights(ring, step % STAGES, DTYPE, FORMAT)
        # The weights go first, as their fence would wait for the rows.
        _fetch_weights(weight, groups, base + first, ring, step + STAGES, step + STAGES < steps)
        _fetch_rows(x, fetched >= 0, inputs, x_tiles, step + X_STAGES - 1)
        if TILE.transposed:
            sums = _multiply(weight_tile, x_tile, sums)
        else:
            sums = _multiply(x_tile, weight_tile, sums)
    async_copy.wait_group(0)  # What follows may reuse the rows' ring.
    wait(DEPENDENT and EARLY)
    release(DEPENDENT and EARLY)

    # As `matmul.finish_tile`, whose loads would add their latency here.
    sums = gl.convert_layout(sums.permute(1, 0) if TILE.transposed else sums, STORED)
    if bias is not None:
        sums += biases
    if delta is not None:  # It has gate and up side by side.
        own = columns if ACTIVATION is None else columns % 2 * (outputs // 2) + columns // 2
        inside = (rows >= 0) & (columns < outputs)
        sums += gl.load(delta + rows * outputs + own, inside, 0.0).to(gl.float32)
    if ACTIVATION is not None:
        gate, up = sums.reshape(HEIGHT, TILE.outputs // 2, 2).split()
        result = gl.convert_layout(activate(gate, up, ACTIVATION), STORED)
        columns = first // 2 + gl.arange(0, TILE.outputs // 2, gl.SliceLayout(0, STORED))[None, :]
        outputs //= 2
    else:
        result = sums * scale
    if EPILOGUE.soft_cap > 0:
        result = soft_cap(result, EPILOGUE.soft_cap)
    if residual is not None:
        if GATING is None:
            result += other.to(gl.float32)
        else:
            result = activate(result, other.to(gl.float32), GATING)
    targets = out + rows.to(gl.int64) * outputs + columns
    gl.store(targets, result.to(out.dtype.element_ty), (rows >= 0) & (columns < outputs))


def multiply(
    launch: Launcher,
    x: Tensor,
    matrix: Matrix,
    out: Tensor,
    residual: Tensor | None,
    routes: Routes | None,
    tile: Tile,
    weight_format: Any,
    delta: Tensor | None,
    early: bool,
    choice: Choice | None,
) -> None:
    pairs, tile_experts, rows, pending = None, None, len(out), False
    if routes is not None:
        # A product that has used them waited for them, before it let any later kernel start.
        pending = tile.rows not in routes.grouped
        pairs, tile_experts = routing.group(launch, routes, matrix.experts, tile.rows)
        rows = len(pairs)
    launch(
        few_rows_matmul,
        (ceil_div(matrix.outputs, tile.outputs), ceil_div(rows, tile.rows)),
        x,
        *_descriptors(matrix, tile),
        matrix.bias,
        residual,
        out,
        pairs,
        tile_experts,
        rows,
        len(out) // len(x),
        matrix.outputs,
        matrix.inputs,
        0 if residual is None else residual.stride(0),
        float(matrix.epilogue.scale),
        delta,
        few_rows_tiles.lead(matrix, tile),
        int(pending),
        *((*choice[:2], routes.weights) if choice and routes else (None,) * 3),
        warps=tile.warps,
        registers=tile.registers,
        TILE=tile,
        FORMAT=weight_format,
        EPILOGUE=matrix.epilogue,
        EARLY=early,
        ROUTING=choice and choice.routing,
    )


def _descriptors(matrix: Matrix, tile: Tile) -> tuple[Any, Any]:
    """Of the weight, as [blocks, outputs or runs, values], and of its groups."""

    def describe(tensor: Tensor, box: list[int], swizzle: int = 0) -> Any:
        layout = gl.NVMMASharedLayout(swizzle, 8 * tensor.itemsize, len(box))
        return TensorDescriptor.from_tensor(tensor, box, layout)

    values = matrix.values
    if matrix.groups is None:
        block = few_rows_tiles.DENSE_BLOCK
        blocks = values.view(len(values), -1, block).transpose(0, 1)
        return describe(blocks, [tile.depth // block, tile.outputs, block], swizzle=128), None
    words = values.shape[-1]
    box = [tile.depth * matrix.bits // (32 * words), tile.outputs * words // RUN_WORDS, RUN_WORDS]
    return (
        describe(values.view(len(values), -1, RUN_WORDS), box),
        describe(matrix.groups, [tile.depth // matrix.group_size, tile.outputs]),
    )
