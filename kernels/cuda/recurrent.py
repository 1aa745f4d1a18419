"""`RecurrentKernels` on a GPU."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from replique.core.folding import CHUNK
from replique.errors import Setting, StartupError
from replique.kernels.cuda import delta_rows, delta_rule, delta_scan, states
from replique.kernels.cuda.launch import aligned, ceil_div, power_of_two
from replique.kernels.cuda.selftest import Comparison, Gpu, Inputs, Part
from replique.kernels.cuda.states import Plan, Unit
from replique.kernels.cuda.tiles import Tiles
from replique.kernels.layout import TokenLayout
from replique.kernels.recurrent import DeltaNetSpec, DeltaNetWeights, StateMemory

_INVERSE_PRECISION = {torch.bfloat16: "tf32", torch.float16: "tf32x3", torch.float32: "ieee"}
"""More than the dtype's, to which the inverse is then rounded."""
_TESTED_STEPS = (0, 21, 30, 31, 32, 33, 34, 70)
"""Where the self-test's steps begin and end: within chunks, and on both sides of a boundary."""


class States(NamedTuple):
    spec: DeltaNetSpec
    memory: StateMemory
    unit: Unit


class CudaRecurrent(Part):
    def __init__(self, gpu: Gpu) -> None:
        super().__init__(gpu)
        self._specs: set[DeltaNetSpec] = set()

    def unit_bytes(self, spec: DeltaNetSpec) -> int:
        return Unit.of(spec, self._gpu.dtype.itemsize).size

    def attach(self, spec: DeltaNetSpec, memory: StateMemory) -> States:
        for size in (spec.key_dim, spec.value_dim):
            if size != power_of_two(size) or not 16 <= size <= 256:
                raise StartupError(
                    "The GPU kernels need a linear-attention head size that is a power of two "
                    f"from 16 to 256, not {size}; use ",
                    Setting("--device", "cpu"),
                    ".",
                )
        self._specs.add(spec)
        return States(spec, memory, Unit.of(spec, self._gpu.dtype.itemsize))

    def plan(self, layout: TokenLayout) -> Plan:
        return states.plan(self._launch, layout)

    def delta_rule(
        self,
        qkv: Tensor,
        gates: Tensor,
        weights: DeltaNetWeights,
        cache: States,
        plan: Plan,
        tiles: Tiles | None = None,
    ) -> Tensor:
        launch, dtype, tiles = self._launch, self._gpu.dtype, tiles or self._gpu.tiles
        (spec, memory, unit), layout, rows = cache, plan.layout, len(qkv)
        places = (*memory, memory.blocks.stride(0), memory.table.stride(0))
        row_tiles, inputs = ceil_div(rows, delta_rows.ROWS.value), aligned(qkv)
        convolved = launch.empty(rows, spec.channels, dtype=dtype)
        launch(
            delta_rows.convolve,
            (row_tiles * (2 * spec.key_heads + spec.value_heads),),
            *(inputs, weights.convolution, convolved, layout.slots, layout.positions, rows),
            *places,
            SPEC=spec,
            UNIT=unit,
            LARGEST=min(torch.finfo(dtype).max, 1e15),
        )

        entries = len(plan.chunks) * spec.value_heads
        factors = launch.empty(entries, 2, CHUNK, CHUNK, dtype=dtype)
        log_decays = launch.empty(entries, CHUNK, dtype=torch.float32)
        launch(
            delta_rule.prepare_chunks,
            (entries,),
            *(convolved, gates, weights.a_log, weights.dt_bias, plan.chunks, factors, log_decays),
            *places,
            warps=1,
            SPEC=spec,
            UNIT=unit,
            PRECISION=_INVERSE_PRECISION[dtype],
        )

        out = launch.activations(rows, spec.value_heads * spec.value_dim, dtype)
        short = len(plan.spans) - len(layout.chunks)
        for tile, part in ((tiles.short_scan, slice(short)), (tiles.long_scan, slice(short, None))):
            if count := len(spans := plan.spans[part]):
                dims = min(tile.dims, spec.value_dim)
                launch(
                    delta_scan.scan,
                    (spec.value_heads * spec.value_dim // dims, count),
                    *(convolved, out, spans, plan.first_chunks[part], factors, log_decays),
                    *places,
                    warps=max(1, tile.warps * dims // tile.dims),
                    registers=tile.registers,
                    SPEC=spec,
                    UNIT=unit,
                    DIMS=dims,
                    STAGES=tile.stages,
                )
        launch(
            delta_rows.keep_unfolded,
            (row_tiles * spec.value_heads,),
            *(inputs, convolved, gates, layout.slots, layout.positions, plan.fold_ends, rows),
            *places,
            SPEC=spec,
            UNIT=unit,
        )
        return out

    def gated_norm(self, heads: Tensor, z: Tensor, gains: Tensor, spec: DeltaNetSpec) -> Tensor:
        count = len(heads) * spec.value_heads
        grid = (ceil_div(count, delta_rows.ROWS.value),)
        arguments = (heads, aligned(z), aligned(gains), count, float(spec.epsilon))
        self._launch(delta_rows.gated_norm, grid, *arguments, DIM=spec.value_dim)
        return heads

    def self_test(self, inputs: Inputs) -> Iterator[Comparison]:
        for spec in self._specs:
            yield from self._compare_decode_with_prefill(spec, inputs)

    def _compare_decode_with_prefill(
        self, spec: DeltaNetSpec, inputs: Inputs
    ) -> Iterator[Comparison]:
        length, heads = _TESTED_STEPS[-1], spec.value_heads
        qkv, z = inputs.random(length, spec.channels), inputs.random(length, heads * spec.value_dim)
        gates = inputs.random(length, 2 * heads).float()
        sizes = (spec.conv_width, spec.channels), (heads,), (heads,)
        gains = inputs.random(spec.value_dim).float()
        weights = DeltaNetWeights(*(inputs.random(*size).float() for size in sizes))
        weights.a_log.sub_(3)  # A slow decay, or the state would hardly matter.
        blocks = self._launch.empty(spec.key_heads, self.unit_bytes(spec), dtype=torch.uint8)
        table = inputs.arange(spec.key_heads)[None]
        cache = self.attach(spec, StateMemory(blocks, table, 0, 1))
        positions = inputs.arange(length)

        def step(start: int, end: int, tiles: Tiles, long: bool) -> Tensor:
            span = [[0, 0, start // CHUNK * CHUNK, start, end, end // CHUNK * CHUNK]]
            spans = self._launch.upload(np.array(span, np.int32)).view(1, -1)
            chunks = np.array([[0, end - start, 0, start]] * long, np.int32).reshape(-1, 4)
            rows, singles = positions[start:end], 0 if long else end - start
            plan = self.plan(
                TokenLayout(torch.zeros_like(rows), rows, table, singles, chunks, spans)
            )
            outputs = self.delta_rule(qkv[start:end], gates[start:end], weights, cache, plan, tiles)
            return self.gated_norm(outputs, z[start:end], gains, spec)

        fault, tiles = "DeltaNet differs between prefill and decode", self._gpu.tiles
        expected = step(0, length, self._gpu.fixed_tiles, long=True)
        yield Comparison(fault, expected, step(0, length, tiles, long=True))
        steps = [step(*ends, tiles, long=False) for ends in pairwise(_TESTED_STEPS)]
        yield Comparison(fault, expected, torch.cat(steps))
