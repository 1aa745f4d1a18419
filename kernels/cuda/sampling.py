"""`SamplingKernels` on a GPU."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from replique.kernels.cuda import logprobs, masks, sampler
from replique.kernels.cuda.selftest import Comparison, Inputs, Part
from replique.kernels.sampling import LOGIT_BIAS, SAMPLING_ROW, Logprobs


class CudaSampling(Part):
    def fetch_masks(self, table: Tensor, wanted: Tensor, patience: float) -> tuple[Tensor, Tensor]:
        return masks.fetch(self._launch, table, wanted, patience)

    def sample(
        self,
        logits: Tensor,
        rows: NDArray[np.void],
        biases: NDArray[np.void],
        history: Tensor,
        masks: Tensor,
        keep_scores: bool = False,
    ) -> Tensor:
        return sampler.sample(self._launch, logits, rows, biases, history, masks, keep_scores)

    def logprobs(self, logits: Tensor, token_ids: Tensor, count: int) -> Logprobs:
        return logprobs.logprobs(self._launch, logits, token_ids, count)

    def self_test(self, inputs: Inputs) -> Iterator[Comparison]:
        """With a top-k of 1, every pass runs and the draw must be the likeliest token."""
        rows, biases = np.zeros(1, SAMPLING_ROW), np.zeros(1, LOGIT_BIAS)
        rows["temperature"] = rows["top_k"] = 1
        rows["mask_row"] = -1
        table = inputs.arange(1)[None]
        self.fetch_masks(table, table[0], 0)
        for vocabulary in (32, 33):  # Aligned rows have binaries of their own.
            logits = inputs.arange(vocabulary).float()[None]
            raw = logits.clone()
            tokens = self.sample(logits, rows, biases, table, table, keep_scores=True)
            likeliest = self.logprobs(raw, tokens, 1).top_ids[0]
            yield Comparison("the sampler misses the likeliest token", likeliest, tokens)
