"""Fetching token masks from pinned host memory, at the last moment before they are needed."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import globaltimer

from replique.kernels.cuda.launch import Launcher, ceil_div
from replique.kernels.cuda.primitives import await_inputs

ROWS = tl.constexpr(128)
WORDS = tl.constexpr(512)


@triton.jit
def _count_missing(wanted: tl.tensor, count: tl.tensor) -> tl.tensor:
    missing = 0
    for start in range(0, count, ROWS):
        places = start + tl.arange(0, ROWS)
        rows = tl.load(wanted + places, places < count, 0, volatile=True)
        missing += tl.sum((rows < 0).to(tl.int32))
    return missing


@triton.jit(do_not_specialize=["wanted", "count", "patience"])
def _take_rows(
    wanted: tl.tensor,
    taken: tl.tensor,
    count: tl.tensor,
    patience: tl.tensor,
    DEPENDENT: tl.constexpr,
) -> None:
    """The host may be writing `wanted`, so everything after this reads one copy of it."""
    await_inputs(DEPENDENT)
    if patience > 0:
        began = globaltimer()
        waited = began - began
        while waited < _count_missing(wanted, count).to(tl.int64) * patience:
            waited = globaltimer() - began
    for start in range(0, count, ROWS):
        places = start + tl.arange(0, ROWS)
        rows = tl.load(wanted + places, places < count, volatile=True)
        tl.store(taken + places, rows, places < count)


@triton.jit(do_not_specialize=["table", "width"])
def _copy_masks(
    table: tl.tensor, taken: tl.tensor, masks: tl.tensor, width: tl.tensor, DEPENDENT: tl.constexpr
) -> None:
    await_inputs(DEPENDENT)
    row = tl.load(taken + tl.program_id(0)).to(tl.int64)
    places = tl.program_id(1) * WORDS + tl.arange(0, WORDS)
    words = tl.load(table + row * width + places, (places < width) & (row >= 0), 0, volatile=True)
    tl.store(masks + tl.program_id(0) * width + places, words, places < width)


def fetch(
    launch: Launcher, table: Tensor, wanted: Tensor, patience: float
) -> tuple[Tensor, Tensor]:
    count, width = len(wanted), table.shape[1]
    taken = launch.empty(count, dtype=torch.int32)
    masks = launch.empty(count, width, dtype=torch.int32)
    # One warp, whose threads cannot disagree about the time.
    launch(_take_rows, (1,), wanted, taken, count, round(patience * 1e9), warps=1)
    launch(_copy_masks, (count, ceil_div(width, WORDS.value)), table, taken, masks, width)
    return masks, taken
