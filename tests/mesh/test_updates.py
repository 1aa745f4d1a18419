"""Updates, pauses and sleep through a gateway, with real workers."""

import json
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import httpx
import pytest

from replique import Engine
from tests.support.checkpoints import write_checkpoint
from tests.support.mesh import LIGHT, start_gateway, start_worker, wait_until, wait_until_healthy
from tests.support.offline import LIGHT_KEYWORDS

pytestmark = pytest.mark.slow

CONTROL = "--enable-control-routes"
ENDLESS = 30_000
"""Tokens. Such a request is ended by an abort."""


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    folders = [
        write_checkpoint(root / str(n), seed=n, max_position_embeddings=32768) for n in range(3)
    ]
    with ExitStack() as stack:
        fresh = [stack.enter_context(Engine(each, **LIGHT_KEYWORDS)) for each in folders]
        workers = [
            stack.enter_context(start_worker(folders[0], (), *LIGHT, CONTROL, wait=False))
            for _ in range(2)
        ]
        patient = ("--worker-timeout", 120, "--failover-timeout", 120)
        gateway = stack.enter_context(start_gateway(folders[0], workers, CONTROL, *patient))
        client = stack.enter_context(httpx.Client(base_url=gateway.url, timeout=300))
        fleet = SimpleNamespace(
            folders=folders,
            fingerprints=[engine.fingerprint for engine in fresh],
            fresh={engine.fingerprint: engine for engine in fresh},
            workers=[worker.wait_ready() for worker in workers],
            gateway=gateway,
            client=client,
        )
        await_workers(fleet, serving=2)
        yield fleet


def await_workers(fleet, **states):
    def count(state):
        return fleet.gateway.metric("replique_gateway_workers", state=state)

    wait_until(lambda: all(count(state) == n for state, n in states.items()), 300, interval=0.2)


def call(fleet, route, body=None, **query):
    return fleet.client.post(route, json=body, params=query).raise_for_status().json()


def update(fleet, number):
    reply = call(fleet, "/update_weights_from_disk", {"model_path": str(fleet.folders[number])})
    assert (reply["success"], reply["system_fingerprint"]) == (True, fleet.fingerprints[number])
    return reply


def request(seed, tokens=ENDLESS):
    sampling = {"seed": seed, "max_tokens": tokens, "ignore_eos": True}
    return {"prompt": [5, 6, 7 + seed], "logprobs": 0, "return_token_ids": True, **sampling}


def check_spans(fleet, body, token_ids, logprobs, spans):
    """Each span against a fresh start on the weights that it names."""
    assert [0, *(span["end"] for span in spans)] == [*(s["start"] for s in spans), len(token_ids)]
    for span in spans:
        start, end = span["start"], span["end"]
        sampling = {"seed": body["seed"], "max_new_tokens": end, "ignore_eos": True}
        sampling |= {"resume_token_ids": token_ids[:start], "draft_token_ids": token_ids}
        replay = fleet.fresh[span["system_fingerprint"]].generate(
            input_ids=body["prompt"], sampling_params=sampling, return_logprob=True
        )
        entries = replay["meta_info"]["output_token_logprobs"]
        expected = list(zip(logprobs[start:end], token_ids[start:end], strict=True))
        assert [entry[:2] for entry in entries] == expected
    return [span["system_fingerprint"] for span in spans]


def check_reply(fleet, body, reply):
    (choice,), whole = reply["choices"], reply["system_fingerprint"]
    assert (whole is None) == ("fingerprint_spans" in choice)
    token_ids, logprobs = choice["token_ids"], choice["logprobs"]["token_logprobs"]
    one_span = [{"start": 0, "end": len(token_ids), "system_fingerprint": whole}]
    return check_spans(fleet, body, token_ids, logprobs, choice.get("fingerprint_spans", one_span))


def stream(fleet, body):
    with fleet.client.stream("POST", "/v1/completions", json=body | {"stream": True}) as reply:
        for line in reply.raise_for_status().iter_lines():
            if line.startswith("data: {"):
                yield json.loads(line.removeprefix("data: "))


def check_stream(fleet, body, chunks):
    choices = [chunk["choices"][0] for chunk in chunks]
    token_ids = [token for choice in choices for token in choice["token_ids"]]
    logprobs = [each for choice in choices for each in choice["logprobs"]["token_logprobs"]]
    spans = choices[-1]["fingerprint_spans"]
    by_token = [c["system_fingerprint"] for c in chunks for _ in c["choices"][0]["token_ids"]]
    assert by_token == [s["system_fingerprint"] for s in spans for _ in range(s["start"], s["end"])]
    return check_spans(fleet, body, token_ids, logprobs, spans)


def test_kept_requests_go_on_under_the_new_weights(fleet):
    update(fleet, 0)
    bodies = [request(seed) for seed in range(2)]
    streams = [stream(fleet, body) for body in bodies]
    read = [[next(each)] for each in streams]
    assert call(fleet, "/pause", mode="keep", clear_cache="false") == {"status": "paused"}
    assert fleet.client.get("/is_paused").json() == {"is_paused": True}
    call(fleet, "/update_weights", {"weight_dir": str(fleet.folders[1])})
    call(fleet, "/resume")
    for chunks, rest in zip(read, streams, strict=True):
        while chunks[-1]["system_fingerprint"] != fleet.fingerprints[1]:
            chunks.append(next(rest))
    call(fleet, "/pause")
    call(fleet, "/resume")
    for body, chunks, rest in zip(bodies, read, streams, strict=True):
        assert check_stream(fleet, body, [*chunks, *rest]) == fleet.fingerprints[:2]


def test_a_sleep_aborts_running_requests_and_refuses_new_ones(fleet):
    update(fleet, 0)
    running = stream(fleet, request(0))
    next(running)
    call(fleet, "/sleep")
    assert list(running)[-1]["choices"][0]["finish_reason"] == "abort"
    assert fleet.gateway.metric("vllm:request_success_total", finished_reason="abort") > 0
    assert fleet.client.post("/v1/completions", json=request(0)).status_code == 503
    assert call(fleet, "/wake_up", tags="weights")["status"] == "sleeping"
    update(fleet, 1)
    assert call(fleet, "/resume_memory_occupation", {"tags": ["kv_cache"]})["status"] == "awake"
    body = request(0, 5)
    assert check_reply(fleet, body, call(fleet, "/v1/completions", body)) == fleet.fingerprints[1:2]


def test_a_damaged_checkpoint_leaves_every_worker_as_it_was(fleet, tmp_path):
    update(fleet, 0)
    damaged = shutil.copytree(fleet.folders[1], tmp_path / "damaged") / "model.safetensors"
    damaged.write_bytes(damaged.read_bytes()[:-1])
    reply = fleet.client.post("/update_weights_from_disk", json={"model_path": str(damaged.parent)})
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "model_path")
    assert "is truncated" in reply.text
    assert fleet.gateway.metric("replique_gateway_workers", state="serving") == 2
    body = request(0, 5)
    assert check_reply(fleet, body, call(fleet, "/v1/completions", body)) == fleet.fingerprints[:1]


def test_a_worker_whose_update_hangs_still_stops(tiny_model, tmp_path):
    os.mkfifo(tmp_path / "model.safetensors")
    ranks = {"variables": {"TMPDIR": str(tmp_path)}}
    with (
        start_worker(tiny_model, (), *LIGHT, CONTROL, "--tp-size", 2, **ranks) as worker,
        start_gateway(tiny_model, worker, CONTROL, "--control-timeout", 1) as gateway,
    ):
        route = f"{wait_until_healthy(gateway).url}/update_weights_from_disk"
        assert httpx.post(route, json={"model_path": str(tmp_path)}, timeout=60).status_code == 503
        (rendezvous,) = tmp_path.glob("replique-ranks-*")
        assert worker.terminate() == 1
        assert "does not stop" in worker.log()
        assert not rendezvous.exists()


@pytest.mark.parametrize("victim", [0, 1])
def test_no_reply_claims_a_wrong_fingerprint_when_a_worker_dies_in_an_update(fleet, victim):
    update(fleet, 0)
    stop, replies = threading.Event(), []
    lost, survivor = fleet.workers[victim], fleet.workers[1 - victim]

    def load(seed):
        while not stop.is_set():
            body = request(seed, 60)
            replies.append((body, call(fleet, "/v1/completions", body)))

    def await_reply_from(number):
        wanted = fleet.fingerprints[number]
        wait_until(lambda: replies and replies[-1][1]["system_fingerprint"] == wanted, 300)

    with ThreadPoolExecutor(5) as pool:
        loads = [pool.submit(load, seed) for seed in range(4)]
        try:
            await_reply_from(0)
            update(fleet, 1)
            await_reply_from(1)
            # Killed as soon as either worker has the weights, whether it goes first or second.
            logged = [worker.log().count("weights updated") for worker in fleet.workers]
            updating = pool.submit(update, fleet, 2)
            wait_until(
                lambda: [each.log().count("weights updated") for each in fleet.workers] != logged,
                interval=0.001,
            )
            lost.kill()
            updating.result()
            await_reply_from(2)
        finally:
            stop.set()
        for each in loads:
            each.result()
    made_by = {each for body, reply in replies for each in check_reply(fleet, body, reply)}
    assert made_by == set(fleet.fingerprints)

    # It comes back with the first weights, and the newest cannot be read for a while.
    away = fleet.folders[2].rename(fleet.folders[2].with_name("away"))
    lost.restart()
    await_workers(fleet, serving=1, behind=1)
    with ThreadPoolExecutor(4) as pool:
        served = pool.map(lambda n: call(fleet, "/v1/completions", request(n, 5)), range(8))
        assert {reply["system_fingerprint"] for reply in served} == {fleet.fingerprints[2]}
    assert call(fleet, "/resume")["workers_behind"] == [lost.address]
    assert lost.metric("replique_worker_prompt_tokens_total") == 0

    away.rename(fleet.folders[2])
    await_workers(fleet, serving=2)
    survivor.pause()
    try:
        with ThreadPoolExecutor(4) as pool:
            bodies = [request(n, 5) for n in range(4)]
            futures = [pool.submit(call, fleet, "/v1/completions", body) for body in bodies]
            wait_until(lambda: lost.metric("replique_worker_output_tokens_total"))
            survivor.resume()
            for body, future in zip(bodies, futures, strict=True):
                assert check_reply(fleet, body, future.result()) == fleet.fingerprints[2:]
    finally:
        survivor.resume()
