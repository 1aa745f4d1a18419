"""paged_attention.py for chunks on Hopper: a persistent, warp-specialised kernel, in Gluon.

One warp feeds a ring of pages through the copy engine, and two warp groups read each page, which
halves the traffic from L2. As in FlashAttention-3, a group weighs one page's scores while the
tensor cores multiply the last page's values. The sums and their order are paged_attention.py's.
"""

from typing import Any

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from replique.kernels.cuda.attention_jobs import END_PAGE, FIELDS, POSITION, ROW, SLOT, TOKENS
from replique.kernels.cuda.attention_plan import ChunkJobs
from replique.kernels.cuda.cache import PAGE, Pages
from replique.kernels.cuda.launch import Launcher
from replique.kernels.cuda.online_softmax import (
    FLOOR,
    add_sinks,
    hide_unseen,
    merge,
    normalize,
    weigh,
)
from replique.kernels.cuda.primitives import wait
from replique.kernels.cuda.segments import segment_shift

DIM = gl.constexpr(128)
"""Smaller heads are no quicker here, and wider ones do not fit in registers."""
GROUP_ROWS = gl.constexpr(64)
"""Of one warp group."""
SHARED_LAYOUT = gl.constexpr(gl.NVMMASharedLayout(128, element_bitwidth=16, rank=2))
SCORES = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16]))
SUMS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, DIM.value, 16]))
ROWS = gl.constexpr(gl.SliceLayout(1, SUMS.value))
COALESCED = gl.constexpr(gl.BlockedLayout([1, 8], [2, 16], [4, 1], [1, 0]))
THREAD_SUMS = gl.constexpr(64)
"""A thread's share of `SUMS`. It has two rows, whose columns alternate in pairs."""


def _rescale_assembly(count: int) -> str:
    """Its operands are `count` results, as many sums, and each one's factor."""
    factors = 2 * count
    return f"""{{
        .reg .pred stands;
        {" ".join(f"mov.b32 ${index}, ${count + index};" for index in range(count))}
        setp.eq.f32 stands, ${factors}, 1.0;
        setp.eq.and.f32 stands, ${factors + 2}, 1.0, stands;
        vote.sync.all.pred stands, stands, 0xffffffff;
        @stands bra.uni DONE;
        {" ".join(f"mul.rn.f32 ${index}, ${index}, ${factors + index};" for index in range(count))}
        DONE:
    }}"""


RESCALE = gl.constexpr(_rescale_assembly(THREAD_SUMS.value))
RESCALE_OPERANDS = gl.constexpr(("=f," * THREAD_SUMS.value + "f,f," * THREAD_SUMS.value)[:-1])


@gluon.jit
def _pages_of(job: gl.tensor, window: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    return gl.maximum(gl.load(job + POSITION) - window + 1, 0) // PAGE, gl.load(job + END_PAGE)


@gluon.jit
def _load(
    keys: tma.tensor_descriptor,
    values: tma.tensor_descriptor,
    ring: gl.tuple,
    work: gl.tuple,
    paging: gl.tuple,
    SHAPE: gl.constexpr,
) -> None:
    key_pages, value_pages, filled, emptied = ring
    jobs, tasks, window = work
    page_table, table_stride, page_rows = paging
    STAGES: gl.constexpr = key_pages.shape[0]
    count = 0
    for task in range(gl.program_id(0), tasks, gl.num_programs(0)):
        job = jobs + task // SHAPE.kv_heads * FIELDS
        pages = page_table + gl.load(job + SLOT).to(gl.int64) * table_stride
        first_page, end_page = _pages_of(job, window)
        block = gl.load(pages + first_page)
        for page in range(first_page, end_page):
            place = [block * page_rows + task % SHAPE.kv_heads * PAGE, 0]
            block = gl.load(pages + gl.minimum(page + 1, end_page - 1))
            stage = count % STAGES
            mbarrier.wait(emptied.index(stage), (count // STAGES & 1) ^ 1)
            arrival = filled.index(stage)
            mbarrier.expect(arrival, 2 * PAGE * DIM * 2)
            tma.async_copy_global_to_shared(keys, place, arrival, key_pages.index(stage))
            tma.async_copy_global_to_shared(values, place, arrival, value_pages.index(stage))
            count += 1


@gluon.jit
def _start_scores(
    query: gl.shared_memory_descriptor, ring: gl.tuple, count: gl.tensor
) -> gl.tensor:
    key_pages, _, filled, _ = ring
    STAGES: gl.constexpr = key_pages.shape[0]
    mbarrier.wait(filled.index(count % STAGES), count // STAGES & 1)
    key = key_pages.index(count % STAGES).permute((1, 0))
    zeros = gl.zeros((GROUP_ROWS, PAGE), gl.float32, SCORES)
    return hopper.warpgroup_mma(query, key, zeros, use_acc=False, is_async=True)


@gluon.jit
def _masked(scores: gl.tensor, page: gl.tensor, view: gl.tuple) -> gl.tensor:
    position, size, tokens, window = view
    start = page * PAGE
    if (start + PAGE - 1 > position) | (position + size - start > window):
        columns = gl.arange(0, PAGE, gl.SliceLayout(0, SCORES))[None, :]
        scores = hide_unseen(scores, (position - start + tokens)[:, None] - columns, window)
    return scores


@gluon.jit
def _rescaled(acc: gl.tensor, rescale: gl.tensor) -> gl.tensor:
    """A warp skips this while its rows' maxima stand, as they mostly do in a long segment.

    The branch also keeps ptxas from moving it ahead of the scores' product, which should hide it.
    """
    factors = gl.convert_layout(rescale, ROWS)[:, None]
    return gl.inline_asm_elementwise(
        RESCALE, RESCALE_OPERANDS, [acc, factors], gl.float32, is_pure=False, pack=THREAD_SUMS
    )


@gluon.jit
def _segment(
    query: gl.shared_memory_descriptor,
    ring: gl.tuple,
    count: gl.tensor,
    first_page: gl.tensor,
    end_page: gl.tensor,
    view: gl.tuple,
    scale: gl.tensor,
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """The softmax over pages of one segment. `count` pages have gone through the ring before."""
    _, value_pages, filled, emptied = ring
    STAGES: gl.constexpr = value_pages.shape[0]
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, SUMS, 2)
    row_max = gl.full((GROUP_ROWS,), FLOOR, gl.float32, gl.SliceLayout(1, SCORES))
    acc = gl.zeros((GROUP_ROWS, DIM), gl.float32, SUMS)
    scores = hopper.warpgroup_mma_wait(0, [_start_scores(query, ring, count)])
    probs, row_max, _rescale = weigh(_masked(scores, first_page, view), row_max, scale)
    row_sum, rescale = gl.sum(probs, 1), gl.full_like(row_max, 1.0)
    weights = gl.convert_layout(probs.to(value_pages.dtype), OPERAND)
    for page in range(first_page + 1, end_page):
        upcoming = _start_scores(query, ring, count + 1)
        value = value_pages.index(count % STAGES)
        product = hopper.warpgroup_mma(weights, value, _rescaled(acc, rescale), is_async=True)
        scores = hopper.warpgroup_mma_wait(1, [upcoming])
        probs, row_max, rescale = weigh(_masked(scores, page, view), row_max, scale)
        row_sum = gl.fma(row_sum, rescale, gl.sum(probs, 1))
        # This has long arrived. Waiting again keeps ptxas from moving the softmax past the product.
        mbarrier.wait(filled.index(count % STAGES), count // STAGES & 1)
        acc, weights, row_sum = hopper.warpgroup_mma_wait(0, [product, weights, row_sum])
        mbarrier.arrive(emptied.index(count % STAGES))
        weights = gl.convert_layout(probs.to(value_pages.dtype), OPERAND)
        count += 1
    acc *= gl.convert_layout(rescale, ROWS)[:, None]
    acc = hopper.warpgroup_mma(weights, value_pages.index(count % STAGES), acc)
    mbarrier.arrive(emptied.index(count % STAGES))
    return gl.convert_layout(row_max, ROWS), gl.convert_layout(row_sum, ROWS), acc


@gluon.jit
def _run_jobs(
    ring: gl.tuple,
    work: gl.tuple,
    tensors: gl.tuple,
    FIRST_ROW: gl.constexpr,
    SHAPE: gl.constexpr,
    SINKS: gl.constexpr,
) -> None:
    jobs, tasks, window = work
    queries, sinks, out, scale = tensors
    GROUP: gl.constexpr = SHAPE.query_heads // SHAPE.kv_heads
    # It holds the queries, which would not fit in registers, and then the result.
    staged = gl.allocate_shared_memory(queries.dtype.element_ty, [GROUP_ROWS, DIM], SHARED_LAYOUT)
    count = 0
    for task in range(gl.program_id(0), tasks, gl.num_programs(0)):
        job, first_head = jobs + task // SHAPE.kv_heads * FIELDS, task % SHAPE.kv_heads * GROUP
        size, position = gl.load(job + TOKENS), gl.load(job + POSITION)
        page, end_page = _pages_of(job, window)
        origin = (gl.load(job + ROW).to(gl.int64) * SHAPE.query_heads + first_head) * DIM
        rows = FIRST_ROW + gl.arange(0, GROUP_ROWS, gl.SliceLayout(1, COALESCED))[:, None]
        dims = gl.arange(0, DIM, gl.SliceLayout(0, COALESCED))[None, :]
        offsets = (rows // GROUP * SHAPE.query_heads + rows % GROUP) * DIM + dims
        staged.store(gl.load(queries + origin + offsets, rows // GROUP < size, 0.0))
        hopper.fence_async_shared()
        gl.thread_barrier()
        tokens = (FIRST_ROW + gl.arange(0, GROUP_ROWS, gl.SliceLayout(1, SCORES))) // GROUP
        view = (position, size, tokens, window)

        total_max = gl.full((GROUP_ROWS,), FLOOR, gl.float32, ROWS)
        total_sum = gl.zeros((GROUP_ROWS,), gl.float32, ROWS)
        total_acc = gl.zeros((GROUP_ROWS, DIM), gl.float32, SUMS)
        while page < end_page:
            end = gl.minimum((page | (1 << segment_shift(page)) - 1) + 1, end_page)
            row_max, row_sum, acc = _segment(staged, ring, count, page, end, view, scale)
            total_max, total_sum, total_acc = merge(
                total_max, total_sum, total_acc, row_max, row_sum, acc
            )
            count += end - page
            page = end

        if SINKS:
            heads = first_head + (FIRST_ROW + gl.arange(0, GROUP_ROWS, ROWS)) % GROUP
            total_sum = add_sinks(total_max, total_sum, gl.load(sinks + heads))
        result = normalize(total_sum, total_acc, None).to(out.dtype.element_ty)
        gl.thread_barrier()
        staged.store(result)
        gl.store(out + origin + offsets, staged.load(COALESCED), rows // GROUP < size)


@gluon.jit(do_not_specialize=["page_table", "table_stride", "page_rows", "window", "tasks"])
def attend_chunks(
    queries: gl.tensor,
    keys: tma.tensor_descriptor,
    values: tma.tensor_descriptor,
    sinks: gl.tensor,
    out: gl.tensor,
    page_table: gl.tensor,
    table_stride: gl.tensor,
    page_rows: gl.tensor,
    window: gl.tensor,
    scale: gl.tensor,
    jobs: gl.tensor,
    tasks: gl.tensor,
    SHAPE: gl.constexpr,
    STAGES: gl.constexpr,
    SINKS: gl.constexpr,
    DEPENDENT: gl.constexpr,
) -> None:
    filled = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    emptied = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(filled.index(stage), 1)
        mbarrier.init(emptied.index(stage), 2)
    ring = (
        gl.allocate_shared_memory(keys.dtype, [STAGES, PAGE, DIM], keys.layout),
        gl.allocate_shared_memory(keys.dtype, [STAGES, PAGE, DIM], keys.layout),
        filled,
        emptied,
    )
    work, tensors = (jobs, tasks, window), (queries, sinks, out, scale)
    wait(DEPENDENT)
    gl.warp_specialize(
        [
            (_run_jobs, (ring, work, tensors, 0, SHAPE, SINKS)),
            (_run_jobs, (ring, work, tensors, GROUP_ROWS, SHAPE, SINKS)),
            (_load, (keys, values, ring, work, (page_table, table_stride, page_rows), SHAPE)),
        ],
        [4, 1],
        [232, 40],
    )


def attend(
    launch: Launcher,
    queries: Tensor,
    cache: Pages,
    chunks: ChunkJobs,
    sinks: Tensor | None,
    out: Tensor,
    settings: tuple[Any, ...],
) -> None:
    shape = cache.spec.shape
    tasks, block = len(chunks.jobs) * shape.kv_heads, [PAGE.value, shape.head_dim]
    launch(
        attend_chunks,
        (min(tasks, launch.chip.processors),),
        queries,
        TensorDescriptor.from_tensor(cache.keys, block, SHARED_LAYOUT.value),
        TensorDescriptor.from_tensor(cache.values, block, SHARED_LAYOUT.value),
        out if sinks is None else sinks,  # A partition takes no None.
        out,
        *settings,
        chunks.jobs,
        tasks,
        SHAPE=shape,
        STAGES=chunks.tile.stages,
        SINKS=sinks is not None,
    )
