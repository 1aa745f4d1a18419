"""A model's own MTP layer on the device. It shares the LM head, so it runs on all ranks."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from replique.inference.config import WorkerConfig
from replique.inference.drafting.drafter import FREE_ROWS
from replique.inference.execution.device import upload
from replique.inference.execution.graphs import Graphs
from replique.inference.execution.group import Group
from replique.inference.execution.memory import MemoryBudget
from replique.inference.execution.proposer import Proposer, Served
from replique.inference.execution.step import NO_CHUNKS, DraftStep, Ints, Step
from replique.inference.models.decoder import Decoder
from replique.inference.models.mtp import Mtp, check_mtp_weights, mtp_spec
from replique.inference.models.spec import ModelSpec
from replique.kernels.layout import TokenLayout

_MOST_SEQUENCES = max(FREE_ROWS.values()) // 2
"""More than this leave no rows for drafts."""


class MtpProposer(Proposer):
    """A pass starts from the hidden states of the one before it, or of the served model's step."""

    on_all_ranks = reads_hidden_states = True

    def __init__(self, config: WorkerConfig, target: ModelSpec, folder: Path, group: Group) -> None:
        self._group = group
        self._folder, self._dummy = folder, config.load_format == "dummy"
        self._spec = spec = mtp_spec(target)
        if not self._dummy:
            check_mtp_weights(folder)
        self.cache_specs = spec.cache_specs(config.tp_size)
        self.weight_bytes = Mtp.weight_bytes(spec, config.tp_size)
        self.pass_cost = spec.bytes_read(1) / target.bytes_read(1)
        self._first_layer = len(target.layers)
        self._served: Served | None = None

    def load(self, target: Decoder, memory: MemoryBudget, context: int) -> None:
        self._mtp = mtp = Mtp(self._spec, target, self._folder, context, self._dummy)
        self.weights = mtp.weights
        if (scales := mtp.cache_scales) is not None:
            self.cache_scales = {self._first_layer: scales}
        shape = _MOST_SEQUENCES, self._spec.hidden_size
        self._inputs = torch.zeros(shape, dtype=self._spec.dtype, device=target.kernels.device)

    def attach(self, served: Served) -> None:
        self._served, self.tables = served, served.tables

    def detach(self) -> None:
        self._served, self._states = None, self._inputs

    def capture_graphs(self, served_model_has_some: bool) -> None:
        if served_model_has_some:
            device, spare_slot = self._inputs.device, self.tables.slots
            self._graphs = Graphs(self._hidden, device, _MOST_SEQUENCES, spare_slot)

    def observe(self, step: Step, slots: Tensor, positions: Tensor, hidden: Tensor) -> None:
        self._states, self._slots, self._positions = hidden, step.slots, step.positions
        self._observed = slots, positions, step.single_rows, step.chunks.reshape(-1, 4)

    def follow(self) -> None:
        """Only now does each row have its next token, which its keys and values depend on."""
        assert self._served
        self._states = self._mtp.target_states(self._states)
        cache = self._served.cache.layers[self._first_layer]
        self._mtp.store_keys(self._states, *self._rows(*self._observed), cache)

    def forward(self, step: DraftStep) -> Tensor:
        assert self._served
        # The layer takes a token at the position before it, with the hidden state from there.
        step, count = step._replace(positions=step.positions - 1), len(step.slots)
        is_source = (self._slots == step.slots[:, None]) & (
            self._positions == step.positions[:, None]
        )
        padded = self._graphs.pad(step) if self._graphs else None
        rows = padded or step
        indices, values, copies, cleared, sources, slots, positions = upload(
            self._inputs.device,
            *(step.write_indices, step.write_values, step.copies, step.cleared),
            *(is_source.argmax(1).astype(np.int32), rows.slots, rows.positions),
        )
        if len(indices):
            self._served.buffer[indices] = values
        self._served.cache.prepare(copies, cleared)
        torch.index_select(self._states, 0, sources, out=self._inputs[:count])
        run = self._graphs.replay if self._graphs and padded else self._hidden
        hidden = run(slots, positions, slots[:0])[:count]
        self._states, logits = self._mtp.outputs(hidden)
        self._slots, self._positions = step.slots, step.positions + 1
        return logits

    def _hidden(self, slots: Tensor, positions: Tensor, spans: Tensor) -> Tensor:
        assert self._served
        rows = self._rows(slots, positions, len(slots), NO_CHUNKS)
        cache = self._served.cache.layers[self._first_layer]
        return self._mtp.forward(self._inputs[: len(slots)], *rows, cache)

    def _rows(
        self, slots: Tensor, positions: Tensor, single_rows: int, chunks: Ints
    ) -> tuple[Tensor, TokenLayout]:
        """The token after each position, and their layout."""
        assert self._served
        history, block_table = self._served.history, self._served.block_table
        # A prompt that fills the context has no token after its last.
        following = (positions + 1).clamp_(max=history.shape[1] - 1)
        token_ids = self._group.broadcast(history[slots, following])
        return token_ids, TokenLayout(slots, positions, block_table, single_rows, chunks)
