"""The block table and the token history on the device, and how a step changes them."""

import torch
from torch import Tensor

from replique.inference.execution.cache import Cache
from replique.inference.execution.device import upload
from replique.inference.execution.step import Ints, Step, Tables


class DeviceTables:
    def __init__(self, layout: Tables, device: torch.device) -> None:
        self.layout, self.device = layout, device
        self._buffer = buffer = torch.zeros(layout.size, dtype=torch.int32, device=device)
        rows, split = layout.slots + 1, layout.history_start
        self.block_table = buffer[:split].view(rows, layout.blocks_per_slot)
        self.history = buffer[split:].view(rows, layout.tokens_per_slot)

    def begin_step(self, step: Step, cache: Cache, *arrays: Ints) -> list[Tensor]:
        """Make its changes here and in the cache, and upload `arrays` in the same transfer."""
        indices, values, copies, cleared, *uploaded = upload(
            self.device, step.write_indices, step.write_values, step.copies, step.cleared, *arrays
        )
        if len(step.write_indices):
            self._buffer[indices] = values
        cache.prepare(copies, cleared)
        return uploaded
