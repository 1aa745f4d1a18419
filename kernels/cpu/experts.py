"""`ExpertKernels` on a CPU."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from replique.kernels.cpu import matmul, ranking, weights
from replique.kernels.cpu.matmul import BLOCK, Mixture, Product
from replique.kernels.cpu.native import address_of, count_rows, residual_rows, rows_of
from replique.kernels.cpu.panels import PANEL
from replique.kernels.cpu.part import Part
from replique.kernels.cpu.vectors import KINDS
from replique.kernels.cpu.weights import PackedWeight
from replique.kernels.experts import ExpertKernels, Routes, Routing


class CpuExperts(Part, ExpertKernels):
    def pack(self, experts: Sequence[PackedWeight], routing: Routing) -> PackedWeight:
        return weights.pack_experts(experts)

    def route(self, logits: Tensor, routing: Routing, scales: Tensor | None = None) -> Routes:
        count, top_k = count_rows(logits, routing.experts + routing.shared), routing.top_k
        if scales is not None and scales.shape != (routing.experts,):
            raise ValueError(f"scales of {scales.shape} do not fit {routing.experts} experts")
        routes = Routes(
            torch.empty(count, top_k, dtype=torch.int32),
            torch.empty(count, top_k + routing.shared, dtype=torch.float32),
        )
        job = ranking.Ranking(
            *rows_of(logits, torch.float32),
            routing.experts,
            ranking.RENORMALIZED_PROBABILITIES if routing.renormalize else ranking.PROBABILITIES,
            top_k,
            routes.experts.data_ptr(),
            routes.weights.data_ptr(),
            shared=routing.shared,
            scales=0 if scales is None else address_of(scales, torch.float32),
        )
        self._run(ranking.rank, job, count)
        return routes

    def up(self, x: Tensor, routes: Routes, weight: PackedWeight) -> Tensor:
        return self._multiply(x, routes.experts, weight, self._dtype, routes.experts.shape[1])

    def down(
        self,
        x: Tensor,
        routes: Routes,
        weight: PackedWeight,
        residual: Tensor | None,
        scale: float = 1.0,
        shared: Tensor | None = None,
    ) -> Tensor:
        products = self._multiply(x, routes.experts, weight, torch.float32, 1)
        count, top_k = routes.experts.shape
        if routes.weights.shape != (count, top_k + (shared is not None)):
            raise ValueError(
                f"weights of {routes.weights.shape} do not fit {len(products)} experts"
            )
        out = torch.empty(count, weight.outputs, dtype=self._dtype)
        if shared is not None and shared.shape != out.shape:
            raise ValueError(
                f"expected a shared expert's output of {out.shape}, got {shared.shape}"
            )
        job = Mixture(
            products.data_ptr(),
            address_of(routes.weights, torch.float32),
            top_k,
            weight.outputs,
            scale,
            self._kind,
            *((0, 0) if residual is None else residual_rows(residual, out, self._dtype)),
            out.data_ptr(),
            0 if shared is None else address_of(shared, torch.float32),
        )
        self._run(matmul.mix, job, count)
        return out

    def _multiply(
        self, x: Tensor, experts: Tensor, weight: PackedWeight, dtype: torch.dtype, per_row: int
    ) -> Tensor:
        """One row of output for each entry of `experts`, of which `per_row` share a row of x."""
        (segment,) = weight.segments
        blocks, picks = _group_by_expert(experts.numpy(), segment.table.shape[0])
        if count_rows(x, weight.inputs) * per_row != len(picks):
            raise ValueError(f"{len(x)} rows do not fit experts of {experts.shape}")
        out = torch.empty(len(picks), weight.outputs, dtype=dtype)
        activation, limit, _ = weight.ending
        job = Product(
            x=address_of(x, self._dtype),
            kind=self._kind,
            rows=len(picks),
            inputs=weight.inputs,
            table=segment.table.data_ptr(),
            matrices=weight.matrices,
            outputs=weight.outputs,
            out=out.data_ptr(),
            out_kind=KINDS[dtype],
            out_stride=weight.outputs,
            activation=activation,
            limit=limit,
            blocks=blocks.ctypes.data,
            picks=picks.ctypes.data,
            picks_per_row=per_row,
        )
        parts = len(blocks) * -(-weight.outputs // PANEL)
        self._run(matmul.multiply, job, parts, matmul.scratch_bytes(job))
        return out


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
