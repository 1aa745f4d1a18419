"""The mask table, from which a sampler that was launched early fetches its masks.

The table stays in host memory, and the device reads it once the forward pass is over. So the host
launches the sampler and the next step while the pods work, and a mask has the whole pass to arrive.
"""

from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import NDArray

from replique.inference.execution.device import Marker, download, shared_empty
from replique.inference.masks.source import MISSING
from replique.kernels.backend import Kernels


class MaskTable:
    def __init__(self, kernels: Kernels, rows: int, vocab_size: int) -> None:
        self.is_asynchronous = kernels.device.type == "cuda"
        """Whether a fetch can still be given masks after its launch."""
        self._kernels = kernels
        self._words = shared_empty(kernels.device, rows, -(-vocab_size // 32))
        self._host = self._words.numpy()

    def write(self, masks: Mapping[int, NDArray[np.int32]]) -> None:
        for row, words in masks.items():
            self._host[row] = words

    def fetch(self, rows: list[int], patience: float) -> "Fetch":
        """Launch a copy of these rows. It waits `patience` seconds for each that is `MISSING`."""
        return Fetch(self._kernels, self._words, rows, patience)


class Fetch:
    """Keep it until the device has finished: it owns host memory that the device reads."""

    def __init__(
        self, kernels: Kernels, table: torch.Tensor, rows: list[int], patience: float
    ) -> None:
        wanted = shared_empty(kernels.device, len(rows))
        self._wanted = wanted.numpy()
        self._wanted[:] = rows
        self.words, taken = kernels.sampling.fetch_masks(table, wanted, patience)
        self._taken = download(taken)
        self.done = Marker(kernels.device).reached

    def supply(self, place: int, row: int) -> None:
        self._wanted[place] = row

    def missed(self) -> set[int]:
        """Once it is done: the places that the device went on without."""
        return set(np.flatnonzero(self._taken.numpy() == MISSING).tolist())
