"""CUDA graphs of the forward pass, for steps in which every row attends by itself."""

from bisect import bisect_left
from collections.abc import Callable
from itertools import product

import numpy as np
import torch
from torch import Tensor

from replique.inference.execution.step import Step
from replique.kernels.layout import SPAN_FIELDS

MAX_GRAPH_ROWS = 512
_CHEAP_KEYS = 1 << 16
"""A short prompt's rows may read this many keys one by one, for less than launching the step's
kernels from Python would cost."""


def graph_sizes(most: int) -> list[int]:
    sizes = [1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, MAX_GRAPH_ROWS + 1, 32)]
    return sizes[: bisect_left(sizes, most) + 1]


class Graphs:
    """A step is padded to the next captured size. Rows are independent, so no bit changes."""

    def __init__(
        self,
        run: Callable[..., Tensor],
        device: torch.device,
        most_rows: int,
        spare_slot: int,
        adapters: bool = False,
    ) -> None:
        """`run` maps slots, positions and spans to hidden states.

        With `adapters`, each size has a second graph, whose `run` gets the rows' adapters too.
        """
        self._sizes = graph_sizes(most_rows)
        self.most_rows = self._sizes[-1]
        self._spare_slot = spare_slot
        self._slots = torch.full((self.most_rows,), spare_slot, dtype=torch.int32, device=device)
        self._positions = torch.zeros_like(self._slots)
        self._spans = self._slots.new_zeros(self.most_rows, SPAN_FIELDS)
        self._adapters = torch.zeros_like(self._slots)
        self._captured: dict[tuple[int, bool], tuple[torch.cuda.CUDAGraph, Tensor]] = {}

        pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            # The smaller ones reuse the largest one's memory.
            for size, adapted in product(reversed(self._sizes), {adapters, False}):
                inputs = [self._slots[:size], self._positions[:size], self._spans[:size]]
                if adapted:
                    inputs.append(self._adapters[:size])
                run(*inputs)
                stream.synchronize()
                graph = torch.cuda.CUDAGraph()
                graph.capture_begin(pool, capture_error_mode="thread_local")
                hidden = run(*inputs)
                graph.capture_end()
                self._captured[size, adapted] = graph, hidden
        stream.synchronize()

    def pad(self, step: Step) -> Step | None:
        """The step at a captured size, or None if no graph can run it."""
        rows = len(step.slots)
        if rows > self.most_rows or step.positions[step.single_rows :].sum() > _CHEAP_KEYS:
            return None
        padding = np.zeros(self._sizes[bisect_left(self._sizes, rows)] - rows, np.int32)
        spans = step.spans
        if len(spans):
            spans = np.concatenate(
                [spans, np.zeros((rows + len(padding)) * SPAN_FIELDS - len(spans), np.int32)]
            )
        return step._replace(
            slots=np.concatenate([step.slots, padding + np.int32(self._spare_slot)]),
            positions=np.concatenate([step.positions, padding]),
            chunks=step.chunks[:0],
            spans=spans,
            adapters=np.append(step.adapters, padding) if len(step.adapters) else step.adapters,
        )

    def replay(
        self, slots: Tensor, positions: Tensor, spans: Tensor, adapters: Tensor | None = None
    ) -> Tensor:
        """The hidden states, valid until the next replay."""
        size = len(slots)
        graph, hidden = self._captured[size, adapters is not None]
        self._slots[:size].copy_(slots)
        self._positions[:size].copy_(positions)
        if len(spans):
            self._spans[:size].copy_(spans)
        if adapters is not None:
            self._adapters[:size].copy_(adapters)
        graph.replay()
        return hidden

    def release(self) -> None:
        for graph, _ in self._captured.values():
            graph.reset()
