"""`NormKernels` on a GPU. One binary serves every row count."""

from collections.abc import Iterator
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from replique.kernels.cuda.fp8 import BLOCK, Fp8Rows, store_quantized
from replique.kernels.cuda.launch import aligned, power_of_two
from replique.kernels.cuda.primitives import release, wait
from replique.kernels.cuda.selftest import ROWS, SKIPPED, Comparison, Gpu, Inputs, Part
from replique.kernels.cuda.weights import Matrix
from replique.kernels.norm import Gains, NormSpec


@triton.jit
def _load_gains_and_wait(
    weight: tl.tensor, columns: tl.tensor, width: tl.tensor, DEPENDENT: tl.constexpr
) -> tl.tensor:
    """The gains come from memory, which takes longer than the rows do from the L2 cache."""
    release(DEPENDENT)
    gains = tl.load(weight + columns, columns < width, 0.0)
    wait(DEPENDENT)
    return gains


@triton.jit
def _normalized(
    row: tl.tensor,
    gains: tl.tensor,
    columns: tl.tensor,
    width: tl.tensor,
    eps: tl.tensor,
    ZERO_CENTERED: tl.constexpr,
) -> tl.tensor:
    """The squares are summed in a tree whose shape follows the width alone."""
    values = tl.load(row, columns < width, 0.0).to(tl.float32)
    gains = gains.to(tl.float32)
    factor = tl.rsqrt(tl.sum(values * values) / width + eps)
    return values * factor * (gains + 1.0 if ZERO_CENTERED else gains)


@triton.jit
def _rms_norm(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    scale_stride: tl.tensor,
    width: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    ZERO_CENTERED: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    columns = tl.arange(0, WIDTH)
    gains = _load_gains_and_wait(weight, columns, width, DEPENDENT)
    offsets = tl.program_id(0).to(tl.int64) * width + columns
    result = _normalized(x + offsets, gains, columns, width, eps, ZERO_CENTERED)
    result = result.to(x.dtype.element_ty)
    if out is not None:
        tl.store(out + offsets, result, columns < width)
    if codes is not None:
        blocks = result.to(tl.float32).reshape(WIDTH // BLOCK, BLOCK)
        store_quantized(
            blocks, codes, scales, scale_stride, tl.program_id(0).to(tl.int64), 0, width
        )


@triton.jit
def _add_rms_norm(
    residual: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    ZERO_CENTERED: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    columns = tl.arange(0, WIDTH)
    gains = _load_gains_and_wait(weight, columns, width, DEPENDENT)
    offsets = tl.program_id(0).to(tl.int64) * width + columns
    total = tl.load(residual + offsets, columns < width, 0.0).to(tl.float32)
    total += _normalized(x + offsets, gains, columns, width, eps, ZERO_CENTERED)
    if scale is not None:
        total *= tl.load(scale)
    tl.store(out + offsets, total.to(out.dtype.element_ty), columns < width)


class CudaNorm(Part):
    def __init__(self, gpu: Gpu) -> None:
        super().__init__(gpu)
        self._specs: set[NormSpec] = set()

    def pack(self, spec: NormSpec, values: Tensor) -> Gains:
        self._specs.add(spec)
        return Gains(spec, aligned(values))

    def normalize(self, x: Tensor, gains: Gains, *readers: Matrix) -> Tensor | Fp8Rows:
        """Quantising here saves an FP8 product a launch, and a pass over the rows."""
        fp8 = [each.fp8_inputs for each in readers]
        return self._normalize(x, gains, plain=not fp8 or not all(fp8), fp8=any(fp8))

    def add(self, residual: Tensor, x: Tensor, gains: Gains, scale: Tensor | None = None) -> Tensor:
        (rows, width), spec = x.shape, gains.spec
        out, padded = self._launch.activations(rows, width, x.dtype), power_of_two(width)
        self._launch(
            _add_rms_norm,
            (rows,),
            *(aligned(residual), aligned(x), gains.values, scale, out, width, float(spec.epsilon)),
            warps=_warps(padded),
            WIDTH=padded,
            ZERO_CENTERED=spec.zero_centered,
        )
        return out

    def _normalize(self, x: Tensor, gains: Gains, plain: bool, fp8: bool) -> Any:
        (rows, width), launch = x.shape, self._launch
        out = launch.activations(rows, width, x.dtype) if plain else None
        quantized = Fp8Rows.empty(launch, rows, width, out) if fp8 else None
        targets = (*quantized[:2], quantized.scales.stride(0)) if quantized else (None, None, 0)
        padded = power_of_two(max(width, BLOCK.value) if fp8 else width)
        launch(
            _rms_norm,
            (rows,),
            *(aligned(x), gains.values, out, *targets, width, float(gains.spec.epsilon)),
            warps=_warps(padded),
            WIDTH=padded,
            ZERO_CENTERED=gains.spec.zero_centered,
        )
        return quantized or out

    def self_test(self, inputs: Inputs) -> Iterator[Comparison]:
        for spec in self._specs:
            x, gains = inputs.random(ROWS, spec.width), Gains(spec, inputs.random(spec.width))
            if spec.residual:
                scale = inputs.random(1).float() if spec.scaled else None
                whole, rest = (self.add(x[at:], x[at:], gains, scale) for at in (0, SKIPPED))
                yield Comparison("an added norm follows its row's place", whole[SKIPPED:], rest)
                continue
            whole, rest = (self._normalize(x[first:], gains, True, False) for first in (0, SKIPPED))
            yield Comparison("a norm follows its row's place", whole[SKIPPED:], rest)
            for plain in (False, True) if self._gpu.has_fp8_inputs else ():
                whole, rest = (
                    self._normalize(x[first:], gains, plain, True) for first in (0, SKIPPED)
                )
                yield Comparison(
                    "a norm in FP8 follows its row's place", whole.codes[SKIPPED:], rest.codes
                )


def _warps(width: int) -> int:
    return min(max(width // 512, 1), 16)
