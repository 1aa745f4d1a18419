"""Changes to single logits before sampling: penalties and biases."""

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from replique.kernels.cuda.launch import Launcher, ceil_div
from replique.kernels.cuda.primitives import await_inputs
from replique.kernels.cuda.records import (
    FREQUENCY_PENALTY,
    POSITION,
    PRESENCE_PENALTY,
    PROMPT_LENGTH,
    REPETITION_PENALTY,
    SLOT,
    WORDS,
    load_float,
)

BLOCK = tl.constexpr(1024)


@triton.jit
def _history(
    tokens: tl.tensor, start: tl.tensor, end: tl.tensor, vocabulary: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    places = start + tl.arange(0, BLOCK)
    ids = tl.load(tokens + places, places < end, -1)
    return ids, (ids >= 0) & (ids < vocabulary)


@triton.jit(do_not_specialize=["logits", "history", "history_stride", "rows", "vocabulary"])
def _penalize(
    logits: tl.tensor,
    records: tl.tensor,
    history: tl.tensor,
    counts: tl.tensor,
    history_stride: tl.tensor,
    rows: tl.tensor,
    vocabulary: tl.tensor,
    DEPENDENT: tl.constexpr,
) -> None:
    """Touches only the tokens of the history: mark them, count them, then claim each once."""
    await_inputs(DEPENDENT)
    counts += tl.program_id(0).to(tl.int64) * vocabulary
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        record = records + row * WORDS
        repetition = load_float(record + REPETITION_PENALTY)
        frequency = load_float(record + FREQUENCY_PENALTY)
        presence = load_float(record + PRESENCE_PENALTY)
        if (repetition != 1.0) | (frequency != 0.0) | (presence != 0.0):
            tokens = history + tl.load(record + SLOT).to(tl.int64) * history_stride
            scores = logits + tl.cast(row, tl.int64) * vocabulary
            end = tl.load(record + POSITION)
            for start in range(0, end, BLOCK):
                ids, live = _history(tokens, start, end, vocabulary)
                tl.store(counts + ids, 1, live)
            tl.debug_barrier()
            for start in range(tl.load(record + PROMPT_LENGTH), end, BLOCK):
                ids, live = _history(tokens, start, end, vocabulary)
                tl.atomic_add(counts + ids, 1, live, sem="relaxed")
            tl.debug_barrier()
            for start in range(0, end, BLOCK):
                ids, live = _history(tokens, start, end, vocabulary)
                zeros = tl.zeros((BLOCK,), tl.int32)
                uses = tl.atomic_xchg(counts + ids, zeros, live, sem="relaxed") - 1
                claimed = live & (uses >= 0)
                score = tl.load(scores + ids, claimed, 0.0)
                score = tl.where(score > 0, tl.div_rn(score, repetition), score * repetition)
                score = score - frequency * uses - tl.where(uses > 0, presence, 0.0)
                tl.store(scores + ids, score, claimed)
            tl.debug_barrier()


def penalize(launch: Launcher, logits: Tensor, records: Tensor, history: Tensor) -> None:
    rows, vocabulary = logits.shape
    programs = min(rows, 128)
    counts = launch.empty(programs, vocabulary, dtype=torch.int32)
    tensors = (logits, records, history, counts)
    launch(_penalize, (programs,), *tensors, history.stride(0), rows, vocabulary, warps=16)


@triton.jit(do_not_specialize=["logits", "count", "vocabulary"])
def _add_biases(
    logits: tl.tensor,
    biases: tl.tensor,
    count: tl.tensor,
    vocabulary: tl.tensor,
    DEPENDENT: tl.constexpr,
) -> None:
    await_inputs(DEPENDENT)
    indices = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    rows = tl.load(biases + 3 * indices, indices < count, 0)
    tokens = tl.load(biases + 3 * indices + 1, indices < count, -1)
    live = (tokens >= 0) & (tokens < vocabulary)
    amounts = tl.load(biases + 3 * indices + 2, live, 0).to(tl.float32, bitcast=True)
    scores = logits + rows.to(tl.int64) * vocabulary + tokens
    # A ban holds even for a NaN.
    biased = tl.where(amounts == -float("inf"), amounts, tl.load(scores, live, 0.0) + amounts)
    tl.store(scores, biased, live)


def add_biases(launch: Launcher, logits: Tensor, biases: NDArray[np.void]) -> None:
    grid = (ceil_div(len(biases), BLOCK.value),)
    launch(_add_biases, grid, logits, launch.upload(biases), len(biases), logits.shape[1])
