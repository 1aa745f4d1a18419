"""The baseline: our engine on cuBLAS and stock FlashInfer, as other servers use them.

It is not deterministic. Attention is fa2's split decode and fa3's prefill, planned on the host.
Norms, rotary, the sampler and everything above the kernels are ours, so the difference from our
figures is the price, or the gain, of the invariant kernels.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import flashinfer
import numpy as np
import torch
from torch import Tensor

from replique.inference.execution import shard
from replique.inference.execution.graphs import Graphs
from replique.inference.execution.step import Step
from replique.kernels.attention import AttentionSpec
from replique.kernels.cuda.attention import CudaAttention
from replique.kernels.cuda.backend import CudaKernels
from replique.kernels.cuda.selftest import Gpu
from replique.kernels.cuda.weights import Matrix
from replique.kernels.layout import TokenLayout
from replique.kernels.linear import DenseWeight, Epilogue


class StockKernels(CudaKernels):
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self.linear, self.attention = StockLinear(), StockAttention(self.gpu)

    def identity(self) -> dict[str, str]:
        return {**super().identity(), "attention": "stock flashinfer"}

    def prepare(self, max_rows: int) -> None:
        """There is no invariance to test."""


class StockLinear:
    def pack(self, parts: Sequence[DenseWeight], epilogue: Epilogue) -> Matrix:
        values = torch.cat([part.values for part in parts])
        return Matrix(values, values.shape[1], epilogue)

    def embed(self, token_ids: Tensor, table: Any, scale: float = 1.0) -> Tensor:
        return table.values.index_select(0, token_ids)

    def multiply(self, x: Tensor, weight: Any, residual: Tensor | None = None) -> Tensor:
        values, epilogue = weight.values, weight.epilogue
        if epilogue.activation:
            return flashinfer.activation.silu_and_mul(x @ values.T)
        if epilogue.float32:
            return torch.mm(x, values.T, out_dtype=torch.float32)
        return x @ values.T if residual is None else residual.addmm_(x, values.T)


class StockAttention(CudaAttention):
    def __init__(self, gpu: Gpu) -> None:
        super().__init__(gpu)
        self.device, self.dtype = gpu.launch.device, gpu.dtype
        self._scratch = torch.zeros(256 << 20, dtype=torch.uint8, device=self.device)
        self._prefill = flashinfer.BatchPrefillWithPagedKVCacheWrapper(
            self._scratch, "HND", backend="fa3"
        )
        self._decode = self._decoder()
        self._graph_decoders: dict[int, Any] = {}
        self._planned = torch.cuda.Event()
        self.step: Step | None = None

    def plan(self, layout: TokenLayout, spec: AttentionSpec) -> Any:
        shape = spec.shape
        self._table, self._shape = layout.page_table, shape
        rows, decode = layout.single_rows, self._decode
        if self.step is None:  # The graphs are being captured.
            if rows not in self._graph_decoders:
                self._graph_decoders[rows] = self._decoder(rows)
                padding = np.full(rows, len(self._table) - 1, np.int32)
                self.plan_replay(padding, np.zeros_like(padding))
            decode = self._graph_decoders[rows]
        else:
            step, singles = self.step, np.arange(rows)
            if len(layout.slots) < len(step.slots) and len(step.sampled_rows):  # The last layer's.
                singles = step.sampled_rows
            self._plan(decode, step.slots[singles], step.positions[singles], layout.chunks)
        return SimpleNamespace(layout=layout, shape=shape, decode=decode)

    def plan_replay(self, slots: np.ndarray, positions: np.ndarray) -> None:
        self._plan(self._graph_decoders[len(slots)], slots, positions, [])

    def attend(self, queries: Tensor, cache: Any, plan: Any, sinks: None = None) -> Any:
        shape, singles = plan.shape, plan.layout.single_rows
        pages = cache.by_page()
        heads = queries.view(-1, shape.query_heads, shape.head_dim)
        out = torch.empty_like(heads)
        if singles:
            plan.decode.run(heads[:singles], pages, out=out[:singles])
        if singles < len(heads):
            self._prefill.run(heads[singles:], pages, out=out[singles:])
        return out.view_as(queries)

    def _decoder(self, graph_rows: int = 0) -> Any:
        sizes = (graph_rows + 1, self._table.numel(), graph_rows) if graph_rows else ()
        buffers = [torch.zeros(size, dtype=torch.int32, device=self.device) for size in sizes]
        return flashinfer.BatchDecodeWithPagedKVCacheWrapper(
            self._scratch, "HND", bool(graph_rows), True, *buffers, backend="fa2"
        )

    def _plan(self, decode: Any, slots: np.ndarray, positions: np.ndarray, chunks: Any) -> None:
        self._planned.synchronize()  # FlashInfer stages every plan in the same host buffer.
        shape = self._shape
        sizes = (shape.query_heads, shape.kv_heads, shape.head_dim, self.page_size)
        if len(slots):
            decode.plan(*self._pages(slots, positions + 1), *sizes, q_data_type=self.dtype)
        if len(chunks):
            _, counts, chunk_slots, starts = chunks.T
            pages = self._pages(chunk_slots, starts + counts)
            self._prefill.plan(_bounds(counts), *pages, *sizes, causal=True, q_data_type=self.dtype)
        self._planned.record()

    def _pages(self, slots: np.ndarray, lengths: np.ndarray) -> tuple[Tensor, Tensor, Tensor]:
        counts = -(-lengths // self.page_size)
        bounds = _bounds(counts)
        firsts = slots * self._table.stride(0) - bounds.numpy()[:-1]
        entries = np.repeat(firsts, counts) + np.arange(counts.sum())
        pages = self._table.view(-1)[self._launch.upload(entries.astype(np.int32))]
        return bounds, pages, _pinned((lengths - 1) % self.page_size + 1)


def _pinned(values: np.ndarray) -> Tensor:
    return torch.from_numpy(values.astype(np.int32)).pin_memory()


def _bounds(counts: np.ndarray) -> Tensor:
    return _pinned(np.concatenate([[0], np.cumsum(counts)]))


@contextmanager
def stock_kernels() -> Iterator[None]:
    """Make workers started inside use `StockKernels`, and show those each step on the host."""
    forward, replay = shard.Shard.forward, Graphs.replay
    current: list[StockAttention] = []

    def load(config: Any, dtype: torch.dtype, device: torch.device) -> StockKernels:
        kernels = StockKernels(device, dtype)
        current[:] = [kernels.attention]
        return kernels

    def forward_seen(self: shard.Shard, step: Step, top_count: int = 0) -> shard.Outputs:
        current[0].step = step
        return forward(self, step, top_count)

    def replay_planned(self: Graphs, *inputs: Tensor) -> Tensor:
        padded = self.pad(current[0].step)
        current[0].plan_replay(padded.slots, padded.positions)
        return replay(self, *inputs)

    with (
        patch.object(shard, "load_kernels", load),
        patch.object(shard.Shard, "forward", forward_seen),
        patch.object(Graphs, "replay", replay_planned),
    ):
        yield
