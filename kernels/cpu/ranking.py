"""The likeliest entries of a softmax: logprobs for tokens, and weights for experts."""

from typing import Any, NamedTuple

from replique.kernels.cpu.functions import exp, load_scores, log, row_max, sigmoid
from replique.kernels.cpu.native import floats, helper, ints, task
from replique.kernels.cpu.vectors import LANES, any_lane, lane_max, lane_sum, splat

LOGPROBS, PROBABILITIES, RENORMALIZED_PROBABILITIES = range(3)


class Ranking(NamedTuple):
    logits: int
    stride: int
    width: int
    mode: int
    top: int
    top_ids: int
    top_values: int
    token_ids: int = 0
    chosen: int = 0
    ranks: int = 0
    shared: int = 0
    """1 if a shared expert's logit follows each row, and its weight the top values."""
    scales: int = 0
    """fp32 [width], which multiply the top probabilities."""


@helper
def _select(logits: int, width: int, top: int, top_ids: int, top_values: int) -> None:
    """The `top` highest, by insertion. Ties go to the lower index, and NaNs still fill the list."""
    ids, values = ints(top_ids), floats(top_values)
    for start in range(0, width, LANES):
        if start >= top and not any_lane(load_scores(logits, start, width) > values[top - 1]):
            continue
        for index in range(start, min(start + LANES, width)):
            value = floats(logits)[index]
            if index < top or value > values[top - 1]:
                place = min(index, top - 1)
                while place > 0 and value > values[place - 1]:
                    ids[place], values[place] = ids[place - 1], values[place - 1]
                    place -= 1
                ids[place], values[place] = index, value


@helper
def _rank_of(logits: int, width: int, token: int) -> int:
    """From 1. Of tied tokens the lower id comes first, as in `_select`."""
    values, rank = floats(logits), 1
    for index in range(token):
        rank += values[index] >= values[token]
    for index in range(token + 1, width):
        rank += values[index] > values[token]
    return rank


@task(Ranking)
def rank(jobs: Any, row: int, scratch: int) -> None:
    """One row. Lane i adds up the exponentials of entries i, i + 16, ...; `lane_sum` ends it."""
    job = jobs[0]
    logits = job.logits + 4 * row * job.stride
    top_values = job.top_values + 4 * row * (job.top + job.shared)
    if job.top:
        _select(logits, job.width, job.top, job.top_ids + 4 * row * job.top, top_values)

    highest = row_max(logits, job.width)
    among, count = (
        (top_values, job.top) if job.mode == RENORMALIZED_PROBABILITIES else (logits, job.width)
    )
    totals = splat(0.0)
    for index in range(0, count, LANES):
        totals += exp(load_scores(among, index, count) - highest)
    total = lane_sum(totals)

    values = floats(top_values)
    if job.mode == LOGPROBS:
        shift = highest + log(total)
        token = ints(job.token_ids)[row]
        floats(job.chosen)[row] = floats(logits)[token] - shift
        ints(job.ranks)[row] = _rank_of(logits, job.width, token)
        for place in range(job.top):
            values[place] -= shift
    else:
        for place in range(job.top):
            values[place] = lane_max(exp(splat(values[place]) - highest)) / total
            if job.scales:
                values[place] *= floats(job.scales)[ints(job.top_ids)[row * job.top + place]]
        if job.shared:
            values[job.top] = lane_max(sigmoid(splat(floats(logits)[job.width])))
