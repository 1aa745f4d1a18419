"""`replique serve` as a process: how it fails, how it stops, and what it leaves behind."""

import contextlib
import json
import select
import shlex
import signal
import socket
import subprocess

import httpx
import psutil
import pytest

from replique.runtime.discovery import listen_on
from tests.support.checkpoints import write_checkpoint
from tests.support.mesh import (
    LIGHT,
    REPLIQUE,
    Service,
    environment,
    free_port,
    serve,
    wait_for_pods,
    wait_until,
)


def is_running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def children_of(mesh):
    """By command, once all three have started."""

    def started():
        lines = {child: child.cmdline() for child in psutil.Process(mesh.pid).children()}
        named = {line[4]: child for child, line in lines.items() if len(line) > 4}
        return named if set(named) == {"gateway", "worker", "grammar"} else None

    return wait_until(started)


def failure_of(*words):
    """The one line, apart from logs, with which a command fails."""
    command = [*REPLIQUE, *map(str, words), "--log-level", "error", "--log-format", "json"]
    # The pipes close only when the last process that holds them has ended.
    result = subprocess.run(command, env=environment(), capture_output=True, text=True, timeout=300)
    assert result.returncode == 1
    (sentence,) = (result.stdout + result.stderr).splitlines()
    return sentence


def test_the_printed_request_works(tiny_mesh):
    words = shlex.split(tiny_mesh.log().split("Try it:")[1].split("\n\n")[0].replace("\\\n", ""))
    reply = httpx.post(words[1], json=json.loads(words[words.index("-d") + 1]), timeout=120)
    assert reply.json()["choices"][0]["message"]["content"]


def test_internal_services_want_a_secret_that_no_command_line_shows(tiny_mesh):
    for child in children_of(tiny_mesh).values():
        assert child.environ()["REPLIQUE_RPC_SECRET"] not in " ".join(child.cmdline())


def test_several_grammar_pods_share_the_sessions(tiny_model):
    port = free_port(2)
    flags = ("--grammar-pods", 2, "--grammar-metrics-listen", f"127.0.0.1:{port}")
    with serve(tiny_model, *LIGHT, *flags) as mesh:
        wait_for_pods(mesh, 2)
        body = {"prompt": "a", "regex": "[ab]{5}", "n": 2, "max_tokens": 9}
        httpx.post(f"{mesh.url}/v1/completions", json=body, timeout=120).raise_for_status()
        for each in (port, port + 1):
            mesh.metrics_url = f"http://127.0.0.1:{each}/metrics"
            assert mesh.metric("replique_grammar_masks_total") > 0


def gateways_of(mesh):
    return [each for each in psutil.Process(mesh.pid).children() if "gateway" in each.cmdline()]


def own_ports_of_gateways(mesh):
    gateways = gateways_of(mesh)
    ends = [end for each in gateways for end in each.net_connections() if end.status == "LISTEN"]
    assert [end.laddr.port for end in ends].count(mesh.port) == len(gateways)
    return [end.laddr.port for end in ends if end.laddr.port != mesh.port]


def test_several_gateways_share_their_port_their_metrics_and_their_limit(tiny_model):
    flags = ("--gateways", 2, "--max-concurrent-requests", 1, "--api-key", "key")
    key, body = {"x-api-key": "key"}, {"prompt": "a", "max_tokens": 3, "ignore_eos": True}

    def status_at(port):
        url = f"http://127.0.0.1:{port}/v1/completions"
        return httpx.post(url, json=body, headers=key, timeout=120).status_code

    def wait_for_open_requests(count):
        wait_until(lambda: mesh.metric("replique_gateway_open_requests", key) == count)

    with serve(tiny_model, *LIGHT, *flags) as mesh:
        first, second = own_ports_of_gateways(mesh)
        for port in (first, second, mesh.port):
            assert status_at(port) == 200
            wait_for_open_requests(0)
        assert mesh.metric("vllm:generation_tokens_total", key) == 9
        assert mesh.metric("vllm:e2e_request_latency_seconds_bucket", key, le="+Inf") == 3
        assert mesh.metric("replique_gateway_workers", key, state="serving") == 1

        with socket.create_connection(("127.0.0.1", first)) as slow:
            slow.sendall(b"POST /tokenize HTTP/1.1\r\nx-api-key: key\r\ncontent-length: 9\r\n\r\n")
            wait_for_open_requests(1)
            assert status_at(second) == 429
        wait_for_open_requests(0)
        assert mesh.metric("replique_gateway_requests_total", key, status="429") == 1
        assert status_at(second) == 200
        assert mesh.terminate() == 0


def test_gateway_that_is_busy_during_a_burst_still_gets_its_share(tiny_model):
    command = [*REPLIQUE, "serve", tiny_model, "--port", 0, "--gateways", 2, *LIGHT]
    with Service(command, 0, "Try it:").wait_ready() as mesh, contextlib.ExitStack() as stack:
        address = "127.0.0.1", httpx.URL(mesh.log().split("curl ")[1].split()[0]).port
        busy, free = gateways_of(mesh)
        busy.suspend()
        try:
            clients = [stack.enter_context(socket.create_connection(address)) for _ in range(400)]
            for client in clients:
                client.sendall(b"GET /health HTTP/1.1\r\n\r\n")
            # Once one of the last is answered, the free gateway has taken what it could reach.
            assert select.select(clients[-40:], [], [], 120)[0]
        finally:
            busy.resume()
        assert {client.recv(12) for client in clients} == {b"HTTP/1.1 200"}
        ours = {client.getsockname() for client in clients}
        for gateway in (busy, free):
            # Chance fails this in under one run of 10**11.
            assert sum(end.raddr in ours for end in gateway.net_connections()) > 130


def test_several_gateways_do_not_join_those_of_another_server(tmp_path):
    with listen_on("127.0.0.1:0", reuse_port=True) as busy:
        port = busy.getsockname()[1]
        failure = failure_of("serve", tmp_path, "--port", port, "--gateways", 2)
    assert f"{port} (address already in use)" in failure


def test_several_gateways_are_refused_with_control_routes(tmp_path):
    assert "--gateways 1" in failure_of(
        "serve", tmp_path, "--gateways", 2, "--enable-control-routes"
    )


@pytest.mark.parametrize("command", ["serve", "gateway", "worker", "grammar"])
def test_busy_port_is_found_before_the_model_is_looked_at(command, tmp_path):
    with listen_on("127.0.0.1:0") as busy:
        port = busy.getsockname()[1]
        place = (
            ["--port", port] if command in ("serve", "gateway") else [f"--listen=127.0.0.1:{port}"]
        )
        model = [] if command == "grammar" else [tmp_path]
        assert f"{port} (address already in use)" in failure_of(command, *model, *place)


def unsupported(folder):
    return write_checkpoint(folder, architectures=["MambaForCausalLM"], model_type="mamba"), "Mamba"


def truncated(folder):
    weights = write_checkpoint(folder) / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1000])
    return folder, "model.safetensors"


def missing(folder):
    (write_checkpoint(folder) / "model.safetensors").unlink()
    return folder, "safetensors"


def absent(folder):
    return folder / "absent", "absent"


@pytest.mark.parametrize("breakage", [unsupported, truncated, missing, absent])
def test_unusable_model_stops_start_up_with_one_sentence(breakage, tmp_path):
    model, words = breakage(tmp_path)
    assert words in failure_of("serve", model, "--port", 0, *LIGHT)


def test_too_little_memory_stops_start_up_with_one_sentence(tiny_model):
    assert "memory" in failure_of("serve", tiny_model, "--port", 0, "--kv-cache-tokens", "100G")


def test_ctrl_c_ends_everything_even_in_the_middle_of_a_request(tiny_model):
    command = [*REPLIQUE, "serve", tiny_model, "--port", 0, *LIGHT]
    with Service(command, 0, "Try it:").wait_ready() as mesh:
        url = mesh.log().split("curl ")[1].split()[0]
        processes = mesh.descendants()
        messages = [{"role": "user", "content": "Hello"}]
        body = {"messages": messages, "n": 32, "ignore_eos": True, "stream": True}
        with httpx.stream("POST", url, json=body, timeout=120) as response:
            assert response.status_code == 200
            mesh.process.send_signal(signal.SIGINT)
            assert mesh.process.wait(60) == 0
        assert len(processes) >= 3
        assert not any(map(is_running, processes))
        assert "Traceback" not in mesh.log()


def test_sigterm_lets_a_running_request_finish(tiny_model):
    body = {"model": str(tiny_model), "prompt": "a", "max_tokens": 800, "regex": "[a-z ]{9000}"}
    with serve(tiny_model, *LIGHT, "--drain-timeout", 120) as mesh:
        processes = mesh.descendants()
        url = f"{mesh.url}/v1/completions"
        with httpx.stream("POST", url, json=body | {"stream": True}, timeout=120) as response:
            mesh.process.terminate()
            events = [line for line in response.iter_lines() if line]
        assert json.loads(events[-2][6:])["choices"][0]["finish_reason"] == "length"
        assert mesh.process.wait(60) == 0
        assert not any(map(is_running, processes))


@pytest.mark.parametrize(
    ("loaded", "ranks"), [(False, 1), (True, 2)], ids=["while loading", "with two ranks"]
)
def test_kill_9_leaves_nothing_running(tiny_model, loaded, ranks):
    with serve(tiny_model, *LIGHT, "--tp-size", ranks, wait=loaded) as mesh:
        children_of(mesh)
        processes = mesh.descendants()
        assert len(processes) >= 2 + ranks
        mesh.kill()
        wait_until(lambda: not any(map(is_running, processes)))


def test_death_of_a_child_ends_the_others_and_is_named(tiny_model):
    with serve(tiny_model, *LIGHT, wait=False) as mesh:
        children = children_of(mesh)
        children["worker"].kill()
        assert mesh.process.wait(60) == 1
        assert "The worker process was killed" in mesh.log()
        assert not any(map(is_running, children.values()))
