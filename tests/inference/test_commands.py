"""Control commands, which every rank runs between steps."""

import weakref
from dataclasses import replace

import pytest

from replique.inference.config import WorkerConfig
from replique.inference.execution.commands import Rebuild, Release
from replique.inference.worker import Worker
from tests.support import gpu
from tests.support.worker import Caller, generate, request

REQUEST = request(list(range(40, 140)), temperature=1, max_tokens=900, ignore_eos=True, logprobs=1)
ALONE_AND_TOGETHER = [("weights",), ("cache",), ("graphs",), ("weights", "cache", "graphs")]


def start(folder, **settings):
    sizes = {"max_model_len": 1024, "kv_cache_tokens": 2048, "max_num_seqs": 4, "tma": gpu.tma}
    return Worker(WorkerConfig(str(folder), **sizes, **settings), progress=False)


@pytest.mark.parametrize(
    "settings",
    [
        {"device": "cpu", "overlap": True, "speculation": False},
        {"device": "cpu", "tp_size": 2},
        pytest.param({"device": "cuda"}, marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_a_request_keeps_its_bits_across_release_and_rebuild(tiny_model, settings):
    with start(tiny_model, **settings) as worker:
        (expected,) = generate(worker, [REQUEST])
        caller = Caller(worker)
        caller.submit(REQUEST)
        for resources in ALONE_AND_TOGETHER:
            caller.read()
            worker.control(Release(resources))
            assert worker.stats().running + worker.stats().waiting == 1
            worker.control(Rebuild())
        caller.finish()
        assert caller.replies[REQUEST.request_id] == expected


def test_released_memory_is_let_go_and_nothing_cached_is_used(tiny_model):
    short = replace(REQUEST, sampling=replace(REQUEST.sampling, max_tokens=2))
    with start(tiny_model, device="cpu") as worker:
        (expected,) = generate(worker, [short])
        keys = weakref.ref(worker.replica.shard._cache)
        worker.control(Release(("weights",)))
        assert keys() is not None
        worker.control(Release(("cache",)))
        assert keys() is None
        worker.control(Rebuild())
        (again,) = generate(worker, [short])
        assert (again, again.cached_tokens) == (expected, 0)
