"""Bad requests over HTTP and gRPC cause no 5xx, crash or leak, and change no good request."""

import itertools
import random
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import grpc
import httpx
import pytest

from replique.runtime.rpc import open_blocking_channel
from tests.mesh.bad_requests import grpc_request, http_request
from tests.support.mesh import wait_until

ACCEPTED = {200, "OK"}
REFUSED = {400, 404, 413, "INVALID_ARGUMENT"}


def until_refused(count, send):
    """Outcomes, and requests that ended in neither acceptance nor a proper refusal."""
    rng, outcomes, improper = random.Random(count), Counter(), []
    while sum(outcomes[each] for each in REFUSED) < count and len(improper) < 20:
        request, outcome = send(rng)
        outcomes[outcome] += 1
        if outcome not in ACCEPTED | REFUSED:
            improper.append((outcome, repr(request)[:1500]))
    return outcomes, improper


@pytest.mark.parametrize(
    "each_way", [400, pytest.param(5000, marks=[pytest.mark.slow, pytest.mark.timeout(3600)])]
)
def test_bad_requests_harm_nobody(secured, each_way):
    model, over = secured.gateway.model, threading.Event()

    def over_http(rng):
        route, payload = request = http_request(rng, model)
        response = client.post(route, content=payload)
        if response.status_code != 200:
            assert response.json()["error"]["message"]
        return (
            request,
            "failed stream" if '"server_error"' in response.text else response.status_code,
        )

    def over_grpc(rng):
        request = grpc_request(rng)
        call = generate(request, timeout=120, metadata=secured.security.metadata)
        try:
            list(itertools.islice(call, 8))  # Damage may leave a valid request with no limit.
        except grpc.RpcError as error:
            return request, error.code().name
        call.cancel()
        return request, "OK"

    def good_reply():
        body = {"model": model, "prompt": "Hello", "seed": 1, "max_tokens": 100, "logprobs": 1}
        response = client.post("/v1/completions", json=body | {"regex": "[a-z ]{900}"})
        return response.raise_for_status().json()["choices"]

    def good_replies():
        replies = [good_reply()]
        while not over.is_set():
            replies.append(good_reply())
        return replies

    with (
        httpx.Client(base_url=secured.gateway.url, headers=secured.headers, timeout=120) as client,
        open_blocking_channel(secured.worker.address, secured.security) as channel,
        ThreadPoolExecutor(3) as threads,
    ):
        generate = channel.unary_stream("/replique.worker.v1.Worker/Generate")
        reference, beside = good_reply(), threads.submit(good_replies)
        try:
            results = list(threads.map(until_refused, [each_way] * 2, (over_http, over_grpc)))
        finally:
            over.set()
        print(*(dict(outcomes) for outcomes, _ in results), f"{len(beside.result())} good replies")

    assert [request for _, improper in results for request in improper] == []
    assert all(reply == reference for reply in beside.result())
    wait_until(lambda: secured.worker.metric("replique_worker_kv_cache_used_pages") == 0)
    wait_until(lambda: secured.pod.metric("replique_grammar_sessions") == 0)
    for service in (secured.gateway, secured.worker, secured.pod):
        assert service.process.poll() is None
        assert "traceback" not in service.log().lower()
