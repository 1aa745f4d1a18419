"""`SamplingKernels` on a CPU."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from replique.kernels.cpu import ranking, sampler
from replique.kernels.cpu.native import rows_of, token_address
from replique.kernels.cpu.part import Part
from replique.kernels.sampling import LOGIT_BIAS, SAMPLING_ROW, Logprobs


class CpuSampling(Part):
    def fetch_masks(self, table: Tensor, wanted: Tensor, patience: float) -> tuple[Tensor, Tensor]:
        taken = wanted.numpy().copy()
        masks = table.numpy()[taken]
        masks[taken < 0] = 0
        return torch.from_numpy(masks), torch.from_numpy(taken)

    def sample(
        self,
        logits: Tensor,
        rows: NDArray[np.void],
        biases: NDArray[np.void],
        history: Tensor,
        masks: Tensor,
        keep_scores: bool = False,
    ) -> Tensor:
        rows = np.ascontiguousarray(rows, SAMPLING_ROW)
        biases = np.ascontiguousarray(biases, LOGIT_BIAS)
        count, width = logits.shape
        if len(rows) != count:
            raise ValueError(f"{len(rows)} sampling records for {count} rows of logits")
        if rows["mask_row"].max(initial=-1) >= len(masks):
            raise IndexError(f"mask row {rows['mask_row'].max()} is past the table")
        places = np.ravel_multi_index((rows["slot"], rows["position"]), history.shape)
        out = torch.empty(count, dtype=torch.int32)
        job = sampler.Sampling(
            *rows_of(logits, torch.float32),
            width,
            rows.ctypes.data,
            biases.ctypes.data,
            len(biases),
            *rows_of(history, torch.int32),
            *rows_of(masks, torch.int32),
            masks.shape[1],
            out.data_ptr(),
            keep_scores,
        )
        self._run(sampler.sample, job, count, sampler.scratch_bytes(width))
        # Only now: the rows of a draft share a slot, and each reads the drafted tokens before it.
        history.numpy().flat[places] = out.numpy()
        return out

    def logprobs(self, logits: Tensor, token_ids: Tensor, count: int) -> Logprobs:
        rows, width = logits.shape
        if len(token_ids) != rows:
            raise ValueError(f"{len(token_ids)} tokens for {rows} rows of logits")
        if count > width:
            raise ValueError(f"cannot rank the top {count} of {width}")
        result = Logprobs(
            torch.empty(rows, dtype=torch.float32),
            torch.empty(rows, dtype=torch.int32),
            torch.empty(rows, count, dtype=torch.int32),
            torch.empty(rows, count, dtype=torch.float32),
        )
        job = ranking.Ranking(
            *rows_of(logits, torch.float32),
            width,
            ranking.LOGPROBS,
            count,
            result.top_ids.data_ptr(),
            result.top_values.data_ptr(),
            token_address(token_ids, width),
            result.chosen.data_ptr(),
            result.ranks.data_ptr(),
        )
        self._run(ranking.rank, job, rows)
        return result
