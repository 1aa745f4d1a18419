"""Turning requests' sampling parameters into the sampling kernel's rows."""

from collections.abc import Iterable, Mapping

import numpy as np
import xxhash
from numpy.typing import NDArray
from torch import Tensor

from replique.core.request import SAMPLING_FIELDS
from replique.core.shared import once
from replique.inference.execution.step import Columns, Ints, ranges
from replique.inference.masks.step import StepMasks
from replique.inference.scheduling.plan import Admission, Piece
from replique.kernels.sampling import LOGIT_BIAS, SAMPLING_ROW, SamplingKernels

_OPTIONS = [name for name in SAMPLING_FIELDS if name in (SAMPLING_ROW.names or ())]
"""The options that reach the kernels as they are: those that a row has a field for."""
_MIN_TEMPERATURE = 1e-5
"""Below this, sampling is greedy: dividing by less would overflow, and no noise could matter."""


class Sampler:
    """Holds no state that a token changes, so a sample can be dropped, redone or drafted freely."""

    def __init__(self, kernels: SamplingKernels, history: Tensor, vocab_size: int) -> None:
        self._kernels = kernels
        self._history = history
        self._vocab_size = vocab_size
        self._rows = np.zeros(len(history), SAMPLING_ROW)
        self._biases = [b""] * len(history)
        """`LOGIT_BIAS` records as bytes, which join many times faster than arrays of records do."""
        self._early_biases = [b""] * len(history)
        """Until `min_tokens` is reached, they also ban the tokens that stop."""
        self._early_until = np.zeros(len(history), np.int32)
        self._has_biases = np.zeros(len(history), bool)

    def admit(self, admission: Admission) -> None:
        slot, sampling = admission.slot, admission.request.sampling
        row = self._rows[slot]
        for name in _OPTIONS:
            row[name] = getattr(sampling, name)
        prompt = admission.tokens[: len(admission.request.prompt_ids)]
        row["slot"], row["prompt_length"] = slot, len(prompt)
        # Keyed on the prompt too, or all prompts sent with one seed would share their noise.
        row["seed"] = xxhash.xxh3_64_intdigest(prompt, sampling.seed % 2**64) - 2**63
        if sampling.temperature < _MIN_TEMPERATURE:
            row["temperature"] = 0
        if sampling.top_k >= self._vocab_size:
            row["top_k"] = 0
        self._biases[slot] = once(_records, sampling.logit_bias)
        self._has_biases[slot] = bool(sampling.logit_bias or sampling.min_tokens)
        self._early_until[slot] = len(prompt) + sampling.min_tokens
        if sampling.min_tokens:
            self._early_biases[slot] = once(_records, sampling.logit_bias, admission.stop_ids)

    def sample(
        self,
        logits: Tensor,
        pieces: list[Piece],
        masks: StepMasks | None,
        keep_scores: bool = False,
    ) -> Tensor:
        """A token for each row of `logits`, which has `piece.samples` rows for each piece."""
        slots, _, ends, samples = Columns.of(pieces)
        slots, positions = slots.repeat(samples), ranges(ends + 1 - samples, samples)
        rows = self._rows.take(slots)
        rows["position"], rows["mask_row"] = positions, masks.rows if masks else -1
        biases = self._biases_of(slots, positions)
        # The kernel takes a table of masks even when no row uses one.
        words = masks.fetch.words if masks and masks.fetch else self._history
        return self._kernels.sample(logits, rows, biases, self._history, words, keep_scores)

    def _biases_of(self, slots: Ints, positions: Ints) -> NDArray[np.void]:
        """The records of each row in turn."""
        (rows,) = self._has_biases[slots].nonzero()
        if not len(rows):
            return np.empty(0, LOGIT_BIAS)
        are_early = positions[rows] < self._early_until[slots[rows]]
        biases = [
            (self._early_biases if is_early else self._biases)[slot]
            for slot, is_early in zip(slots[rows].tolist(), are_early.tolist(), strict=True)
        ]
        records = np.frombuffer(bytearray().join(biases), LOGIT_BIAS)
        records["row"] = rows.repeat([len(each) // LOGIT_BIAS.itemsize for each in biases])
        return records


def _records(biases: Mapping[int, float], banned: Iterable[int] = ()) -> bytes:
    biases = {**biases, **dict.fromkeys(banned, -np.inf)}
    return np.array([(0, token, bias) for token, bias in biases.items()], LOGIT_BIAS).tobytes()
