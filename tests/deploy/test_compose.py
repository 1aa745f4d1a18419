"""The compose file as `docker compose config` reads it, run as local processes."""

import contextlib
import functools
import json
import re
import shutil
import subprocess

import httpx
import jsonschema
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.mesh import (
    REPLIQUE,
    REPO,
    START_SECONDS,
    Service,
    environment,
    free_port,
    wait_for_pods,
    wait_until,
)

DEPLOY = REPO / "deploy"
SECRETS = {"REPLIQUE_API_KEY": "key", "REPLIQUE_RPC_SECRET": "secret", "REDIS_PASSWORD": "word"}
REPLICAS = {"redis": 1, "grammar": 3, "worker": 1, "gateway": 1}
AUTHORIZATION = {"Authorization": "Bearer key"}
SCHEMA = {"properties": {"size": {"enum": ["S", "M"]}}, "required": ["size"], "type": "object"}


@functools.cache
def compose_command():
    for command in (["docker", "compose"], ["docker-compose"]):
        if shutil.which(command[0]):
            usage = subprocess.run([*command, "config", "--help"], capture_output=True).stdout
            if b"--no-interpolate" in usage and b"--format" in usage:
                return command
    pytest.skip("needs Docker Compose 2 or later, though no Docker engine")


def read_services(*overrides, **variables):
    files = [f"--file={DEPLOY / name}" for name in ("docker-compose.yml", *overrides)]
    command = [*compose_command(), *files, "config", "--format=json"]
    return json.loads(subprocess.check_output(command, env=environment(**variables)))["services"]


class Network:
    """Stands in for the containers' network: each replica's ports become free loopback ones."""

    def __init__(self):
        self._ports = {}

    def port(self, name, replica, port):
        return self._ports.setdefault((name, replica, port), free_port())

    def translate(self, word, name, replica):
        def others(match):
            ports = [self.port(match[1], each, match[2]) for each in range(REPLICAS[match[1]])]
            return ",".join(f"127.0.0.1:{port}" for port in ports)

        def own(match):
            return str(self.port(name, replica, match[0]))

        word = word.replace("0.0.0.0", "127.0.0.1")
        word = re.sub(r"(?:^|(?<=-p )|(?<=127\.0\.0\.1:))\d{4}\b", own, word)
        return re.sub(rf"\b({'|'.join(REPLICAS)}):(\d+)", others, word)


def run_replica(network, name, replica, definition):
    """Return the process, and a function that runs its health check."""
    local = functools.partial(network.translate, name=name, replica=replica)
    variables = {key: local(value) for key, value in definition["environment"].items() if value}
    words = [local(word) for word in definition["command"]]
    kind, *check = map(local, definition["healthcheck"]["test"])
    if name == "redis":
        command, port = [*words, "--bind", "127.0.0.1"], "6379"
    else:
        command, port = [*REPLIQUE, *words], "8000" if name == "gateway" else "9090"
        assert check[0] == "replique"
        check = [*REPLIQUE, *check[1:]]
    check = ["sh", "-c", *check] if kind == "CMD-SHELL" else check

    def is_healthy():
        return not subprocess.run(
            check, env=environment(**variables), capture_output=True
        ).returncode

    ready = "Ready to accept" if name == "redis" else " ready address="
    return Service(
        command, network.port(name, replica, port), ready, variables=variables
    ), is_healthy


@pytest.fixture(scope="module")
def project(tiny_model):
    if not shutil.which("redis-server"):
        pytest.skip("redis-server is not installed")
    definitions, network = read_services(MODEL=str(tiny_model), **SECRETS), Network()
    assert definitions.keys() == REPLICAS.keys()
    replicas, checks = {name: [] for name in REPLICAS}, {}
    with contextlib.ExitStack() as stack:
        for name, count in REPLICAS.items():
            for replica in range(count):
                service, checks[name] = run_replica(network, name, replica, definitions[name])
                replicas[name].append(stack.enter_context(service))
        for name, services in replicas.items():
            for service in services:
                service.wait_ready()
            wait_until(checks[name], START_SECONDS, interval=0.5)
        wait_for_pods(replicas["worker"][0], REPLICAS["grammar"])
        yield replicas, checks, str(tiny_model)


def ask(project, headers=AUTHORIZATION):
    replicas, _, model = project
    body = {
        "model": model,
        "messages": [{"role": "user", "content": "Pick a size."}],
        "response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": SCHEMA}},
        "temperature": 0,
    }
    url = f"{replicas['gateway'][0].url}/v1/chat/completions"
    return httpx.post(url, json=body, headers=headers, timeout=300)


def test_three_pods_share_the_requests_and_their_work(project):
    replies = [ask(project).json()["choices"][0]["message"]["content"] for _ in range(3)]
    assert len(set(replies)) == 1
    jsonschema.validate(json.loads(replies[0]), SCHEMA)
    for pod in project[0]["grammar"]:
        assert pod.metric("replique_grammar_masks_total") > 0
        assert pod.metric("replique_grammar_redis_lookups_total", kind="vocabulary") == 1
        assert pod.metric("replique_grammar_redis_errors_total") == 0
    assert ask(project, headers={}).status_code == 401


def test_dashboard_names_only_metrics_that_the_services_have(project):
    ask(project).raise_for_status()
    labels = {}
    for name in ("gateway", "worker", "grammar"):
        text = httpx.get(project[0][name][0].metrics_url, headers=AUTHORIZATION, timeout=60).text
        for family in text_string_to_metric_families(text):
            labels |= {sample.name: {"instance", *sample.labels} for sample in family.samples}
            if family.type == "counter" and not family.samples:  # It has counted nothing yet.
                labels[f"{family.name}_total"] = None
    panels = json.loads((DEPLOY / "grafana/replique.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel.get("targets", [])]
    assert len(queries) > 20
    for query in queries:
        for metric in re.findall(r"replique_\w+", query):
            assert metric in labels
            grouped_by = set(re.findall(r"by \((\w+)\)", query))
            assert labels[metric] is None or grouped_by <= labels[metric], query


def test_health_checks_fail_once_the_services_are_gone(project):
    replicas, checks, _ = project
    for name in ("redis", "grammar", "worker"):
        replicas[name][-1].kill()
        assert not checks[name]()
    wait_until(lambda: not checks["gateway"](), interval=0.5)


def test_grammar_service_can_be_scaled_and_only_the_gateway_is_published():
    services = read_services()
    assert "container_name" not in services["grammar"]
    published = {name: each["ports"] for name, each in services.items() if "ports" in each}
    assert [(name, port["host_ip"]) for name, [port] in published.items()] == [
        ("gateway", "127.0.0.1")
    ]


def test_gpu_override_only_adds_to_the_workers_command():
    plain = read_services()["worker"]
    worker = read_services("docker-compose.gpu.yml", GPUS="2")["worker"]
    assert worker["command"] == [*plain["command"], "--device=cuda", "--tp-size=2"]
    assert worker["deploy"]["resources"]["reservations"]["devices"][0]["count"] == 2
