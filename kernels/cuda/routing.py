"""Mixture of experts: top-k routing, grouping rows by expert, and summing the results.

A pair is one row with one of its experts. Nothing here tells the host how the pairs fell, so a
layer can be captured in a graph.
"""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from replique.kernels.cuda.launch import Launcher, ceil_div, power_of_two
from replique.kernels.cuda.primitives import await_inputs, ordered
from replique.kernels.experts import Routes, Routing

BLOCK = tl.constexpr(1024)
MANY_PAIRS = tl.constexpr(4096)
"""What one step of a loop takes, where pairs are counted in a launch of their own."""


class Choice(NamedTuple):
    """Routing that a product does for itself, which saves a lone row a launch."""

    logits: Tensor
    scales: Tensor | None
    routing: Routing


@triton.jit
def rank_experts(
    logits: tl.tensor, ids: tl.tensor, count: tl.tensor, top_k: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Each expert's score, and its place among the chosen or -1."""
    scores = tl.load(logits + ids, ids < count, -float("inf"))
    keys = tl.where(ids < count, ordered(scores), 0)
    places = ids * 0 - 1
    for place in range(top_k):
        # Two reductions of 32 bits are two instructions. One of 64 bits is ten shuffles.
        best = ids == tl.min(tl.where(keys == tl.max(keys, 0), ids, ids.shape[0]), 0)
        places = tl.where(best, place, places)
        keys = tl.where(best, 0, keys)
    return scores, places


@triton.jit
def store_routes(
    scores: tl.tensor,
    places: tl.tensor,
    ids: tl.tensor,
    scales: tl.tensor,
    experts: tl.tensor,
    weights: tl.tensor,
    renormalize: tl.tensor,
) -> None:
    """Each thread of one warp sums every 32nd expert, and then they meet in a tree."""
    chosen = places >= 0
    exps = tl.exp(scores - tl.max(scores, 0))
    shares = exps / tl.sum(tl.where(chosen | (renormalize == 0), exps, 0.0), 0)
    if scales is not None:
        shares *= tl.load(scales + ids, chosen, 0.0)
    tl.store(experts + places, ids, chosen)
    tl.store(weights + places, shares, chosen)


@triton.jit(do_not_specialize=["logits", "scales", "count", "top_k", "renormalize"])
def _route(
    logits: tl.tensor,
    scales: tl.tensor,
    experts: tl.tensor,
    weights: tl.tensor,
    count: tl.tensor,
    top_k: tl.tensor,
    renormalize: tl.tensor,
    EXPERTS: tl.constexpr,
    SHARED: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    await_inputs(DEPENDENT)
    row, ids = tl.program_id(0).to(tl.int64), tl.arange(0, EXPERTS)
    logits += row * (count + SHARED)
    weights += row * (top_k + SHARED)
    if SHARED:
        shared_logit = tl.load(logits + count)
    scores, places = rank_experts(logits, ids, count, top_k)
    store_routes(scores, places, ids, scales, experts + row * top_k, weights, renormalize)
    if SHARED:
        tl.store(weights + top_k, tl.sigmoid(shared_logit))


def empty_routes(launch: Launcher, rows: int, routing: Routing) -> Routes:
    experts = launch.empty(rows, routing.top_k, dtype=torch.int32)
    return Routes(experts, launch.empty(rows, routing.top_k + routing.shared, dtype=torch.float32))


def route(launch: Launcher, logits: Tensor, routing: Routing, scales: Tensor | None) -> Routes:
    routes = empty_routes(launch, len(logits), routing)
    launch(
        _route,
        (len(logits),),
        *(logits.contiguous(), scales, routes.experts, routes.weights),
        *(routing.experts, routing.top_k, int(routing.renormalize)),
        warps=1,
        EXPERTS=_padded(routing.experts),
        SHARED=int(routing.shared),
    )
    return routes


@triton.jit
def _matches(experts: tl.tensor, count: tl.tensor, LANES: tl.constexpr) -> tl.tensor:
    """How many pairs of this program's expert each lane meets, as it takes every LANES-th."""
    lanes = tl.arange(0, LANES)
    matches = tl.zeros((LANES,), tl.int32)
    for start in tl.range(0, count, LANES, loop_unroll_factor=2):
        chosen = tl.load(experts + start + lanes, start + lanes < count, -1)
        matches += (chosen == tl.program_id(0)).to(tl.int32)
    return matches


@triton.jit(do_not_specialize=["experts", "count"])
def _count(experts: tl.tensor, sizes: tl.tensor, count: tl.tensor, DEPENDENT: tl.constexpr) -> None:
    await_inputs(DEPENDENT)
    tl.store(sizes + tl.program_id(0), tl.sum(_matches(experts, count, MANY_PAIRS)))


@triton.jit(do_not_specialize=["experts", "count", "tiles", "tile_rows"])
def _group(
    experts: tl.tensor,
    counted: tl.tensor,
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
    LANES: tl.constexpr = BLOCK if counted is None else MANY_PAIRS
    lanes = tl.arange(0, LANES)
    if counted is None:
        sizes = tl.zeros((EXPERTS,), tl.int32)
        for start in range(0, count, LANES):
            inside = start + lanes < count
            sizes += tl.histogram(tl.load(experts + start + lanes, inside, 0), EXPERTS, inside)
    else:
        sizes = tl.load(counted + ids, ids < tl.num_programs(0), 0)
    spans = tl.cdiv(sizes, tile_rows)
    first = tl.sum(tl.where(ids < expert, spans, 0))
    end = tl.sum(tl.where(ids <= expert, spans, 0))

    matches = _matches(experts, count, LANES)
    places = first * tile_rows + tl.cumsum(matches) - matches
    for start in range(0, count, LANES):
        mine = tl.load(experts + start + lanes, start + lanes < count, -1) == expert
        tl.store(pairs + places, start + lanes, mine)
        places += mine.to(tl.int32)
    filled = first * tile_rows + tl.sum(matches)
    tl.store(pairs + filled + lanes, -1, filled + lanes < end * tile_rows)

    last = tl.where(expert == tl.num_programs(0) - 1, tiles, end)
    for start in range(first, last, LANES):
        indices = start + lanes
        tl.store(tile_experts + indices, tl.where(indices < end, expert, -1), indices < last)


def group(launch: Launcher, routes: Routes, total: int, tile_rows: int) -> tuple[Tensor, Tensor]:
    """The pairs in tiles of one expert each, and each tile's expert. Both are padded with -1."""
    if tile_rows not in routes.grouped:
        routes.grouped[tile_rows] = _sort(launch, routes.experts.contiguous(), total, tile_rows)
    return routes.grouped[tile_rows]


@cache
def _one_pair_a_tile(count: int, tile_rows: int, device: torch.device) -> Tensor:
    pairs = torch.full((count, tile_rows), -1, dtype=torch.int32)
    pairs[:, 0] = torch.arange(count)
    return pairs.flatten().to(device)


def _sort(launch: Launcher, experts: Tensor, total: int, tile_rows: int) -> tuple[Tensor, Tensor]:
    count = experts.numel()
    if len(experts) == 1:  # One row's experts all differ, so there is nothing to sort.
        return _one_pair_a_tile(count, tile_rows, launch.device), experts
    tiles = (count + min(count, total) * (tile_rows - 1)) // tile_rows
    pairs = launch.empty(tiles * tile_rows, dtype=torch.int32)
    tile_experts = launch.empty(tiles, dtype=torch.int32)
    counted, warps = None, 8
    if count > 2 * BLOCK.value:
        counted, warps = launch.empty(total, dtype=torch.int32), 16
        launch(_count, (total,), experts, counted, count, warps=warps)
    arguments = (experts, counted, pairs, tile_experts, count, tiles, tile_rows)
    launch(_group, (total,), *arguments, warps=warps, EXPERTS=_padded(total))
    return pairs, tile_experts


@triton.jit(do_not_specialize=["weights", "residual", "residual_stride"])
def _combine(
    results: tl.tensor,
    shared: tl.tensor,
    weights: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    residual_stride: tl.tensor,
    width: tl.tensor,
    scale: tl.tensor,
    TOP_K: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """A row's experts are summed in fp32, in the order in which they were chosen."""
    await_inputs(DEPENDENT)
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < width
    base = 0.0
    if residual is not None:
        base = tl.load(residual + row * residual_stride + columns, inside, 0.0).to(tl.float32)
    total = tl.zeros((BLOCK,), tl.float32)
    weights += row * (TOP_K if shared is None else TOP_K + 1)
    for place in tl.static_range(TOP_K):
        result = tl.load(results + (row * TOP_K + place) * width + columns, inside, 0.0)
        total += tl.load(weights + place) * result
    if shared is not None:
        total += tl.load(weights + TOP_K) * tl.load(shared + row * width + columns, inside, 0.0)
    tl.store(out + row * width + columns, base + total * scale, inside)


def combine(
    launch: Launcher,
    results: Tensor,
    routes: Routes,
    residual: Tensor | None,
    scale: float,
    shared: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    rows, width = len(routes.experts), results.shape[-1]
    out = launch.empty(rows, width, dtype=dtype)
    tensors = (results, shared, routes.weights.contiguous(), residual, out)
    grid = (rows, ceil_div(width, BLOCK.value))
    launch(
        _combine,
        grid,
        *tensors,
        0 if residual is None else residual.stride(0),
        width,
        float(scale),
        TOP_K=routes.experts.shape[1],
    )
    return out


def _padded(experts: int) -> int:
    return max(power_of_two(experts), 32)
