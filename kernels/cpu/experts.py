"""Around the experts' products: grouping rows by expert, and mixing the results."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from replique.kernels.cpu.matmul import BLOCK
from replique.kernels.cpu.native import floats, task
from replique.kernels.cpu.vectors import FLOAT32, LANES, fma, load_as, splat, store_as


def group_by_expert(
    chosen: NDArray[np.int32], experts: int
) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """The `blocks` and `picks` of a `Product`, from each row's experts."""
    flat = chosen.ravel()
    counts = np.bincount(flat).tolist()
    if len(counts) > experts:
        raise IndexError(f"expert {len(counts) - 1} is not among the {experts} of this weight")
    blocks, start = [], 0
    for expert, count in enumerate(counts):
        for first in range(0, count, BLOCK):
            blocks.append((expert, start + first, min(BLOCK, count - first)))
        start += count
    return np.array(blocks, np.int32), flat.argsort(kind="stable").astype(np.int32)


class Mixture(NamedTuple):
    products: int
    """fp32 [rows, top_k, width]."""
    shares: int
    top_k: int
    width: int
    scale: float
    kind: int
    residual: int
    residual_stride: int
    out: int


@task(Mixture)
def mix(jobs: Any, row: int, scratch: int) -> None:
    """One row: a chain of fused multiply-adds over its experts, in the order they were chosen."""
    job = jobs[0]
    for column in range(0, job.width, LANES):
        left = job.width - column
        total = splat(0.0)
        for pick in range(row * job.top_k, (row + 1) * job.top_k):
            product = load_as(FLOAT32, job.products, pick * job.width + column, left)
            total = fma(product, floats(job.shares)[pick], total)
        residual = load_as(job.kind, job.residual, row * job.residual_stride + column, left)
        store_as(job.kind, job.out, row * job.width + column, left, fma(total, job.scale, residual))
