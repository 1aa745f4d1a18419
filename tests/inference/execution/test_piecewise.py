import random
from dataclasses import replace

import pytest

from benchmarks.shapes import write_shape
from replique.inference.config import WorkerConfig
from replique.inference.execution.commands import Rebuild, Release
from replique.inference.execution.piecewise import PiecewiseGraphs, piecewise_sizes
from replique.inference.worker import Worker
from tests.support import gpu
from tests.support.models import MODELS
from tests.support.worker import generate, request

WRITERS = {
    "dense": lambda folder: write_shape("qwen3-0.6b", folder, layers=3),
    "experts": lambda folder: write_shape("qwen3-30b-a3b", folder, layers=2),
    "sinks": MODELS["gpt-oss"].write_layers,
    "shared caches": MODELS["gemma-4-small"].write_layers,
}


def test_only_steps_that_python_would_hold_up_get_graphs():
    assert piecewise_sizes(1024, 8448)[-1] == 8448
    assert piecewise_sizes(1024, 300) == [128, 256, 300]
    assert piecewise_sizes(4096, 8448) == [128, 256, 384, 512]
    assert piecewise_sizes(16384, 8448) == []


@pytest.mark.gpu(gib=7)
@pytest.mark.parametrize("name", WRITERS)
def test_piecewise_graphs_change_no_bit(tmp_path, monkeypatch, name):
    sizes = {"max_model_len": 2048, "kv_cache_tokens": 8192, "max_num_seqs": 8}
    settings = {"load_format": "dummy", "tma": gpu.tma, "max_num_batched_tokens": 900}
    config = WorkerConfig(str(WRITERS[name](tmp_path)), device="cuda", **sizes, **settings)
    rng = random.Random(0)
    requests = [
        request(
            rng.choices(range(500), k=length),
            str(length),
            max_tokens=rng.randint(2, 20),
            logprobs=1,
            prompt_logprobs=0 if length % 2 else None,
        )
        for length in (5, 128, 129, 300, 640, 1001, 1930, 70, 512, 255, 770, 33)
    ]
    with Worker(replace(config, cuda_graphs=False), progress=False) as worker:
        expected = generate(worker, requests)
    assert all(reply.logprobs for reply in expected)

    layouts, replay = [], PiecewiseGraphs.replay

    def recorded(graphs, token_ids, layout):
        layouts.append(layout)
        return replay(graphs, token_ids, layout)

    monkeypatch.setattr(PiecewiseGraphs, "replay", recorded)
    with Worker(config, progress=False) as worker:
        assert generate(worker, requests) == expected
        worker.control(Release(("weights", "cache", "graphs")))
        worker.control(Rebuild(("weights", "cache", "graphs")))
        layouts.clear()
        assert [generate(worker, [each])[0] for each in requests] == expected
        assert len({len(layout.slots) for layout in layouts}) > 4
        worker.reset_cache()
        assert generate(worker, requests[::-1]) == expected[::-1]
        assert any(layout.single_rows for layout in layouts)
