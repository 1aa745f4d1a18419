"""Gumbel-max sampling of one row. Top-k and top-p bisect for their cutoffs, and do not sort."""

import math
from typing import Any, NamedTuple

import numpy as np
from numba.core import types

from replique.kernels.cpu.functions import exp, find, load_scores, log, round_up, row_max
from replique.kernels.cpu.native import floats, helper, instruction, ints, record_of, shorts, task
from replique.kernels.cpu.vectors import (
    F32,
    LANES,
    Builder,
    Value,
    any_lane,
    lane_sum,
    lanes_of,
    larger,
    load,
    splat,
    store,
    where,
)
from replique.kernels.sampling import LOGIT_BIAS, SAMPLING_ROW

_row_at = record_of(SAMPLING_ROW)
_bias_at = record_of(LOGIT_BIAS)
_LARGEST = float(np.finfo(np.float32).max)
_INFINITY_BITS = 0x7F800000
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


class Sampling(NamedTuple):
    logits: int
    stride: int
    width: int
    rows: int
    biases: int
    bias_count: int
    history: int
    history_stride: int
    masks: int
    mask_stride: int
    mask_words: int
    out: int
    keep_scores: int


def scratch_bytes(width: int) -> int:
    return 8 * round_up(width, LANES)


@instruction(types.float32, types.int32)
def _float_from_bits(builder: Builder, bits: Value) -> Value:
    return builder.bitcast(bits, F32)


@helper
def _mix(value: np.uint64) -> np.uint64:
    """SplitMix64's finaliser."""
    value = (value ^ (value >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    value = (value ^ (value >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return value ^ (value >> np.uint64(31))


@helper
def _penalize(job: Sampling, row: Any, scores: int, spare: int) -> None:
    history, counts = ints(job.history + 4 * row.slot * job.history_stride), ints(spare)
    for position in range(row.position):
        if 0 <= history[position] < job.width:
            counts[history[position]] = 0
    for position in range(row.prompt_length, row.position):
        if 0 <= history[position] < job.width:
            counts[history[position]] += 1
    for position in range(row.position):
        token = history[position]
        if 0 <= token < job.width and counts[token] >= 0:
            score = floats(scores)[token]
            score = score / row.repetition_penalty if score > 0 else score * row.repetition_penalty
            if counts[token]:
                score -= row.frequency_penalty * counts[token] + row.presence_penalty
            floats(scores)[token] = score
            counts[token] = -1


@helper
def _cutoff(scores: int, weights: int, width: int, needed: float) -> float:
    """The highest score at or above which the weights (or ones, for address 0) add up to `needed`.

    Scores are at most zero, so this bisects the bits of their magnitude. The sum has a fixed order,
    which makes it monotonic in the cutoff despite rounding.
    """
    low, high = 0, _INFINITY_BITS
    while low < high:
        middle = (low + high) >> 1
        cutoff = -_float_from_bits(middle)
        total = splat(0.0)
        for index in range(0, width, LANES):
            amounts = load(weights, index) if weights else splat(1.0)
            total += where(load(scores, index) >= cutoff, amounts, 0.0)
        if lane_sum(total) >= needed:
            high = middle
        else:
            low = middle + 1
    return -_float_from_bits(low)


@helper
def _gumbel_max(row: Any, scores: int, weights: int, width: int, cutoff: float) -> int:
    """The argmax of score plus Gumbel noise, as the argmax of weight over exponential noise."""
    key = _mix(np.uint64(row.seed) + _GOLDEN)
    key = _mix(key ^ np.uint64(row.choice << 32 | (row.position - row.prompt_length)))
    best, best_ratio = 0, 0.0
    for start in range(0, width, LANES):
        if not any_lane((load(scores, start) >= cutoff) & (load(weights, start) >= row.min_p)):
            continue
        for token in range(start, min(start + LANES, width)):
            weight = floats(weights)[token]
            bits = np.int64(_mix(key + np.uint64(token) * _GOLDEN) >> np.uint64(11))
            uniform = (bits | 1) * 2.0**-53
            # The noise is at least `uniform`, which spares nearly every token its logarithm.
            if weight <= best_ratio * uniform:
                continue
            if weight >= row.min_p and floats(scores)[token] >= cutoff:
                ratio = weight / -log(1.0 - uniform)
                if ratio > best_ratio:
                    best, best_ratio = token, ratio
    return best


@helper
def _first_allowed(mask: int, count: int) -> int:
    for token in range(count):
        if ints(mask)[token >> 5] >> (token & 31) & 1:
            return token
    return 0


@task(Sampling)
def sample(jobs: Any, index: int, scratch: int) -> None:
    job = jobs[0]
    row, width = _row_at(job.rows, index), job.width
    scores, weights = scratch, scratch + 4 * round_up(width, LANES)
    for start in range(0, width, LANES):
        logits = load_scores(job.logits + 4 * index * job.stride, start, width)
        # A NaN loses to any number, but not to a token that is ruled out.
        store(scores, start, where(logits == logits, logits, -_LARGEST))
    if row.repetition_penalty != 1 or row.frequency_penalty != 0 or row.presence_penalty != 0:
        _penalize(job, row, scores, weights)
    for number in range(job.bias_count):
        entry = _bias_at(job.biases, number)
        if entry.row == index and 0 <= entry.token < width:
            floats(scores)[entry.token] += entry.bias

    mask = job.masks + 4 * row.mask_row * job.mask_stride
    covered = min(width, 32 * job.mask_words) if row.mask_row >= 0 else 0
    for start in range(0, width, LANES):
        values = larger(load(scores, start), -math.inf)
        if row.mask_row >= 0:
            allowed = lanes_of(shorts(mask)[start // LANES] if start < covered else 0)
            values = where(allowed, values, -math.inf)
        store(scores, start, where(values > _LARGEST, _LARGEST, values))
    highest, kept_scores = row_max(scores, width), floats(job.logits + 4 * index * job.stride)
    if highest == -math.inf:
        ints(job.out)[index] = _first_allowed(mask, covered)
        if job.keep_scores:
            for token in range(width):
                kept_scores[token] = 0.0 if token == ints(job.out)[index] else -math.inf
        return
    if row.temperature == 0:
        ints(job.out)[index] = find(scores, width, highest)
        if job.keep_scores:
            for token in range(width):
                kept_scores[token] = floats(scores)[token] - highest
        return

    for start in range(0, width, LANES):
        store(scores, start, (load(scores, start) - highest) / row.temperature)
    cutoff = _cutoff(scores, 0, width, float(row.top_k)) if 0 < row.top_k < width else -math.inf
    total = splat(0.0)
    for start in range(0, width, LANES):
        kept = where(load(scores, start) >= cutoff, exp(load(scores, start)), 0.0)
        store(weights, start, kept)
        total += kept
    if row.top_p < 1:
        cutoff = _cutoff(scores, weights, width, float(row.top_p * lane_sum(total)))
    ints(job.out)[index] = _gumbel_max(row, scores, weights, width, cutoff)
    if job.keep_scores:
        for token in range(width):
            score = floats(scores)[token]
            is_kept = score >= cutoff and floats(weights)[token] >= row.min_p
            kept_scores[token] = score if is_kept else -math.inf
