"""The GPU kernels with FlashInfer's fa3 attention in place of ours.

fa3 walks a row's keys in tiles at absolute positions and never splits them, so a position gets the
same bits in a chunk and alone. FlashInfer's own planner needs lengths on the host, which a CUDA
graph cannot give it, so the kernel's work list is built here. That list's format is internal to
FlashInfer, hence the exact version.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from replique.errors import Setting, StartupError
from replique.kernels.attention import AttentionShape, AttentionSpec
from replique.kernels.cuda.attention import CudaAttention
from replique.kernels.cuda.backend import CudaKernels
from replique.kernels.cuda.cache import Pages
from replique.kernels.cuda.selftest import Gpu
from replique.kernels.layout import TokenLayout

VERSION = "0.6.13"
_TILE_ROWS = {64: 192, 128: 128, 256: 128}
"""Queries in a tile, by head size."""
_HEADS_FIRST = 1
"""FlashInfer's name for pages laid out as [heads, tokens, head_dim]."""


class WorkList(NamedTuple):
    words: Tensor
    offsets: list[int]
    """Where each of the list's columns starts in `words`, in bytes."""


@dataclass(frozen=True, slots=True)
class Plan:
    layout: TokenLayout
    shape: AttentionShape
    singles: WorkList | None
    chunks: WorkList | None


class FlashInferKernels(CudaKernels):
    def __init__(self, device: torch.device, dtype: torch.dtype, tma: bool) -> None:
        super().__init__(device, dtype, tma)
        self.attention = FlashInferAttention(self.gpu)

    def identity(self) -> Mapping[str, str]:
        from flashinfer.jit.cpp_ext import get_cuda_version

        attention = f"flashinfer {VERSION} fa3, built by nvcc {get_cuda_version()}"
        return {**super().identity(), "attention": attention}


class FlashInferAttention(CudaAttention):
    def __init__(self, gpu: Gpu) -> None:
        super().__init__(gpu)
        _require(gpu.launch.chip.capability == 90, "a Hopper GPU")
        _require(gpu.dtype != torch.float32, "a 16-bit dtype")
        self._kernels: dict[int, Any] = {}

    def attach(self, spec: AttentionSpec, pages: Tensor, scales: Tensor | None = None) -> Pages:
        head_dim = spec.shape.head_dim
        _require(head_dim in _TILE_ROWS, "a head size of 64, 128 or 256")
        _require(not spec.window, "a model without a sliding window")
        _require(not spec.sinks, "a model without attention sinks")
        if head_dim not in self._kernels:
            self._kernels[head_dim] = _build(self._gpu.dtype, head_dim)
        return super().attach(spec, pages, scales)

    def plan(self, layout: TokenLayout, spec: AttentionSpec) -> Any:
        shape = spec.shape
        singles = self._list_singles(layout, shape) if layout.single_rows else None
        chunks = self._list_chunks(layout, shape) if len(layout.chunks) else None
        return Plan(layout, shape, singles, chunks)

    def attend(
        self, queries: Tensor, cache: Pages, plan: Any, sinks: Tensor | None = None
    ) -> Tensor:
        shape, scale = plan.shape, cache.spec.scale
        out = self._launch.activations(len(queries), queries.shape[1], queries.dtype)
        pages = cache.by_page()
        rows = plan.layout.page_table  # Columns of a wider table, which `view` cannot flatten.
        table = rows.as_strided(((len(rows) - 1) * rows.stride(0) + rows.shape[1],), (1,))

        def run(work: WorkList, source: Tensor, target: Tensor, causal: bool) -> None:
            # fmt: off
            self._kernels[shape.head_dim](
                work.words, work.words, [*work.offsets, 0], source, *pages, table, table, table,
                table, target, None, int(causal), _HEADS_FIRST, -1, False,
                None, None, None, None, 0.0, scale, 1.0, 0,
            )
            # fmt: on

        if plan.singles:
            run(plan.singles, _folded(queries, shape), _folded(out, shape), causal=False)
        if plan.chunks:
            heads = (-1, shape.query_heads, shape.head_dim)
            run(plan.chunks, queries.view(heads), out.view(heads), causal=True)
        return out

    def _list_singles(self, layout: TokenLayout, shape: AttentionShape) -> WorkList:
        """One item for each row and KV head, made on the device so that a graph can replay it."""
        rows, processors = layout.single_rows, self._launch.chip.processors
        items = torch.arange(rows * shape.kv_heads, dtype=torch.int32, device=self._launch.device)
        row, zero = items % rows, torch.zeros_like(items)
        bounds = torch.arange(processors + 1, dtype=torch.int32, device=self._launch.device)
        columns = [
            zero,
            row * shape.query_heads,
            layout.slots[row] * layout.page_table.stride(0),
            zero + shape.query_heads // shape.kv_heads,
            layout.positions[row] + 1,
            items // rows,
            bounds * len(items) // processors,
            zero,
        ]
        return WorkList(torch.cat(columns), _offsets(columns))

    def _list_chunks(self, layout: TokenLayout, shape: AttentionShape) -> WorkList:
        """One item for each tile of queries and head, the longest first, in snake order."""
        tile_rows, processors = _TILE_ROWS[shape.head_dim], self._launch.chip.processors
        tiles = np.array(
            [
                (tile, row, slot * layout.page_table.stride(0), length, position + length)
                for row, length, slot, position in layout.chunks.tolist()
                for tile in range(-(-length // tile_rows))
            ]
        )
        keys = tiles[:, 4] - tiles[:, 3] + tiles[:, 0] * tile_rows
        items = np.repeat(tiles[np.argsort(-keys)], shape.query_heads, axis=0)
        turn, place = np.divmod(np.arange(len(items)), processors)
        processor = np.where(turn % 2, processors - 1 - place, place)
        order = np.argsort(processor, kind="stable")
        columns = [
            *items[order].T,
            order % shape.query_heads,
            np.searchsorted(processor[order], np.arange(processors + 1)),
            np.zeros_like(order),
        ]
        words = np.concatenate(columns).astype(np.int32)
        return WorkList(self._launch.upload(words), _offsets(columns))


def _require(fits: bool, need: str) -> None:
    if not fits:
        raise StartupError(
            f"FlashInfer needs {need}; use ", Setting("--attention-backend", "triton"), "."
        )


def _offsets(columns: list[Any]) -> list[int]:
    """The columns: query tile, first query, first page, queries, keys, head, then each
    processor's first item, and a request number that is not used."""
    return (4 * np.cumsum([0, *map(len, columns[:-1])])).tolist()


def _folded(heads: Tensor, shape: AttentionShape) -> Tensor:
    """A view in which a KV head's group of query heads are consecutive tokens of one head.

    They then share one pass over the keys, which is four times faster at Llama's shape.
    """
    group = shape.query_heads // shape.kv_heads
    tokens = len(heads) * shape.query_heads - (shape.kv_heads - 1) * group
    size = (tokens, shape.kv_heads, shape.head_dim)
    return heads.as_strided(size, (shape.head_dim, group * shape.head_dim, 1))


def _build(dtype: torch.dtype, head_dim: int) -> Any:
    try:
        import flashinfer
        from flashinfer.jit import gen_batch_prefill_module
    except ImportError as error:
        raise StartupError(
            f"FlashInfer cannot be imported ({error}); install Replique's flashinfer extra."
        ) from error
    if flashinfer.__version__ != VERSION:
        raise StartupError(f"FlashInfer is {flashinfer.__version__}; install version {VERSION}.")
    dtypes = (dtype, dtype, dtype, torch.int32)
    module = gen_batch_prefill_module("fa3", *dtypes, head_dim, head_dim, 0, False, False, False)
    return module.build_and_load().paged_run
