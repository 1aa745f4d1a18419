"""`replique gateway MODEL --workers ADDRESS,... --host HOST --port PORT`"""

import asyncio
import gc
import json
import os
import resource
import sys
from argparse import Namespace
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from socket import socket
from typing import Any

from replique.cli import service as shared
from replique.cli.parser import Parser
from replique.core.vocabulary import TokenizerSource
from replique.errors import StartupError
from replique.gateway.config import GatewayConfig
from replique.gateway.workers.config import PoolConfig
from replique.runtime.discovery import join_address, listen_on
from replique.runtime.model_source import ModelSource
from replique.settings.flags import (
    Flag,
    addresses,
    build,
    count,
    number_between,
    port,
    seconds,
    whole_number,
)
from replique.settings.foreign import FOREIGN_FLAGS
from replique.settings.model import SOURCE_FLAGS, TEXT_FLAGS, frontend_config

_GATEWAY_DEFAULTS = GatewayConfig(model_names=())
_POOL_DEFAULTS = PoolConfig()

API_KEY = Flag("--api-key", "Require this key on all but /health.", variable="REPLIQUE_API_KEY")
HTTP_FLAGS = (
    Flag("--host", "The address to serve HTTP on.", default="127.0.0.1"),
    Flag("--port", "Its port; 0 takes any that is free.", port, 8000),
    API_KEY,
    shared.CONTROL_ROUTES,
    Flag("--allowed-origins", "Origins that browsers may call from, or *.", many=True),
    Flag("--max-body-bytes", "The largest request body.", count, _GATEWAY_DEFAULTS.max_body_bytes),
    Flag(
        "--max-concurrent-requests",
        "Requests that the gateways on a port hold at once; the rest get 429.",
        count,
        _GATEWAY_DEFAULTS.max_concurrent_requests,
    ),
    Flag(
        "--client-timeout",
        "Seconds that a client may stall while it sends or reads.",
        number_between(0.1),
        _GATEWAY_DEFAULTS.client_timeout,
    ),
)
API_FLAGS = (
    Flag("--served-model-name", "The names that requests use. Default: MODEL.", many=True),
    *TEXT_FLAGS,
    Flag(
        "--enable-prompt-tokens-details --enable-cache-report",
        "Report prefix cache hits in usage. They vary from one request to the next.",
        parse=None,
        default=False,
        setting="report_cached_tokens",
    ),
    Flag(
        "--return-sampling-mask",
        "Have /inference/v1/generate list the tokens that each token was drawn from.",
        parse=None,
        default=False,
    ),
)
POOL_FLAGS = (
    Flag(
        "--max-failovers",
        "Times that one request may move after losing its worker.",
        whole_number,
        _POOL_DEFAULTS.max_failovers,
    ),
    Flag(
        "--failover-timeout",
        "Seconds that an interrupted request waits for a worker with its fingerprint.",
        seconds,
        _POOL_DEFAULTS.failover_timeout,
    ),
    Flag(
        "--worker-timeout",
        "Seconds of silence after which a worker's requests move to another.",
        number_between(1),
        _POOL_DEFAULTS.worker_timeout,
    ),
    Flag(
        "--control-timeout",
        "Seconds that a worker has for an update, a pause or a sleep before it counts as hung.",
        number_between(0.1),
        _POOL_DEFAULTS.control_timeout,
    ),
    Flag(
        "--load-factor",
        "How far above the mean load a worker may go for the sake of its prefix cache.",
        number_between(1),
        _POOL_DEFAULTS.load_factor,
    ),
)
_WORKERS = Flag(
    "--workers",
    "Workers, as HOST:PORT,... A name may stand for many.",
    addresses,
    "127.0.0.1:50051",
)
# With several gateways, `serve` passes each their table and its row. Neither is in --help.
_SIBLING_FLAGS = (Flag("--siblings-fd", "", int), Flag("--sibling", "", int))


def add_arguments(parser: Parser) -> None:
    parser.add_model()
    parser.add_flags("HTTP API", (*HTTP_FLAGS, *API_FLAGS, *SOURCE_FLAGS))
    parser.add_flags("workers", (_WORKERS, *POOL_FLAGS))
    parser.add_flags("process", (*shared.PROCESS_FLAGS, *shared.RPC_CLIENT_FLAGS, *_SIBLING_FLAGS))
    parser.add_foreign_flags(FOREIGN_FLAGS)


def run(arguments: Namespace) -> int:
    check_flags(arguments)
    listen = join_address(arguments.host, arguments.port)
    with shared.service("gateway", arguments, listen) as service:
        service.warn_if_exposed(arguments.api_key, API_KEY, arguments.enable_control_routes)
        _allow_many_connections()
        # Waking the library's threads for each prompt's few new words adds half to the CPU time.
        os.environ["TOKENIZERS_PARALLELISM"] = "false"
        source = build(ModelSource, arguments)
        folder = source.model_folder(weights=False)
        service.run(_serve(service, folder, TokenizerSource.of(source, folder), arguments))
    return 0


def check_flags(arguments: Namespace) -> None:
    if arguments.return_sampling_mask and arguments.logprobs_mode != "processed_logprobs":
        raise StartupError("--return-sampling-mask needs --logprobs-mode processed_logprobs.")


def served_names(arguments: Namespace) -> tuple[str, ...]:
    return tuple(arguments.served_model_name or [arguments.model])


async def _serve(
    service: shared.Service, folder: Path, tokenizer: TokenizerSource, arguments: Namespace
) -> None:
    from replique.frontend import Frontend
    from replique.gateway.app import create_app
    from replique.gateway.protocol import http_server
    from replique.gateway.siblings import Siblings
    from replique.gateway.workers.pool import WorkerPool
    from replique.text.tokenizer import Tokenizer

    digest = "" if service.supervised else shared.tokenizer_digest(tokenizer)
    pool_config = build(PoolConfig, arguments, tokenizer_digest=digest)
    pool = WorkerPool(arguments.workers, service.security, service.registry, pool_config)
    frontend = Frontend(folder, pool, frontend_config(arguments), tokenizer=Tokenizer(*tokenizer))
    config = build(
        GatewayConfig,
        arguments,
        model_names=served_names(arguments),
        allowed_origins=_origins(arguments.allowed_origins or ()),
    )
    listeners, siblings = [service.listener], None
    if arguments.siblings_fd is not None:
        siblings = Siblings.from_file(arguments.siblings_fd, arguments.sibling)
        listeners.append(listen_on("127.0.0.1:0"))  # Where the others ask for its metrics.
        siblings.own["port"] = listeners[-1].getsockname()[1]
    # Under `serve`, wait for the grammar pods too. A lone gateway can serve without them.
    ready = pool.masks_available if service.supervised else lambda: True
    app = create_app(
        frontend,
        config,
        ready=ready,
        load=pool.load,
        control=pool.control,
        registry=service.registry,
        siblings=siblings,
    )

    async def announce() -> None:
        while not ready():
            await asyncio.sleep(0.05)
        service.announce_ready()

    sys.setswitchinterval(0.001)  # Streams must not wait long for the threads that tokenise.
    gc.set_threshold(20_000)  # At the usual 700, collecting doubles the time to parse a large body.
    gc.freeze()  # Full collections then skip everything that was imported.
    async with pool, asyncio.TaskGroup() as tasks:
        announcing = tasks.create_task(announce())
        await _serve_http(http_server(app, config), listeners, service, arguments.drain_timeout)
        announcing.cancel()


async def _serve_http(
    server: Any, listeners: list[socket], service: shared.Service, drain_timeout: float
) -> None:
    server.capture_signals = nullcontext

    async def stop_when_told() -> None:
        await service.stopping.wait()
        server.should_exit = True
        with suppress(TimeoutError):
            await asyncio.wait_for(service.forced.wait(), drain_timeout)
        for connection in list(server.server_state.connections):
            connection.transport.abort()  # Its request then ends as if the client had left.

    stopper = asyncio.create_task(stop_when_told())
    await server.serve(listeners)
    stopper.cancel()


def _origins(words: Sequence[str]) -> tuple[str, ...]:
    """Also reads vLLM's form, which is one JSON list."""
    with suppress(ValueError):
        if len(words) == 1 and isinstance(listed := json.loads(words[0]), list):
            return tuple(map(str, listed))
    return tuple(words)


def _allow_many_connections() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 2**20 if hard == resource.RLIM_INFINITY else hard
    with suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
