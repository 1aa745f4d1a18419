"""What the gateway, the worker and the grammar pod have in common as processes."""

import asyncio
import logging
import os
import signal
import socket
import threading
from argparse import Namespace
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from replique.core.vocabulary import TokenizerSource, Vocabulary
from replique.errors import RepliqueError, StartupError
from replique.runtime.discovery import join_address, listen_on, split_address
from replique.settings.flags import Flag, address, log_level, one_of, seconds

READY = "ready"
"""The line that a service sends `serve` once it is up. Any other line is an error message."""

LOG_FLAGS = (
    Flag(
        "--log-level --uvicorn-log-level",
        "debug, info, warning or error.",
        log_level,
        "info",
    ),
    Flag("--log-format", "text, or json with one object a line.", one_of("text", "json"), "text"),
)
DRAIN_TIMEOUT = Flag(
    "--drain-timeout", "Seconds that running requests get to finish after SIGTERM.", seconds, 30.0
)
RPC_SECRET = Flag(
    "--rpc-secret", "The secret that all services share.", variable="REPLIQUE_RPC_SECRET"
)
CONTROL_ROUTES = Flag(
    "--enable-control-routes",
    "Let callers update the weights, pause and sleep. Gateways and workers each need it.",
    parse=None,
    default=False,
)
RPC_CLIENT_FLAGS = (
    Flag("--rpc-tls-ca", "Call other services over TLS, trusting this PEM authority.", Path),
)
RPC_SERVER_FLAGS = (
    Flag("--rpc-tls-cert", "Serve gRPC over TLS with this PEM certificate.", Path),
    Flag("--rpc-tls-key", "The certificate's PEM key.", Path),
    Flag("--metrics-listen", "Serve Prometheus metrics on this HOST:PORT.", address),
)
# `serve` passes each service its listening socket and a control socket. Neither is in --help.
_SUPERVISION_FLAGS = (Flag("--listen-fd", "", int), Flag("--control-fd", "", int))
PROCESS_FLAGS = (*LOG_FLAGS, DRAIN_TIMEOUT, RPC_SECRET, *_SUPERVISION_FLAGS)

logger = logging.getLogger(__name__)


class Service:
    """One service's process. It binds its port first, so a port in use fails before loading."""

    def __init__(self, arguments: Namespace, listen: str, control: socket.socket | None) -> None:
        from replique.runtime.observability import new_registry, serve_metrics
        from replique.runtime.rpc import Security

        self.security = Security(
            arguments.rpc_secret,
            *(vars(arguments).get(f"rpc_tls_{name}") for name in ("cert", "key", "ca")),
        )
        inherited = arguments.listen_fd
        self.listener = listen_on(listen) if inherited is None else socket.socket(fileno=inherited)
        self.address = join_address(split_address(listen)[0], self.listener.getsockname()[1])
        self.registry = new_registry()
        self.stopping = asyncio.Event()
        """Set by SIGTERM or SIGINT."""
        self.forced = asyncio.Event()
        """Set by SIGINT, or by a second signal: stop without draining."""
        self.supervised = control is not None
        self._control = control
        if metrics_listen := vars(arguments).get("metrics_listen"):
            taken = serve_metrics(metrics_listen, self.registry)
            logger.info("serving metrics", extra={"address": taken})

    def warn_if_exposed(self, protection: str | None, flag: Flag, controlled: bool = False) -> None:
        """With `controlled`, callers can change the service, so it does not start."""
        host = self.listener.getsockname()[0]
        if protection or host.startswith("127.") or host == "::1":
            return
        problem = f"{self.address} is open to anyone who can reach it"
        advice = f"set {flag.name} or {flag.variable}"
        if controlled:
            raise StartupError(f"{problem}, which {CONTROL_ROUTES.name} does not allow; {advice}.")
        logger.warning(f"{problem}; {advice}")

    def release_port(self) -> str:
        """Close our socket and return its address, since gRPC must bind the port itself."""
        self.listener.close()
        return self.address

    def announce_ready(self) -> None:
        if self._control is None:
            logger.info(READY, extra={"address": self.address})
        else:
            self._control.sendall(f"{READY}\n".encode())

    def run(self, main: Coroutine[Any, Any, None]) -> None:
        import uvloop

        async def with_signals() -> None:
            for number in (signal.SIGTERM, signal.SIGINT):
                asyncio.get_running_loop().add_signal_handler(number, self._on_signal, number)
            await main

        uvloop.run(with_signals())

    def _on_signal(self, number: int) -> None:
        if number == signal.SIGINT or self.stopping.is_set():
            self.forced.set()
        self.stopping.set()


@contextmanager
def service(name: str, arguments: Namespace, listen: str) -> Iterator[Service]:
    """Set a process up. Under `serve`, its failure is reported there, and it dies with `serve`."""
    control = None
    if arguments.control_fd is not None:
        control = socket.socket(fileno=arguments.control_fd)
        threading.Thread(target=_die_with_supervisor, args=(control,), daemon=True).start()

    from replique.runtime.observability import configure_logging

    secrets = (arguments.rpc_secret, vars(arguments).get("api_key"))
    configure_logging(name, arguments.log_level, arguments.log_format, secrets)
    try:
        yield Service(arguments, listen, control)
    except RepliqueError as error:
        if control is None:
            raise
        control.sendall(f"{' '.join(str(error).split())}\n".encode(errors="backslashreplace"))
        raise SystemExit(1) from error


def tokenizer_digest(source: TokenizerSource) -> str:
    """A gateway compares its digest with each worker's, so it never decodes another model's ids."""
    if not source.exists():
        return ""
    tokens = Vocabulary.from_folder(source.folder, None, source.model_eos_token_ids).tokens
    return Vocabulary(tokens, eos_token_ids=()).digest


def _die_with_supervisor(control: socket.socket) -> None:
    with suppress(OSError):
        control.recv(1)  # `serve` never writes, so this returns only once it is gone.
    # Kill the whole process group, which holds a worker's other ranks, but only if we lead it.
    (os.killpg if os.getpgrp() == os.getpid() else os.kill)(os.getpid(), signal.SIGKILL)
