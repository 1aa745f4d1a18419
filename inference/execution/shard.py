"""One rank's part of the model: its weights, its cache and its CUDA graphs."""

import gc
import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from replique.errors import Setting, StartupError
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
from replique.inference.execution.device import Marker, load_kernels, upload
from replique.inference.execution.draft_model import DraftModelProposer
from replique.inference.execution.graphs import Graphs
from replique.inference.execution.group import Group
from replique.inference.execution.memory import STEP_DRAFTS, MemoryBudget
from replique.inference.execution.mtp import MtpProposer
from replique.inference.execution.piecewise import PiecewiseGraphs, piecewise_sizes
from replique.inference.execution.proposer import Proposer, Served
from replique.inference.execution.step import (
    MAX_SINGLE_ROWS,
    NO_CHUNKS,
    DraftStep,
    Ints,
    Step,
    Tables,
)
from replique.inference.models.decoder import StepAdapters
from replique.inference.models.hashing import FLOATS
from replique.inference.models.loading import load_decoder
from replique.inference.models.lora import LoraSlots
from replique.inference.models.offloading import Offloader
from replique.inference.models.spec import ModelSpec
from replique.inference.models.updating import Updater
from replique.kernels.layout import SPAN_FIELDS, TokenLayout
from replique.kernels.sampling import Logprobs

logger = logging.getLogger(__name__)

_SCORED_BLOCK = 256
"""Prompt positions whose logits exist at one time."""
_MAX_TABLE_ENTRIES = 2**31 * 15 // 16
"""Tables have int32 indices, and states take a part of them."""
_DTYPES = {str(dtype): dtype for dtype in FLOATS.values()}


class Outputs(NamedTuple):
    logits: Tensor | None
    """Of the step's sampled rows."""
    scores: list[Logprobs]
    """Of its scored rows, block by block."""
    pooled: Tensor | None = None
    """In place of those, a pooling model's outputs in fp32."""


def context_length(config: WorkerConfig, model: ModelSpec) -> int:
    if config.max_model_len is None:
        return model.max_positions
    if config.max_model_len > model.max_positions:
        raise StartupError(
            Setting("--max-model-len"),
            f" {config.max_model_len} is past the model's own context of {model.max_positions} "
            "tokens; lower it.",
        )
    return config.max_model_len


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
        memory = MemoryBudget(config, model, device, proposer.weight_bytes)
        memory.check_weights()
        # This is a barrier too: no rank loads weights before all have measured the free memory.
        self.step_tokens = group.least(memory.step_tokens)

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
        self._has_weights = True
        self._updater = Updater(self._decoder, in_place=device.type == "cuda")
        self._lora: LoraSlots | None = None
        if config.enable_lora:
            self._lora = LoraSlots(self._decoder, config.max_loras, config.max_lora_rank)
        others = [*proposer.weights, *(self._lora.stacks if self._lora else ())]
        self._offloader = Offloader(self._decoder, others) if device.type == "cuda" else None

        specs = [*model.cache_specs(group.size), *proposer.cache_specs]
        self._layout = layout = BlockLayout.of(specs, self.kernels)
        self.max_model_len = config.max_model_len or self._longest_that_fits(
            config, memory, longest
        )
        blocks = 1 + group.least(memory.cache_blocks(layout, self.max_model_len))
        slots, context = config.max_num_seqs, self.max_model_len
        capacity = layout.capacity(blocks, slots, context, self.step_tokens, STEP_DRAFTS)
        self.capacity = replace(capacity, adapters=config.max_loras if self._lora else 0)
        self.tables = Tables(slots, layout.blocks_for(self.max_model_len), self.max_model_len)
        if self.tables.size >= 2**31:
            raise StartupError(
                f"{slots} sequences of {self.max_model_len} tokens are too many to index; lower ",
                Setting("--max-num-seqs"),
                " or ",
                Setting("--max-model-len"),
                ".",
            )
        self._buffer = torch.zeros(self.tables.size, dtype=torch.int32, device=device)
        self._block_table = self._buffer[: self.tables.history_start].view(slots + 1, -1)
        self.history = self._buffer[self.tables.history_start :].view(slots + 1, -1)
        self._cache: Cache | None = self._allocate_cache()

        self.kernels.prepare(self.step_tokens)
        self._uses_graphs = device.type == "cuda" and config.cuda_graphs and group.capturable
        self._piecewise: PiecewiseGraphs | None = None
        self._graphs: Graphs | None = self._capture_graphs()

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
            case ReadWeights(folder, trial):
                return self._update(partial(self._updater.from_folder, Path(folder)), trial)
            case TakeTensors(headers, tied, trial):
                fetch = partial(self._broadcast, command, tensors or {})
                return self._update(
                    partial(self._updater.from_tensors, headers, fetch, tied), trial
                )
            case PlaceAdapter(slot, ranks):
                self._place_adapter(slot, ranks, tensors or {})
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
        *arrays, adapter_slots = upload(self.device, *(padded or step))
        indices, values, slots, positions, _, sampled, scored, spans, copies, cleared = arrays
        adapters = adapter_slots if len(step.adapters) else None
        if len(indices):
            self._buffer[indices] = values
        self._cache.prepare(copies, cleared)
        spans = spans.view(-1, SPAN_FIELDS)
        wanted = torch.cat([scored, sampled]) if len(scored) else sampled
        chunks = step.chunks.reshape(-1, 4)
        if padded or self.proposer.reads_hidden_states:
            if self._graphs and padded:
                hidden = self._graphs.replay(slots, positions, spans, adapters)
            else:
                hidden = self._hidden(slots, positions, spans, adapters, step.single_rows, chunks)
            self.proposer.observe(padded or step, slots, positions, hidden)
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
                targets = self.history[slots[rows], positions[rows] + 1]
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
            if self._offloader:
                self._offloader.offload()
        if self.device.type == "cuda":
            gc.collect()
            torch.cuda.empty_cache()

    def _rebuild(self, resources: tuple[Resource, ...]) -> str | None:
        def allocate() -> None:
            if "weights" in resources and self._offloader:
                self._offloader.restore()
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

    def _update(self, update: Callable[[bool], None], trial: bool) -> str | None:
        if trial:
            return self._on_all_ranks(partial(update, True))
        update(False)
        Marker(self.device).wait()  # The caller may now change its tensors.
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

    def _broadcast(self, command: TakeTensors, own: Mapping[str, Tensor], name: str) -> Tensor:
        if self._group.size == 1:
            return own[name]
        dtype, shape = command.headers[name]
        whole = torch.empty(shape, dtype=_DTYPES[dtype], device=self.device)
        if self._group.rank == 0:
            whole.copy_(own[name])
        return self._group.broadcast(whole.view(torch.uint8)).view(whole.dtype)

    def _place_adapter(self, slot: int, ranks: dict[str, int], own: Mapping[str, Tensor]) -> None:
        assert self._lora
        if self._group.rank == 0:
            values = own["values"].to(self.device)
        else:
            size = self._lora.size_of(ranks)
            values = torch.empty(size, dtype=self._model.dtype, device=self.device)
        self._lora.put(
            slot, ranks, self._group.broadcast(values.view(torch.uint8)).view(values.dtype)
        )

    def _longest_that_fits(self, config: WorkerConfig, memory: MemoryBudget, longest: int) -> int:
        layout = self._layout
        fitting = self._group.least(memory.longest_context(layout, longest))
        indexed = (
            _MAX_TABLE_ENTRIES // (config.max_num_seqs + 1) // (layout.page_size + layout.tables)
        )
        # With no room at all, sizing the cache gives the error.
        context = max(min(fitting, indexed * layout.page_size), 1)
        if 1 < context < longest and self._group.rank == 0:
            logger.warning(
                "The context is %d tokens, the longest that fits; the model allows %d.",
                context,
                longest,
            )
        return context

    def _allocate_cache(self) -> Cache:
        scales = {**self._decoder.cache_scales, **self.proposer.cache_scales}
        cache = Cache(self._layout, self.capacity.blocks, self.kernels, self._block_table, scales)
        self.proposer.attach(
            Served(self.tables, self._buffer, self._block_table, self.history, cache)
        )
        return cache

    def _capture_graphs(self) -> Graphs | None:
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
        return PiecewiseGraphs(self._decoder, self._cache.layers, self._block_table, sizes)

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
        token_ids = self._group.broadcast(self.history[slots, positions])
        single_rows = len(slots) if single_rows is None else single_rows
        layout = TokenLayout(slots, positions, self._block_table, single_rows, chunks, spans)
        piecewise = self._piecewise if len(chunks) and adapters is None else None
        if piecewise and len(slots) <= piecewise.most_rows:
            hidden = piecewise.replay(token_ids, layout)
            return hidden if rows is None else hidden.index_select(0, rows)
        lora = None
        if self._lora and adapters is not None:
            lora = StepAdapters(self._lora.stacks, adapters)
        return self._decoder.forward(token_ids, layout, self._cache.layers, rows, lora)
