"""Log-softmax at chosen tokens. Blocks at fixed token ids are summed in a fixed tree, and so are
the blocks' sums."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from replique.kernels.cuda.launch import Launcher, ceil_div
from replique.kernels.cuda.primitives import await_inputs, ranked, ranked_id, ranked_value
from replique.kernels.interface import Logprobs

BLOCK = tl.constexpr(4096)
MOST_BLOCKS = tl.constexpr(256)


@triton.jit(do_not_specialize=["logits", "vocabulary", "count"])
def _summarize(
    logits: tl.tensor,
    statistics: tl.tensor,
    leaders: tl.tensor,
    vocabulary: tl.tensor,
    count: tl.tensor,
    DEPENDENT: tl.constexpr,
) -> None:
    """A block's peak, its mass, and its `count` likeliest tokens in order."""
    await_inputs(DEPENDENT)
    row = tl.program_id(0).to(tl.int64)
    block = row * tl.num_programs(1) + tl.program_id(1)
    ids = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    scores = tl.load(logits + row * vocabulary + ids, ids < vocabulary, -float("inf"))
    peak = tl.maximum(tl.max(scores), -3e38)
    tl.store(statistics + 2 * block, peak)
    tl.store(statistics + 2 * block + 1, tl.sum(tl.exp(scores - peak)))
    keys = tl.where(ids < vocabulary, ranked(scores, ids), 0)
    for place in range(count):
        best = tl.max(keys)
        tl.store(leaders + block * count + place, best)
        keys = tl.where(keys == best, 0, keys)


@triton.jit(do_not_specialize=["logits", "token_ids", "vocabulary", "count"])
def _report(
    logits: tl.tensor,
    token_ids: tl.tensor,
    statistics: tl.tensor,
    leaders: tl.tensor,
    chosen: tl.tensor,
    top_ids: tl.tensor,
    top_values: tl.tensor,
    vocabulary: tl.tensor,
    count: tl.tensor,
    DEPENDENT: tl.constexpr,
) -> None:
    await_inputs(DEPENDENT)
    row = tl.program_id(0).to(tl.int64)
    live = tl.arange(0, MOST_BLOCKS) < tl.cdiv(vocabulary, BLOCK)
    blocks = row * tl.cdiv(vocabulary, BLOCK) + tl.arange(0, MOST_BLOCKS)
    peaks = tl.load(statistics + 2 * blocks, live, -3e38)
    masses = tl.load(statistics + 2 * blocks + 1, live, 0.0)
    peak = tl.max(peaks)
    log_mass = tl.log(tl.sum(masses * tl.exp(peaks - peak)))
    score = tl.load(logits + row * vocabulary + tl.load(token_ids + row))
    tl.store(chosen + row, score + 0.0 - peak - log_mass)

    taken = tl.zeros((MOST_BLOCKS,), tl.int32)
    for place in range(count):
        heads = tl.load(leaders + blocks * count + taken, live, 0)
        best = tl.max(heads)
        taken += (heads == best).to(tl.int32)
        tl.store(top_ids + row * count + place, ranked_id(best))
        tl.store(top_values + row * count + place, ranked_value(best) - peak - log_mass)


def logprobs(launch: Launcher, logits: Tensor, token_ids: Tensor, count: int) -> Logprobs:
    rows, vocabulary = logits.shape
    blocks = ceil_div(vocabulary, BLOCK.value)
    if blocks > MOST_BLOCKS.value:
        raise ValueError(f"a vocabulary may have {BLOCK.value * MOST_BLOCKS.value} tokens at most")
    logits = logits.contiguous()
    statistics = launch.empty(rows, blocks, 2, dtype=torch.float32)
    leaders = launch.empty(rows, blocks, count, dtype=torch.int64)
    result = Logprobs(
        launch.empty(rows, dtype=torch.float32),
        launch.empty(rows, count, dtype=torch.int32),
        launch.empty(rows, count, dtype=torch.float32),
    )
    launch(_summarize, (rows, blocks), logits, statistics, leaders, vocabulary, count)
    tensors = (logits, token_ids.contiguous(), statistics, leaders, *result)
    launch(_report, (rows,), *tensors, vocabulary, count, warps=1)
    return result
