"""`replique serve MODEL`: the three services as processes of one machine."""

import json
import secrets
import shlex
import socket
from argparse import Namespace
from tempfile import TemporaryFile

from replique.cli.gateway import API_FLAGS, HTTP_FLAGS, POOL_FLAGS, check_flags, served_names
from replique.cli.grammar import POD_FLAGS
from replique.cli.parser import Parser
from replique.cli.service import CONTROL_ROUTES, DRAIN_TIMEOUT, LOG_FLAGS, RPC_SECRET
from replique.cli.supervisor import Supervisor
from replique.cli.worker import STALL_TIMEOUT
from replique.errors import StartupError
from replique.gateway.siblings import ROW
from replique.inference.config import PoolingFlags
from replique.inference.models.pooling_kind import pooling_kind
from replique.runtime.build_caches import use_build_caches
from replique.runtime.discovery import join_address, listen_on
from replique.runtime.host import available_cpus
from replique.runtime.hub import read_json
from replique.runtime.model_source import ModelSource
from replique.settings.flags import Flag, address, build, command_line, count, secret_variables
from replique.settings.foreign import FOREIGN_FLAGS
from replique.settings.model import ENGINE_FLAGS, MODEL_FLAGS, SOURCE_FLAGS

_PROCESS_FLAGS = (*LOG_FLAGS, DRAIN_TIMEOUT, RPC_SECRET)
_METRICS_FLAGS = (
    Flag("--worker-metrics-listen", "Serve the worker's own metrics on this HOST:PORT.", address),
    Flag(
        "--grammar-metrics-listen",
        "Serve the grammar pods' metrics on this HOST:PORT and the next ports.",
        address,
    ),
)
_GRAMMAR_PODS = Flag(
    "--grammar-pods", "Grammar processes. Default: 2 with 8 CPUs or more, else 1.", count
)
_GATEWAYS = Flag("--gateways", "Gateway processes, which share the port.", count, 1)
FLAGS_BY_SERVICE = {
    "grammar": POD_FLAGS,
    "worker": (*MODEL_FLAGS, *ENGINE_FLAGS, STALL_TIMEOUT, CONTROL_ROUTES),
    "gateway": (*HTTP_FLAGS, *API_FLAGS, *POOL_FLAGS, *SOURCE_FLAGS),
}


def add_arguments(parser: Parser) -> None:
    parser.add_model()
    parser.add_flags("HTTP API", (*HTTP_FLAGS, *API_FLAGS))
    parser.add_flags("model", MODEL_FLAGS)
    parser.add_flags("engine", (*ENGINE_FLAGS, STALL_TIMEOUT))
    parser.add_flags("grammar", (_GRAMMAR_PODS, *POD_FLAGS))
    parser.add_flags("processes", (_GATEWAYS, *_PROCESS_FLAGS, *_METRICS_FLAGS, *POOL_FLAGS))
    parser.add_foreign_flags(FOREIGN_FLAGS)


def run(arguments: Namespace) -> int:
    check_flags(arguments)
    if arguments.gateways > 1 and arguments.enable_control_routes:
        raise StartupError(
            f"{CONTROL_ROUTES.name} needs {_GATEWAYS.name} 1, since a request could reach a "
            "gateway that has not yet heard of a change; drop one of the two flags."
        )
    public = _public_listeners(arguments.host, arguments.port, arguments.gateways)
    arguments.port = public[0].getsockname()[1]
    # Any user of the machine can reach loopback, so the services always need a secret.
    arguments.rpc_secret = arguments.rpc_secret or secrets.token_urlsafe()
    use_build_caches(private=arguments.disable_disk_cache)
    arguments.disable_disk_cache = False  # The children inherit our cache folder; we remove it.

    pod_count = arguments.grammar_pods or (2 if available_cpus() >= 8 else 1)
    worker, *pods = (listen_on("127.0.0.1:0") for _ in range(1 + pod_count))
    worker_address, *pod_addresses = (join_address(*end.getsockname()) for end in (worker, *pods))
    model = f"--model={arguments.model}"
    with Supervisor(arguments.drain_timeout) as supervisor, TemporaryFile() as siblings:
        siblings.truncate(arguments.gateways * ROW.itemsize)

        def start(name: str, listener: socket.socket, *words: str, number: int = 0) -> None:
            flags = (*FLAGS_BY_SERVICE[name], *_PROCESS_FLAGS)
            line = [*words, *command_line(flags, arguments)]
            if metrics := vars(arguments).get(f"{name}_metrics_listen"):
                host, _, port = metrics.rpartition(":")
                line.append(f"--metrics-listen={host}:{int(port) and int(port) + number}")
            files = [siblings.fileno()] if name == "gateway" and arguments.gateways > 1 else []
            if files:
                line += f"--siblings-fd={files[0]}", f"--sibling={number}"
            supervisor.start(name, line, listener, secret_variables(flags, arguments), files)

        for number, pod in enumerate(pods):
            start("grammar", pod, f"--listen={pod_addresses[number]}", number=number)
        grammar = f"--grammar={','.join(pod_addresses)}"
        start("worker", worker, model, f"--listen={worker_address}", grammar)
        for number, listener in enumerate(public):
            start("gateway", listener, model, f"--workers={worker_address}", number=number)
        supervisor.watch(on_ready=lambda: print(_banner(arguments), flush=True))
    return 0


def _public_listeners(host: str, port: int, gateways: int) -> list[socket.socket]:
    """A socket for each gateway. From a shared one, the first to wake would take most of a burst.

    The port is first taken alone, since SO_REUSEPORT would join another server's without an error.
    """
    with listen_on(join_address(host, port)) as alone:
        address = join_address(host, alone.getsockname()[1])
        if gateways == 1:
            return [alone.dup()]
    return [listen_on(address, reuse_port=True) for _ in range(gateways)]


def _pools(arguments: Namespace) -> bool:
    """Once the worker has started, its files are here and have been checked."""
    folder = build(ModelSource, arguments).model_folder(weights=False)
    config = read_json(folder / "config.json") | (arguments.hf_overrides or {})
    flags = PoolingFlags(arguments.runner, arguments.convert, arguments.pooler_config)
    return pooling_kind(folder, config, flags).kind is not None


def _banner(arguments: Namespace) -> str:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(arguments.host, arguments.host)
    url = f"http://{join_address(host, arguments.port)}"
    message = {"role": "user", "content": "Why is the sky blue?"}
    route, body = "/v1/chat/completions", {"messages": [message], "max_tokens": 64}
    if _pools(arguments):
        route, body = "/pooling", {"input": message["content"]}
    body = {"model": served_names(arguments)[0], **body}
    key = '-H "Authorization: Bearer $REPLIQUE_API_KEY" ' if arguments.api_key else ""
    return (
        f"\nServing {body['model']} at {url}\n\nTry it:\n"
        f"  curl {url}{route} {key}-H 'Content-Type: application/json' \\\n"
        f"    -d {shlex.quote(json.dumps(body))}\n"
    )
