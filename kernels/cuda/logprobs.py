"""Log-softmax at chosen tokens.

Blocks at fixed token ids are summed in a fixed tree, and so are the blocks' sums.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from replique.kernels.cuda.launch import Launcher, ceil_div
from replique.kernels.cuda.primitives import await_inputs, ranked, ranked_id, ranked_value
from replique.kernels.sampling import Logprobs

BLOCK = tl.constexpr(4096)
MAX_BLOCKS = tl.constexpr(256)


@triton.jit(do_not_specialize=["logits", "token_ids", "vocabulary", "count"])
def _reduce_blocks(
    logits: tl.tensor,
    token_ids: tl.tensor,
    statistics: tl.tensor,
    likelier: tl.tensor,
    block_tops: tl.tensor,
    vocabulary: tl.tensor,
    count: tl.tensor,
    DEPENDENT: tl.constexpr,
) -> None:
    """A block's maximum, its sum of exponentials, how many of its tokens are likelier than the
    chosen one, and its `count` likeliest in order."""
    await_inputs(DEPENDENT)
    row = tl.program_id(0).to(tl.int64)
    block = row * tl.num_programs(1) + tl.program_id(1)
    ids = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    scores = tl.load(logits + row * vocabulary + ids, ids < vocabulary, -float("inf"))
    block_max = tl.maximum(tl.max(scores), -3e38)
    tl.store(statistics + 2 * block, block_max)
    tl.store(statistics + 2 * block + 1, tl.sum(tl.exp(scores - block_max)))
    keys = tl.where(ids < vocabulary, ranked(scores, ids), 0)
    token = tl.load(token_ids + row)
    chosen_key = ranked(tl.load(logits + row * vocabulary + token), token)
    tl.store(likelier + block, tl.sum((keys > chosen_key).to(tl.int32)))
    for place in range(count):
        best = tl.max(keys)
        tl.store(block_tops + block * count + place, best)
        keys = tl.where(keys == best, 0, keys)


@triton.jit(do_not_specialize=["logits", "token_ids", "vocabulary", "count"])
def _merge_blocks(
    logits: tl.tensor,
    token_ids: tl.tensor,
    statistics: tl.tensor,
    likelier: tl.tensor,
    block_tops: tl.tensor,
    chosen: tl.tensor,
    ranks: tl.tensor,
    top_ids: tl.tensor,
    top_values: tl.tensor,
    vocabulary: tl.tensor,
    count: tl.tensor,
    DEPENDENT: tl.constexpr,
) -> None:
    await_inputs(DEPENDENT)
    row = tl.program_id(0).to(tl.int64)
    live = tl.arange(0, MAX_BLOCKS) < tl.cdiv(vocabulary, BLOCK)
    blocks = row * tl.cdiv(vocabulary, BLOCK) + tl.arange(0, MAX_BLOCKS)
    block_maxima = tl.load(statistics + 2 * blocks, live, -3e38)
    block_sums = tl.load(statistics + 2 * blocks + 1, live, 0.0)
    row_max = tl.max(block_maxima)
    log_sum = tl.log(tl.sum(block_sums * tl.exp(block_maxima - row_max)))
    score = tl.load(logits + row * vocabulary + tl.load(token_ids + row))
    tl.store(chosen + row, score + 0.0 - row_max - log_sum)
    tl.store(ranks + row, 1 + tl.sum(tl.load(likelier + blocks, live, 0)))

    taken = tl.zeros((MAX_BLOCKS,), tl.int32)
    for place in range(count):
        heads = tl.load(block_tops + blocks * count + taken, live, 0)
        best = tl.max(heads)
        taken += (heads == best).to(tl.int32)
        tl.store(top_ids + row * count + place, ranked_id(best))
        tl.store(top_values + row * count + place, ranked_value(best) - row_max - log_sum)


def logprobs(launch: Launcher, logits: Tensor, token_ids: Tensor, count: int) -> Logprobs:
    rows, vocabulary = logits.shape
    blocks = ceil_div(vocabulary, BLOCK.value)
    if blocks > MAX_BLOCKS.value:
        raise ValueError(f"a vocabulary may have {BLOCK.value * MAX_BLOCKS.value} tokens at most")
    logits = logits.contiguous()
    statistics = launch.empty(rows, blocks, 2, dtype=torch.float32)
    block_tops = launch.empty(rows, blocks, count, dtype=torch.int64)
    result = Logprobs(
        launch.empty(rows, dtype=torch.float32),
        launch.empty(rows, dtype=torch.int32),
        launch.empty(rows, count, dtype=torch.int32),
        launch.empty(rows, count, dtype=torch.float32),
    )
    likelier = launch.empty(rows, blocks, dtype=torch.int32)
    tensors = (logits, token_ids.contiguous(), statistics, likelier, block_tops)
    launch(_reduce_blocks, (rows, blocks), *tensors, vocabulary, count)
    launch(_merge_blocks, (rows,), *tensors, *result, vocabulary, count, warps=1)
    return result
