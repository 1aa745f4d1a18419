"""A score is the same bits alone, in any batch and chunking, from the cache and on any ranks."""

import math
import random
from fractions import Fraction
from functools import partial

import numpy as np
import pytest

from benchmarks.shapes import write_shape
from replique import LLM, PoolingParams
from replique.core import pooling
from replique.inference.pooling import Pool
from tests.support import gpu
from tests.support.pooling import SMALL, STEP_TAG, write_classifier, write_embedder
from tests.support.saved import QWEN3_5, SIZES

STEPS = {"pooler_config": {"step_tag_id": STEP_TAG}}
RECURRENT = {"runner": "pooling", "load_format": "dummy"}
MODELS = {
    "reward": (partial(write_classifier, labels=1), {}),
    "mean": (partial(write_embedder, mode="weightedmean_tokens", family="mistral"), {}),
    "steps": (
        partial(write_classifier, head="ForProcessRewardModel", family="qwen2", labels=2),
        STEPS,
    ),
    "experts": (partial(write_classifier, family="mixtral"), {}),
    "recurrent": (partial(write_shape, "qwen3.5-9b", **SIZES | QWEN3_5), RECURRENT),
}
ALONE = {"max_num_seqs": 1, "enable_prefix_caching": False, "enforce_eager": True}
CROWDED = {"max_num_batched_tokens": 37, "kv_cache_tokens": 1024, "enable_overlap_schedule": True}


def prompts():
    """Of lengths around pages and single rows. Half share a prefix, and some end in padding."""
    draw = random.Random(0)
    prefix, listed = draw.choices(range(10, 512), k=150), []
    for index, length in enumerate([0, 1, 14, 15, 16, 62, 63, 64, 127, 200, 300, 30]):
        own = draw.choices([*range(10, 40), STEP_TAG], k=length)
        listed.append([*prefix * (index % 2), *own, STEP_TAG, *[0] * (index % 3)])
    return listed


def start(folder, device, **settings):
    return LLM(folder, device=device, disable_tma=not gpu.tma, **SMALL | settings)


def bits(llm, order=1):
    """Each prompt under each of the model's tasks, all in one call, and the cached tokens."""
    cases = [(each, task) for each in prompts() for task in llm._model.info().pooler.tasks][::order]
    outputs = llm.encode([each for each, _ in cases], [PoolingParams(task=t) for _, t in cases])
    results = [each.outputs.data.numpy().tobytes() for each in outputs][::order]
    assert len(set(results)) >= len(prompts())
    return results, sum(each.num_cached_tokens for each in outputs)


def on(device, *names, slow=False):
    marks = [pytest.mark.gpu] * (device == "cuda") + [pytest.mark.slow] * slow
    return [pytest.param(name, device, marks=marks) for name in names]


@pytest.mark.parametrize(
    ("name", "device"),
    [
        *on("cpu", "reward", "mean", "steps", "recurrent"),
        *on("cpu", "experts", slow=True),
        *on("cuda", "reward", "mean"),
        *on("cuda", "steps", "experts", slow=True),
    ],
)
def test_batches_chunks_and_the_cache_change_no_bit(tmp_path, name, device):
    write, settings = MODELS[name]
    folder = write(tmp_path)
    with start(folder, device, **settings, **ALONE) as llm:
        expected, _ = bits(llm)
    for load in ({}, CROWDED):
        with start(folder, device, **settings, **load) as llm:
            assert bits(llm, order=-1)[0] == expected
            again, cached = bits(llm)
            assert again == expected
            assert bool(cached) == (name != "mean")  # A mean needs every position's output.


@pytest.mark.parametrize("name", ["mean", "steps"])
def test_a_prompt_that_loses_its_cache_midway_keeps_its_bits(tmp_path, name):
    write, settings = MODELS[name]
    with start(write(tmp_path), "cpu", **settings, **CROWDED) as llm:
        expected, _ = bits(llm)
        loop = llm._model.worker._thread.loop
        step, scheduler = loop.step, loop.scheduler

        def disturbed():
            events = step()
            if scheduler.counters.steps % 7 == 0 and scheduler.counters.preemptions < 12:
                events = (events or []) + loop.drain()
                scheduler.reset_cache()
            return events

        loop.step = disturbed
        assert bits(llm)[0] == expected
        assert scheduler.counters.preemptions > 1


@pytest.mark.parametrize(
    ("name", "device"),
    [
        *on("cpu", "steps", "reward", "mean", slow=True),
        *on("cuda", "reward", slow=True),
    ],
)
def test_two_ranks_give_the_bits_of_one(tmp_path, name, device):
    write, settings = MODELS[name]
    folder = write(tmp_path)
    with start(folder, device, **settings) as llm:
        expected = bits(llm)[0], llm.fingerprint
    with start(folder, device, **settings, tp_size=2, share_gpu=device == "cuda") as llm:
        assert (bits(llm)[0], llm.fingerprint) == expected


def pooled(rows, activation, task="token_embed", method="last", cuts=()):
    pool = Pool(
        pooling.Pooler((task,), rows.shape[1], activation, method=method),
        pooling.PoolingParams(task),
    )
    for part in np.split(rows, cuts):
        pool.add(part)
    return np.frombuffer(pool.result(), "<f4").reshape(-1, rows.shape[1])


def test_activations_are_the_exact_values_rounded_to_float32():
    rows = np.random.default_rng(0).standard_normal((40, 9)) * np.geomspace(1e-3, 300, 40)[:, None]
    rows = rows.astype(np.float32)

    def softmax(row):
        weights = [math.exp(value - max(row)) for value in row]
        return [weight / math.fsum(weights) for weight in weights]

    oracles = {
        "normalize": lambda row: [value / math.hypot(*row) for value in row],
        "softmax": softmax,
        "sigmoid": lambda row: [softmax([value, 0])[0] for value in row],
    }
    for activation, oracle in oracles.items():
        expected = np.float32([oracle(row) for row in rows.tolist()])
        assert pooled(rows, activation).tobytes() == expected.tobytes(), activation
    assert not pooled(np.zeros((1, 4), np.float32), "normalize").any()
    assert np.isnan(pooled(np.float32([[np.nan, 1], [np.inf, 1]]), "softmax")).all()


def test_a_mean_adds_positions_in_order_however_they_are_cut():
    column = [2.0**60, 1, -(2.0**60), 1, 1]  # The first 1 is lost, in this order alone.
    for cuts in ((), (1,), (2, 3), (1, 2, 3, 4)):
        mean = pooled(np.float32(column)[:, None], "none", "embed", "mean", cuts)
        assert mean.item() == np.float32(Fraction(2, 5))
