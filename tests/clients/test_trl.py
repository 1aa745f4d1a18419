"""TRL's own code for asynchronous GRPO, against a server started as its errors advise.

TRL is installed without its dependencies, so the trainer's parts that talk to the server run alone.
"""

import ast
import logging
import math
import random
import re
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from importlib.metadata import distribution
from types import SimpleNamespace

import aiohttp
import pytest
import requests
from packaging.version import Version

from tests.support.adapters import write_adapter
from tests.support.checkpoints import write_checkpoint
from tests.support.mesh import LIGHT, serve, wait_until

FLAGS = (
    "--enable-control-routes --logprobs-mode processed_logprobs --return-sampling-mask "
    "--enable-scale-out --max-model-len 512 --kv-cache-tokens 4096 "
    "--enable-lora --max-lora-rank 8 --max-loras 3"
)
PROMPT = [5, 6, 7, 8]


def from_trl(path, *names):
    """Classes, functions and methods of one of its files, unchanged."""
    tree = ast.parse(distribution("trl").locate_file(f"trl/{path}").read_text())
    found = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
            found.setdefault(node.name, node)
    scope = {"logger": logging.getLogger("trl"), "is_requests_available": lambda: True}
    imported = dataclass, field, math, random, re, requests, time, Version
    scope["AsyncGRPOConfig"] = SimpleNamespace
    scope |= {each.__name__: each for each in imported}
    exec(compile(ast.Module([found[name] for name in names], []), path, "exec"), scope)
    return SimpleNamespace(**scope)


@pytest.fixture(scope="module")
def server(tiny_model):
    with serve(tiny_model, *LIGHT, *FLAGS.split()) as service:
        yield service


@pytest.fixture
def client(server):
    from accelerate import PartialState
    from trl.generation.async_vllm_client import AsyncVLLMClient

    PartialState(cpu=True)  # Its logger needs one, which the trainer makes.
    return AsyncVLLMClient(server.url)


@pytest.fixture(scope="module")
def adapter(tiny_model, tmp_path_factory):
    return str(write_adapter(tmp_path_factory.mktemp("adapter"), tiny_model))


def test_its_client_reads_the_settings_pauses_loads_unloads_and_resumes(server, client, adapter):
    def is_paused():
        return requests.get(f"{server.url}/is_paused").json()["is_paused"]

    def names():
        return [card["id"] for card in requests.get(f"{server.url}/v1/models").json()["data"]]

    client.wait_for_server_ready()
    assert (client.get_dtype(), client.get_max_model_len()) == ("torch.bfloat16", 512)
    assert client.get_world_size() == 1
    assert client.get_server_info()["lora_config"] == {"max_lora_rank": 8, "max_loras": 3}
    client.pause()
    assert is_paused()
    client.load_lora_adapter("policy-v1", adapter)
    assert names() == [server.model, "policy-v1"]
    with pytest.raises(Exception, match=r"400.*lora_path"):
        client.load_lora_adapter("policy-v2", f"{adapter}-missing")
    late = {"lora_name": "policy-v2", "lora_path": f"{adapter}-missing"}  # prime-rl waits for it.
    assert requests.post(f"{server.url}/load_lora_adapter", json=late).status_code == 404
    late["lora_name"] = ""
    assert requests.post(f"{server.url}/load_lora_adapter", json=late).status_code == 400
    client.unload_lora_adapter("policy-v1")
    assert names() == [server.model]
    with pytest.raises(Exception, match=r"400.*NCCL.*update_weights_from_disk"):
        client.start_weight_update()
    client.resume()
    assert not is_paused()


def test_its_trainer_chooses_to_send_adapters(client):
    trl = from_trl("trainer/async_grpo_trainer.py", "select_adapter_sync")
    settings = SimpleNamespace(r=8, rank_pattern={})
    trl.select_adapter_sync.__globals__["validate_lora_for_vllm_sync"] = lambda _: settings
    assert trl.select_adapter_sync(client.get_server_info(), None, SimpleNamespace(max_staleness=1))


@pytest.fixture
def policy(client, adapter):
    client.load_lora_adapter("policy", adapter)
    yield "policy"
    client.unload_lora_adapter("policy")


@pytest.mark.anyio
@pytest.mark.parametrize("top_p", [1.0, 0.8])
async def test_its_trainer_checks_the_server_and_parses_rollouts(server, policy, top_p):
    names = (
        "TurnRecord _by_token_id _generate_top_logprobs _check_sampling_replay _init_kv_cap "
        "generate_one_turn"
    )
    trl = from_trl("trainer/async_grpo_trainer.py", *names.split())
    sampling = {"temperature": 0.7, "top_p": top_p, "top_k": 0, "min_p": None}

    async with aiohttp.ClientSession() as session:

        async def post(route, payload, timeout):
            async with session.post(server.url + route, json=payload) as reply:
                assert reply.status == 200, await reply.text()
                return await reply.json()

        worker = SimpleNamespace(
            config=SimpleNamespace(max_completion_length=9, vllm_server_timeout=60, **sampling),
            session=session,
            vllm_server_url=server.url,
            sampling_replay=top_p < 1,
            num_sampler_logprobs=128,
            eos_token_ids=[2],
            model_version=0,
            _request_model=policy,
            _post=post,
            _retry=lambda call, **_: call(),
        )
        worker.config.max_concurrent_rollouts = 10**6
        await trl._check_sampling_replay(worker)
        await trl._init_kv_cap(worker)
        turn = await trl.generate_one_turn(worker, PROMPT)

    assert worker._kv_cap == 4096 // 512
    assert worker.sampling_replay == (top_p < 1) == (turn.output_sampling_mask is not None)
    tops = turn.output_sampler_logprobs
    assert [top[token] for token, top in zip(turn.output_ids, tops, strict=True)] == (
        turn.output_log_probs
    )
    for mask, top in zip(turn.output_sampling_mask or (), tops, strict=False):
        assert sum(math.exp(top[token]) for token in mask) == pytest.approx(1, abs=1e-5)


def test_a_rollout_that_is_kept_waiting_gets_the_new_weights_or_is_aborted(server, tmp_path):
    def post(route, **body):
        reply = requests.post(server.url + route, json=body)
        assert reply.ok, reply.text
        return reply.json()

    def kept_waiting(pause="/pause?mode=keep"):
        post(pause)
        sampling = {"max_tokens": 3, "top_k": 4, "ignore_eos": True}
        future = pool.submit(
            post, "/inference/v1/generate", token_ids=PROMPT, sampling_params=sampling
        )
        wait_until(lambda: server.metric("replique_gateway_worker_waiting_requests") == 1)
        return future

    first, second = (server.model, str(write_checkpoint(tmp_path, seed=1)))
    with ThreadPoolExecutor(1) as pool:
        try:
            rollout = kept_waiting()
            updated = post("/update_weights_from_disk", model_path=second)
            post("/resume")
            assert rollout.result()["system_fingerprint"] == updated["system_fingerprint"]
            assert list(map(len, rollout.result()["choices"][0]["sampling_mask"])) == [4, 4, 4]

            wait_until(lambda: server.metric("replique_gateway_worker_waiting_requests") == 0)
            rollout = kept_waiting()
            post("/pause?mode=abort")
            (choice,) = rollout.result()["choices"]
            assert (choice["finish_reason"], choice["token_ids"]) == ("abort", [])

            wait_until(lambda: server.metric("replique_gateway_worker_waiting_requests") == 0)
            rollout = kept_waiting("/pause_generation")
            post("/pause_generation", mode="in_place")
            post("/continue_generation")
            assert rollout.result()["choices"][0]["finish_reason"] == "length"
        finally:
            post("/resume")
    restored = post("/update_weights_from_disk", model_path=first)
    assert restored["system_fingerprint"] != updated["system_fingerprint"]


def test_the_other_information_routes_agree(server):
    def get(route):
        return requests.get(server.url + route).json()

    fingerprint = get("/v1/models")["data"][0]["system_fingerprint"]
    model = get("/get_model_info")
    assert (model["model_path"], model["system_fingerprint"]) == (server.model, fingerprint)
    assert model.items() <= get("/get_server_info").items()
    assert "/collective_rpc" not in get("/openapi.json")["paths"]
