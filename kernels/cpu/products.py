"""Turning a product's tensors into jobs for the pool."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from replique.kernels.cpu import matmul
from replique.kernels.cpu.matmul import BLOCK, Mixture, Product
from replique.kernels.cpu.native import address_of, count_rows, rows_of
from replique.kernels.cpu.panels import PANEL
from replique.kernels.cpu.pool import Pool
from replique.kernels.cpu.vectors import KINDS
from replique.kernels.cpu.weights import PackedWeight


class Products:
    def __init__(self, pool: Pool, dtype: torch.dtype) -> None:
        self._run = pool.run
        self._dtype = dtype
        self._kind = KINDS[dtype]

    def multiply(
        self,
        x: Tensor,
        weight: PackedWeight,
        dtype: torch.dtype,
        residual: Tensor | None = None,
        scale: float = 1.0,
    ) -> Tensor:
        count = count_rows(x, weight.inputs)
        out = torch.empty(count, weight.outputs, dtype=dtype)
        added, stride = (0, 0) if residual is None else self._residual(residual, out)
        skipped = 0
        for segment in weight.segments:
            # By position: keywords would add a microsecond to the commonest call.
            job = Product(
                address_of(x, self._dtype),
                self._kind,
                count,
                weight.inputs,
                segment.table.data_ptr(),
                1 + weight.gated,
                segment.outputs,
                out.data_ptr() + skipped,
                KINDS[dtype],
                weight.outputs,
                scale,
                added and added + skipped,
                stride,
            )
            parts = -(-count // BLOCK) * -(-segment.outputs // PANEL)
            self._run(matmul.multiply, job, parts, matmul.scratch_bytes(job))
            skipped += segment.outputs * dtype.itemsize
        return out

    def multiply_experts(
        self, x: Tensor, experts: Tensor, weight: PackedWeight, dtype: torch.dtype, per_row: int
    ) -> Tensor:
        """One row of output for each entry of `experts`, of which `per_row` share a row of x."""
        (segment,) = weight.segments
        blocks, picks = _group_by_expert(experts.numpy(), segment.table.shape[0])
        if count_rows(x, weight.inputs) * per_row != len(picks):
            raise ValueError(f"{len(x)} rows do not fit experts of {experts.shape}")
        out = torch.empty(len(picks), weight.outputs, dtype=dtype)
        job = Product(
            x=address_of(x, self._dtype),
            kind=self._kind,
            rows=len(picks),
            inputs=weight.inputs,
            table=segment.table.data_ptr(),
            matrices=1 + weight.gated,
            outputs=weight.outputs,
            out=out.data_ptr(),
            out_kind=KINDS[dtype],
            out_stride=weight.outputs,
            blocks=blocks.ctypes.data,
            picks=picks.ctypes.data,
            picks_per_row=per_row,
        )
        parts = len(blocks) * -(-weight.outputs // PANEL)
        self._run(matmul.multiply, job, parts, matmul.scratch_bytes(job))
        return out

    def mix(self, products: Tensor, shares: Tensor, residual: Tensor, scale: float) -> Tensor:
        (count, top_k), (picks, width) = shares.shape, products.shape
        if count * top_k != picks:
            raise ValueError(f"shares of {shares.shape} do not fit {picks} chosen experts")
        out = torch.empty(count, width, dtype=self._dtype)
        job = Mixture(
            products.data_ptr(),
            address_of(shares, torch.float32),
            top_k,
            width,
            scale,
            self._kind,
            *self._residual(residual, out),
            out.data_ptr(),
        )
        self._run(matmul.mix, job, count)
        return out

    def _residual(self, residual: Tensor, out: Tensor) -> tuple[int, int]:
        if residual.shape != out.shape:
            raise ValueError(f"expected a residual of {out.shape}, got {residual.shape}")
        return rows_of(residual, self._dtype)


def _group_by_expert(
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
