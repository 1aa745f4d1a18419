"""Choosing tokens from logits, and their logprobs."""

from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

SAMPLING_ROW = np.dtype(
    [
        ("seed", np.int64),
        ("choice", np.int32),
        ("slot", np.int32),
        ("position", np.int32),  # Of the token being sampled; history[slot, :position] precedes it.
        ("prompt_length", np.int32),
        ("mask_row", np.int32),  # -1 for no mask.
        ("top_k", np.int32),  # 0 keeps all.
        ("temperature", np.float32),  # 0 is greedy.
        ("top_p", np.float32),
        ("min_p", np.float32),
        ("repetition_penalty", np.float32),
        ("frequency_penalty", np.float32),
        ("presence_penalty", np.float32),
    ],
    align=True,  # A GPU reads the seed as one word.
)
LOGIT_BIAS = np.dtype([("row", np.int32), ("token", np.int32), ("bias", np.float32)])


class Logprobs(NamedTuple):
    chosen: Tensor
    """fp32 [rows]."""
    ranks: Tensor
    """int32 [rows]: the chosen token's place among all, from 1."""
    top_ids: Tensor
    """int32 [rows, count], likeliest first; ties go to the lower id."""
    top_values: Tensor


class SamplingKernels(Protocol):
    def fetch_masks(self, table: Tensor, wanted: Tensor, patience: float) -> tuple[Tensor, Tensor]:
        """The `wanted` rows of a `table` of bitsets, and `wanted` as the device found it.

        Both are in host memory, pinned for a GPU, and the host may go on filling them. A row of -1
        is yet to come: a GPU waits for up to `patience` seconds for each that is still so, and its
        mask is then empty.
        """
        ...

    def sample(
        self,
        logits: Tensor,
        rows: NDArray[np.void],
        biases: NDArray[np.void],
        history: Tensor,
        masks: Tensor,
        keep_scores: bool = False,
    ) -> Tensor:
        """One token (int32) for each of the `SAMPLING_ROW` records. `logits` may be overwritten.

        In order: the repetition penalty over `history[slot, :position]`; frequency and presence
        penalties over its part from `prompt_length` on; the `LOGIT_BIAS` records (at most one for a
        row and token, possibly -inf); the row's bitset in `masks`; temperature; top-k, top-p and
        min-p, each keeping ties and at least one token. The token is the argmax of the scores plus
        Gumbel noise hashed from (seed, choice, position - prompt_length, token id). Ties go to the
        lower id. Even if logits are NaN, the token is one that the mask allows.

        Last, each token is written to `history[slot, position]`. With `keep_scores`, `logits`
        must be contiguous, and is left with the scores that were drawn from, less their maximum,
        and -inf for each token that was ruled out. A greedy row has no temperature or filter.
        """
        ...

    def logprobs(self, logits: Tensor, token_ids: Tensor, count: int) -> Logprobs:
        """The log-softmax of each row at its token, and at its `count` likeliest."""
        ...
