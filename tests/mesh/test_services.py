"""The services started singly: security, logs, metrics, probes and disconnects."""

import json
import re
import socket
import subprocess
import sys

import httpx
import pytest

from replique.cli import main
from tests.support.mesh import (
    REPO,
    environment,
    free_port,
    is_healthy,
    start_gateway,
    start_scripted_worker,
    wait_until,
    wait_until_healthy,
)


def complete(secured, headers=None, **body):
    url = f"{secured.gateway.url}/v1/completions"
    body = {"model": secured.gateway.model, "prompt": "Hello", "max_tokens": 8, **body}
    return httpx.post(url, json=body, headers=secured.headers | (headers or {}), timeout=120)


def test_constrained_request_crosses_tls_and_only_with_the_key(secured):
    reply = complete(secured, regex="[0-9]{3}").raise_for_status().json()
    assert re.fullmatch("[0-9]{3}", reply["choices"][0]["text"])
    assert complete(secured, {"Authorization": "Bearer wrong"}).status_code == 401


@pytest.mark.parametrize(
    ("flags", "warns"),
    [((), False), (("--host", "0.0.0.0"), True), (("--host", "0.0.0.0", "--api-key", "k1"), False)],
)
def test_only_a_gateway_exposed_without_a_key_warns(tiny_model, flags, warns):
    with start_gateway(tiny_model, f"127.0.0.1:{free_port()}", *flags) as gateway:
        assert ("open to anyone" in gateway.log()) == warns


def test_logs_share_one_request_id_and_hold_no_prompt_or_secret(secured):
    traced = {"X-Request-Id": "traced-request"}
    complete(secured, traced, prompt="private words", regex="confidential").raise_for_status()
    assert complete(secured, prompt="private words", regex="(confidential").status_code == 400
    for service in (secured.gateway, secured.worker, secured.pod):
        wait_until(lambda service=service: "traced-request" in service.log())
        records = [json.loads(line) for line in service.log().splitlines()]
        assert any((r.get("request_id"), r["level"]) == ("traced-request", "info") for r in records)
        for words in ("private words", "confidential", "between-services", "for-clients"):
            assert words not in service.log()


def test_every_service_counts_its_work(secured):
    def counts():
        return (
            secured.gateway.metric("replique_gateway_output_tokens_total", secured.headers),
            secured.worker.metric("replique_worker_output_tokens_total"),
            secured.pod.metric("replique_grammar_masks_total"),
        )

    before = counts()
    complete(secured, regex="[a-z]{200}").raise_for_status()
    gateway, worker, masks = (after - was for was, after in zip(before, counts(), strict=True))
    assert gateway == worker == 8
    assert masks >= 8


def test_gateway_and_worker_count_the_same_cache_hits(secured):
    def hits():
        return (
            secured.gateway.metric("replique_gateway_cached_tokens_total", secured.headers),
            secured.gateway.metric("vllm:prefix_cache_hits_total", secured.headers),
            secured.worker.metric("replique_worker_cached_tokens_total"),
        )

    before = hits()
    for _ in range(2):
        complete(secured, prompt=[77] * 200).raise_for_status()
    gateway, vllm, worker = (after - was for was, after in zip(before, hits(), strict=True))
    assert 100 < gateway == vllm == worker < 200


def test_a_requests_time_divides_into_vllms_phases(secured):
    def seconds():
        names = ("request_queue_time", "request_inference_time", "e2e_request_latency")
        return [secured.gateway.metric(f"vllm:{n}_seconds_sum", secured.headers) for n in names]

    before = seconds()
    complete(secured, n=4).raise_for_status()
    queue, inference, whole = (after - was for was, after in zip(before, seconds(), strict=True))
    assert 0 < queue < queue + inference < whole


def test_health_command_probes_http_and_grpc(secured):
    trust = ["--rpc-tls-ca", str(secured.security.tls_ca), "--timeout=120"]
    assert main(["health", secured.gateway.url, "--timeout=120"]) == 0
    assert main(["health", secured.worker.address, *trust]) == 0
    assert main(["health", secured.pod.address, *trust]) == 0
    assert main(["health", f"127.0.0.1:{free_port()}"]) == 1
    assert main(["health", f"http://127.0.0.1:{free_port()}"]) == 1


@pytest.mark.parametrize("stream", [True, False])
def test_client_that_disconnects_frees_its_pages(secured, stream):
    worker, choices, tokens = secured.worker, 128, 2000
    body = {"prompt": "Hello", "max_tokens": tokens, "ignore_eos": True, "n": choices}
    payload = json.dumps(body | {"model": worker.model, "stream": stream})
    head = f"POST /v1/completions HTTP/1.1\r\nHost: -\r\nContent-Length: {len(payload)}\r\n"
    head += f"Authorization: {secured.headers['Authorization']}\r\n\r\n"
    before = worker.metric("replique_worker_output_tokens_total")
    with socket.create_connection(("127.0.0.1", secured.gateway.port)) as client:
        client.sendall((head + payload).encode())
        wait_until(lambda: worker.metric("replique_worker_kv_cache_used_pages"))
        wait_until(lambda: secured.gateway.metric("vllm:num_requests_running", secured.headers))
    wait_until(lambda: not worker.metric("replique_worker_kv_cache_used_pages"))
    assert worker.metric("replique_worker_output_tokens_total") - before < choices * tokens / 2


def test_stream_that_loses_its_last_worker_ends_in_an_error_and_never_in_stop(tiny_model):
    body = {"model": str(tiny_model), "prompt": "Hello", "max_tokens": 100_000, "stream": True}
    with (
        start_scripted_worker("--hold-at", 3) as worker,
        start_gateway(tiny_model, worker, "--failover-timeout", "0.2") as gateway,
    ):
        url = f"{wait_until_healthy(gateway).url}/v1/completions"
        with httpx.stream("POST", url, json=body, timeout=60) as response:
            lines = response.iter_lines()
            next(lines)
            worker.kill()
            events = [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
        assert events.pop()["error"]["code"] == "unavailable"
        assert not any(event["choices"][0]["finish_reason"] for event in events)
        assert httpx.post(url, json=body, timeout=60).status_code == 503
        assert not is_healthy(gateway)


def test_grpc_example_in_the_docs_runs():
    page = (REPO / "docs" / "architecture.md").read_text()
    example = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    with start_scripted_worker() as worker:
        script = example.replace("127.0.0.1:50051", worker.address)
        output = subprocess.check_output(
            [sys.executable, "-c", script], env=environment(), text=True
        )
    assert len(re.findall(r"\d+", output)) == 16
