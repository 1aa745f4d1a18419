"""`replique worker MODEL --listen HOST:PORT --grammar ADDRESS,...`"""

import functools
import gc
import logging
import os
import threading
import time
from argparse import Namespace
from typing import TYPE_CHECKING

from replique.cli import service as shared
from replique.cli.parser import Parser
from replique.inference.config import WorkerConfig
from replique.runtime.build_caches import use_build_caches
from replique.settings.flags import Flag, address, addresses, build, number_between
from replique.settings.foreign import FOREIGN_FLAGS
from replique.settings.model import ENGINE_FLAGS, MODEL_FLAGS

if TYPE_CHECKING:
    from replique.inference.worker import Worker

STALL_TIMEOUT = Flag(
    "--stall-timeout --watchdog-timeout",
    "Seconds that one step may take before the worker counts as hung.",
    number_between(0.1),
    60.0,
)
_ADDRESS_FLAGS = (
    Flag("--listen", "The HOST:PORT to serve gRPC on.", address, "127.0.0.1:50051"),
    Flag(
        "--grammar",
        "Grammar pods, as HOST:PORT,... A name may stand for many. Without any, constrained "
        "requests are refused.",
        addresses,
    ),
)
_CLOSE_SECONDS = 5

logger = logging.getLogger(__name__)


def add_arguments(parser: Parser) -> None:
    parser.add_model()
    parser.add_flags("addresses", _ADDRESS_FLAGS)
    parser.add_flags("model", MODEL_FLAGS)
    parser.add_flags("engine", (*ENGINE_FLAGS, STALL_TIMEOUT, shared.CONTROL_ROUTES))
    parser.add_flags(
        "process", (*shared.PROCESS_FLAGS, *shared.RPC_SERVER_FLAGS, *shared.RPC_CLIENT_FLAGS)
    )
    parser.add_foreign_flags(FOREIGN_FLAGS)


def run(arguments: Namespace) -> int:
    use_build_caches(private=arguments.disable_disk_cache)
    with shared.service("worker", arguments, arguments.listen) as service:
        controlled = arguments.enable_control_routes
        service.warn_if_exposed(arguments.rpc_secret, shared.RPC_SECRET, controlled)
        worker = _load(arguments, service)
        deadline = threading.Timer(_CLOSE_SECONDS, _give_up, [worker])
        deadline.daemon = True

        async def serve() -> None:
            try:
                await _serve(worker, service, arguments)
            finally:
                deadline.start()  # Already now, since the event loop waits for its threads too.

        try:
            service.run(serve())
        finally:
            worker.close()
            deadline.cancel()
    return 0


def _give_up(worker: "Worker") -> None:
    """A hung step, or an update whose storage hangs, must not keep the process alive."""
    logger.error("the worker does not stop", extra={"failure": worker.failure})
    try:
        if followers := worker.replica.followers:
            followers.kill()
            followers.remove_rendezvous()
    finally:
        os._exit(1)  # A normal exit would wait for the device.


def _load(arguments: Namespace, service: shared.Service) -> "Worker":
    began = time.monotonic()
    logger.info("loading", extra={"model": arguments.model})
    from replique.inference.masks.remote import RemoteMasks
    from replique.inference.worker import Worker

    masks = None
    if arguments.grammar:
        masks = functools.partial(
            RemoteMasks, addresses=arguments.grammar, security=service.security
        )
    worker = Worker(build(WorkerConfig, arguments), masks, progress=arguments.log_format == "text")
    facts = {"seconds": round(time.monotonic() - began, 1), "context": worker.info.max_model_len}
    logger.info("loaded", extra=facts)
    return worker


async def _serve(worker: "Worker", service: shared.Service, arguments: Namespace) -> None:
    from replique.inference.controller import Controller
    from replique.inference.metrics import WorkerMetrics
    from replique.inference.server import WorkerServer
    from replique.proto.worker_commands import MAX_COMMANDS_BYTES
    from replique.runtime.rpc import RpcServer

    service.registry.register(WorkerMetrics(worker))
    rpc = RpcServer(
        service.release_port(), service.security, service.announce_ready, MAX_COMMANDS_BYTES
    )
    tokenizer = "" if service.supervised else shared.tokenizer_digest(worker.tokenizer_source)
    controller = Controller(worker) if arguments.enable_control_routes else None
    server = WorkerServer(worker, rpc, arguments.stall_timeout, tokenizer, controller)
    gc.freeze()  # Full collections then skip gRPC's modules too.
    await server.start()
    await server.wait_for(service.stopping)
    await server.drain(arguments.drain_timeout, service.forced)
