"""The three services, started singly: their metrics, gRPC calls, error codes and probes."""

import json
import shutil
import socket
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from types import SimpleNamespace

import grpc
import httpx
import pytest
from grpc_reflection.v1alpha.reflection_pb2 import ServerReflectionRequest
from grpc_reflection.v1alpha.reflection_pb2_grpc import ServerReflectionStub
from prometheus_client.parser import text_string_to_metric_families
from tokenizers import Tokenizer
from tokenizers.processors import TemplateProcessing

from replique.cli import main
from replique.proto.grammar_pb2 import GrammarSpec
from replique.proto.worker_pb2 import (
    Commands,
    GenerateRequest,
    GetStatusRequest,
    Sampling,
    TokenEvent,
    WorkerStatus,
)
from replique.proto.worker_pb2_grpc import WorkerStub
from tests.support.mesh import (
    LIGHT,
    start_gateway,
    start_grammar,
    start_worker,
    wait_until,
    wait_until_healthy,
)
from tests.support.offline import CHAT, COMPLETIONS, user
from tests.support.shapes import assert_matches

METRICS = {
    "gateway": {
        "gauge": "open_requests workers{state} worker_running_requests{worker} "
        "worker_waiting_requests{worker} worker_kv_cache_usage_ratio{worker}",
        "counter": "requests_total{route,status} prompt_tokens_total cached_tokens_total "
        "output_tokens_total failovers_total{reason}",
        "histogram": "time_to_first_token_seconds time_between_tokens_seconds "
        "request_duration_seconds",
    },
    "worker": {
        "gauge": "running_requests waiting_requests kv_cache_usage_ratio kv_cache_used_pages "
        "stalled_seconds masks_available",
        "counter": "prompt_tokens_total cached_tokens_total output_tokens_total steps_total "
        "preemptions_total drafted_tokens_total accepted_tokens_total late_masks_total",
    },
    "grammar": {
        "gauge": "sessions streams vocabularies cache_bytes cache_budget_bytes",
        "counter": "masks_total slot_writes_total slow_calls_total refusals_total "
        "redis_reused_masks_total redis_missed_masks_total redis_lookups_total{kind,result} "
        "redis_errors_total redis_corrupt_entries_total",
        "histogram": "compile_seconds mask_seconds",
    },
}
LABEL_VALUES = [
    ("gateway", "workers", "state", "serving draining stalled mismatched unreachable"),
    ("gateway", "failovers_total", "reason", "lost drained unread"),
    ("gateway", "requests_total", "route", COMPLETIONS),
    ("gateway", "requests_total", "status", "200"),
    ("grammar", "redis_lookups_total", "kind", "vocabulary grammar"),
    ("grammar", "redis_lookups_total", "result", "hit miss"),
]
ERRORS = [
    ("POST", COMPLETIONS, {"prompt": "X", "top_p": 1.5}, 400, "invalid_request"),
    ("POST", COMPLETIONS, {"prompt": "X", "temprature": 1}, 400, "invalid_request"),
    ("POST", COMPLETIONS, {"prompt": "X", "regex": "("}, 400, "invalid_request"),
    ("POST", COMPLETIONS, {"prompt": "X", "max_tokens": 2048}, 400, "context_length_exceeded"),
    ("POST", CHAT, {"messages": user("X" * 2048)}, 400, "context_length_exceeded"),
    ("POST", "/v1/responses", {"input": "X" * 2048}, 400, "context_length_exceeded"),
    ("POST", COMPLETIONS, {"prompt": "X", "model": "other"}, 404, "model_not_found"),
    ("GET", "/v1/models/other", None, 404, "model_not_found"),
    ("GET", "/nowhere", None, 404, "not_found"),
    ("GET", COMPLETIONS, None, 405, "not_found"),
]
START, Z = 1, 60
SECRET = [("authorization", "Bearer secret")]
TEMPLATE = (
    "{% for message in messages %}{{ message.content }}{% endfor %} {{ strftime_now('%F') }} "
    "{{ documents[0].text if documents }} {{ reasoning_effort }} {{ enable_thinking }}"
)


def write_hub_cache(home, model):
    """The model as the hub id tiny/model, with a start token and greedy sampling by default."""
    repository, commit = home / "hub/models--tiny--model", "0" * 40
    folder = shutil.copytree(model, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    (folder / "generation_config.json").write_text('{"eos_token_id": 2, "temperature": 0}')
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.post_processor = TemplateProcessing("S $A", special_tokens=[("S", START)])
    tokenizer.save(str(folder / "tokenizer.json"))


@pytest.fixture(scope="module")
def services(tiny_model, tmp_path_factory):
    """A pod, a worker and a gateway. `lone` is a gateway with tight limits and no worker."""
    home = tmp_path_factory.mktemp("home")
    write_hub_cache(home, tiny_model)
    variables = {"HF_HOME": str(home), "HF_HUB_OFFLINE": "1", "REPLIQUE_RPC_SECRET": "secret"}
    options = {"wait": False, "variables": variables}
    flags = ["--chat-template", TEMPLATE, "--served-model-name", "a", "b", "--enable-cache-report"]
    flags += ["--allowed-origins", "*", "--log-format", "json"]
    limits = ["--api-key=key", "--max-body-bytes=1k", "--max-concurrent-requests=1"]
    with ExitStack() as stack:
        own = stack.enter_context
        silent = own(socket.socket())
        silent.bind(("127.0.0.1", 0))
        nobody = f"127.0.0.1:{silent.getsockname()[1]}"
        grammar = own(start_grammar(**options))
        worker = own(start_worker("tiny/model", grammar, *LIGHT, **options))
        gateway = own(start_gateway("tiny/model", worker, *flags, **options))
        lone = own(start_gateway("tiny/model", nobody, *limits, "--client-timeout=1", **options))
        for service in (grammar, worker, gateway, lone):
            service.wait_ready()
        wait_until_healthy(gateway)
        wait_until(lambda: worker.metric("replique_worker_masks_available"))
        yield SimpleNamespace(grammar=grammar, worker=worker, gateway=gateway, lone=lone)


@pytest.fixture(scope="module")
def client(services):
    with httpx.Client(base_url=services.gateway.url, timeout=120) as client:
        yield client


@pytest.fixture(scope="module")
def samples(services, client, post):
    """Each service's metric samples with their types, after one request."""
    post(COMPLETIONS, prompt="X", regex="ZZZ")

    def scrape(name):
        text = client.get(getattr(services, name).metrics_url).text
        families = text_string_to_metric_families(text)
        return [(family.type, sample) for family in families for sample in family.samples]

    return {name: scrape(name) for name in METRICS}


@pytest.mark.parametrize("service", METRICS)
def test_metrics_keep_their_names_types_and_labels(samples, service):
    found = {(kind, sample.name): set(sample.labels) for kind, sample in samples[service]}
    assert ("counter", "process_cpu_seconds_total") in found
    assert ("gauge", "process_resident_memory_bytes") in found
    for kind, metrics in METRICS[service].items():
        for metric in metrics.split():
            name, *labels = metric.replace("{", ",").rstrip("}").split(",")
            suffix = "_bucket" if kind == "histogram" else ""
            assert set(labels) <= found[kind, f"replique_{service}_{name}{suffix}"], metric


def test_labels_keep_their_values(samples):
    for service, metric, label, values in LABEL_VALUES:
        name = f"replique_{service}_{metric}"
        found = {sample.labels[label] for _, sample in samples[service] if sample.name == name}
        assert set(values.split()) <= found, name


def assert_error(response, status, code):
    assert response.status_code == status, response.text
    error = {"message": str, "type": str, "param": str | None, "code": code}
    assert_matches(response.json(), {"error": error})
    assert status != 400 or response.json()["error"]["type"] == "invalid_request_error"
    assert status not in (429, 503) or "Retry-After" in response.headers


def test_errors_of_a_request_keep_their_statuses_and_codes(client):
    for method, route, body, status, code in ERRORS:
        assert_error(client.request(method, route, json=body), status, code)


def test_errors_of_a_gateway_keep_their_statuses_and_codes(services):
    key = {"Authorization": "Bearer key"}
    with httpx.Client(base_url=services.lone.url, timeout=120) as client:

        def complete(prompt="X"):
            return client.post(COMPLETIONS, json={"prompt": prompt}, headers=key)

        assert client.get("/health").status_code == 503
        assert_error(client.get("/metrics"), 401, "invalid_api_key")
        assert_error(complete(), 503, "unavailable")
        assert_error(complete("X" * 1000), 413, "body_too_large")

        def stall():
            """A request whose body never comes, and the answer to one sent meanwhile."""
            with closing(HTTPConnection(services.lone.address, timeout=120)) as connection:
                connection.request("POST", COMPLETIONS, headers=key | {"Content-Length": "9"})
                other, reply = complete(), connection.getresponse()
                stalled = httpx.Response(reply.status, content=reply.read())
            return other.status_code == 429 and (stalled, other)  # Unless it came first or late.

        stalled, other = wait_until(stall)
        assert_error(stalled, 408, "timeout")
        assert_error(other, 429, "overloaded")


def test_a_template_gets_its_variables(post):
    def prompt(**fields):
        reply = post(CHAT, messages=user("X"), max_tokens=1, return_token_ids=True, **fields)
        return post("/detokenize", tokens=reply["prompt_token_ids"])["text"].split()

    assert prompt() == ["X", "2025-01-01"]
    assert prompt(add_special_tokens=True) == ["<|im_start|>X", "2025-01-01"]
    variables = {"template_date": "2026-02-03", "enable_thinking": False}
    given = prompt(
        chat_template_kwargs=variables, documents=[{"text": "Y"}], reasoning_effort="low"
    )
    assert given == ["X", "2026-02-03", "Y", "low", "False"]


def test_a_prompt_takes_the_models_defaults(post):
    request = {"prompt": "Z", "max_tokens": 1, "return_token_ids": True}
    greedy = {"seed": None, "choices": [{"prompt_token_ids": [START, Z]}]}
    assert_matches(post(COMPLETIONS, **request), greedy)
    bare = post(COMPLETIONS, **request, add_special_tokens=False)
    assert bare["choices"][0]["prompt_token_ids"] == [Z]


def test_gateway_flags_take_effect(services, client, post):
    assert [card["id"] for card in client.get("/v1/models").json()["data"]] == ["a", "b"]
    headers = {"Origin": "https://app.example", "X-Request-Id": "mine"}
    response = client.post(COMPLETIONS, json={"prompt": "X", "max_tokens": 1}, headers=headers)
    assert response.headers["Access-Control-Allow-Origin"] == "*"
    line = wait_until(lambda: [x for x in services.gateway.log().splitlines() if "mine" in x])[0]
    assert json.loads(line)["request_id"] == "mine"

    def cached(salt):
        reply = post(COMPLETIONS, model="b", prompt=[Z] * 200, max_tokens=1, cache_salt=salt)
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"] > 0

    assert [cached("a"), cached("a"), cached("b")] == [False, True, False]


def test_a_worker_answers_its_three_calls(services):
    with grpc.insecure_channel(services.worker.address) as channel:
        stub = WorkerStub(channel)

        def generate(**fields):
            events = list(stub.Generate(GenerateRequest(**fields), metadata=SECRET))
            assert events[0].fingerprint == status.fingerprint
            assert events[-1].finish_reason != TokenEvent.FINISH_REASON_UNSPECIFIED
            return [token for event in events for token in event.token_ids]

        status = stub.GetStatus(GetStatusRequest(), metadata=SECRET)
        assert (status.state, status.max_model_len) == (WorkerStatus.STATE_SERVING, 2048)
        sampling = Sampling(temperature=0, max_tokens=4, ignore_eos=True)
        request = {"prompt_ids": [1, 2, 3], "sampling": sampling}
        tokens = generate(**request)
        assert len(tokens) == 4
        assert generate(**request, resume_ids=tokens[:1]) == tokens[1:]
        grammar = GrammarSpec(constraint={"regex": {"pattern": "Z"}})
        assert generate(prompt_ids=[1], grammar=grammar) == [Z, 2]

        submit = Commands(submit=[GenerateRequest(request_id="mine", **request)])
        call = stub.Multiplex(iter([submit]), metadata=SECRET)
        assert next(call).status.fingerprint == status.fingerprint
        call.cancel()

        with pytest.raises(grpc.RpcError) as refusal:
            generate(prompt_ids=[1], sampling=Sampling(top_p=1.5))
        assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT
        assert "top_p" in refusal.value.details()
        with pytest.raises(grpc.RpcError) as refusal:
            stub.GetStatus(GetStatusRequest())
        assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED


@pytest.mark.parametrize("name", ["worker", "grammar"])
def test_reflection_names_the_service(services, name):
    with grpc.insecure_channel(getattr(services, name).address) as channel:
        questions = iter([ServerReflectionRequest(list_services="")])
        [answer] = ServerReflectionStub(channel).ServerReflectionInfo(questions, metadata=SECRET)
    listed = {service.name for service in answer.list_services_response.service}
    assert {f"replique.{name}.v1.{name.title()}", "grpc.health.v1.Health"} <= listed


def test_health_and_check_keep_their_exit_statuses(services):
    for target in (services.gateway.url, services.worker.address, services.grammar.address):
        assert main(["health", target, "--timeout=120"]) == 0
    assert main(["health", services.lone.url]) == 1
    small = ["--requests=2", "--concurrency=2", "--max-tokens=2"]
    assert main(["check", services.gateway.url, *small]) == 0
    assert main(["check", services.lone.url, *small]) == 2
