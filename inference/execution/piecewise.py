"""Piecewise CUDA graphs, for steps that hold chunks of prompts.

Attention's launches follow a step's chunks, so they stay outside. All that lies between one layer's
attention and the next is one graph, captured for a padded number of rows.
"""

from bisect import bisect_left
from typing import Any, NamedTuple

import torch
from torch import Tensor

from replique.inference.execution.step import NO_CHUNKS
from replique.inference.models.decoder import Decoder
from replique.inference.models.layers.layer import ForwardPass, PagedCache
from replique.kernels.layout import TokenLayout

_SIZES = (
    *range(128, 1024, 128),
    *range(1024, 2048, 256),
    *range(2048, 4096, 512),
    *range(4352, 8449, 1024),
)
_HOST_BOUND = 9e9
"""Until rows times hidden size squared reach this, Python takes longer to launch a layer than an
H100 takes to run it."""


def piecewise_sizes(hidden_size: int, step_tokens: int) -> list[int]:
    """None is above `step_tokens`, where the self-test has not checked the tiles."""
    sizes = sorted({min(size, step_tokens) for size in _SIZES})
    return [size for size in sizes if size * hidden_size**2 <= _HOST_BOUND]


class _Gap(NamedTuple):
    """The attention between two graphs. One leaves `queries`, and the next reads `heads`."""

    queries: Tensor
    heads: Tensor
    cache: PagedCache
    sinks: Tensor | None


class _Captured(NamedTuple):
    graphs: list[torch.cuda.CUDAGraph]
    gaps: list[_Gap]
    hidden: Tensor


class PiecewiseGraphs:
    """For a model without recurrent layers. Rows are independent, so padding changes no bit."""

    def __init__(
        self, decoder: Decoder, caches: list[Any], block_table: Tensor, sizes: list[int]
    ) -> None:
        self._decoder, self._caches, self._block_table = decoder, caches, block_table
        self._sizes, self.most_rows = sizes, sizes[-1]
        self._padding = block_table.new_tensor([[0], [len(block_table) - 1], [0]])
        self._inputs = self._padding.repeat(1, self.most_rows)
        """Token ids, slots and positions."""
        self._buffers: dict[int, Tensor] = {}
        """By width: room for queries and heads, which all gaps share."""

        pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(block_table.device)
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):  # The smaller ones reuse the largest one's memory.
            self._captured = {size: self._capture(size, pool) for size in reversed(sizes)}
        stream.synchronize()

    def replay(self, token_ids: Tensor, layout: TokenLayout) -> Tensor:
        """The hidden states, valid until the next replay."""
        rows, kernels = len(token_ids), self._decoder.kernels
        size = self._sizes[bisect_left(self._sizes, rows)]
        self._inputs[:, :rows] = torch.stack([token_ids, layout.slots, layout.positions])
        self._inputs[:, rows:size] = self._padding
        step = ForwardPass(kernels, self._decoder.group, layout, token_ids)
        graphs, gaps, hidden = self._captured[size]
        graphs[0].replay()
        for (queries, heads, cache, sinks), graph in zip(gaps, graphs[1:], strict=True):
            heads[:rows] = step.attend(queries[:rows], cache, sinks)
            graph.replay()
        return hidden[:rows]

    def release(self) -> None:
        for captured in self._captured.values():
            for graph in captured.graphs:
                graph.reset()

    def _capture(self, size: int, pool: Any) -> _Captured:
        graphs: list[torch.cuda.CUDAGraph] = []
        gaps: list[_Gap] = []

        def begin() -> None:
            graphs.append(torch.cuda.CUDAGraph())
            graphs[-1].capture_begin(pool, capture_error_mode="thread_local")

        def leave_gap(queries: Tensor, cache: PagedCache, sinks: Tensor | None) -> Tensor:
            gaps.append(_Gap(*self._room_for(queries), cache, sinks))
            gaps[-1].queries.copy_(queries)
            graphs[-1].capture_end()
            begin()
            return gaps[-1].heads

        token_ids, slots, positions = self._inputs[:, :size]
        layout = TokenLayout(slots, positions, self._block_table, 0, NO_CHUNKS)
        # A first pass allocates the buffers, which must not come from the graphs' pool.
        inputs = token_ids, layout, self._caches
        self._decoder.forward(*inputs, attend=lambda queries, *_: self._room_for(queries)[1])
        torch.cuda.current_stream().synchronize()
        begin()
        hidden = self._decoder.forward(*inputs, attend=leave_gap)
        graphs[-1].capture_end()
        return _Captured(graphs, gaps, hidden)

    def _room_for(self, queries: Tensor) -> tuple[Tensor, Tensor]:
        rows, width = queries.shape
        if width not in self._buffers:
            self._buffers[width] = queries.new_zeros(2, self.most_rows, width)
        return self._buffers[width][0, :rows], self._buffers[width][1, :rows]
