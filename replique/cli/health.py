"""`replique health TARGET`. Exits 0 if the service can serve, and 1 if not."""

import urllib.request
from argparse import Namespace
from http.client import HTTPException
from pathlib import Path

from replique.cli.parser import Parser
from replique.errors import UnavailableError
from replique.settings.flags import Flag, seconds

FLAGS = (
    Flag("--timeout", "Seconds to wait for the answer.", seconds, 5.0),
    Flag("--rpc-tls-ca", "The authority to trust, if the service speaks TLS.", Path),
)


def add_arguments(parser: Parser) -> None:
    parser.add_argument(
        "target", metavar="TARGET", help="A gateway's URL, or a worker's or a pod's HOST:PORT."
    )
    parser.add_flags("probe", FLAGS)


def run(arguments: Namespace) -> int:
    is_http = arguments.target.startswith(("http://", "https://"))
    if problem := (_probe_http if is_http else _probe_grpc)(arguments):
        raise UnavailableError(f"{arguments.target} is not serving ({problem}).")
    print("serving")
    return 0


def _probe_http(arguments: Namespace) -> str | None:
    url = arguments.target.rstrip("/").removesuffix("/health") + "/health"
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        direct.open(url, timeout=arguments.timeout).close()
    except (OSError, HTTPException, ValueError) as error:
        return str(getattr(error, "reason", error))
    return None


def _probe_grpc(arguments: Namespace) -> str | None:
    import grpc
    from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
    from grpc_health.v1.health_pb2_grpc import HealthStub

    from replique.runtime.rpc import Security, open_blocking_channel

    with open_blocking_channel(arguments.target, Security(tls_ca=arguments.rpc_tls_ca)) as channel:
        try:
            status = HealthStub(channel).Check(HealthCheckRequest(), arguments.timeout).status
        except grpc.RpcError as error:
            return error.code().name
    return None if status == HealthCheckResponse.SERVING else "it says so itself"
