"""`NormKernels` on a GPU. One binary serves every row count."""

from collections.abc import Iterator

import triton
import triton.language as tl
from torch import Tensor

from replique.kernels.cuda.launch import aligned, power_of_two
from replique.kernels.cuda.primitives import await_inputs
from replique.kernels.cuda.selftest import ROWS, SKIPPED, Comparison, Gpu, Inputs, Part
from replique.kernels.norm import Gains, NormSpec


@triton.jit
def _rms_norm(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """The squares are summed in a tree whose shape follows the width alone."""
    await_inputs(DEPENDENT)
    columns = tl.arange(0, WIDTH)
    offsets = tl.program_id(0).to(tl.int64) * width + columns
    values = tl.load(x + offsets, columns < width, 0.0).to(tl.float32)
    gains = tl.load(weight + columns, columns < width, 0.0).to(tl.float32)
    factor = tl.rsqrt(tl.sum(values * values) / width + eps)
    tl.store(out + offsets, values * factor * gains, columns < width)


class CudaNorm(Part):
    def __init__(self, gpu: Gpu) -> None:
        super().__init__(gpu)
        self._specs: set[NormSpec] = set()

    def pack(self, spec: NormSpec, values: Tensor) -> Gains:
        self._specs.add(spec)
        return Gains(spec, aligned(values))

    def normalize(self, x: Tensor, gains: Gains) -> Tensor:
        rows, width = x.shape
        out = self._launch.activations(rows, width, x.dtype)
        padded = power_of_two(width)
        arguments = (aligned(x), gains.values, out, width, float(gains.spec.epsilon))
        warps = min(max(padded // 512, 1), 16)
        self._launch(_rms_norm, (rows,), *arguments, warps=warps, WIDTH=padded)
        return out

    def self_test(self, inputs: Inputs) -> Iterator[Comparison]:
        for spec in self._specs:
            x, gains = inputs.random(ROWS, spec.width), Gains(spec, inputs.random(spec.width))
            whole, rest = self.normalize(x, gains), self.normalize(x[SKIPPED:], gains)
            yield Comparison("a norm follows its row's place", whole[SKIPPED:], rest)
