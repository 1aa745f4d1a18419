"""One rank's part of the model, with its KV cache."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from replique.errors import StartupError
from replique.inference.config import WorkerConfig
from replique.inference.execution.batch import MAX_SINGLE_ROWS, Batch, Ints, Tables
from replique.inference.execution.device import load_kernels, upload
from replique.inference.execution.graphs import Graphs
from replique.inference.execution.group import Group
from replique.inference.execution.memory import STEP_DRAFTS, MemoryBudget
from replique.inference.models.config import ModelConfig
from replique.inference.models.loading import load_decoder
from replique.inference.scheduling.scheduler import Capacity
from replique.kernels.interface import Logprobs, TokenLayout

_SCORED_BLOCK = 256
"""Prompt positions whose logits exist at one time."""
_NO_CHUNKS = np.empty((0, 4), np.int32)


class Outputs(NamedTuple):
    logits: Tensor | None
    """Of the batch's sampled rows."""
    scores: list[Logprobs]
    """Of its scored rows, block by block."""


def context_length(config: WorkerConfig, model: ModelConfig) -> int:
    if config.max_model_len is None:
        return model.max_positions
    if config.max_model_len > model.max_positions:
        raise StartupError(
            f"--max-model-len {config.max_model_len} is past the model's own context of "
            f"{model.max_positions} tokens; lower it."
        )
    return config.max_model_len


class Shard:
    """Every rank makes the same calls in the same order, since they meet in collectives."""

    def __init__(
        self,
        config: WorkerConfig,
        model: ModelConfig,
        folder: Path,
        device: torch.device,
        group: Group,
        progress: bool = False,
    ) -> None:
        self.device, self._group = device, group
        self.max_model_len = context_length(config, model)
        memory = MemoryBudget(config, model, device, self.max_model_len)
        memory.check_weights()
        self.step_tokens = group.least(memory.step_tokens)  # Also: all have measured free memory.

        self.kernels = load_kernels(config, model, device)
        self._decoder = load_decoder(
            model,
            folder,
            self.kernels,
            group,
            max_model_len=self.max_model_len,
            dummy=config.load_format == "dummy",
            progress=progress,
        )
        page_size, slots = self.kernels.page_size, config.max_num_seqs
        pages = 1 + -(-group.least(memory.cache_tokens()) // page_size)
        self.capacity = Capacity(pages, page_size, slots, self.step_tokens, STEP_DRAFTS)
        self._cache = self.kernels.allocate_kv(
            model.layers, pages, model.attention_shape(group.size)
        )

        self.tables = Tables(slots, -(-self.max_model_len // page_size), self.max_model_len)
        if self.tables.size >= 2**31:
            raise StartupError(
                f"{slots} sequences of {self.max_model_len} tokens are too many to index; "
                "lower --max-num-seqs or --max-model-len."
            )
        self._buffer = torch.zeros(self.tables.size, dtype=torch.int32, device=device)
        self._page_table = self._buffer[: self.tables.history_start].view(slots + 1, -1)
        self.history = self._buffer[self.tables.history_start :].view(slots + 1, -1)

        self.kernels.prepare(self.step_tokens)
        self._graphs = None
        if device.type == "cuda" and config.cuda_graphs and group.capturable:
            rows = min(self.step_tokens, max(2 * slots, 64))
            self._graphs = Graphs(self._hidden, device, rows, spare_slot=slots)

    def has_graph_for(self, counts: list[int]) -> bool:
        """Whether a step with pieces of these lengths is sure to be one launch."""
        most_rows = self._graphs.most_rows if self._graphs else 0
        return sum(counts) <= most_rows and max(counts) <= MAX_SINGLE_ROWS

    def forward(self, batch: Batch, top_count: int = 0) -> Outputs:
        """`top_count` is how many alternatives each scored row reports."""
        padded = self._graphs.pad(batch) if self._graphs else None
        indices, values, slots, positions, _, sampled, scored = upload(
            self.device, *(padded or batch)
        )
        if len(indices):
            self._buffer[indices] = values
        wanted = torch.cat([scored, sampled]) if len(scored) else sampled
        if self._graphs and padded:
            hidden = self._graphs.replay(slots, positions).index_select(0, wanted)
        else:
            rows = wanted if len(wanted) else slots.new_zeros(1)  # Kernels need at least one.
            chunks = batch.chunks.reshape(-1, 4)
            hidden = self._hidden(slots, positions, batch.single_rows, chunks, rows)

        scores = []
        for start in range(0, len(scored), _SCORED_BLOCK):
            rows = scored[start : start + _SCORED_BLOCK]
            block = self._decoder.logits(hidden[start : start + len(rows)])
            if self._group.rank == 0:
                targets = self.history[slots[rows], positions[rows] + 1]
                scores.append(self.kernels.logprobs(block, targets, top_count))
        logits = self._decoder.logits(hidden[len(scored) :]) if len(sampled) else None
        return Outputs(logits, scores)

    def _hidden(
        self,
        slots: Tensor,
        positions: Tensor,
        single_rows: int | None = None,
        chunks: Ints = _NO_CHUNKS,
        rows: Tensor | None = None,
    ) -> Tensor:
        # Only rank 0 samples, so only its history is whole.
        token_ids = self._group.broadcast(self.history[slots, positions])
        single_rows = len(slots) if single_rows is None else single_rows
        layout = TokenLayout(slots, positions, self._page_table, single_rows, chunks)
        return self._decoder.forward(token_ids, layout, self._cache, rows)
