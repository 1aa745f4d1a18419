"""What the prefix cache saves for a model with recurrent layers."""

import random
from dataclasses import replace

import pytest

from replique.inference.config import WorkerConfig
from replique.inference.worker import Worker
from tests.support import gpu
from tests.support.decoding import DEVICES
from tests.support.saved import save_qwen3_5
from tests.support.worker import generate, request

SAMPLED = {"temperature": 1, "ignore_eos": True, "logprobs": 0}


@pytest.fixture(scope="module", params=DEVICES)
def config(request, tmp_path_factory):
    folder = save_qwen3_5(tmp_path_factory.mktemp("qwen3_5"))
    sizes = {"kv_cache_tokens": 2**16, "max_num_seqs": 16, "max_num_batched_tokens": 512}
    return WorkerConfig(str(folder), device=request.param, tma=gpu.tma, **sizes)


@pytest.fixture(scope="module")
def worker(config):
    with Worker(config, progress=False) as worker:
        yield worker


def tokens(rng, count):
    return [rng.randrange(3, 512) for _ in range(count)]


def uncached(worker, asked):
    return generate(worker, [replace(asked, cache_salt=f"{random.random()}")])[0]


@pytest.mark.parametrize("kept", ["the reply", "all but its end", "all but the prompt's end"])
@pytest.mark.parametrize(("prompt", "output"), [(513, 190), (580, 70), (640, 3), (150, 300)])
def test_a_second_turn_recomputes_at_most_128_shared_tokens(worker, prompt, output, kept):
    """Templates drop a reply's thinking, and with it the marker that ended the prompt."""
    rng = random.Random(f"{prompt} {kept}")
    first = tokens(rng, prompt)
    (reply,) = generate(worker, [request(first, max_tokens=output, **SAMPLED)])
    history = first + reply.token_ids
    shared = {"the reply": history, "all but its end": history[:-9]}.get(kept, first[:-9])
    second = request(shared + tokens(rng, 40), max_tokens=4, **SAMPLED)
    (reply,) = generate(worker, [second])
    assert 0 <= len(shared) - reply.cached_tokens <= 128
    assert reply == uncached(worker, second)


@pytest.mark.parametrize("output", [1, 20])
def test_eight_samples_of_one_prompt_prefill_it_once(worker, output):
    prompt = tokens(random.Random(output), 1040)
    choices = [request(prompt, str(n), choice=n, max_tokens=output, **SAMPLED) for n in range(8)]
    replies = generate(worker, choices)
    assert [reply.cached_tokens for reply in replies] == [0] + [1024] * 7
    assert replies[5] == uncached(worker, choices[5])


def test_prompts_that_branch_from_one_prefix_compute_it_twice_at_most(worker):
    rng = random.Random(0)
    system = tokens(rng, 640)
    asked = [request(system + tokens(rng, 200), str(n), max_tokens=2, **SAMPLED) for n in range(8)]
    replies = generate(worker, asked)
    assert sorted(reply.cached_tokens for reply in replies) == [0, 0] + [640] * 6
    assert replies[7] == uncached(worker, asked[7])


def test_a_pool_for_one_sequence_serves_many_in_turn(config, worker):
    rng = random.Random(1)
    stem = tokens(rng, 150)
    asked = [
        request(stem + tokens(rng, n), str(n), max_tokens=106 - n, **SAMPLED) for n in range(5)
    ]
    with Worker(replace(config, kv_cache_tokens=256), progress=False) as small:
        assert small.info.max_model_len == 256
        assert generate(small, asked) == generate(worker, asked)
