"""Requests that hold the same pages keep the bits that they have alone."""

import random
from dataclasses import replace

import pytest

from benchmarks.shapes import write_shape
from replique.core.request import GenerationRequest, SamplingParams
from replique.inference.config import WorkerConfig
from replique.inference.worker import Worker
from tests.support import gpu
from tests.support.checkpoints import write_checkpoint
from tests.support.worker import Caller, generate


def prefix_tree(rng, vocab_size, segment, siblings):
    """Prompts behind a system prompt of four segments. `segment` is in tokens."""

    def more(prompt, length):
        return prompt + rng.choices(range(3, vocab_size), k=length)

    system = more([], 4 * segment)
    document = more(system, 2 * segment + segment // 2)  # Nested, and ends inside a segment.
    return [
        *(more(system, rng.randint(1, segment)) for _ in range(siblings)),
        *(more(document, rng.randint(1, segment // 2)) for _ in range(3)),
        *[more(document, segment // 2)] * 2,  # Samples of one prompt.
        *[system] * 3,  # These end with a page that all share, and write its last row again.
        more(system[: segment + 7], 9),
        more([], 2 * segment),
    ]


def check_group(config, segment, siblings):
    rng = random.Random(0)
    plain = replace(config, prefix_cache=False, cuda_graphs=False, overlap=False, speculation=False)
    with Worker(plain, progress=False) as worker:
        requests = [
            GenerationRequest(
                str(index),
                prompt,
                SamplingParams(
                    seed=index, max_tokens=rng.randint(4, 24), logprobs=2, ignore_eos=True
                ),
            )
            for index, prompt in enumerate(
                prefix_tree(rng, worker.info.vocab_size, segment, siblings)
            )
        ]
        alone = {request.request_id: generate(worker, [request])[0] for request in requests}

    with Worker(config, progress=False) as worker:
        assert generate(worker, requests) == list(alone.values())
        assert worker.stats().cached_tokens >= siblings * 3 * segment

        # Members now join one by one, and leave as they end or are aborted.
        caller = Caller(worker)
        for request in rng.sample(requests, len(requests)):
            leaver = replace(request, request_id=f"{request.request_id}-aborted")
            caller.submit(leaver, request)
            for _ in range(rng.randint(1, 4)):
                if caller.busy:
                    caller.read()
            caller.abort(leaver.request_id)
        caller.finish()
        assert caller.replies == alone


def test_members_of_a_group_keep_their_bits(tmp_path):
    config = WorkerConfig(str(write_checkpoint(tmp_path)), device="cpu", max_model_len=192)
    check_group(config, segment=20, siblings=5)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", ["llama-3.1-8b", "qwen3.5-9b"])
def test_gpu_members_of_a_group_keep_their_bits(tmp_path, shape):
    folder = write_shape(shape, tmp_path, layers=4)
    sizes = {"max_model_len": 2048, "kv_cache_tokens": 2**17, "max_num_seqs": 32}
    config = WorkerConfig(str(folder), device="cuda", tma=gpu.tma, load_format="dummy", **sizes)
    check_group(config, segment=256, siblings=20)
