"""`LoraKernels` on a CPU.

Each value of `x @ a.T` is a lane sum over the inputs, and each output one chain of fused
multiply-adds over the rank, ascending. A row is computed alone.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from replique.kernels.cpu.functions import round_up, widen
from replique.kernels.cpu.native import address_of, count_rows, floats, ints, task
from replique.kernels.cpu.part import Part
from replique.kernels.cpu.vectors import LANES, fma, lane_sum, load, load_as, splat, store, store_as
from replique.kernels.cpu.weights import PackedWeight
from replique.kernels.lora import LoraStack

_ROUNDED = 64
"""An offset in scratch, with room for one vector. The shrunk row follows, and then x's."""
_SHRUNK = _ROUNDED + 4 * LANES


class Delta(NamedTuple):
    x: int
    kind: int
    inputs: int
    slots: int
    a: int
    b: int
    ranks: int
    starts: int
    parts: int
    highest_rank: int
    out: int


@task(Delta)
def shrink_and_expand(jobs: Any, index: int, scratch: int) -> None:
    """One part of one row."""
    job = jobs[0]
    row, part = index // job.parts, index % job.parts
    slot = ints(job.slots)[row]
    rank = ints(job.ranks)[slot * job.parts + part]
    shrunk = scratch + _SHRUNK
    x = shrunk + 4 * round_up(job.highest_rank, LANES)
    if rank:
        widen(job.kind, job.x, row * job.inputs, job.inputs, x)
    for r in range(rank):
        first = (((slot - 1) * job.parts + part) * job.highest_rank + r) * job.inputs
        sums = splat(0.0)
        for column in range(0, job.inputs, LANES):
            a = load_as(job.kind, job.a, first + column, job.inputs - column)
            sums = fma(load(x, column), a, sums)
        floats(shrunk)[r] = lane_sum(sums)
    for r in range(0, rank, LANES):
        store_as(job.kind, scratch + _ROUNDED, 0, LANES, load(shrunk, r))
        store(shrunk, r, load_as(job.kind, scratch + _ROUNDED, 0, LANES))

    starts = ints(job.starts)
    stop, outputs = starts[part + 1], starts[job.parts]
    for column in range(starts[part], stop, LANES):
        first = (slot - 1) * job.highest_rank * outputs + column
        sums = splat(-0.0)
        for r in range(rank):
            b = load_as(job.kind, job.b, first + r * outputs, stop - column)
            sums = fma(b, floats(shrunk)[r], sums)
        store_as(job.kind, job.out, row * outputs + column, stop - column, sums)


class CpuLora(Part):
    def attach(self, weight: PackedWeight, stack: LoraStack) -> None:
        """One compiled form serves every shape."""

    def delta(self, x: Tensor, stack: LoraStack, slots: Tensor) -> Tensor:
        adapters, parts, rank, inputs = stack.a.shape
        rows = count_rows(x, inputs)
        if slots.shape != (rows,) or slots.numpy().view("uint32").max(initial=0) > adapters:
            raise IndexError(f"expected a slot from 0 to {adapters} for each of {rows} rows")
        out = torch.empty(rows, stack.b.shape[2], dtype=self._dtype)
        job = Delta(
            address_of(x, self._dtype),
            self._kind,
            inputs,
            address_of(slots, torch.int32),
            address_of(stack.a, self._dtype),
            address_of(stack.b, self._dtype),
            stack.ranks.data_ptr(),
            stack.starts.data_ptr(),
            parts,
            rank,
            out.data_ptr(),
        )
        self._run(shrink_and_expand, job, rows * parts, _SHRUNK + 4 * (rank + inputs + 2 * LANES))
        return out
