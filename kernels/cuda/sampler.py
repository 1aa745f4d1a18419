"""Gumbel-max sampling, with radix select for top-k and top-p.

Every pass spreads a row over many processors, in blocks at fixed token ids. A block's floats are
summed in a fixed tree. Blocks meet only in integer sums and maxima, which no order can change.
Top-k and top-p need no sort: each finds the lowest logit that it keeps, four bits a pass, from the
count or the probability at or above sixteen candidates.
"""

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from replique.kernels.cuda import penalties
from replique.kernels.cuda.launch import Launcher, aligned, ceil_div
from replique.kernels.cuda.primitives import await_inputs, ordered, ranked, ranked_id, ranked_value
from replique.kernels.cuda.records import (
    CHOICE,
    MASK_ROW,
    MIN_P,
    POSITION,
    PROMPT_LENGTH,
    SEED,
    SLOT,
    TEMPERATURE,
    TOP_K,
    TOP_P,
    WORDS,
    load_float,
)

BLOCK = tl.constexpr(2048)
PASSES = tl.constexpr(8)
UNIT = tl.constexpr(2.0**32)
"""One token, or the likeliest token's probability, in fixed point."""

# A row's state, in int64: the best logit, the best noisy score, and each filter's sums by pass.
ROW_MAX, DRAW, COUNTS, PROBABILITIES, STATE = map(tl.constexpr, (0, 1, 16, 144, 272))

STEPWISE = ["masks", "mask_stride", "mask_words", "level", "by_probability"]


@triton.jit
def _load_block(
    logits: tl.tensor,
    record: tl.tensor,
    masks: tl.tensor,
    mask_stride: tl.tensor,
    mask_words: tl.tensor,
    vocabulary: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's tokens, their logits made finite, and which of them are allowed."""
    ids = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    allowed = ids < vocabulary
    scores = tl.load(logits + tl.program_id(0).to(tl.int64) * vocabulary + ids, allowed, 0.0)
    # A NaN ranks below every number, but above a token that a bias bans.
    scores = tl.minimum(tl.maximum(tl.where(scores == scores, scores, -1e38), -3e38), 1e38)
    mask_row = tl.load(record + MASK_ROW)
    if mask_row >= 0:
        words = masks + mask_row.to(tl.int64) * mask_stride + (ids >> 5)
        allowed &= ((tl.load(words, (ids >> 5) < mask_words, 0) >> (ids & 31)) & 1) != 0
    return ids, scores, allowed


@triton.jit
def _tempered(scores: tl.tensor, record: tl.tensor, state: tl.tensor) -> tl.tensor:
    """Log-probabilities, relative to the likeliest token."""
    temperature = tl.maximum(load_float(record + TEMPERATURE), 1e-30)
    return (scores - ranked_value(tl.load(state + ROW_MAX))) * (1.0 / temperature)


@triton.jit
def _cutoff(sums: tl.tensor, target: tl.tensor, passes: tl.tensor) -> tl.tensor:
    """The leading bits of the greatest key at or above which lies at least `target`."""
    levels = tl.arange(0, PASSES)[:, None]
    digits = tl.arange(0, 16)[None, :]
    reached = tl.load(sums + levels * 16 + digits, (levels < passes) & (digits > 0), -1) >= target
    return tl.sum(reached.to(tl.int64) << (28 - 4 * levels).to(tl.int64)).to(tl.uint32)


@triton.jit
def _top_k_cutoff(record: tl.tensor, state: tl.tensor, passes: tl.tensor) -> tl.tensor:
    top_k = tl.load(record + TOP_K).to(tl.int64)
    return _cutoff(state + COUNTS, top_k << 32, tl.where(top_k > 0, passes, 0))


@triton.jit
def _top_p_cutoff(record: tl.tensor, state: tl.tensor, passes: tl.tensor) -> tl.tensor:
    top_p = load_float(record + TOP_P)
    target = (tl.load(state + PROBABILITIES).to(tl.float64) * top_p.to(tl.float64)).to(tl.int64)
    return _cutoff(state + PROBABILITIES, tl.maximum(target, 1), tl.where(top_p < 1.0, passes, 0))


@triton.jit(do_not_specialize=STEPWISE)
def _find_max(
    logits: tl.tensor,
    records: tl.tensor,
    states: tl.tensor,
    masks: tl.tensor,
    mask_stride: tl.tensor,
    mask_words: tl.tensor,
    vocabulary: tl.tensor,
    DEPENDENT: tl.constexpr,
) -> None:
    await_inputs(DEPENDENT)
    record = records + tl.program_id(0) * WORDS
    ids, scores, allowed = _load_block(logits, record, masks, mask_stride, mask_words, vocabulary)
    best = tl.max(tl.where(allowed, ranked(scores, ids), 0))
    tl.atomic_max(states + tl.program_id(0) * STATE + ROW_MAX, best, sem="relaxed")


@triton.jit(do_not_specialize=STEPWISE)
def _radix_pass(
    logits: tl.tensor,
    records: tl.tensor,
    states: tl.tensor,
    masks: tl.tensor,
    mask_stride: tl.tensor,
    mask_words: tl.tensor,
    vocabulary: tl.tensor,
    settled: tl.tensor,
    level: tl.tensor,
    by_probability: tl.tensor,
    DEPENDENT: tl.constexpr,
) -> None:
    """One pass of top-k, or of top-p over what top-k kept.

    A block with no token between the chosen candidate and the next has the same sum in all later
    passes. It finds that sum in `settled` and reads no logits.
    """
    await_inputs(DEPENDENT)
    record = records + tl.program_id(0) * WORDS
    state = states + tl.program_id(0) * STATE
    wanted = tl.where(
        by_probability != 0, load_float(record + TOP_P) < 1.0, tl.load(record + TOP_K) > 0
    )
    if (wanted == 0) | (load_float(record + TEMPERATURE) == 0.0):
        return
    low = (
        _top_p_cutoff(record, state, level)
        if by_probability
        else _top_k_cutoff(record, state, level)
    )
    shift = (28 - 4 * level).to(tl.uint32)
    settled += (tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)) * 16
    known = tl.load(settled + (low >> shift >> 4 & 15), level > 0, -1.0)
    digits = tl.arange(0, 16)
    totals = tl.zeros((16,), tl.float32) + known
    occupied = 0
    if known < 0:
        _, scores, allowed = _load_block(logits, record, masks, mask_stride, mask_words, vocabulary)
        keys = ordered(scores)
        if by_probability:
            allowed &= keys >= _top_k_cutoff(record, state, PASSES)
            weights = tl.exp(_tempered(scores, record, state))
        else:
            weights = tl.full((BLOCK,), 1.0, tl.float32)
        # How many of the candidates each token is at or above.
        reach = tl.minimum((keys - low) >> shift, 16).to(tl.int32) + 1
        reach = tl.where(allowed & (keys >= low), reach, 0)
        digit = 0
        # Candidates with no token between them have the same total, so one turn serves them all.
        while digit < 16:
            total = tl.sum(tl.where(reach > digit, weights, 0.0))
            totals = tl.where(digits >= digit, total, totals)
            digit = tl.min(tl.where(reach > digit, reach, 17))
            occupied |= 1 << (digit - 1)
    tl.debug_barrier()
    tl.store(settled + digits, tl.where((occupied >> digits) & 1 != 0, -1.0, totals))
    sums = state + tl.where(by_probability != 0, PROBABILITIES, COUNTS) + level * 16 + digits
    tl.atomic_add(sums, (totals * UNIT).to(tl.int64), totals > 0, sem="relaxed")


@triton.jit
def _gumbel(record: tl.tensor) -> tl.tensor:
    """This block's noise: Philox, keyed by the seed, of (token id / 4, output position, choice)."""
    seed = tl.load((record + SEED).to(tl.pointer_type(tl.int64)))
    quads = tl.program_id(1) * (BLOCK // 4) + tl.arange(0, BLOCK // 4)
    zeros = tl.zeros_like(quads)
    step = tl.load(record + POSITION) - tl.load(record + PROMPT_LENGTH)
    a, b, c, d = tl.philox(seed, quads, zeros + step, zeros + tl.load(record + CHOICE), zeros)
    bits = tl.join(tl.join(a, c), tl.join(b, d)).reshape(BLOCK)
    uniform = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1.0 - 2.0**-24)
    # The winners come from near zero, where 1 - uniform would lose the low bits.
    series = uniform * (1.0 + uniform * (0.5 + uniform * (1.0 / 3.0)))
    return -tl.log(tl.where(uniform < 2.0**-7, series, -tl.log(1.0 - uniform)))


@triton.jit
def _filter(scores: tl.tensor, record: tl.tensor, state: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The tempered scores, and which of them pass top-k, top-p and min-p."""
    cutoff = tl.maximum(_top_k_cutoff(record, state, PASSES), _top_p_cutoff(record, state, PASSES))
    tempered = _tempered(scores, record, state)
    return tempered, (ordered(scores) >= cutoff) & (tl.exp(tempered) >= load_float(record + MIN_P))


@triton.jit(do_not_specialize=STEPWISE)
def _draw(
    logits: tl.tensor,
    records: tl.tensor,
    states: tl.tensor,
    masks: tl.tensor,
    mask_stride: tl.tensor,
    mask_words: tl.tensor,
    vocabulary: tl.tensor,
    DEPENDENT: tl.constexpr,
) -> None:
    await_inputs(DEPENDENT)
    record = records + tl.program_id(0) * WORDS
    state = states + tl.program_id(0) * STATE
    if load_float(record + TEMPERATURE) == 0.0:
        return
    ids, scores, allowed = _load_block(logits, record, masks, mask_stride, mask_words, vocabulary)
    tempered, passed = _filter(scores, record, state)
    allowed &= passed
    if tl.max(allowed.to(tl.int32)) > 0:
        best = tl.max(tl.where(allowed, ranked(tempered + _gumbel(record), ids), 0))
        tl.atomic_max(state + DRAW, best, sem="relaxed")


@triton.jit(do_not_specialize=[*STEPWISE, "out"])
def _keep_scores(
    logits: tl.tensor,
    records: tl.tensor,
    states: tl.tensor,
    masks: tl.tensor,
    mask_stride: tl.tensor,
    mask_words: tl.tensor,
    vocabulary: tl.tensor,
    out: tl.tensor,
    DEPENDENT: tl.constexpr,
) -> None:
    """What `_draw` chose among. `out` may be `logits`, since a program writes what it has read."""
    await_inputs(DEPENDENT)
    record = records + tl.program_id(0) * WORDS
    state = states + tl.program_id(0) * STATE
    ids, scores, allowed = _load_block(logits, record, masks, mask_stride, mask_words, vocabulary)
    kept = scores - ranked_value(tl.load(state + ROW_MAX))
    if load_float(record + TEMPERATURE) != 0.0:
        kept, passed = _filter(scores, record, state)
        allowed &= passed
    allowed &= kept > -1e30  # A banned token's logit was made finite.
    out += tl.program_id(0).to(tl.int64) * vocabulary
    tl.store(out + ids, tl.where(allowed, kept, -float("inf")), ids < vocabulary)


@triton.jit(do_not_specialize=["history", "history_stride"])
def _commit(
    records: tl.tensor,
    states: tl.tensor,
    tokens: tl.tensor,
    history: tl.tensor,
    history_stride: tl.tensor,
    DEPENDENT: tl.constexpr,
) -> None:
    await_inputs(DEPENDENT)
    row = tl.program_id(0)
    record = records + row * WORDS
    drawn = tl.load(states + row * STATE + DRAW)
    best = tl.where(drawn > 0, drawn, tl.load(states + row * STATE + ROW_MAX))
    token = tl.where(best > 0, ranked_id(best), 0)  # Even an empty mask must give a valid id.
    tl.store(tokens + row, token)
    slot = tl.load(record + SLOT).to(tl.int64)
    tl.store(history + slot * history_stride + tl.load(record + POSITION), token)


def sample(
    launch: Launcher,
    logits: Tensor,
    rows: NDArray[np.void],
    biases: NDArray[np.void],
    history: Tensor,
    masks: Tensor,
    keep_scores: bool = False,
) -> Tensor:
    """Launches only the passes that some row needs. A row ignores those that it does not."""
    count, vocabulary = logits.shape
    tokens = launch.empty(count, dtype=torch.int32)
    if not count:
        return tokens
    given, logits = logits, aligned(logits)
    records = launch.upload(rows)
    states = torch.zeros(count, STATE.value, dtype=torch.int64, device=launch.device)
    additive = rows["frequency_penalty"].any() or rows["presence_penalty"].any()
    if additive or (rows["repetition_penalty"] != 1).any():
        penalties.penalize(launch, logits, records, history)
    if len(biases):
        penalties.add_biases(launch, logits, biases)

    grid = (count, ceil_div(vocabulary, BLOCK.value))
    shared = (logits, records, states, masks, masks.stride(0), masks.shape[1], vocabulary)
    launch(_find_max, grid, *shared)
    random = rows["temperature"] != 0
    if random.any():
        settled = launch.empty(*grid, 16, dtype=torch.float32)
        for by_probability, filtered in enumerate((rows["top_k"] > 0, rows["top_p"] < 1)):
            if (random & filtered).any():
                for level in range(PASSES.value):
                    launch(_radix_pass, grid, *shared, settled, level, by_probability, warps=2)
        launch(_draw, grid, *shared)
    if keep_scores:
        launch(_keep_scores, grid, *shared, given)
    launch(_commit, (count,), records, states, tokens, history, history.stride(0), warps=1)
    return tokens
