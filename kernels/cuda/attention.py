"""`AttentionKernels` on a GPU."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from replique.errors import Setting, StartupError
from replique.kernels.attention import AttentionSpec
from replique.kernels.cuda import attention_plan, paged_attention, rowwise
from replique.kernels.cuda import cache as caches
from replique.kernels.cuda.attention_plan import Plan
from replique.kernels.cuda.cache import PAGE, Pages
from replique.kernels.cuda.selftest import SKIPPED, Comparison, Gpu, Inputs, Part
from replique.kernels.cuda.tiles import Tiles
from replique.kernels.layout import TokenLayout
from replique.kernels.norm import Gains

_TESTED_PAGES = 11
"""Three segments."""


class CudaAttention(Part):
    page_size: int = PAGE.value

    def __init__(self, gpu: Gpu) -> None:
        super().__init__(gpu)
        self._specs: set[AttentionSpec] = set()

    def attach(self, spec: AttentionSpec, pages: Tensor, scales: Tensor | None = None) -> Pages:
        if spec.shape.head_dim % 8 or spec.shape.head_dim * self._gpu.dtype.itemsize > 1024:
            raise StartupError(
                "The GPU kernels need a head size that is a multiple of 8 up to 512, or 256 in "
                f"float32, not {spec.shape.head_dim}; use ",
                Setting("--device", "cpu"),
                ".",
            )
        if spec.fp8 and spec.shape.head_dim % 16:
            raise StartupError(
                "On a GPU an FP8 cache needs a head size that is a multiple of 16, not "
                f"{spec.shape.head_dim}; use ",
                Setting("--kv-cache-dtype", "auto"),
                ".",
            )
        self._specs.add(spec)
        return caches.attach(spec, pages if spec.fp8 else pages.view(self._gpu.dtype), scales)

    def plan(self, layout: TokenLayout, spec: AttentionSpec) -> Plan:
        return attention_plan.plan(self._launch, layout, spec, self._gpu.tiles.attention(spec))

    def rotate_and_store(
        self,
        qkv: Tensor,
        rotary: Tensor,
        cache: Pages,
        plan: Plan,
        head_norms: tuple[Gains, Gains] | None = None,
    ) -> Tensor:
        return caches.rotate_and_store(self._launch, qkv, rotary, cache, plan.layout, head_norms)

    def rotate(
        self,
        queries: Tensor,
        rotary: Tensor,
        cache: Pages,
        plan: Plan,
        head_norm: Gains | None = None,
    ) -> Tensor:
        spec, layout = cache.spec, plan.layout
        return caches.rotate_queries(self._launch, queries, rotary, spec, layout, head_norm)

    def attend(
        self, queries: Tensor, cache: Pages, plan: Plan, sinks: Tensor | None = None
    ) -> Tensor:
        return paged_attention.attend(self._launch, queries, cache, plan, sinks)

    def gate(self, heads: Tensor, qkv: Tensor, spec: AttentionSpec) -> Tensor:
        return rowwise.gate(self._launch, heads, qkv, spec.shape.head_dim)

    def self_test(self, inputs: Inputs) -> Iterator[Comparison]:
        for spec in self._specs:
            yield from self._compare_decode_with_prefill(spec, inputs)

    def _compare_decode_with_prefill(
        self, spec: AttentionSpec, inputs: Inputs
    ) -> Iterator[Comparison]:
        """Many single rows share their prefix, and one alone is split by segment."""
        launch, shape, length = self._launch, spec.shape, _TESTED_PAGES * PAGE.value - 5
        size = PAGE.value * spec.values_per_token * spec.value_bytes(self._gpu.dtype)
        pages = launch.empty(_TESTED_PAGES, size, dtype=torch.uint8).zero_()
        cache = self.attach(spec, pages, inputs.random(2).float().exp() if spec.fp8 else None)
        positions, table = inputs.arange(length), inputs.arange(_TESTED_PAGES)[None]
        slots, chunks = torch.zeros_like(positions), np.array([[0, length, 0, 0]], np.int32)
        prefill = TokenLayout(slots, positions, table, 0, chunks)
        qkv = inputs.random(length, spec.qkv_width)
        rotary = inputs.random(length, 2 * spec.turning_pairs).float()
        norms = None
        if spec.head_norm:
            norms = (Gains(spec.head_norm, inputs.random(shape.head_dim)),) * 2
        queries = caches.rotate_and_store(launch, qkv, rotary, cache, prefill, norms)
        sinks = inputs.random(shape.query_heads).float() if spec.sinks else None
        if spec.shared:
            alone = qkv[:, : spec.query_width]
            rotated = caches.rotate_queries(
                launch, alone, rotary, spec, prefill, norms and norms[0]
            )
            yield Comparison("queries are rotated differently without keys", queries, rotated)

        def attend(tiles: Tiles, layout: TokenLayout, rows: Tensor) -> Tensor:
            plan = attention_plan.plan(launch, layout, spec, tiles.attention(spec))
            return paged_attention.attend(launch, rows, cache, plan, sinks)

        fault, tiles = "attention differs between prefill and decode", self._gpu.tiles
        expected = attend(self._gpu.fixed_tiles, prefill, queries)
        yield Comparison(fault, expected, attend(tiles, prefill, queries))
        for first in (0, length - 1):
            rows = length - first
            decode = TokenLayout(slots[first:], positions[first:], table, rows, chunks[:0])
            yield Comparison(fault, expected[first:], attend(tiles, decode, queries[first:]))
        if spec.gated:
            whole, rest = (
                self.gate(expected[first:].clone(), qkv[first:], spec) for first in (0, SKIPPED)
            )
            yield Comparison("attention's gate follows its row's place", whole[SKIPPED:], rest)
