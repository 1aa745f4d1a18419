"""The device's side of drafting with a model: what a `Shard` needs of a draft model or MTP layer.

A proposer's passes read the served model's token history, and its sampler appends their guesses
there. So a round, and the step that checks it, need no token from the host.

The host does have to learn how many guesses were right before it can plan the next round. So that
the device need not wait, a proposer reads ahead: it runs on all the tokens that a check sampled.
The next round's first pass then finds its rows among those, and has only to sample.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from replique.inference.execution.cache import Cache
from replique.inference.execution.graphs import Graphs
from replique.inference.execution.memory import MemoryBudget
from replique.inference.execution.step import DraftStep, Ints, Step
from replique.inference.execution.tables import DeviceTables
from replique.inference.models.decoder import Decoder
from replique.inference.models.layers.layer import CacheSpec, Weights


class Computed(NamedTuple):
    """Hidden states or logits that a pass has left on the device, with each row's place."""

    slots: Ints
    positions: Ints
    rows: Tensor

    def find(self, step: Step) -> Ints | None:
        """Where each of the step's rows is, if all are here."""
        same = (self.slots == step.slots[:, None]) & (self.positions == step.positions[:, None])
        return same.argmax(1).astype(np.int32) if same.any(1).all() else None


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
    tables: DeviceTables
    """Those that its steps write to."""
    _graphs: Graphs[Any] | None = None

    def load(self, target: Decoder, memory: MemoryBudget, context: int) -> None:
        return

    def attach(self, tables: DeviceTables, cache: Cache) -> None:
        """These are the served model's. The cache has just been allocated."""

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

    def expect(self, ahead: DraftStep) -> None:
        """A round has been launched, and these rows are to be read once it has been checked."""

    def forward(self, step: DraftStep) -> Tensor | None:
        """The logits of the step's sampled rows, over the served model's vocabulary."""
        raise NotImplementedError
