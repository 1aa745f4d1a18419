"""`RecurrentKernels` on a CPU."""

from typing import NamedTuple

import torch
from torch import Tensor

from replique.kernels.cpu import delta_net
from replique.kernels.cpu.native import address_of, count_rows, rows_of
from replique.kernels.cpu.part import Part
from replique.kernels.layout import TokenLayout
from replique.kernels.recurrent import DeltaNetSpec, DeltaNetWeights, StateMemory


class States(NamedTuple):
    spec: DeltaNetSpec
    memory: StateMemory


class CpuRecurrent(Part):
    def unit_bytes(self, spec: DeltaNetSpec) -> int:
        return delta_net.unit_bytes(spec, self._dtype.itemsize)

    def attach(self, spec: DeltaNetSpec, memory: StateMemory) -> States:
        if memory.units_per_block * self.unit_bytes(spec) > memory.blocks.shape[1]:
            raise ValueError(f"a block cannot hold {memory.units_per_block} states of {spec}")
        return States(spec, memory)

    def plan(self, layout: TokenLayout) -> Tensor:
        assert layout.spans is not None
        return layout.spans

    def delta_rule(
        self, qkv: Tensor, gates: Tensor, weights: DeltaNetWeights, cache: States, plan: Tensor
    ) -> Tensor:
        spec, memory = cache
        width = spec.value_heads * spec.value_dim
        rows = count_rows(qkv, spec.channels)
        if gates.shape != (rows, 2 * spec.value_heads):
            raise ValueError(f"gates of {gates.shape} do not fit {rows} rows of {spec}")
        out = torch.empty(rows, width, dtype=self._dtype)
        convolution, a_log, dt_bias = (address_of(each, torch.float32) for each in weights)
        job = delta_net.DeltaRule(
            address_of(qkv, self._dtype),
            address_of(gates, torch.float32),
            self._kind,
            spec.key_heads,
            spec.group,
            spec.key_dim,
            spec.value_dim,
            spec.conv_width,
            convolution,
            a_log,
            dt_bias,
            address_of(plan, torch.int32),
            *rows_of(memory.blocks, torch.uint8),
            *rows_of(memory.table, torch.int32),
            memory.first_unit,
            memory.units_per_block,
            self.unit_bytes(spec),
            out.data_ptr(),
        )
        self._run(
            delta_net.delta_rule, job, len(plan) * spec.key_heads, delta_net.scratch_bytes(spec)
        )
        return out

    def gated_norm(self, heads: Tensor, z: Tensor, gains: Tensor, spec: DeltaNetSpec) -> Tensor:
        rows = count_rows(z, spec.value_heads * spec.value_dim)
        if heads.shape != z.shape:
            raise ValueError(f"heads of {heads.shape} do not fit gates of {z.shape}")
        job = delta_net.GatedNorm(
            address_of(heads, self._dtype),
            address_of(z, self._dtype),
            self._kind,
            spec.value_heads,
            spec.value_dim,
            address_of(gains, torch.float32),
            spec.epsilon,
        )
        self._run(delta_net.gated_norm, job, rows, delta_net.scratch_bytes(spec))
        return heads
