"""Workers, pods and Redis are killed, paused and restarted under load, and no reply changes."""

import itertools
import json
import random
import threading
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from types import SimpleNamespace

import httpx
import pytest

from tests.support import mesh

PATIENCE = 300
"""Seconds after which an event that the test waits for is taken not to come."""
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
    {
        "messages": [
            {"role": "user", "content": "Go"},
            {"role": "assistant", "content": "<think>"},
        ],
        "continue_final_message": True,
        "thinking_token_budget": 90,
        "tools": [{"type": "function", "function": TOOL}],
        "tool_choice": "required",
    },
    {"prompt": "Once upon a time", "echo": True, "logprobs": 2, "ignore_eos": True},
)


def body_of(number, model):
    rng = random.Random(number)
    text = f"Story {rng.randrange(5)}. " * 30 + "More. " * rng.randrange(20)
    body = {"model": model, "seed": number, "max_tokens": rng.randrange(150, 250), "stream": True}
    body |= {"return_token_ids": True, "stream_options": {"include_usage": True}}
    body |= KINDS[number % len(KINDS)]
    return body if "prompt" in body else {"messages": [{"role": "user", "content": text}]} | body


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
    thoughts = event["usage"].get("completion_tokens_details", {}).get("reasoning_tokens")
    assert thoughts == body.get("thinking_token_budget", thoughts)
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
        flags = (
            "--worker-timeout",
            4,
            "--failover-timeout",
            PATIENCE,
            "--reasoning-parser",
            "qwen3",
        )
        gateways = [
            start(mesh.start_gateway(tiny_model, workers, *flags, wait=False)) for _ in range(2)
        ]
        for service in (*pods, *workers, *gateways):
            service.wait_ready()
        yield SimpleNamespace(
            redis=[redis], pods=pods, workers=workers, gateways=gateways, serials=itertools.count()
        )


def wait_until(condition):
    return mesh.wait_until(condition, PATIENCE, interval=0.2)


def wait_for_workers(cluster, count):
    def serving(gateway):
        return gateway.metric("replique_gateway_workers", state="serving")

    wait_until(lambda: all(serving(gateway) == count for gateway in cluster.gateways))


@contextmanager
def paused(service):
    service.pause()
    try:
        yield
    finally:
        service.resume()


def pause_worker(cluster, worker):
    """Until the gateways have given it up."""
    with paused(worker):
        wait_for_workers(cluster, 1)


def pause_pod(cluster, pod):
    """Until a worker has given it up."""

    def times_lost():
        line = f"grammar pod unavailable pod={pod.address}"
        return sum(worker.log().count(line) for worker in cluster.workers)

    wait_until(lambda: pod.metric("replique_grammar_streams"))
    before = times_lost()
    with paused(pod):
        wait_until(lambda: times_lost() > before)


def pause_redis(cluster, redis):
    """Until a pod has timed out on it. Pods ask Redis only for new grammars, so some are sent."""

    def errors():
        counts = Counter()
        for pod in cluster.pods:
            with suppress(httpx.TransportError):  # The pods have faults of their own.
                counts[pod.pid] = sum(pod.samples("replique_grammar_redis_errors_total"))
        return counts

    def timed_out():
        body = {"prompt": "a", "max_tokens": 1, "regex": f"[a-z]{next(cluster.serials)}"}
        url = f"{cluster.gateways[0].url}/v1/completions"
        httpx.post(url, json=body, timeout=PATIENCE).raise_for_status()
        return errors() - before

    before = errors()
    with paused(redis):
        wait_until(timed_out)


PAUSES = {"workers": pause_worker, "pods": pause_pod, "redis": pause_redis}


def kill(cluster, service):
    service.restart()


def terminate(cluster, service):
    assert service.terminate(PATIENCE) == 0
    service.restart()


def disturb(cluster, kind, count, let_replies_finish):
    """Break services of one kind, one after another. The kinds overlap."""
    rng, faults = random.Random(kind), []
    cycle = itertools.cycle({"pause": PAUSES[kind], "kill": kill, "terminate": terminate}.items())
    for name, fault in itertools.islice(cycle, count):
        let_replies_finish(rng.randint(1, 4))
        fault(cluster, rng.choice(getattr(cluster, kind)))
        if kind == "workers":
            wait_for_workers(cluster, 2)
        faults.append(f"{kind} {name}")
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
    numbers, answered, changed, failed = itertools.count(), [], [], threading.Event()

    def send_while_disturbed():
        while not failed.is_set():
            number = next(numbers)
            if number >= requests and all(lane.done() for lane in lanes):
                break
            gateway, index = cluster.gateways[number // distinct % 2], number % distinct
            if reply_to(client, gateway, bodies[index]) != references[index]:
                changed.append(index)
            answered.append(index)

    def let_replies_finish(count):
        target = len(answered) + count
        wait_until(lambda: len(answered) >= target or failed.is_set())

    wait_for_workers(cluster, 2)
    with httpx.Client(timeout=PATIENCE) as client, ThreadPoolExecutor(clients + 3) as threads:
        references = list(threads.map(lambda b: reply_to(client, cluster.gateways[0], b), bodies))
        lanes = [
            threads.submit(disturb, cluster, *lane, let_replies_finish) for lane in faults.items()
        ]
        senders = [threads.submit(send_while_disturbed) for _ in range(clients)]
        for job in (*lanes, *senders):
            job.add_done_callback(lambda job: job.exception() and failed.set())
    done = Counter(fault for lane in lanes for fault in lane.result())
    for sender in senders:
        sender.result()
    failovers = sum(each.metric("replique_gateway_failovers_total") for each in cluster.gateways)
    print(
        f"{len(answered)} requests, {failovers:.0f} failovers, {done.total()} faults: {dict(done)}"
    )

    assert changed == []
    assert len(answered) >= requests
    assert failovers > 0
    for worker in cluster.workers:
        wait_until(lambda w=worker: w.metric("replique_worker_kv_cache_used_pages") == 0)
