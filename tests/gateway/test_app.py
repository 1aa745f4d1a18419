"""The gateway as a service: health, keys, limits, and clients that leave."""

import asyncio
import json
import logging
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from prometheus_client.parser import text_string_to_metric_families

from replique import __version__
from replique.api.routes import Api
from replique.errors import GrammarError, OverloadedError, RequestError
from tests.support.mesh import wait_until
from tests.support.scripted import read_events, scripted_frontend, serve_gateway

ROUTE = "/v1/completions"
HELLO = {"prompt": "Hello"}


@pytest.fixture
def frontend():
    return scripted_frontend()


def send(http, body):
    """Send a request on a socket of its own, and read nothing."""
    content = json.dumps(body).encode()
    client = socket.socket()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    client.connect((http.base_url.host, http.base_url.port))
    head = f"POST {ROUTE} HTTP/1.1\r\nHost: test\r\nContent-Length: {len(content)}\r\n\r\n"
    client.sendall(head.encode() + content)
    return client


def metric(http, name, **labels):
    families = text_string_to_metric_families(http.get("/metrics").text)
    samples = [sample for family in families for sample in family.samples]
    name = name if name.startswith("vllm:") else f"replique_gateway_{name}"
    return sum(
        each.value
        for each in samples
        if each.name == name and labels.items() <= each.labels.items()
    )


def test_health_needs_a_worker_and_readiness(frontend):
    ready = threading.Event()
    with serve_gateway(frontend, ready.is_set) as http:
        assert http.get("/health").status_code == 503
        ready.set()
        assert http.get("/health").status_code == 200
        (card,) = http.get("/v1/models").json()["data"]
        assert (
            card["system_fingerprint"] == http.post(ROUTE, json=HELLO).json()["system_fingerprint"]
        )

        frontend.stream.model = None
        assert http.get("/health").status_code == http.post(ROUTE, json=HELLO).status_code == 503
        assert http.post(ROUTE, json=HELLO | {"n": "two"}).status_code == 400
        assert http.get("/v1/models").json()["data"][0]["id"] == "smol"
        assert http.get("/version").json() == {"version": __version__}


def test_the_key_guards_everything_but_health(frontend):
    with serve_gateway(frontend, api_key="sesame") as http:
        assert http.get("/health").status_code == 200
        for path in ["/v1/models", "/metrics", "/version", "/health/", "/missing"]:
            assert http.get(path).status_code == 401
        for header in [b"Bearer sesam", b"Basic sesame", b"sesame", b"Bearer \xe9"]:
            reply = http.post(ROUTE, json=HELLO, headers={"authorization": header})
            assert (reply.status_code, reply.json()["error"]["code"]) == (401, "invalid_api_key")
        assert not frontend.stream.requests
        assert http.post(ROUTE, json=HELLO, headers={"authorization": "bearer sesame"}).is_success


def test_only_listed_origins_may_call_from_a_browser(frontend):
    with serve_gateway(frontend, api_key="k", allowed_origins=("https://app.example",)) as http:
        asking = {"access-control-request-method": "POST"}
        assert http.options(ROUTE, headers={**asking, "origin": "https://app.example"}).is_success
        assert http.options(ROUTE, headers={**asking, "origin": "https://other.example"}).is_error


@pytest.mark.parametrize("streamed", [False, True])
def test_a_workers_refusal_comes_before_any_streamed_byte(frontend, streamed):
    with serve_gateway(frontend) as http:
        frontend.stream.refusal = GrammarError("regex", "has an unclosed group")
        reply = http.post(ROUTE, json={**HELLO, "regex": "(", "stream": streamed})
        assert (reply.status_code, reply.json()["error"]["param"]) == (400, "regex")
        frontend.stream.refusal = OverloadedError("The queue is full.")
        reply = http.post(ROUTE, json={**HELLO, "stream": streamed})
        assert (reply.status_code, reply.headers["retry-after"]) == (429, "1")


def test_a_large_body_is_refused_with_or_without_a_length(frontend):
    with serve_gateway(frontend, max_body_bytes=1000) as http:
        assert http.post(ROUTE, json={"prompt": "a" * 1000}).status_code == 413
        assert http.post(ROUTE, content=iter([b" " * 600] * 2)).status_code == 413
        assert http.post(ROUTE, json={"prompt": "a" * 900}).status_code == 200


def test_requests_past_the_limit_are_refused_until_a_place_is_free(frontend):
    frontend.stream.say("Hi", then=None)
    with serve_gateway(frontend, max_concurrent_requests=2) as http:
        with send(http, HELLO), send(http, HELLO):
            wait_until(lambda: frontend.stream.live == 2)
            assert http.post(ROUTE, json=HELLO).status_code == 429
            assert http.get("/health").status_code == 200
        wait_until(lambda: metric(http, "open_requests") == 0)
        assert http.post(ROUTE, json={**HELLO, "max_tokens": 1}).status_code == 200


def test_bodies_held_at_once_are_bounded(frontend):
    frontend.stream.say("Hi", then=None)
    with serve_gateway(frontend, max_body_bytes=100) as http:
        full = {"prompt": "a" * 85}
        clients = [send(http, full) for _ in range(32)]
        wait_until(lambda: frontend.stream.live == 32)
        assert http.post(ROUTE, json=full).status_code == 429
        for client in clients:
            client.close()


@pytest.mark.parametrize("streamed", [False, True])
def test_a_client_that_leaves_aborts_every_choice(frontend, streamed):
    frontend.stream.say("Hi", then=None)
    with serve_gateway(frontend) as http:
        with send(http, {**HELLO, "n": 3, "stream": streamed}):
            wait_until(lambda: frontend.stream.live == 3)
        wait_until(lambda: frontend.stream.live == 0)
        wait_until(lambda: metric(http, "requests_total", status="499") == 1)


def test_a_large_request_being_prepared_holds_up_no_other(frontend, monkeypatch):
    encode = frontend.tokenizer.encode_escaped
    started, release = threading.Event(), threading.Event()

    def slow_when_large(text, **options):
        if len(text) > 100:
            started.set()
            assert release.wait(60)
        return encode(text, **options)

    monkeypatch.setattr(frontend.tokenizer, "encode_escaped", slow_when_large)
    large = {"prompt": "word " * 30_000, "truncate_prompt_tokens": 5}
    with serve_gateway(frontend) as http, ThreadPoolExecutor(3) as threads:
        waiting = [threads.submit(http.post, ROUTE, json=large) for _ in range(3)]
        assert started.wait(60)
        assert read_events(http.post(ROUTE, json={**HELLO, "stream": True}))[-1] == "[DONE]"
        release.set()
        assert all(each.result().is_success for each in waiting)


def test_one_request_id_reaches_the_header_the_worker_and_the_log(frontend, caplog):
    caplog.set_level(logging.INFO, "replique")
    with serve_gateway(frontend) as http:
        reply = http.post(ROUTE, json={"prompt": "Secret"}, headers={"x-request-id": "trace-7"})
        replaced = http.get("/version", headers={"x-request-id": "a b"})
    assert reply.headers["x-request-id"] == "trace-7"
    assert replaced.headers["x-request-id"].isalnum()
    assert frontend.stream.requests[0].request_id.startswith("trace-7.")
    (record,) = [record for record in caplog.records if record.name.startswith("replique")]
    assert (record.request_id, record.status, record.output_tokens) == ("trace-7", 200, 4)
    assert "Secret" not in str(vars(record))


def test_a_bug_is_a_500_that_quotes_nothing(frontend):
    frontend.stream.refusal = KeyError("private")
    with serve_gateway(frontend) as http:
        reply = http.post(ROUTE, json=HELLO)
    assert (reply.status_code, reply.json()["error"]["type"]) == (500, "server_error")
    assert "private" not in reply.text


def test_metrics_count_tokens_and_their_timing(frontend):
    frontend.stream.say("one two three four five", groups=[2])
    with serve_gateway(frontend) as http:
        http.post(ROUTE, json={**HELLO, "n": 2})
        assert metric(http, "output_tokens_total") == 12
        assert metric(http, "time_to_first_token_seconds_count") == 2
        assert metric(http, "time_between_tokens_seconds_count") == 4
        wait_until(lambda: metric(http, "requests_total", route=ROUTE, status="200") == 1)


def test_vllms_metrics_count_each_choice_as_a_request(frontend):
    frontend.stream.say("one two three four five", groups=[2])
    with serve_gateway(frontend) as http:
        http.post(ROUTE, json={"prompt": [[5, 6, 7], [8]], "n": 2})
        http.post(ROUTE, json={"prompt": [5, 6], "max_tokens": 3, "stream": True})

        def vllm(name, **labels):
            return metric(http, f"vllm:{name}", model_name="smol", engine="0", **labels)

        expected = {
            "prompt_tokens_total": 10,
            "prefix_cache_queries_total": 10,
            "generation_tokens_total": 27,
            "request_prompt_tokens_sum": 10,
            "request_generation_tokens_sum": 27,
            "request_max_num_generation_tokens_sum": 6 + 6 + 3,
            "request_params_n_sum": 5,
            "request_params_n_count": 3,
            "request_params_max_tokens_sum": 3,
            "time_to_first_token_seconds_count": 5,
            "inter_token_latency_seconds_count": 4 * 2 + 1,
            "request_time_per_output_token_seconds_count": 5,
        }
        assert {name: vllm(name) for name in expected} == expected
        assert vllm("request_success_total", finished_reason="stop") == 4
        assert vllm("request_success_total", finished_reason="length") == 1
        assert vllm("e2e_request_latency_seconds_bucket", le="7680.0") == 5
        first, decode = (
            vllm(f"{name}_seconds_sum") for name in ("time_to_first_token", "request_decode_time")
        )
        assert vllm("e2e_request_latency_seconds_sum") == pytest.approx(first + decode)
        assert vllm("inter_token_latency_seconds_sum") == pytest.approx(decode)


def test_cache_hits_are_in_usage_only_on_request(frontend):
    with serve_gateway(frontend, report_cached_tokens=True) as http:
        assert "prompt_tokens_details" in http.post(ROUTE, json=HELLO).json()["usage"]
    assert "prompt_tokens_details" not in asyncio.run(Api(frontend).call(ROUTE, HELLO))["usage"]


def test_routes_can_be_called_without_http(frontend):
    reply = asyncio.run(Api(frontend).call(ROUTE, {**HELLO, "model": "any", "stream": True}))
    assert (reply["model"], reply["choices"][0]["text"]) == ("any", "Hello there.")
    with pytest.raises(RequestError, match="prompt: is required"):
        asyncio.run(Api(frontend).call(ROUTE, {}))
