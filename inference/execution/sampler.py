"""Turning requests' sampling parameters into the sampling kernel's rows."""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from replique.inference.execution.masks import StepMasks
from replique.inference.scheduling.plan import Piece
from replique.inference.scheduling.sequence import Sequence
from replique.kernels.interface import LOGIT_BIAS, SAMPLING_ROW, Kernels

_MIN_TEMPERATURE = 1e-5
"""Below this, sampling is greedy: dividing by less would overflow, and no noise could matter."""


class Sampler:
    """Holds no state that a token changes, so a sample can be dropped, redone or drafted freely."""

    def __init__(self, kernels: Kernels, history: Tensor, vocab_size: int) -> None:
        self._kernels = kernels
        self._history = history
        self._vocab_size = vocab_size
        self._rows = np.zeros(len(history), SAMPLING_ROW)
        self._biases = [b""] * len(history)
        """`LOGIT_BIAS` records as bytes, which join many times faster than arrays of records do."""
        self._early_biases = [b""] * len(history)
        """Until `min_tokens` is reached, they also ban the tokens that stop."""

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

    def sample(self, logits: Tensor, pieces: list[Piece], masks: StepMasks) -> Tensor:
        """A token for each row of `logits`, which has `piece.samples` rows for each piece."""
        slots: list[int] = []
        positions: list[int] = []
        biases: list[bytes] = []
        for piece in pieces:
            sequence, slot, count = piece.sequence, piece.slot, piece.samples
            first = piece.end + 1 - count
            slots += [slot] * count
            positions += range(first, first + count)
            early = sequence.prompt_length + sequence.request.sampling.min_tokens - first
            if early > 0:
                biases += [self._early_biases[slot]] * min(early, count)
            biases += [self._biases[slot]] * (len(slots) - len(biases))
        rows = self._rows[slots]
        rows["position"], rows["mask_row"] = positions, masks.rows
        return self._kernels.sample(logits, rows, _join(biases), self._history, masks.words)


def _records(biases: dict[int, float]) -> bytes:
    return np.array([(0, token, bias) for token, bias in biases.items()], LOGIT_BIAS).tobytes()


def _join(biases: list[bytes]) -> NDArray[np.void]:
    """The records of each row in turn."""
    records = np.frombuffer(bytearray().join(biases), LOGIT_BIAS)
    if len(records):
        counts = [len(each) // LOGIT_BIAS.itemsize for each in biases]
        records["row"] = np.repeat(np.arange(len(biases)), counts)
    return records
