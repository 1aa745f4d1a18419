"""A draft model on the device. It is small, so it runs whole on rank 0 and needs no collective."""

import math

import torch
from torch import Tensor

from replique.inference.config import WorkerConfig
from replique.inference.execution.cache import BlockLayout, Cache
from replique.inference.execution.graphs import Graphs
from replique.inference.execution.memory import MemoryBudget
from replique.inference.execution.proposer import Computed, Proposer
from replique.inference.execution.step import NO_CHUNKS, DraftStep, Ints, Tables
from replique.inference.execution.tables import DeviceTables
from replique.inference.models.decoder import Decoder
from replique.inference.models.draft import read_draft_model
from replique.inference.models.group import SingleRank
from replique.inference.models.loading import load_decoder
from replique.inference.models.spec import ModelSpec
from replique.kernels.layout import SPAN_FIELDS, TokenLayout

_GRAPH_ROWS = 64


class DraftModelProposer(Proposer):
    """It has a cache and a block table of its own, whose slots are the served model's."""

    _graphs: Graphs[Tensor] | None

    def __init__(self, config: WorkerConfig, target: ModelSpec) -> None:
        self._config, self._dummy = config, config.load_format == "dummy"
        self._folder, self._spec = read_draft_model(config, target, weights=not self._dummy)
        self._vocab_size = target.vocab_size
        self.weight_bytes = self._spec.weight_bytes(1, None if self._dummy else self._folder)
        self.pass_cost = self._spec.bytes_read(1) / target.bytes_read(config.tp_size)
        self._cache: Cache | None = None
        self._expected: DraftStep | None = None
        self._read_ahead: Computed | None = None

    def load(self, target: Decoder, memory: MemoryBudget, context: int) -> None:
        spec, kernels, slots = self._spec, target.kernels, self._config.max_num_seqs
        self.context = context = min(context, spec.max_positions)
        self._decoder = decoder = load_decoder(
            spec,
            self._folder,
            kernels,
            SingleRank(),
            max_model_len=context,
            dummy=self._dummy,
            progress=False,
        )
        self.weights = [decoder.head_weights, *decoder.layer_weights]
        self._layout = layout = BlockLayout.of(spec.cache_specs(1), kernels)
        tables = Tables(slots, layout.blocks_for(context), tokens_per_slot=0)
        self.tables = DeviceTables(tables, kernels.device)
        blocks = 1 + memory.set_aside_for_drafts(layout, context)
        self.capacity = layout.capacity(blocks, slots, context, memory.step_tokens, step_drafts=0)

    def attach(self, tables: DeviceTables, cache: Cache) -> None:
        self._history, kernels = tables.history, self._decoder.kernels
        self._cache = Cache(self._layout, self.capacity.blocks, kernels, self.tables.block_table)

    def detach(self) -> None:
        self._cache = self._expected = self._read_ahead = None

    def capture_graphs(self, served_model_has_some: bool) -> None:
        if self.tables.device.type == "cuda" and self._config.cuda_graphs:
            rows = min(_GRAPH_ROWS, self.capacity.step_tokens)
            self._graphs = Graphs(self._hidden, self.tables.device, rows, self.tables.layout.slots)

    def expect(self, ahead: DraftStep) -> None:
        self._expected = ahead

    def follow(self) -> None:
        ahead, self._expected, self._read_ahead = self._expected, None, None
        if ahead:
            self._read_ahead = Computed(
                ahead.slots, ahead.positions, self._logits(self._run(ahead))
            )

    def forward(self, step: DraftStep) -> Tensor | None:
        computed, self._read_ahead = self._read_ahead, None
        if computed and (rows := computed.find(step)) is not None:
            (wanted,) = self._begin(step, rows[step.sampled_rows])
            return computed.rows.index_select(0, wanted) if len(wanted) else None
        hidden = self._run(step)
        return self._logits(hidden) if len(step.sampled_rows) else None

    def _logits(self, hidden: Tensor) -> Tensor:
        logits = self._decoder.logits(hidden)
        # Two models may pad one vocabulary to different sizes. A negative padding cuts.
        if missing := self._vocab_size - self._spec.vocab_size:
            return torch.nn.functional.pad(logits, (0, missing), value=-math.inf).contiguous()
        return logits

    def _run(self, step: DraftStep) -> Tensor:
        """The hidden states of its sampled rows."""
        padded = self._graphs.pad(step) if self._graphs else None
        rows = padded or step
        sampled, slots, positions, spans = self._begin(
            step, step.sampled_rows, rows.slots, rows.positions, rows.spans
        )
        spans = spans.view(-1, SPAN_FIELDS)
        if self._graphs and padded:
            return self._graphs.replay(slots, positions, spans).index_select(0, sampled)
        wanted = sampled if len(sampled) else slots.new_zeros(1)  # Kernels need at least one.
        chunks = step.chunks.reshape(-1, 4)
        return self._hidden(slots, positions, spans, step.single_rows, chunks, wanted)

    def _begin(self, step: DraftStep, *arrays: Ints) -> list[Tensor]:
        assert self._cache
        return self.tables.begin_step(step, self._cache, *arrays)

    def _hidden(
        self,
        slots: Tensor,
        positions: Tensor,
        spans: Tensor,
        single_rows: int | None = None,
        chunks: Ints = NO_CHUNKS,
        rows: Tensor | None = None,
    ) -> Tensor:
        assert self._cache
        token_ids = self._history[slots, positions]
        if self._spec.vocab_size < self._vocab_size:
            token_ids.clamp_(max=self._spec.vocab_size - 1)
        single_rows = len(slots) if single_rows is None else single_rows
        layout = TokenLayout(slots, positions, self.tables.block_table, single_rows, chunks, spans)
        return self._decoder.forward(token_ids, layout, self._cache.layers, rows)
