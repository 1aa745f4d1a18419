"""`Kernels` on a CPU. Each method checks its tensors, describes a job, and hands it to the pool."""

from collections.abc import Mapping, Sequence

import numba
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from replique.kernels.cpu import attention, ranking, rows, sampling, weights
from replique.kernels.cpu import cache as caches
from replique.kernels.cpu.cache import LayerCache, StepPlan
from replique.kernels.cpu.native import TASKS, address_of, count_rows, rows_of
from replique.kernels.cpu.pool import Pool
from replique.kernels.cpu.products import Products
from replique.kernels.cpu.vectors import KINDS, LANES
from replique.kernels.cpu.weights import PackedWeight
from replique.kernels.interface import (
    LOGIT_BIAS,
    SAMPLING_ROW,
    AttentionShape,
    Logprobs,
    TokenLayout,
    Weight,
)
from replique.runtime.build_caches import use_build_caches

NUMERICS_VERSION = "1"
"""Raise it with any change to the bits. A test holds it to a digest of the kernels' results."""


class CpuKernels:
    page_size = attention.PAGE

    def __init__(self, dtype: torch.dtype, threads: int) -> None:
        if dtype not in KINDS:
            raise ValueError(f"the CPU kernels run bfloat16, float16 and float32, not {dtype}")
        if threads < 1:
            raise ValueError(f"threads must be at least 1, not {threads}")
        use_build_caches()
        self.device = torch.device("cpu")
        self.dtype = dtype
        self._kind = KINDS[dtype]
        pool = Pool(threads)
        self._run = pool.run
        self._products = Products(pool, dtype)

    def identity(self) -> Mapping[str, str]:
        """The processor is not here: IEEE 754 fixes every operation, on any vector width."""
        return {"backend": "cpu", "numerics": NUMERICS_VERSION, "numba": numba.__version__}

    def prepare(self, max_rows: int) -> None:
        for task in TASKS:
            _ = task.address

    def pack(self, parts: Sequence[Weight]) -> PackedWeight:
        return weights.pack(parts, self.dtype)

    def pack_gated(self, gate: Weight, up: Weight) -> PackedWeight:
        return weights.pack_gated(gate, up, self.dtype)

    def pack_experts(self, experts: Sequence[PackedWeight]) -> PackedWeight:
        return weights.pack_experts(experts)

    def embed(self, token_ids: Tensor, table: PackedWeight, scale: float = 1.0) -> Tensor:
        (segment,) = table.segments
        ids = _token_address(token_ids, table.outputs)
        out = torch.empty(len(token_ids), table.inputs, dtype=self.dtype)
        job = rows.Embedding(ids, segment.table.data_ptr(), table.inputs, scale, out.data_ptr())
        self._run(rows.embed, job, len(token_ids), 4 * (table.inputs + LANES))
        return out

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        width = weight.numel()
        count = count_rows(x, width)
        out = torch.empty_like(x)
        source, gains = address_of(x, self.dtype), address_of(weight, self.dtype)
        job = rows.Norm(source, self._kind, width, gains, eps, out.data_ptr())
        self._run(rows.normalize, job, count, 4 * (width + LANES))
        return out

    def linear(
        self, x: Tensor, weight: PackedWeight, residual: Tensor | None = None, scale: float = 1.0
    ) -> Tensor:
        return self._products.multiply(x, weight, self.dtype, residual, scale)

    def gated_linear(self, x: Tensor, weight: PackedWeight) -> Tensor:
        return self._products.multiply(x, weight, self.dtype)

    def logits(self, x: Tensor, weight: PackedWeight, scale: float = 1.0) -> Tensor:
        return self._products.multiply(x, weight, torch.float32, scale=scale)

    def route(self, logits: Tensor, top_k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
        mode = ranking.RENORMALIZED_SHARES if renormalize else ranking.SHARES
        return self._rank(logits, mode, top_k)

    def expert_up(self, x: Tensor, experts: Tensor, weight: PackedWeight) -> Tensor:
        return self._products.multiply_experts(x, experts, weight, self.dtype, experts.shape[1])

    def expert_down(
        self,
        x: Tensor,
        experts: Tensor,
        shares: Tensor,
        weight: PackedWeight,
        residual: Tensor,
        scale: float = 1.0,
    ) -> Tensor:
        products = self._products.multiply_experts(x, experts, weight, torch.float32, 1)
        return self._products.mix(products, shares, residual, scale)

    def allocate_kv(self, layers: int, pages: int, shape: AttentionShape) -> list[LayerCache]:
        return caches.allocate(layers, pages, shape, self.dtype)

    def plan_attention(self, layout: TokenLayout, shape: AttentionShape) -> StepPlan:
        return caches.plan(layout, shape)

    def rotate_and_store(
        self,
        qkv: Tensor,
        rotary: Tensor,
        cache: LayerCache,
        plan: StepPlan,
        head_norms: tuple[Tensor, Tensor, float] | None = None,
    ) -> Tensor:
        size = plan.shape.head_dim
        if count_rows(rotary, size) < plan.context:
            raise IndexError(f"position {plan.context - 1} is past the rotary table")
        query_norm, key_norm, epsilon = 0, 0, 0.0
        if head_norms is not None:
            query_norm, key_norm = (address_of(gains, self.dtype) for gains in head_norms[:2])
            epsilon = head_norms[2]
        job = rows.Rotation(
            *self._heads(qkv, cache, plan),
            address_of(rotary, torch.float32),
            plan.positions.data_ptr(),
            plan.pages.data_ptr(),
            cache.keys.data_ptr(),
            cache.values.data_ptr(),
            query_norm,
            key_norm,
            epsilon,
        )
        self._run(rows.rotate_and_store, job, plan.rows, 4 * (size + LANES))
        return qkv

    def attend(
        self, queries: Tensor, cache: LayerCache, plan: StepPlan, scale: float, window: int = 0
    ) -> Tensor:
        shape = plan.shape
        out = torch.empty(plan.rows, shape.query_heads * shape.head_dim, dtype=self.dtype)
        job = attention.Attention(
            *self._heads(queries, cache, plan),
            plan.spans.data_ptr(),
            plan.page_table.data_ptr(),
            plan.page_stride,
            cache.keys.data_ptr(),
            cache.values.data_ptr(),
            scale,
            min(window or plan.context, plan.context),
            out.data_ptr(),
        )
        scratch_bytes = attention.scratch_bytes(shape.head_dim, plan.context)
        self._run(attention.attend, job, plan.span_count * shape.kv_heads, scratch_bytes)
        return out

    def _heads(
        self, qkv: Tensor, cache: LayerCache, plan: StepPlan
    ) -> tuple[int, int, int, int, int]:
        """The fields that rotation and attention jobs start with."""
        shape = plan.shape
        if qkv.shape != (plan.rows, (shape.query_heads + 2 * shape.kv_heads) * shape.head_dim):
            raise ValueError(f"qkv of {qkv.shape} is not {plan.rows} rows of {shape}")
        if plan.pages_needed > cache.pages or (cache.shape is not shape and cache.shape != shape):
            raise IndexError(f"the cache has no page {plan.pages_needed - 1} of {shape}")
        address = address_of(qkv, self.dtype)
        return address, self._kind, shape.query_heads, shape.kv_heads, shape.head_dim

    def fetch_masks(self, table: Tensor, wanted: Tensor, patience: float) -> tuple[Tensor, Tensor]:
        taken = wanted.numpy().copy()
        masks = table.numpy()[taken]
        masks[taken < 0] = 0
        return torch.from_numpy(masks), torch.from_numpy(taken)

    def sample(
        self,
        logits: Tensor,
        rows: NDArray[np.void],
        biases: NDArray[np.void],
        history: Tensor,
        masks: Tensor,
    ) -> Tensor:
        rows = np.ascontiguousarray(rows, SAMPLING_ROW)
        biases = np.ascontiguousarray(biases, LOGIT_BIAS)
        count, width = logits.shape
        if len(rows) != count:
            raise ValueError(f"{len(rows)} sampling records for {count} rows of logits")
        if rows["mask_row"].max(initial=-1) >= len(masks):
            raise IndexError(f"mask row {rows['mask_row'].max()} is past the table")
        places = np.ravel_multi_index((rows["slot"], rows["position"]), history.shape)
        out = torch.empty(count, dtype=torch.int32)
        job = sampling.Sampling(
            *rows_of(logits, torch.float32),
            width,
            rows.ctypes.data,
            biases.ctypes.data,
            len(biases),
            *rows_of(history, torch.int32),
            *rows_of(masks, torch.int32),
            masks.shape[1],
            out.data_ptr(),
        )
        self._run(sampling.sample, job, count, sampling.scratch_bytes(width))
        # Only now: the rows of a draft share a slot, and each reads the drafted tokens before it.
        history.numpy().flat[places] = out.numpy()
        return out

    def logprobs(self, logits: Tensor, token_ids: Tensor, count: int) -> Logprobs:
        if len(token_ids) != len(logits):
            raise ValueError(f"{len(token_ids)} tokens for {len(logits)} rows of logits")
        chosen = torch.empty(len(logits), dtype=torch.float32)
        ids = _token_address(token_ids, logits.shape[1])
        top = self._rank(logits, ranking.LOGPROBS, count, ids, chosen.data_ptr())
        return Logprobs(chosen, *top)

    def _rank(
        self, logits: Tensor, mode: int, top: int, token_ids: int = 0, chosen: int = 0
    ) -> tuple[Tensor, Tensor]:
        count, width = logits.shape
        if top > width:
            raise ValueError(f"cannot rank the top {top} of {width}")
        ids = torch.empty(count, top, dtype=torch.int32)
        values = torch.empty(count, top, dtype=torch.float32)
        source = rows_of(logits, torch.float32)
        job = ranking.Ranking(
            *source, width, mode, top, ids.data_ptr(), values.data_ptr(), token_ids, chosen
        )
        self._run(ranking.rank, job, count)
        return ids, values


def _token_address(token_ids: Tensor, vocabulary_size: int) -> int:
    address = address_of(token_ids, torch.int32)
    if token_ids.numpy().view(np.uint32).max(initial=0) >= vocabulary_size:
        raise IndexError(f"a token id lies outside the vocabulary of {vocabulary_size}")
    return address
