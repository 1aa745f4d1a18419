"""Logprobs and masks of the distribution that was sampled."""

from dataclasses import replace

import numpy as np
import pytest

from replique.core.sampling_mask import mask_size, mask_token_ids
from replique.inference.config import WorkerConfig
from replique.inference.worker import Worker
from tests.support import gpu
from tests.support.checkpoints import write_checkpoint
from tests.support.worker import generate, request

VOCABULARY = 128
SAMPLING = {"temperature": 0.7, "top_k": 40, "top_p": 0.9, "max_tokens": 12, "ignore_eos": True}
PROCESSED = {"logprobs": 3, "processed_logprobs": True}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_they_follow_from_the_raw_ones_and_leave_those_their_bits(tmp_path, device):
    folder = write_checkpoint(tmp_path, vocab_size=VOCABULARY, tokenizer=False)
    sizes = {"max_model_len": 256, "kv_cache_tokens": 2048, "max_num_seqs": 8, "threads": 1}
    requests = [
        request([5, 6, 7], "none", **SAMPLING),
        request([5, 6, 7], "processed", **SAMPLING, **PROCESSED),
        request([5, 6, 7], "raw", **SAMPLING, logprobs=VOCABULARY),
        request([5, 6, 7], "masked", **SAMPLING, **PROCESSED, sampling_mask=True),
    ]
    config = WorkerConfig(str(folder), device=device, tma=gpu.tma, **sizes)
    with Worker(config, progress=False) as worker:
        alone = [generate(worker, [each])[0] for each in requests]
        none, processed, raw, masked = alone
        assert generate(worker, requests) == alone
        drafted = [replace(each, draft_ids=raw.token_ids[:7]) for each in reversed(requests)]
        assert generate(worker, drafted) == alone[::-1]

    assert none.token_ids == processed.token_ids == raw.token_ids == masked.token_ids
    assert [entry._replace(mask=b"") for entry in masked.logprobs] == processed.logprobs
    for entry, whole in zip(masked.logprobs, raw.logprobs, strict=True):
        token_ids, values = map(np.array, zip(*whole.top[:40], strict=True))
        odds = np.exp(values / 0.7)
        count = 1 + np.argmax(odds.cumsum() >= 0.9 * odds.sum())
        expected = dict(zip(token_ids, np.log(odds / odds[:count].sum()), strict=True))
        assert mask_token_ids(entry.mask) == sorted(token_ids[:count])
        assert (mask_size(entry.mask), entry.rank) == (count, whole.rank)
        assert entry.logprob == pytest.approx(expected[entry.token_id], abs=1e-4)
