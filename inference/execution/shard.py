"""One rank's part of the model: its weights, its cache and its CUDA graphs."""

import gc
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from replique.errors import StartupError
from replique.inference.config import WorkerConfig
from replique.inference.execution.cache import BlockLayout, Cache
from replique.inference.execution.commands import (
    Command,
    PlaceAdapter,
    ReadWeights,
    Rebuild,
    Release,
    Resource,
    TakeTensors,
)
from replique.inference.execution.context import context_length, longest_that_fits, tables_for
from replique.inference.execution.device import load_kernels
from replique.inference.execution.draft_model import DraftModelProposer
from replique.inference.execution.graphs import Graphs
from replique.inference.execution.group import Group
from replique.inference.execution.memory import STEP_DRAFTS, MemoryBudget
from replique.inference.execution.mtp import MtpProposer
from replique.inference.execution.piecewise import PiecewiseGraphs, piecewise_sizes
from replique.inference.execution.proposer import Proposer
from replique.inference.execution.step import MAX_SINGLE_ROWS, NO_CHUNKS, DraftStep, Ints, Step
from replique.inference.execution.tables import DeviceTables
from replique.inference.execution.weights import RankWeights
from replique.inference.models.decoder import StepAdapters
from replique.inference.models.loading import load_decoder
from replique.inference.models.spec import ModelSpec
from replique.kernels.layout import SPAN_FIELDS, TokenLayout
from replique.kernels.sampling import Logprobs

_SCORED_BLOCK = 256
"""Prompt positions whose logits exist at one time."""


class Outputs(NamedTuple):
    logits: Tensor | None
    """Of the step's sampled rows."""
    scores: list[Logprobs]
    """Of its scored rows, block by block."""
    pooled: Tensor | None = None
    """In place of those, a pooling model's outputs in fp32."""


def _choose_proposer(
    config: WorkerConfig, model: ModelSpec, folder: Path, group: Group
) -> Proposer:
    if config.proposer == "mtp":
        return MtpProposer(config, model, folder, group)
    return DraftModelProposer(config, model) if config.proposer else Proposer()


class Shard:
    """Every rank makes the same calls in the same order, since they meet in collectives."""

    def __init__(
        self,
        config: WorkerConfig,
        model: ModelSpec,
        folder: Path,
        device: torch.device,
        group: Group,
        progress: bool = False,
    ) -> None:
        self.device, self._group, self._model = device, group, model
        longest = context_length(config, model)
        self.proposer = proposer = _choose_proposer(config, model, folder, group)
        memory = MemoryBudget(config, model, folder, device, proposer.weight_bytes)
        memory.check_weights()
        # This is a barrier too: no rank loads weights before all have measured the free memory.
        memory.step_tokens = group.least(memory.step_tokens)

        self.kernels = load_kernels(config, model.dtype, device)
        self._decoder = load_decoder(
            model,
            folder,
            self.kernels,
            group,
            max_model_len=longest,
            dummy=config.load_format == "dummy",
            progress=progress,
        )
        proposer.load(self._decoder, memory, longest)
        self._weights = RankWeights(config, self._decoder, group, proposer.weights)
        self._has_weights, self._lora = True, self._weights.lora

        specs = [*model.cache_specs(group.size), *proposer.cache_specs]
        self._layout = layout = BlockLayout.of(specs, self.kernels)
        slots = config.max_num_seqs
        context = config.max_model_len or longest_that_fits(slots, longest, layout, memory, group)
        self.max_model_len = context
        memory.lengthen_step(layout, context)
        self.step_tokens = memory.step_tokens = group.least(memory.step_tokens)
        blocks = 1 + group.least(memory.cache_blocks(layout, context))
        capacity = layout.capacity(blocks, slots, context, self.step_tokens, STEP_DRAFTS)
        self.capacity = replace(capacity, adapters=config.max_loras if self._lora else 0)
        self.tables = DeviceTables(tables_for(slots, context, layout), device)
        self._cache: Cache | None = self._allocate_cache()

        self.kernels.prepare(self.step_tokens)
        self._uses_graphs = device.type == "cuda" and config.cuda_graphs and group.capturable
        self._piecewise: PiecewiseGraphs | None = None
        self._graphs: Graphs[Tensor] | None = self._capture_graphs()

    @property
    def can_step(self) -> bool:
        return self._has_weights and self._cache is not None

    def execute(self, command: Command, tensors: Mapping[str, Tensor] | None = None) -> str | None:
        """Returns the reason if the ranks refuse it. Only rank 0 has the command's `tensors`."""
        match command:
            case DraftStep():
                self.proposer.forward(command)
            case Step():
                self.forward(command)
                self.proposer.follow()
            case Release(resources):
                self._release(resources)
            case Rebuild(resources):
                return self._rebuild(resources)
            case ReadWeights() | TakeTensors():
                update = partial(self._weights.update, command, tensors or {})
                if command.trial:
                    return self._on_all_ranks(update)
                update()
            case PlaceAdapter():
                self._weights.place_adapter(command, tensors or {})
        return None

    def release_graphs(self) -> None:
        self.proposer.release_graphs()
        graphs, self._graphs = self._graphs, None
        piecewise, self._piecewise = self._piecewise, None
        if graphs:
            graphs.release()
        if piecewise:
            piecewise.release()

    def has_graph_for(self, counts: list[int]) -> bool:
        """Whether a step with pieces of these lengths is sure to be one launch."""
        most_rows = self._graphs.most_rows if self._graphs else 0
        return sum(counts) <= most_rows and max(counts) <= MAX_SINGLE_ROWS

    def forward(self, step: Step, top_count: int = 0) -> Outputs:
        """`top_count` is how many alternatives each scored row reports."""
        assert self._cache
        padded = self._graphs.pad(step) if self._graphs else None
        fed = padded or step
        arrays = fed.slots, fed.positions, fed.sampled_rows, fed.scored_rows, fed.spans
        slots, positions, sampled, scored, spans, adapter_slots = self.tables.begin_step(
            step, self._cache, *arrays, fed.adapters
        )
        adapters = adapter_slots if len(step.adapters) else None
        spans = spans.view(-1, SPAN_FIELDS)
        wanted = torch.cat([scored, sampled]) if len(scored) else sampled
        chunks = step.chunks.reshape(-1, 4)
        if padded or self.proposer.reads_hidden_states:
            if self._graphs and padded:
                hidden = self._graphs.replay(slots, positions, spans, adapters)
            else:
                hidden = self._hidden(slots, positions, spans, adapters, step.single_rows, chunks)
            self.proposer.observe(fed, slots, positions, hidden)
            hidden = hidden.index_select(0, wanted)
        else:
            rows = wanted if len(wanted) else slots.new_zeros(1)  # Kernels need at least one.
            hidden = self._hidden(slots, positions, spans, adapters, step.single_rows, chunks, rows)

        if self._model.pooler:
            return Outputs(None, [], hidden[: len(scored)].float())
        scores = []
        for start in range(0, len(scored), _SCORED_BLOCK):
            rows = scored[start : start + _SCORED_BLOCK]
            block = self._decoder.logits(hidden[start : start + len(rows)])
            if self._group.rank == 0:
                targets = self.tables.history[slots[rows], positions[rows] + 1]
                scores.append(self.kernels.sampling.logprobs(block, targets, top_count))
        logits = self._decoder.logits(hidden[len(scored) :]) if len(sampled) else None
        return Outputs(logits, scores)

    def _release(self, resources: tuple[Resource, ...]) -> None:
        self.release_graphs()
        if "cache" in resources:
            self._cache = None
            self.proposer.detach()
        if "weights" in resources:
            self._has_weights = False
            self._weights.offload()
        if self.device.type == "cuda":
            gc.collect()
            torch.cuda.empty_cache()

    def _rebuild(self, resources: tuple[Resource, ...]) -> str | None:
        def allocate() -> None:
            if "weights" in resources:
                self._weights.restore()
            if "cache" in resources and self._cache is None:
                self._cache = self._allocate_cache()

        if self.device.type == "cuda":
            torch.cuda.empty_cache()  # What a trainer in this process has freed.
        if refusal := self._on_all_ranks(allocate):
            self._release(resources)
            return refusal
        self._has_weights |= "weights" in resources
        if "graphs" in resources and self._graphs is None and self.can_step:
            self._graphs = self._capture_graphs()
        return None

    def _on_all_ranks(self, attempt: Callable[[], None]) -> str | None:
        """Why it failed, on this rank or another."""
        refusal = None
        try:
            attempt()
        except (StartupError, OSError) as error:
            refusal = str(error)
        except (torch.OutOfMemoryError, MemoryError):
            refusal = f"The {self.device.type} device has too little free memory; free some."
        if self._group.least(int(refusal is None)):
            return None
        return refusal or "Another tensor-parallel rank cannot read its share, or has no room."

    def _allocate_cache(self) -> Cache:
        scales = {**self._decoder.cache_scales, **self.proposer.cache_scales}
        blocks, block_table = self.capacity.blocks, self.tables.block_table
        cache = Cache(self._layout, blocks, self.kernels, block_table, scales)
        self.proposer.attach(self.tables, cache)
        return cache

    def _capture_graphs(self) -> Graphs[Tensor] | None:
        self.proposer.release_graphs()
        self.proposer.capture_graphs(self._uses_graphs)
        if not self._uses_graphs:
            return None
        self._piecewise = self._capture_piecewise()
        slots = self.capacity.sequences
        rows = min(self.step_tokens, max(2 * slots, 64))
        return Graphs(self._hidden, self.device, rows, spare_slot=slots, adapters=bool(self._lora))

    def _capture_piecewise(self) -> PiecewiseGraphs | None:
        """Recurrent layers follow a step's chunks too, and so does all of FlashInfer's plan."""
        assert self._cache
        sizes = piecewise_sizes(self._model.hidden_size, self.step_tokens)
        is_plain = (
            not self._layout.state_blocks and self.kernels.identity()["attention"] == "triton"
        )
        if not (sizes and is_plain and self._group.size == 1):
            return None
        return PiecewiseGraphs(self._decoder, self._cache.layers, self.tables.block_table, sizes)

    def _hidden(
        self,
        slots: Tensor,
        positions: Tensor,
        spans: Tensor,
        adapters: Tensor | None = None,
        single_rows: int | None = None,
        chunks: Ints = NO_CHUNKS,
        rows: Tensor | None = None,
    ) -> Tensor:
        assert self._cache
        # Only rank 0 samples, so only its history is whole.
        token_ids = self._group.broadcast(self.tables.history[slots, positions])
        single_rows = len(slots) if single_rows is None else single_rows
        layout = TokenLayout(slots, positions, self.tables.block_table, single_rows, chunks, spans)
        piecewise = self._piecewise if len(chunks) and adapters is None else None
        if piecewise and len(slots) <= piecewise.most_rows:
            hidden = piecewise.replay(token_ids, layout)
            return hidden if rows is None else hidden.index_select(0, rows)
        lora = None
        if self._lora and adapters is not None:
            lora = StepAdapters(self._lora.stacks, adapters)
        return self._decoder.forward(token_ids, layout, self._cache.layers, rows, lora)
