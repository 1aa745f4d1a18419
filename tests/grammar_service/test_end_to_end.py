"""Through a gateway and a worker, with pods that die or keep a request waiting."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import islice

import httpx
import lark
import pytest

from tests.support.masks import people
from tests.support.mesh import (
    start_gateway,
    start_grammar,
    start_worker,
    wait_for_pods,
    wait_until,
    wait_until_healthy,
)


@pytest.fixture(scope="module")
def services(tiny_model):
    small = ("--device=cpu", "--kv-cache-tokens=8192", "--threads=1")
    with (
        start_grammar(wait=False) as first,
        start_grammar(wait=False) as second,
        start_worker(tiny_model, [first, second], *small, wait=False) as worker,
        start_gateway(tiny_model, worker) as gateway,
    ):
        wait_until_healthy(gateway)
        wait_for_pods(worker, 2)
        yield gateway, worker, (first, second)


def tokens(gateway, spec=None, max_tokens=400):
    """Stream a sampled reply's tokens, each with its logprob."""
    body = {"model": gateway.model, "prompt": "Go", "max_tokens": max_tokens, "seed": 1}
    body |= {"stream": True, "logprobs": 0, "ignore_eos": spec is None}
    body |= {"guided_json": json.loads(spec.constraint.source)} if spec else {}
    with httpx.stream("POST", f"{gateway.url}/v1/completions", json=body, timeout=300) as response:
        for line in response.raise_for_status().iter_lines():
            if line.startswith("data: {"):
                logprobs = json.loads(line.removeprefix("data: "))["choices"][0]["logprobs"]
                if logprobs:
                    yield from zip(logprobs["tokens"], logprobs["token_logprobs"], strict=True)


def test_slow_grammar_does_not_stall_an_unconstrained_stream(services):
    gateway, worker, pods = services
    queued = worker.log().count("request queued")
    with ThreadPoolExecutor(8) as threads:
        for pod in pods:
            pod.pause()  # So every grammar takes for as long as the test needs.
        try:
            slow = [threads.submit(list, tokens(gateway, people(str(n)), 1)) for n in range(8)]
            wait_until(lambda: worker.log().count("request queued") == queued + 8)
            assert len(list(tokens(gateway, max_tokens=32))) == 32
            assert not any(request.done() for request in slow)
        finally:
            for pod in pods:
                pod.resume()
    assert all(len(request.result()) == 1 for request in slow)


def test_grammar_finishes_within_the_limit_or_is_refused_with_its_place(services):
    gateway, source = services[0], 'start: "(" sum ")"\nsum: sum "+" sum | start | /[0-9]+/'

    def post(grammar):
        body = {"model": gateway.model, "prompt": "Go", "max_tokens": 30, "n": 4, "seed": 1}
        body |= {"structured_outputs": {"grammar": grammar}, "finish_within_limit": True}
        return httpx.post(f"{gateway.url}/v1/completions", json=body, timeout=300).json()

    for choice in post(source)["choices"]:
        assert choice["finish_reason"] == "stop"
        lark.Lark(source).parse(choice["text"])
    error = post(source + " )")["error"]
    assert error["param"] == "structured_outputs.grammar"
    assert "line 2, column 37" in error["message"]


def test_killing_a_pod_in_the_middle_of_a_request_changes_no_token(services):
    gateway, worker, pods = services

    def openings():
        return [pod.log().count("grammar session opened") for pod in pods]

    before, made_before = openings(), worker.metric("replique_worker_output_tokens_total")
    # The reply is as long as it can be, so that it outlasts the kill. Only a part of it is read.
    with closing(tokens(gateway, people(), max_tokens=2000)) as stream:
        disturbed = [next(stream)]
        pods[openings()[1] - before[1]].kill()
        while openings() != [count + 1 for count in before]:
            disturbed.append(next(stream))
        made = worker.metric("replique_worker_output_tokens_total") - made_before
        disturbed += islice(stream, int(made) + 50 - len(disturbed))
    assert len(disturbed) == made + 50
    assert disturbed == list(tokens(gateway, people(), len(disturbed)))
    assert gateway.metric("replique_gateway_failovers_total") == 0
