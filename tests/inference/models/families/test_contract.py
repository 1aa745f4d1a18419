"""The contract for each family, weight format and cache."""

import pytest

from replique.inference.config import WorkerConfig
from tests.support import gpu
from tests.support.decoding import load, logits_of, logits_on_ranks, random_tokens
from tests.support.invariance import check_invariance, cramped_cache
from tests.support.models import MODELS, on_a_gpu

DISTURBANCES = ("cached_tokens", "preemptions", "drafted_tokens", "accepted_tokens")
WHOLE_GIB = {"gemma-3": 58, "gemma-4-experts": 53, "gpt-oss": 17, "gemma-4-small": 22}


def on_cpu(model, folder):
    sizes = {"max_model_len": 192, "kv_cache_tokens": 1536, "max_num_seqs": 8, "threads": 1}
    return WorkerConfig(str(model.write_tiny(folder)), device="cpu", **model.settings, **sizes)


def on_gpu(model, folder):
    sizes = {"max_model_len": 1536, "kv_cache_tokens": 6144, "max_num_seqs": 16}
    settings = {"device": "cuda", "tma": gpu.tma, "max_num_batched_tokens": 2048}
    return WorkerConfig(str(folder), **model.settings, **sizes, **settings)


def check_on_gpu(config):
    """The longest prompt outgrows Gemma's window of 1,024."""
    cramped = {"max_num_batched_tokens": 333, "kv_cache_tokens": cramped_cache(config)}
    exercised = check_invariance(config, [cramped], 6, 6, 1400, 136)
    assert all(exercised[name] for name in DISTURBANCES), exercised


@pytest.mark.parametrize("name", MODELS)
def test_bits_do_not_depend_on_conditions(tmp_path, name):
    config = on_cpu(MODELS[name], tmp_path)
    cramped = {"max_num_batched_tokens": 29, "kv_cache_tokens": cramped_cache(config)}
    exercised = check_invariance(config, [cramped | {"overlap": True}], 8, 6, 120, 48)
    assert all(exercised[name] for name in DISTURBANCES), exercised


@pytest.mark.parametrize("name", MODELS)
def test_every_rank_of_every_group_size_gets_the_same_bits(tmp_path, name):
    folder, tokens = MODELS[name].write_tiny(tmp_path), random_tokens(50)
    options = {"dummy": True, "kv_cache_dtype": MODELS[name].kv_cache_dtype}
    alone = logits_of(load(folder, **options), tokens)
    assert 0.5 < alone.std() < 4
    for size in (2, 4):
        assert all(map(alone.equal, logits_on_ranks(size, folder, tokens, **options)))


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_bits_do_not_depend_on_tensor_parallel_size(tmp_path, name):
    variation = {"tp_size": 2, "max_num_batched_tokens": 40, "threads": 2}
    check_invariance(on_cpu(MODELS[name], tmp_path), [variation], 5, 4, 120, 8)


@pytest.mark.slow
@pytest.mark.usefixtures("no_kernel_complaints")
@pytest.mark.parametrize("name", on_a_gpu())
def test_gpu_bits_of_real_layers_do_not_depend_on_conditions(tmp_path, name):
    check_on_gpu(on_gpu(MODELS[name], MODELS[name].write_layers(tmp_path)))


@pytest.mark.slow
@pytest.mark.usefixtures("no_kernel_complaints")
@pytest.mark.parametrize("name", on_a_gpu(ranks=2))
def test_gpu_bits_of_real_layers_do_not_depend_on_tensor_parallel_size(tmp_path, name):
    """The replies are short, since ranks that share a GPU exchange activations through the host."""
    config = on_gpu(MODELS[name], MODELS[name].write_layers(tmp_path))
    check_invariance(config, [{"tp_size": 2, "share_gpu": True}], 5, 4, 1150, 16)


@pytest.mark.slow
@pytest.mark.usefixtures("no_kernel_complaints")
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.gpu(gib=gib)) for name, gib in WHOLE_GIB.items()]
)
def test_gpu_bits_of_a_whole_model_do_not_depend_on_conditions(tmp_path, name):
    check_on_gpu(on_gpu(MODELS[name], MODELS[name].write(tmp_path)))
