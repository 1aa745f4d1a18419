"""`AttentionKernels` on a CPU."""

import torch
from torch import Tensor

from replique.kernels.attention import AttentionSpec
from replique.kernels.cpu import cache as caches
from replique.kernels.cpu import paged_attention, rows
from replique.kernels.cpu.cache import LayerCache, StepPlan
from replique.kernels.cpu.native import address_of, count_rows
from replique.kernels.cpu.part import Part
from replique.kernels.cpu.vectors import LANES
from replique.kernels.layout import TokenLayout
from replique.kernels.norm import Gains


class CpuAttention(Part):
    page_size = paged_attention.PAGE

    def attach(
        self, spec: AttentionSpec, pages: Tensor, scales: Tensor | None = None
    ) -> LayerCache:
        if spec.fp8 != (scales is not None and scales.shape == (2,)):
            raise ValueError("an FP8 cache has two scales, and no other has any")
        keys, values = pages.view(torch.uint8 if spec.fp8 else self._dtype).split(
            [self.page_size * spec.values_per_token // 2] * 2, 1
        )
        return LayerCache(keys, values, spec, scales)

    def plan(self, layout: TokenLayout, spec: AttentionSpec) -> StepPlan:
        return caches.plan(layout, spec.shape)

    def rotate_and_store(
        self,
        qkv: Tensor,
        rotary: Tensor,
        cache: LayerCache,
        plan: StepPlan,
        head_norms: tuple[Gains, Gains] | None = None,
    ) -> Tensor:
        count_rows(qkv, cache.spec.qkv_width)
        return self._rotate(qkv, rotary, cache, plan, head_norms, plan.shape.kv_heads)

    def rotate(
        self,
        queries: Tensor,
        rotary: Tensor,
        cache: LayerCache,
        plan: StepPlan,
        head_norm: Gains | None = None,
    ) -> Tensor:
        count_rows(queries, cache.spec.query_width)
        return self._rotate(queries, rotary, cache, plan, head_norm and (head_norm, head_norm), 0)

    def _rotate(
        self,
        qkv: Tensor,
        rotary: Tensor,
        cache: LayerCache,
        plan: StepPlan,
        head_norms: tuple[Gains, Gains] | None,
        kv_heads: int,
    ) -> Tensor:
        size = plan.shape.head_dim
        if count_rows(rotary, 2 * cache.spec.turning_pairs) < plan.context:
            raise IndexError(f"position {plan.context - 1} is past the rotary table")
        query_norm, key_norm, epsilon, zero_centered = 0, 0, 0.0, False
        if head_norms is not None:
            query_norm, key_norm = (address_of(each.values, self._dtype) for each in head_norms)
            epsilon, zero_centered = head_norms[0].spec.epsilon, head_norms[0].spec.zero_centered
        job = rows.Rotation(
            *self._heads(qkv, cache, plan, kv_heads),
            address_of(rotary, torch.float32),
            cache.spec.rotary_dim,
            cache.spec.turning_pairs,
            plan.positions.data_ptr(),
            plan.pages.data_ptr(),
            cache.keys.data_ptr(),
            cache.values.data_ptr(),
            query_norm,
            key_norm,
            epsilon,
            zero_centered,
            cache.spec.value_norm,
        )
        self._run(rows.rotate_and_store, job, plan.rows, 4 * (size + LANES))
        return qkv

    def attend(
        self, queries: Tensor, cache: LayerCache, plan: StepPlan, sinks: Tensor | None = None
    ) -> Tensor:
        shape = plan.shape
        if sinks is not None and sinks.shape != (shape.query_heads,):
            raise ValueError(f"sinks of {sinks.shape} do not fit {shape}")
        out = torch.empty(plan.rows, shape.query_heads * shape.head_dim, dtype=self._dtype)
        job = paged_attention.Attention(
            *self._heads(queries, cache, plan, shape.kv_heads),
            plan.spans.data_ptr(),
            plan.page_table.data_ptr(),
            plan.page_stride,
            cache.keys.data_ptr(),
            cache.values.data_ptr(),
            cache.spec.scale,
            min(cache.spec.window or plan.context, plan.context),
            out.data_ptr(),
            queries.shape[1] // shape.head_dim,
            0 if sinks is None else address_of(sinks, torch.float32),
        )
        scratch_bytes = paged_attention.scratch_bytes(shape.head_dim, plan.context)
        self._run(paged_attention.attend, job, plan.span_count * shape.kv_heads, scratch_bytes)
        return out

    def gate(self, heads: Tensor, qkv: Tensor, spec: AttentionSpec) -> Tensor:
        shape = spec.shape
        if heads.shape != (count_rows(qkv, spec.qkv_width), shape.query_heads * shape.head_dim):
            raise ValueError(f"heads of {heads.shape} do not fit {len(qkv)} rows of {shape}")
        addresses = address_of(heads, self._dtype), address_of(qkv, self._dtype)
        job = rows.Gating(*addresses, self._kind, shape.query_heads, shape.head_dim, spec.qkv_width)
        self._run(rows.gate, job, len(heads))
        return heads

    def _heads(
        self, qkv: Tensor, cache: LayerCache, plan: StepPlan, kv_heads: int
    ) -> tuple[int, int, int, int, int, int, int, int]:
        """The fields that rotation and attention jobs start with."""
        shape, (count, width) = plan.shape, qkv.shape
        if count != plan.rows or (width not in (cache.spec.qkv_width, cache.spec.query_width)):
            raise ValueError(f"qkv of {qkv.shape} is not {plan.rows} rows of {shape}")
        if plan.pages_needed > len(cache.keys) or cache.spec.shape != shape:
            raise IndexError(f"the cache has no page {plan.pages_needed - 1} of {shape}")
        address = address_of(qkv, self._dtype)
        heads = shape.query_heads, kv_heads, shape.head_dim
        scales = 0 if cache.scales is None else address_of(cache.scales, torch.float32)
        return address, self._kind, *heads, 1 + cache.spec.gated, cache.keys.stride(0), scales
