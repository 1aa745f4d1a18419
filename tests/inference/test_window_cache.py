"""Workers whose windowed layers give their pages back."""

import random
from dataclasses import replace

import pytest

from replique.errors import StartupError
from replique.inference.config import WorkerConfig
from replique.inference.models.family import Builder
from replique.inference.worker import Worker
from tests.support import gpu
from tests.support.checkpoints import write_checkpoint
from tests.support.decoding import DEVICES, assert_close, load, logits_of, transformers_logits
from tests.support.invariance import check_invariance
from tests.support.worker import generate, request

WINDOW = 41
MIXED = {
    "num_hidden_layers": 3,
    "use_sliding_window": True,
    "sliding_window": WINDOW,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
}


def tokens(count):
    return random.Random(count).choices(range(3, 512), k=count)


def config_for(folder, device="cpu", **settings):
    sizes = {"max_num_seqs": 8, "max_num_batched_tokens": 512, "threads": 1}
    return WorkerConfig(str(folder), device=device, tma=gpu.tma, **sizes | settings)


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("mixed"), "qwen2", dtype="float32", **MIXED)


@pytest.fixture
def unlike_heads(monkeypatch, tmp_path):
    """Random weights, whose full layer has one key head of 32 where the others have two."""
    attention = Builder.attention

    def narrower(*arguments, **fields):
        layer = attention(*arguments, **fields)
        return layer if layer.window else replace(layer, kv_heads=1)

    monkeypatch.setattr(Builder, "attention", narrower)
    return write_checkpoint(tmp_path, "qwen2", **MIXED)


def test_layers_with_and_without_a_window_agree_with_transformers(mixed):
    prompt = tokens(4 * WINDOW)
    assert_close(logits_of(load(mixed), prompt), transformers_logits(mixed, prompt), "float32")


@pytest.mark.parametrize("device", DEVICES)
def test_bits_do_not_depend_on_conditions_with_unlike_heads_in_one_pool(unlike_heads, device):
    config = config_for(unlike_heads, device, load_format="dummy", max_model_len=512)
    variations = [{"kv_cache_tokens": 448, "overlap": True}]
    if device == "cuda":  # Its pages are longer, so few prefixes last in the small pool.
        variations.append({})
    exercised = check_invariance(replace(config, kv_cache_tokens=4096), variations, 3, 6, 400, 100)
    disturbances = ("cached_tokens", "preemptions", "accepted_tokens", "late_masks")
    assert all(exercised[name] for name in disturbances), exercised


@pytest.mark.slow
def test_bits_do_not_depend_on_tensor_parallel_size(mixed):
    config = config_for(mixed, max_model_len=512, threads=2)
    check_invariance(config, [{"tp_size": 2, "kv_cache_tokens": 384}], 5, 4, 400, 16)


@pytest.mark.parametrize("device", DEVICES)
def test_20_windows_keep_their_bits_in_a_cache_of_fewer_tokens(tmp_path, device):
    folder = write_checkpoint(tmp_path, "mistral", sliding_window=WINDOW)
    sampling = {"temperature": 1, "ignore_eos": True, "logprobs": 0, "prompt_logprobs": 0}
    asked = request(tokens(15 * WINDOW), max_tokens=5 * WINDOW, **sampling)
    replies = []
    for size in (384, 4096):  # The second never hands out a block twice.
        with Worker(config_for(folder, device, kv_cache_tokens=size), progress=False) as worker:
            assert worker.info.max_model_len == 2048
            replies += generate(worker, [asked])
            assert worker.stats().pages_used == 0
    assert len(replies[0].token_ids) == 5 * WINDOW
    assert replies[0] == replies[1]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("cache_dtype", ["auto", "fp8"])
def test_choices_that_share_their_last_page_keep_their_bits(tmp_path, device, cache_dtype):
    folder = write_checkpoint(tmp_path, "qwen2", **MIXED)
    config = config_for(folder, device, max_model_len=512, kv_cache_dtype=cache_dtype)
    sampling = {"max_tokens": 8, "temperature": 1, "ignore_eos": True, "logprobs": 0}
    choices = [request(tokens(128), str(seed), seed=seed, **sampling) for seed in range(4)]
    with Worker(replace(config, prefix_cache=False), progress=False) as worker:
        expected = generate(worker, choices)
    with Worker(config, progress=False) as worker:
        assert generate(worker, choices) == expected
        assert worker.stats().cached_tokens == 3 * 127


def test_a_fixed_cache_gives_what_its_windows_leave_to_the_other_layers(mixed):
    config = config_for(mixed, kv_cache_tokens=640)
    longest = 3 * 640 - 2 * 320  # A window and a piece of 256 reach into 20 pages.
    with Worker(config, progress=False) as worker:
        assert worker.info.max_model_len == longest
        (reply,) = generate(worker, [request(tokens(longest - 2), max_tokens=2, ignore_eos=True)])
    assert len(reply.token_ids) == 2
    with pytest.raises(StartupError, match=f"cannot hold one context of {longest + 1} tokens"):
        Worker(replace(config, max_model_len=longest + 1), progress=False)


def test_the_default_context_counts_a_window_once(tmp_path, monkeypatch):
    monkeypatch.setattr("replique.inference.execution.memory.available_memory", lambda: 3 << 20)
    longest = {}
    for windows in (False, True):
        settings = MIXED | {"max_position_embeddings": 1 << 16}
        if not windows:
            settings["layer_types"] = ["full_attention"] * 3
        folder = write_checkpoint(tmp_path / str(windows), "qwen2", **settings)
        config = config_for(folder, max_num_seqs=1, max_num_batched_tokens=64)
        with Worker(config, progress=False) as worker:
            longest[windows] = worker.info.max_model_len
    assert 2 * longest[False] < longest[True] < 3 * longest[False]
    with pytest.raises(StartupError, match=f"a cache of {longest[True]} tokens"):
        Worker(replace(config, max_model_len=longest[True] + 16), progress=False)
