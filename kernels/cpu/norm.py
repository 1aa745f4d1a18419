"""`NormKernels` on a CPU."""

import torch
from torch import Tensor

from replique.kernels.cpu import rows
from replique.kernels.cpu.native import address_of, count_rows
from replique.kernels.cpu.part import Part
from replique.kernels.cpu.vectors import LANES
from replique.kernels.norm import Gains, NormSpec


class CpuNorm(Part):
    def pack(self, spec: NormSpec, values: Tensor) -> Gains:
        return Gains(spec, values.view(spec.width))

    def normalize(self, x: Tensor, gains: Gains, *readers: object) -> Tensor:
        return self._normalize(x, gains)

    def add(self, residual: Tensor, x: Tensor, gains: Gains, scale: Tensor | None = None) -> Tensor:
        if residual.shape != x.shape:
            raise ValueError(f"expected a residual of {x.shape}, got {residual.shape}")
        factor = 0 if scale is None else address_of(scale.view(1), torch.float32)
        return self._normalize(x, gains, address_of(residual, self._dtype), factor)

    def _normalize(self, x: Tensor, gains: Gains, residual: int = 0, scale: int = 0) -> Tensor:
        spec = gains.spec
        out = torch.empty_like(x)
        source, values = address_of(x, self._dtype), address_of(gains.values, self._dtype)
        job = rows.Norm(
            source,
            self._kind,
            spec.width,
            values,
            spec.epsilon,
            spec.zero_centered,
            out.data_ptr(),
            residual,
            scale,
        )
        self._run(rows.normalize, job, count_rows(x, spec.width), 4 * (spec.width + LANES))
        return out
