"""Mixture of experts: top-k routing, grouping rows by expert, and summing the results.

A pair is one row with one of its experts. Nothing here tells the host how the pairs fell, so a
layer can be captured in a graph.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from replique.kernels.cuda.launch import Launcher, ceil_div, power_of_two
from replique.kernels.cuda.primitives import await_inputs, ranked, ranked_id
from replique.kernels.experts import Routes, Routing

BLOCK = tl.constexpr(1024)


@triton.jit(do_not_specialize=["logits", "count", "top_k", "renormalize"])
def _route(
    logits: tl.tensor,
    experts: tl.tensor,
    weights: tl.tensor,
    count: tl.tensor,
    top_k: tl.tensor,
    renormalize: tl.tensor,
    EXPERTS: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    await_inputs(DEPENDENT)
    row = tl.program_id(0).to(tl.int64)
    ids = tl.arange(0, EXPERTS)
    scores = tl.load(logits + row * count + ids, ids < count, -float("inf"))
    keys = tl.where(ids < count, ranked(scores, ids), 0)
    places = tl.full((EXPERTS,), -1, tl.int32)
    for place in range(top_k):
        best = ids == ranked_id(tl.max(keys))
        places = tl.where(best, place, places)
        keys = tl.where(best, 0, keys)
    chosen = places >= 0
    exps = tl.exp(scores - tl.max(scores))
    total = tl.sum(tl.where(chosen | (renormalize == 0), exps, 0.0))
    tl.store(experts + row * top_k + places, ids, chosen)
    tl.store(weights + row * top_k + places, exps / total, chosen)


def route(launch: Launcher, logits: Tensor, routing: Routing) -> Routes:
    (rows, count), top_k = logits.shape, routing.top_k
    experts = launch.empty(rows, top_k, dtype=torch.int32)
    weights = launch.empty(rows, top_k, dtype=torch.float32)
    arguments = (logits.contiguous(), experts, weights, count, top_k, int(routing.renormalize))
    launch(_route, (rows,), *arguments, warps=1, EXPERTS=_padded(count))
    return Routes(experts, weights)


@triton.jit(do_not_specialize=["experts", "count", "tiles", "tile_rows"])
def _group(
    experts: tl.tensor,
    pairs: tl.tensor,
    tile_experts: tl.tensor,
    count: tl.tensor,
    tiles: tl.tensor,
    tile_rows: tl.tensor,
    EXPERTS: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """A counting sort, in which each program places the pairs of one expert."""
    await_inputs(DEPENDENT)
    expert = tl.program_id(0)
    ids = tl.arange(0, EXPERTS)
    lanes = tl.arange(0, BLOCK)
    sizes = tl.zeros((EXPERTS,), tl.int32)
    for start in range(0, count, BLOCK):
        inside = start + lanes < count
        sizes += tl.histogram(tl.load(experts + start + lanes, inside, 0), EXPERTS, inside)
    spans = tl.cdiv(sizes, tile_rows)
    first = tl.sum(tl.where(ids < expert, spans, 0))
    end = tl.sum(tl.where(ids <= expert, spans, 0))

    filled = first * tile_rows
    for start in range(0, count, BLOCK):
        mine = tl.load(experts + start + lanes, start + lanes < count, -1) == expert
        tl.store(pairs + filled + tl.cumsum(mine.to(tl.int32)) - 1, start + lanes, mine)
        filled += tl.sum(mine.to(tl.int32))
    tl.store(pairs + filled + lanes, -1, filled + lanes < end * tile_rows)

    last = tl.where(expert == tl.num_programs(0) - 1, tiles, end)
    for start in range(first, last, BLOCK):
        indices = start + lanes
        tl.store(tile_experts + indices, tl.where(indices < end, expert, -1), indices < last)


def group(launch: Launcher, experts: Tensor, total: int, tile_rows: int) -> tuple[Tensor, Tensor]:
    """The pairs in tiles of one expert each, and each tile's expert. Both are padded with -1."""
    count = experts.numel()
    tiles = (count + min(count, total) * (tile_rows - 1)) // tile_rows
    pairs = launch.empty(tiles * tile_rows, dtype=torch.int32)
    tile_experts = launch.empty(tiles, dtype=torch.int32)
    arguments = (experts, pairs, tile_experts, count, tiles, tile_rows)
    launch(_group, (total,), *arguments, warps=8, EXPERTS=_padded(total))
    return pairs, tile_experts


@triton.jit(do_not_specialize=["weights", "residual", "residual_stride", "top_k"])
def _combine(
    results: tl.tensor,
    weights: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    residual_stride: tl.tensor,
    width: tl.tensor,
    top_k: tl.tensor,
    scale: tl.tensor,
    DEPENDENT: tl.constexpr,
) -> None:
    """A row's experts are summed in fp32, in the order in which they were chosen."""
    await_inputs(DEPENDENT)
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < width
    base = tl.load(residual + row * residual_stride + columns, inside, 0.0).to(tl.float32)
    total = tl.zeros((BLOCK,), tl.float32)
    for place in range(top_k):
        pair = row * top_k + place
        total += tl.load(weights + pair) * tl.load(results + pair * width + columns, inside, 0.0)
    tl.store(out + row * width + columns, base + total * scale, inside)


def combine(
    launch: Launcher, results: Tensor, weights: Tensor, residual: Tensor, scale: float
) -> Tensor:
    rows, width = residual.shape
    out = launch.empty(rows, width, dtype=residual.dtype)
    tensors = (results, weights.contiguous(), residual, out)
    grid = (rows, ceil_div(width, BLOCK.value))
    launch(_combine, grid, *tensors, residual.stride(0), width, weights.shape[1], float(scale))
    return out


def _padded(experts: int) -> int:
    return max(power_of_two(experts), 32)
