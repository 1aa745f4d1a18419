"""`LinearKernels` on a CPU."""

from collections.abc import Sequence

import torch
from torch import Tensor

from replique.kernels.cpu import matmul, rows, weights
from replique.kernels.cpu.matmul import BLOCK, Product
from replique.kernels.cpu.native import address_of, count_rows, residual_rows, token_address
from replique.kernels.cpu.panels import PANEL
from replique.kernels.cpu.part import Part
from replique.kernels.cpu.vectors import KINDS, LANES
from replique.kernels.cpu.weights import PackedWeight
from replique.kernels.linear import DenseWeight, Epilogue, Weight


class CpuLinear(Part):
    def pack(self, parts: Sequence[Weight], epilogue: Epilogue) -> PackedWeight:
        return weights.pack(parts, epilogue, self._dtype)

    def unpack(self, weight: PackedWeight, expert: int = 0) -> DenseWeight:
        return weights.unpack(weight, expert, self._dtype)

    def multiply(
        self,
        x: Tensor,
        weight: PackedWeight,
        residual: Tensor | None = None,
        delta: Tensor | None = None,
    ) -> Tensor:
        dtype = torch.float32 if weight.epilogue.float32 else self._dtype
        count = count_rows(x, weight.inputs)
        out = torch.empty(count, weight.outputs, dtype=dtype)
        added, stride = (0, 0) if residual is None else residual_rows(residual, out, self._dtype)
        if delta is not None and count_rows(delta, weight.matrices * weight.outputs) != count:
            raise ValueError(f"expected a delta of {count} rows, got {len(delta)}")
        deltas = 0 if delta is None else address_of(delta, self._dtype)
        skipped = 0
        for segment in weight.segments:
            # By position: keywords would add a microsecond to the commonest call.
            job = Product(
                address_of(x, self._dtype),
                self._kind,
                count,
                weight.inputs,
                segment.table.data_ptr(),
                weight.matrices,
                segment.outputs,
                out.data_ptr() + skipped,
                KINDS[dtype],
                weight.outputs,
                weight.epilogue.scale,
                added and added + skipped,
                stride,
                *weight.ending,
                deltas and deltas + skipped // dtype.itemsize * self._dtype.itemsize,
            )
            parts = -(-count // BLOCK) * -(-segment.outputs // PANEL)
            self._run(matmul.multiply, job, parts, matmul.scratch_bytes(job))
            skipped += segment.outputs * dtype.itemsize
        return out

    def embed(self, token_ids: Tensor, table: PackedWeight, scale: float = 1.0) -> Tensor:
        (segment,) = table.segments
        ids = token_address(token_ids, table.outputs)
        out = torch.empty(len(token_ids), table.inputs, dtype=self._dtype)
        job = rows.Embedding(ids, segment.table.data_ptr(), table.inputs, scale, out.data_ptr())
        self._run(rows.embed, job, len(token_ids), 4 * (table.inputs + LANES))
        return out
