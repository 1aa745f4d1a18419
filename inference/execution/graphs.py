"""CUDA graphs of the forward pass, for steps in which every row attends by itself."""

from bisect import bisect_left
from collections.abc import Callable
from itertools import product
from typing import Generic, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.cuda import CUDAGraph

from replique.inference.execution.step import Step
from replique.kernels.layout import SPAN_FIELDS

MAX_GRAPH_ROWS = 512
_CHEAP_KEYS = 1 << 16
"""A short prompt's rows may read this many keys one by one, for less than launching the step's
kernels from Python would cost."""

Output = TypeVar("Output")


def graph_sizes(most: int) -> list[int]:
    sizes = [1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, MAX_GRAPH_ROWS + 1, 32)]
    return sizes[: bisect_left(sizes, most) + 1]


class Graphs(Generic[Output]):
    """A step is padded to the next captured size. Rows are independent, so no bit changes."""

    def __init__(
        self,
        run: Callable[..., Output],
        device: torch.device,
        most_rows: int,
        spare_slot: int,
        adapters: bool = False,
    ) -> None:
        """`run` takes slots, positions and spans.

        With `adapters`, each size has a second graph, whose `run` gets the rows' adapters too.
        """
        self._sizes = graph_sizes(most_rows)
        self.most_rows = self._sizes[-1]
        self._spare_slot = spare_slot
        slots = torch.full((self.most_rows,), spare_slot, dtype=torch.int32, device=device)
        positions, adapter_slots = torch.zeros_like(slots), torch.zeros_like(slots)
        spans = slots.new_zeros(self.most_rows, SPAN_FIELDS)
        self._captured: dict[tuple[int, bool], tuple[CUDAGraph, list[Tensor], Output]] = {}

        pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            # The smaller ones reuse the largest one's memory.
            for size, adapted in product(reversed(self._sizes), {adapters, False}):
                inputs = [slots[:size], positions[:size], spans[:size]]
                if adapted:
                    inputs.append(adapter_slots[:size])
                run(*inputs)
                stream.synchronize()
                graph = CUDAGraph()
                graph.capture_begin(pool, capture_error_mode="thread_local")
                output = run(*inputs)
                graph.capture_end()
                self._captured[size, adapted] = graph, inputs, output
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
    ) -> Output:
        """What `run` would return, valid until the next replay."""
        graph, inputs, output = self._captured[slots.shape[0], adapters is not None]
        for target, given in zip(inputs, (slots, positions, spans, adapters), strict=False):
            if given is not None and given.numel():
                target.copy_(given)
        graph.replay()
        return output

    def release(self) -> None:
        for graph, _, _ in self._captured.values():
            graph.reset()
