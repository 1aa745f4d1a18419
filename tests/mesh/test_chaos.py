"""Workers, pods and Redis are killed, paused and restarted under load, and no reply changes."""

import itertools
import json
import random
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import httpx
import pytest

from tests.support import mesh

PAUSE_SECONDS = 6  # Longer than anyone waits for a silent service.
SCHEMA = {
    "type": "array",
    "minItems": 4,
    "items": {
        "type": "object",
        "properties": {"name": {"type": "string", "maxLength": 12}, "size": {"enum": [1, 2, 3]}},
        "required": ["name", "size"],
    },
}
TOOL = {"name": "store", "parameters": {"type": "object", "properties": {"things": SCHEMA}}}
KINDS = (
    {"temperature": 0, "ignore_eos": True},
    {"temperature": 0, "repetition_penalty": 1.1, "logprobs": True, "top_logprobs": 3},
    {"top_p": 0.9, "frequency_penalty": 0.5, "presence_penalty": 0.3, "n": 2},
    {"min_tokens": 60, "stop": ["zz", "qu"]},
    {"regex": "([a-z]{3,9} ){30}", "logprobs": True},
    {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}},
    {"json_schema": json.dumps(SCHEMA), "finish_within_limit": True},
    {"tools": [{"type": "function", "function": TOOL}], "tool_choice": "required"},
    {"prompt": "Once upon a time", "echo": True, "logprobs": 2, "ignore_eos": True},
)


def body_of(number, model):
    rng = random.Random(number)
    text = f"Story {rng.randrange(5)}. " * 30 + "More. " * rng.randrange(20)
    body = {"model": model, "seed": number, "max_tokens": rng.randrange(150, 250), "stream": True}
    body |= {"return_token_ids": True, "stream_options": {"include_usage": True}}
    body |= KINDS[number % len(KINDS)]
    return body if "prompt" in body else body | {"messages": [{"role": "user", "content": text}]}


def reply_to(client, gateway, body):
    """Everything in a stream that may not vary, joined, since its division into chunks may."""
    route = "completions" if "prompt" in body else "chat/completions"
    joined = defaultdict(list)

    def gather(path, value):
        if isinstance(value, dict):
            for name, inner in value.items():
                gather((*path, name), inner)
        elif isinstance(value, str | list):
            joined[path] += value
        elif value is not None and path[-1] != "index":
            joined[path].append(value)

    with client.stream("POST", f"{gateway.url}/v1/{route}", json=body) as response:
        assert response.status_code == 200, response.read()
        *lines, last = filter(None, response.iter_lines())
    assert last == "data: [DONE]"
    for event in (json.loads(line.removeprefix("data: ")) for line in lines):
        assert "error" not in event, event
        for choice in event["choices"]:
            for call in choice.get("delta", {}).pop("tool_calls", None) or ():
                gather((choice["index"], "call", call["index"]), call["function"])
            gather((choice["index"],), choice)
    assert joined[0, "finish_reason"]
    ending = event["system_fingerprint"], event["usage"]
    return {path: value for path, value in joined.items() if value}, ending


@pytest.fixture
def cluster(tiny_model):
    with ExitStack() as stack:
        start = stack.enter_context
        redis = start(mesh.start_redis())
        url = f"redis://{redis.address}"
        pods = [start(mesh.start_grammar("--redis-url", url, wait=False)) for _ in range(3)]
        flags = (*mesh.LIGHT, "--drain-timeout", "0.05")
        workers = [start(mesh.start_worker(tiny_model, pods, *flags, wait=False)) for _ in range(2)]
        patience = ("--worker-timeout", PAUSE_SECONDS - 2)
        gateways = [
            start(mesh.start_gateway(tiny_model, workers, *patience, wait=False)) for _ in range(2)
        ]
        for service in (*pods, *workers, *gateways):
            service.wait_ready()
        yield SimpleNamespace(redis=[redis], pods=pods, workers=workers, gateways=gateways)


def wait_for_both_workers(cluster):
    for gateway in cluster.gateways:
        mesh.wait_until(
            lambda g=gateway: g.metric("replique_gateway_workers", state="serving") == 2
        )


def kill(service):
    service.restart()


def pause(service):
    service.pause()
    time.sleep(PAUSE_SECONDS)
    service.resume()


def terminate(service):
    assert service.terminate() == 0
    service.restart()


def disturb(cluster, kind, count):
    """Break services of one kind, one after another. The kinds overlap."""
    rng, faults = random.Random(kind), []
    for fault in itertools.islice(itertools.cycle((pause, kill, terminate)), count):
        time.sleep(rng.uniform(0.2, 1))
        fault(rng.choice(getattr(cluster, kind)))
        if kind == "workers":
            wait_for_both_workers(cluster)
        faults.append(f"{kind} {fault.__name__}")
    return faults


@pytest.mark.parametrize(
    ("clients", "distinct", "requests", "faults"),
    [
        pytest.param(8, 18, 36, {"workers": 2, "pods": 3, "redis": 2}, id="short"),
        pytest.param(
            32,
            180,
            2000,
            {"workers": 15, "pods": 24, "redis": 18},
            id="long",
            marks=[pytest.mark.slow, pytest.mark.timeout(3600)],
        ),
    ],
)
def test_every_reply_equals_its_undisturbed_reference(cluster, clients, distinct, requests, faults):
    bodies = [body_of(number, cluster.workers[0].model) for number in range(distinct)]
    numbers, changed, seconds, failed = itertools.count(), [], [], threading.Event()

    def send_while_disturbed():
        while not failed.is_set():
            number = next(numbers)
            if number >= requests and all(lane.done() for lane in lanes):
                break
            gateway, index = cluster.gateways[number // distinct % 2], number % distinct
            began = time.monotonic()
            if reply_to(client, gateway, bodies[index]) != references[index]:
                changed.append(index)
            seconds.append(time.monotonic() - began)

    wait_for_both_workers(cluster)
    with httpx.Client(timeout=300) as client, ThreadPoolExecutor(clients + 3) as threads:
        references = list(threads.map(lambda b: reply_to(client, cluster.gateways[0], b), bodies))
        lanes = [threads.submit(disturb, cluster, *lane) for lane in faults.items()]
        senders = [threads.submit(send_while_disturbed) for _ in range(clients)]
        for job in (*lanes, *senders):
            job.add_done_callback(lambda job: job.exception() and failed.set())
    done = Counter(fault for lane in lanes for fault in lane.result())
    for sender in senders:
        sender.result()
    failovers = sum(each.metric("replique_gateway_failovers_total") for each in cluster.gateways)
    print(f"{len(seconds)} requests, the slowest in {max(seconds):.0f} s")
    print(f"{failovers:.0f} failovers, {done.total()} faults: {dict(done)}")

    assert changed == []
    assert len(seconds) >= requests
    assert failovers > 0
    for worker in cluster.workers:
        mesh.wait_until(lambda w=worker: w.metric("replique_worker_kv_cache_used_pages") == 0)
