"""A model's own MTP layer on the device. It shares the LM head, so it runs on all ranks."""

from pathlib import Path

import torch
from torch import Tensor

from replique.inference.config import WorkerConfig
from replique.inference.drafting.drafter import FREE_ROWS
from replique.inference.execution.cache import Cache
from replique.inference.execution.graphs import Graphs
from replique.inference.execution.group import Group
from replique.inference.execution.memory import MemoryBudget
from replique.inference.execution.proposer import Computed, Proposer
from replique.inference.execution.step import NO_CHUNKS, DraftStep, Ints, Step
from replique.inference.execution.tables import DeviceTables
from replique.inference.models.decoder import Decoder
from replique.inference.models.mtp import Mtp, check_mtp_weights, mtp_spec
from replique.inference.models.spec import ModelSpec
from replique.kernels.layout import TokenLayout

_MOST_ROWS = max(FREE_ROWS.values())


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
        self._cache: Cache | None = None
        self._observed: tuple[Step, Tensor, Tensor, Tensor] | None = None
        self._last: Computed | None = None
        """The next pass's inputs, or after reading ahead its outputs."""
        self._logits_ahead: Tensor | None = None
        self._in_round = False

    def load(self, target: Decoder, memory: MemoryBudget, context: int) -> None:
        self._mtp = mtp = Mtp(self._spec, target, self._folder, context, self._dummy)
        self.weights = mtp.weights
        if (scales := mtp.cache_scales) is not None:
            self.cache_scales = {self._first_layer: scales}
        shape = _MOST_ROWS, self._spec.hidden_size
        self._inputs = torch.zeros(shape, dtype=self._spec.dtype, device=target.kernels.device)

    def attach(self, tables: DeviceTables, cache: Cache) -> None:
        self.tables, self._cache = tables, cache

    def detach(self) -> None:
        self._cache = self._last = self._logits_ahead = None

    def capture_graphs(self, served_model_has_some: bool) -> None:
        if served_model_has_some:
            device, spare_slot = self._inputs.device, self.tables.layout.slots
            self._graphs = Graphs(self._outputs, device, _MOST_ROWS, spare_slot)

    def observe(self, step: Step, slots: Tensor, positions: Tensor, hidden: Tensor) -> None:
        self._observed = step, slots, positions, hidden

    def follow(self) -> None:
        """Only now does each row have its next token, which its keys and values depend on."""
        assert self._cache
        assert self._observed
        (step, slots, positions, hidden), self._observed = self._observed, None
        states, follows_round = self._mtp.target_states(hidden), self._in_round
        self._in_round, self._logits_ahead = False, None
        if follows_round and step.single_rows == len(slots) <= _MOST_ROWS:
            self._inputs[: len(slots)] = states
            states, self._logits_ahead = self._run(slots, positions)
        else:
            rows = self._rows(slots, positions, step.single_rows, step.chunks.reshape(-1, 4))
            self._mtp.store_keys(states, *rows, self._cache.layers[self._first_layer])
        self._last = Computed(step.slots, step.positions, states)

    def forward(self, step: DraftStep) -> Tensor:
        assert self._cache
        assert self._last
        # The layer takes a token at the position before it, with the hidden state from there.
        step, count = step._replace(positions=step.positions - 1), len(step.slots)
        sources = self._last.find(step)
        assert sources is not None
        rows = (self._graphs.pad(step) if self._graphs else None) or step
        found, slots, positions = self.tables.begin_step(
            step, self._cache, sources, rows.slots, rows.positions
        )
        if self._logits_ahead is not None:
            states = self._last.rows.index_select(0, found)
            logits = self._logits_ahead.index_select(0, found)
        else:
            torch.index_select(self._last.rows, 0, found, out=self._inputs[:count])
            states, logits = self._run(slots, positions)
            logits = logits[:count]
        self._last = Computed(step.slots, step.positions + 1, states)
        self._in_round, self._logits_ahead = True, None
        return logits

    def _run(self, slots: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """The states and logits that follow `_inputs`. With graphs, the rows have been padded."""
        return (self._graphs.replay if self._graphs else self._outputs)(slots, positions, slots[:0])

    def _outputs(self, slots: Tensor, positions: Tensor, spans: Tensor) -> tuple[Tensor, Tensor]:
        """The LM head is in the graph too, or a pass would take the host longer than the device."""
        assert self._cache
        rows = self._rows(slots, positions, len(slots), NO_CHUNKS)
        cache = self._cache.layers[self._first_layer]
        return self._mtp.outputs(self._mtp.forward(self._inputs[: len(slots)], *rows, cache))

    def _rows(
        self, slots: Tensor, positions: Tensor, single_rows: int, chunks: Ints
    ) -> tuple[Tensor, TokenLayout]:
        """The token after each position, and their layout."""
        history, block_table = self.tables.history, self.tables.block_table
        # A prompt that fills the context has no token after its last.
        following = (positions + 1).clamp_(max=history.shape[1] - 1)
        token_ids = self._group.broadcast(history[slots, following])
        return token_ids, TokenLayout(slots, positions, block_table, single_rows, chunks)
