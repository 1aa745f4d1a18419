"""The device's side of drafting with a model: what a `Shard` needs of a draft model or MTP layer.

A proposer's passes read the served model's token history, and its sampler appends their guesses
there. So a round, and the step that checks it, need no token from the host.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from replique.inference.execution.cache import Cache
from replique.inference.execution.graphs import Graphs
from replique.inference.execution.memory import MemoryBudget
from replique.inference.execution.step import DraftStep, Step, Tables
from replique.inference.models.decoder import Decoder
from replique.inference.models.layers.layer import CacheSpec, Weights


class Served(NamedTuple):
    """What the served model keeps on the device."""

    tables: Tables
    buffer: Tensor
    block_table: Tensor
    history: Tensor
    cache: Cache


class Proposer:
    """The base does nothing, and stands in where no model drafts."""

    weight_bytes = 0
    """An estimate for this rank, from before loading."""
    pass_cost = 0.0
    """What one pass reads, as a share of what the served model's does."""
    on_all_ranks = False
    reads_hidden_states = False
    """Whether it must `observe` all rows of each step."""

    weights: Sequence[Weights] = ()
    cache_specs: Sequence[CacheSpec | None] = ()
    """Of the layers that it adds to the served model's cache."""
    cache_scales: Mapping[int, Tensor] = {}
    """Theirs, by their index in that cache."""
    tables: Tables
    """Those that its steps write to."""
    _graphs: Graphs | None = None

    def load(self, target: Decoder, memory: MemoryBudget, context: int) -> None:
        return

    def attach(self, served: Served) -> None:
        """The served model's cache has been allocated."""

    def detach(self) -> None:
        """Let go of all caches."""

    def capture_graphs(self, served_model_has_some: bool) -> None:
        return

    def release_graphs(self) -> None:
        graphs, self._graphs = self._graphs, None
        if graphs:
            graphs.release()

    def observe(self, step: Step, slots: Tensor, positions: Tensor, hidden: Tensor) -> None:
        """The served model's forward pass has been launched."""

    def follow(self) -> None:
        """So has its sampler."""

    def forward(self, step: DraftStep) -> Tensor | None:
        """The logits of the step's sampled rows, over the served model's vocabulary."""
        raise NotImplementedError
