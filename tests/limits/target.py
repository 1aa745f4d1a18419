"""Real services under caps, the checks on every request to them, and what each request costs.

There are three gateways. One has a real worker and pod. Its requests are streams, left once they
are accepted, since the rest is the model's own work. Another has a worker with no model, which ends
every output after one token, so its replies are read whole. The third is the same for pooling, and
starts when it is first needed.
"""

import contextlib
import http.client
import json
import os
import queue
import re
import resource
import shutil
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import grpc
import psutil

from replique.proto.worker_conversions import events_from_message
from replique.proto.worker_pb2 import Commands, Events, WorkerStatus
from replique.runtime.rpc import Security, open_blocking_channel
from tests.support import mesh
from tests.support.checkpoints import tiny_config
from tests.support.scripted import smol_folder

SHORT_CONTEXT = 8192
"""SmolLM2's own, for the trials of single fields."""
LONG_CONTEXT = 2**17
CAP_MEGABYTES = 1500
"""Above what each service holds when it is idle."""
CAP_SECONDS = 20
"""Of each service's CPU time, for one request."""

_VOCAB_SIZE = 49152
_SERVICE = "/replique.worker.v1.Worker"
_CONTROL = "--enable-control-routes"
_TIMEOUT = 500
_PATHS = str(Path(__file__).with_name("trimming")), mesh.environment()["PYTHONPATH"]
_MEASURED = {"wait": False, "variables": {"PYTHONPATH": os.pathsep.join(_PATHS)}}
_USUAL = {"prompt": "Hello", "seed": 1, "max_tokens": 2, "logprobs": 1, "regex": "[a-z ]{99}"}
_ACCEPTED = {200, "OK"}
_REFUSED = {400, 404, 413, "INVALID_ARGUMENT", "RESOURCE_EXHAUSTED"}
_STATUS_NAMES = {
    "invalid_request": "INVALID_ARGUMENT",
    "context_length_exceeded": "INVALID_ARGUMENT",
    "model_not_found": "INVALID_ARGUMENT",
    "overloaded": "RESOURCE_EXHAUSTED",
    "unavailable": "UNAVAILABLE",
}


class Outcome(NamedTuple):
    """A request's status, and its cost to the process that paid most."""

    status: int | str
    bytes_sent: int
    process: str
    seconds: float
    """Of CPU time."""
    megabytes: float
    """The peak above what the process held before."""

    @property
    def is_accepted(self):
        return self.status in _ACCEPTED


@contextlib.contextmanager
def start_target(folder, context):
    """A tiny model with a real vocabulary. Its steps are short."""
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(smol_folder() / name, folder)
    config = tiny_config("llama", vocab_size=_VOCAB_SIZE, max_position_embeddings=context)
    (folder / "config.json").write_text(json.dumps(config | {"hidden_size": 64}))
    flags = ["--device=cpu", "--threads=1", "--load-format=dummy"]
    flags += ["--max-num-seqs=2", "--max-num-batched-tokens=64", f"--kv-cache-tokens={2 * context}"]
    flags += [_CONTROL, "--enable-lora"]
    script = ("--vocab-size", _VOCAB_SIZE, "--max-model-len", context, "--longest-output", 1)
    with contextlib.ExitStack() as stack:
        start = stack.enter_context
        pod = start(mesh.start_grammar(**_MEASURED))
        worker = start(mesh.start_worker(folder, pod, *flags, **_MEASURED))
        gateway = start(mesh.start_gateway(folder, worker, _CONTROL, **_MEASURED))
        scripted = start(mesh.start_scripted_worker(*script, "--step-seconds", 0.005))
        modelless = start(mesh.start_gateway(folder, scripted, **_MEASURED))
        for service in (pod, worker):
            service.wait_ready()
        for service in (gateway, modelless):
            mesh.wait_until_healthy(service)
        mesh.wait_until(lambda: worker.metric("replique_worker_masks_available"))
        channel = start(open_blocking_channel(worker.address, Security()))
        services = {"gateway": gateway, "worker": worker, "pod": pod, "modelless": modelless}

        def start_pooling():
            scripted = start(mesh.start_scripted_worker(*script, "--pools"))
            return mesh.wait_until_healthy(start(mesh.start_gateway(folder, scripted, **_MEASURED)))

        yield Target(services, channel, start(ThreadPoolExecutor(1)), start_pooling)


class Target:
    def __init__(self, services, channel, thread, start_pooling):
        self._services, self._channel, self._thread = services, channel, thread
        self._start_pooling, self._processes = start_pooling, {}
        self._references = {name: self._usual_reply(name) for name in ("gateway", "modelless")}
        for name in services:
            self._cap_memory(name)

    def send(self, request):
        """Send a `Request`, and a usual one beside it, which must get its usual reply."""
        payload, label = request.payload(request.size), f"{request.name} ({request.size})"
        gateway = _gateway_for(request.needs_model, request.pools)
        if gateway not in self._services:
            self._services[gateway] = self._start_pooling()
            self._references[gateway] = self._usual_reply(gateway)
            self._cap_memory(gateway)
        names = ("gateway", "worker", "pod") if request.needs_model else (gateway,)
        before = {name: _start_measuring(self._processes[name]) for name in names}
        beside = self._thread.submit(self._usual_reply, gateway)
        status = request.sender(self, payload)
        assert status in _ACCEPTED | _REFUSED, f"{label} gave {status}"
        assert beside.result() == self._references[gateway], f"{label} changed another reply"
        if request.needs_model:
            mesh.wait_until(self._is_worker_idle, _TIMEOUT, interval=0.01)
        costs = {name: _usage(self._processes[name], *before[name]) for name in names}
        dearest = max(costs, key=lambda name: max(costs[name][0], costs[name][1] / 200))
        return Outcome(status, len(payload), dearest, *map(max, zip(*costs.values(), strict=True)))

    def check_unharmed(self):
        for service in self._services.values():
            assert service.process.poll() is None
            assert "Traceback" not in service.log()
        for name in self._references:
            gateway = self._services[name]
            mesh.wait_until(lambda each=gateway: not each.metric("replique_gateway_open_requests"))

    def post(self, payload, route, streamed, pools):
        """The status, which a stream has once every choice is accepted."""
        with self._posting(_gateway_for(streamed, pools), route, payload) as response:
            while not streamed and response.read(2**20):
                pass
            return response.status

    def generate(self, payload):
        """The name of the status, or "OK" once the request is accepted."""
        call = self._channel.unary_stream(f"{_SERVICE}/Generate")(payload, timeout=_TIMEOUT)
        try:
            return next("OK" for _ in call)
        except grpc.RpcError as error:
            return error.code().name
        finally:
            call.cancel()

    def control(self, payload):
        try:
            self._channel.unary_unary(f"{_SERVICE}/Control")(payload, timeout=_TIMEOUT)
        except grpc.RpcError as error:
            return error.code().name
        return "OK"

    def multiplex(self, payload, requests):
        """The same for a `Commands` with this many requests. One refusal is enough."""
        outbox = queue.SimpleQueue()
        outbox.put(payload)
        outbox.put(Commands(submit=[{"request_id": "end"}]).SerializeToString())
        method = self._channel.stream_stream(f"{_SERVICE}/Multiplex", None, Events.FromString)
        call, answered = method(iter(outbox.get, None), timeout=_TIMEOUT), set()
        try:
            for event in (event for events in call for event in events_from_message(events)):
                answered.add(event.request_id)
                if event.error and event.request_id != "end":
                    return _STATUS_NAMES[event.error.code]
                if len(answered) > requests:
                    return "OK"
            return "ended early"
        except grpc.RpcError as error:
            return error.code().name
        finally:
            call.cancel()
            outbox.put(None)

    @contextlib.contextmanager
    def _posting(self, gateway, route, payload):
        address = self._services[gateway].address
        with contextlib.closing(http.client.HTTPConnection(address, timeout=_TIMEOUT)) as client:
            client.request("POST", route, payload)
            with client.getresponse() as response:
                yield response

    def _usual_reply(self, gateway):
        route, body, results = "/v1/completions", _USUAL, "choices"
        if gateway == "pooling":
            route, body, results = "/pooling", {"input": "Hello"}, "data"
        with self._posting(gateway, route, json.dumps(body)) as response:
            reply = json.load(response)
        assert response.status == 200, reply
        return reply[results]

    def _cap_memory(self, name):
        process = self._processes[name] = psutil.Process(self._services[name].pid)
        _set_limit(process, resource.RLIMIT_DATA, process.memory_info().data + CAP_MEGABYTES * 1e6)

    def _is_worker_idle(self):
        method = self._channel.unary_unary(f"{_SERVICE}/GetStatus", None, WorkerStatus.FromString)
        status = method(b"", timeout=_TIMEOUT)
        return not status.running + status.waiting


def _gateway_for(needs_model, pools):
    return "pooling" if pools else "gateway" if needs_model else "modelless"


def _start_measuring(process):
    """Its usage so far. From now on it is killed if it takes more than `CAP_SECONDS`."""
    with socket.socket(socket.AF_UNIX) as trimmer:  # See trimming/sitecustomize.py.
        trimmer.connect(f"\0replique-trim-{process.pid}")
        trimmer.recv(1)
    Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # Resets the peak.
    seconds, megabytes = _usage(process)
    _set_limit(process, resource.RLIMIT_CPU, seconds + CAP_SECONDS)
    return seconds, megabytes


def _usage(process, seconds_before=0, megabytes_before=0):
    status = Path(f"/proc/{process.pid}/status").read_text()
    peak = int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024 / 1e6
    # The clock that clock_getcpuclockid(3) names. /proc counts only hundredths of a second.
    seconds = time.clock_gettime(~process.pid << 3 | 2)
    return seconds - seconds_before, peak - megabytes_before


def _set_limit(process, kind, limit):
    process.rlimit(kind, (int(limit), process.rlimit(kind)[1]))
