"""Real services as processes on free loopback ports. Each is ended by its own id."""

import contextlib
import fcntl
import functools
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

REPO = Path(__file__).resolve().parents[2]
SMOL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REPLIQUE = (sys.executable, "-P", "-m", "replique")
START_SECONDS = 400
LIGHT = ("--device", "cpu", "--kv-cache-tokens", "32768", "--threads", "1")
"""Flags for a tiny model that runs beside other servers."""

_ports = random.SystemRandom()
_taken_ports = set()


def free_port(count=1):
    """The first of `count` in a row, which no other test gets while this process lives.

    They are below the range of outgoing connections, so a restarted service finds its port free.
    """
    locks = _port_locks()
    while True:
        first = _ports.randrange(15_000, 32_000)
        ports = range(first, first + count)
        if _taken_ports.isdisjoint(ports):
            with contextlib.suppress(OSError):
                # A service binds its port seconds later, when another process could have picked it.
                fcntl.lockf(locks, fcntl.LOCK_EX | fcntl.LOCK_NB, count, first)
                for port in ports:
                    with socket.socket() as probe:
                        probe.bind(("127.0.0.1", port))
                _taken_ports.update(ports)
                return first


@functools.cache
def _port_locks():
    """An empty file. A lock on the byte at a port's number reserves that port."""
    path = Path(tempfile.gettempdir(), f"replique-test-ports-{os.getuid()}")
    return os.open(path, os.O_RDWR | os.O_CREAT, 0o600)


def environment(**variables):
    """Ours, without the user's secrets, and able to import this checkout."""
    inherited = {name: value for name, value in os.environ.items() if "REPLIQUE_" not in name}
    paths = filter(None, [str(REPO), os.environ.get("PYTHONPATH")])
    return {**inherited, "PYTHONPATH": os.pathsep.join(paths), **variables}


def wait_until(condition, timeout=60, interval=0.05):
    """Return the first true value of `condition()`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still waiting after {timeout} s"
        time.sleep(interval)
    return value


class Service:
    """A process that is up once its output holds `ready_text`."""

    def __init__(self, command, port, ready_text, *, model=None, metrics_port=None, variables=None):
        self.command = [str(word) for word in command]
        self.port = port
        self.address = f"127.0.0.1:{port}"
        self.url = f"http://{self.address}"
        self.model = None if model is None else str(model)
        self.metrics_url = f"http://127.0.0.1:{metrics_port or port}/metrics"
        self._ready_text = ready_text
        self._environment = environment(**(variables or {}))
        self._output = tempfile.TemporaryFile("a+b")  # noqa: SIM115 - closed with the service
        self._starts = 0
        self.launch()

    @property
    def pid(self):
        return self.process.pid

    def launch(self):
        """Start the process, without waiting for it."""
        self._starts = self.log().count(self._ready_text)
        self.process = subprocess.Popen(
            self.command,
            env=self._environment,
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            stderr=subprocess.STDOUT,
        )

    def is_ready(self):
        assert self.process.poll() is None, f"{self.command} ended:\n{self.log()}"
        return self.log().count(self._ready_text) > self._starts

    def wait_ready(self):
        try:
            wait_until(self.is_ready, START_SECONDS, interval=0.1)
        except BaseException:
            self.kill()
            raise
        return self

    def log(self):
        """Everything that it has printed, over all of its starts."""
        descriptor = self._output.fileno()
        return os.pread(descriptor, os.fstat(descriptor).st_size, 0).decode(errors="replace")

    def metric(self, name, headers=None, **labels):
        """The sum of a metric's samples that have these labels."""
        values = self.samples(name, headers, **labels)
        assert values, f"no metric {name} with {labels}"
        return sum(values)

    def samples(self, name, headers=None, **labels):
        """Their values. A service that is still starting has only its process's metrics."""
        text = httpx.get(self.metrics_url, headers=headers, timeout=60).raise_for_status().text
        return [
            sample.value
            for family in text_string_to_metric_families(text)
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        ]

    def descendants(self):
        return psutil.Process(self.pid).children(recursive=True)

    def pause(self):
        self.process.send_signal(signal.SIGSTOP)

    def resume(self):
        self.process.send_signal(signal.SIGCONT)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def terminate(self, timeout=60):
        """Send SIGTERM, and return the exit status."""
        self.process.terminate()
        return self.process.wait(timeout)

    def restart(self):
        """Start it again on the same port, killing it first if it still runs."""
        self.kill()
        self.launch()
        return self.wait_ready()

    def close(self):
        self.kill()
        self._output.close()

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        if kind is not None:
            print(f"--- {' '.join(self.command)}\n{self.log()[-6000:]}", file=sys.stderr)
        self.close()


def serve(model, *flags, wait=True, **options):
    """`replique serve`. Its children end with it."""
    port = free_port()
    command = [*REPLIQUE, "serve", model, "--port", port, "--grammar-pods", 1, *flags]
    return _started(Service(command, port, "Try it:", model=model, **options), wait)


def start_grammar(*flags, wait=True, **options):
    return _start_rpc(["grammar", *flags], wait, options)


def start_worker(model, grammar=(), *flags, wait=True, **options):
    """`grammar` is services or addresses: one, several or none."""
    pods = ["--grammar", _addresses(grammar)] if grammar else []
    return _start_rpc(["worker", model, *pods, *flags], wait, options | {"model": model})


def start_gateway(model, workers, *flags, wait=True, **options):
    """Waits until it listens. `wait_until_healthy` waits for a worker as well."""
    port = free_port()
    command = [
        *REPLIQUE,
        "gateway",
        model,
        "--workers",
        _addresses(workers),
        "--port",
        port,
        *flags,
    ]
    return _started(Service(command, port, _ready_text(flags), model=model, **options), wait)


def start_scripted_worker(*flags, copies=1):
    """See `tests.support.scripted_worker`. `.address` lists all copies, which share a process."""
    ports = [free_port() for _ in range(copies)]
    addresses = ",".join(f"127.0.0.1:{port}" for port in ports)
    module = (sys.executable, "-P", "-m", "tests.support.scripted_worker")
    service = Service([*module, "--listen", addresses, *flags], ports[0], "serving")
    service.address = addresses
    return service.wait_ready()


def start_redis(*flags):
    """Its URL is f"redis://{service.address}"."""
    import pytest

    if not shutil.which("redis-server"):
        pytest.skip("redis-server is not installed")
    port = free_port()
    command = ["redis-server", "--bind", "127.0.0.1", "--port", port, "--save", "", *flags]
    return Service(command, port, "Ready to accept connections").wait_ready()


def write_certificate(folder, name):
    """A self-signed certificate and its key, for a name such as DNS:pods or IP:127.0.0.1."""
    folder.mkdir(exist_ok=True)
    cert, key = folder / "cert.pem", folder / "key.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    files = ["-addext", f"subjectAltName={name}", "-out", cert, "-keyout", key]
    subprocess.run([*command.split(), *files], check=True, capture_output=True)
    return cert, key


def is_healthy(gateway):
    with contextlib.suppress(httpx.TransportError):
        return httpx.get(f"{gateway.url}/health", timeout=30).status_code == 200
    return False


def wait_until_healthy(gateway):
    wait_until(lambda: is_healthy(gateway), START_SECONDS, interval=0.2)
    return gateway


def wait_for_pods(worker, count):
    """Until the worker can use them all. A pod counts a stream before the worker may use it."""
    wait_until(lambda: worker.log().count("grammar pod ready") >= count, START_SECONDS)


def _start_rpc(words, wait, options):
    port, metrics_port = free_port(), free_port()
    listen = ["--listen", f"127.0.0.1:{port}", "--metrics-listen", f"127.0.0.1:{metrics_port}"]
    command = [*REPLIQUE, *words, *listen]
    service = Service(command, port, _ready_text(words), metrics_port=metrics_port, **options)
    return _started(service, wait)


def _ready_text(flags):
    return '"message": "ready"' if "json" in flags else " ready address="


def _started(service, wait):
    return service.wait_ready() if wait else service


def _addresses(services):
    services = [services] if isinstance(services, str | Service) else services
    return ",".join(getattr(service, "address", service) for service in services)
