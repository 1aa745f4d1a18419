"""Turning requests' sampling parameters into the sampling kernel's rows."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from replique.inference.execution.device import upload
from replique.inference.scheduling.plan import Piece
from replique.inference.scheduling.sequence import Sequence
from replique.kernels.interface import LOGIT_BIAS, SAMPLING_ROW, Kernels

MASK_TABLE_ROWS = 4096
_MIN_TEMPERATURE = 1e-5
"""Below this, sampling is greedy: dividing by less would overflow, and no noise could matter."""
_NO_BIASES = np.empty(0, LOGIT_BIAS)


class Sampler:
    """Holds no state that a token changes, so a sample can be dropped, redone or drafted freely."""

    def __init__(self, kernels: Kernels, history: Tensor, vocab_size: int) -> None:
        self._kernels = kernels
        self._history = history
        self._vocab_size = vocab_size
        self._rows = np.zeros(len(history), SAMPLING_ROW)
        self._biases = [_NO_BIASES] * len(history)
        self._early_biases = [_NO_BIASES] * len(history)
        """Until `min_tokens` is reached, they also ban the tokens that stop."""
        words = -(-vocab_size // 32)
        self._masks = torch.empty(
            (MASK_TABLE_ROWS, words), dtype=torch.int32, device=kernels.device
        )

    def admit(self, sequence: Sequence) -> None:
        sampling = sequence.request.sampling
        row = self._rows[sequence.slot]
        row["slot"], row["prompt_length"] = sequence.slot, sequence.prompt_length
        row["seed"], row["choice"] = sampling.seed, sampling.choice
        row["temperature"] = sampling.temperature if sampling.temperature >= _MIN_TEMPERATURE else 0
        row["top_k"] = sampling.top_k if sampling.top_k < self._vocab_size else 0
        row["top_p"], row["min_p"] = sampling.top_p, sampling.min_p
        row["repetition_penalty"] = sampling.repetition_penalty
        row["frequency_penalty"] = sampling.frequency_penalty
        row["presence_penalty"] = sampling.presence_penalty
        self._biases[sequence.slot] = _records(dict(sampling.logit_bias))
        if sampling.min_tokens:
            bans = dict.fromkeys(sequence.stop_ids, -np.inf)
            self._early_biases[sequence.slot] = _records({**sampling.logit_bias, **bans})

    def write_masks(self, masks: dict[int, NDArray[np.int32]]) -> None:
        rows, words = np.fromiter(masks, np.int32), np.concatenate(list(masks.values()))
        indices, values = upload(self._kernels.device, rows, words)
        self._masks[indices] = values.view(len(masks), -1)

    def sample(self, logits: Tensor, pieces: list[Piece]) -> Tensor:
        """A token for each row of `logits`, which has `piece.samples` rows for each piece."""
        slots: list[int] = []
        positions: list[int] = []
        mask_rows: list[int] = []
        biases = [_NO_BIASES]
        for piece in pieces:
            sequence, count, first = piece.sequence, piece.samples, piece.end + 1 - piece.samples
            if sequence.request.sampling.min_tokens or len(self._biases[piece.slot]):
                biases += [self._bias(piece, len(slots) + at, first + at) for at in range(count)]
            slots += [piece.slot] * count
            positions += range(first, first + count)
            mask_rows += sequence.masks.rows[:count] if sequence.masks else [-1] * count
        rows = self._rows[slots]
        rows["position"], rows["mask_row"] = positions, mask_rows
        return self._kernels.sample(
            logits, rows, np.concatenate(biases), self._history, self._masks
        )

    def _bias(self, piece: Piece, row: int, position: int) -> NDArray[np.void]:
        sequence = piece.sequence
        early = position - sequence.prompt_length < sequence.request.sampling.min_tokens
        records = (self._early_biases if early else self._biases)[piece.slot].copy()
        records["row"] = row
        return records


def _records(biases: dict[int, float]) -> NDArray[np.void]:
    return np.array([(0, token, bias) for token, bias in biases.items()], LOGIT_BIAS)
