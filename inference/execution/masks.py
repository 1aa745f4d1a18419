"""Getting masks to a sampler that was launched before they arrived.

The table stays in host memory, and the device reads it once the forward pass is over. So the host
launches the sampler and the next step while the pods work, and a mask has the whole pass to arrive.
"""

from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import NDArray

from replique.inference.execution.device import download, shared_empty
from replique.inference.masks.source import GRACE_SECONDS
from replique.inference.scheduling.plan import Piece
from replique.inference.scheduling.sequence import Sequence
from replique.kernels.interface import Kernels

MASK_TABLE_ROWS = 4096
_MISSING = -1


class MaskTable:
    def __init__(self, device: torch.device, vocab_size: int) -> None:
        self.words = shared_empty(device, MASK_TABLE_ROWS, -(-vocab_size // 32))
        self._rows = self.words.numpy()

    def write(self, masks: Mapping[int, NDArray[np.int32]]) -> None:
        for row, words in masks.items():
            self._rows[row] = words


class StepMasks:
    """The masks of one step's constrained rows. Keep it until the device has finished the step."""

    def __init__(self, kernels: Kernels, table: MaskTable, pieces: list[Piece]) -> None:
        """Launch the fetch, for pieces that all sample."""
        self.rows: list[int] = []
        """For each row of logits, its row of `words`, or -1 if it is not constrained."""
        self._absent_at_launch: dict[int, Sequence] = {}
        wanted: list[int] = []
        for piece in pieces:
            sequence = piece.sequence
            if sequence.request.grammar is None or sequence.finished:
                self.rows += [-1] * piece.samples
                continue
            self.rows += range(len(wanted), len(wanted) + piece.samples)
            if sequence.masks is None:  # Then it has no draft either.
                self._absent_at_launch[len(wanted)] = sequence
                wanted.append(_MISSING)
            else:
                wanted += sequence.masks.rows[: piece.samples]
        self._unposted = self._absent_at_launch
        # The sampler takes a table even when no row uses it.
        self.words = self._taken = torch.empty((1, 1), dtype=torch.int32, device=kernels.device)
        if wanted:
            shared = shared_empty(kernels.device, len(wanted))
            self._wanted = shared.numpy()
            self._wanted[:] = wanted
            patience = GRACE_SECONDS / len(pieces) if self._unposted else 0
            self.words, taken = kernels.fetch_masks(table.words, shared, patience)
            self._taken = download(taken)

    def post(self) -> bool:
        """Tell the device of the masks that have arrived. True if some have not."""
        unposted = {}
        for place, sequence in self._unposted.items():
            if sequence.masks is None:
                unposted[place] = sequence
            else:
                self._wanted[place] = sequence.masks.rows[0]
        self._unposted = unposted
        return bool(unposted)

    def late(self) -> list[Sequence]:
        """Once the step is over: those that the device went on without."""
        absent = self._absent_at_launch
        taken = self._taken.tolist() if absent else []
        return [sequence for place, sequence in absent.items() if taken[place] == _MISSING]
