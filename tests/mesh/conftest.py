from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from replique.runtime.rpc import Security
from tests.support import mesh


@pytest.fixture(scope="session")
def secured(tiny_model, tmp_path_factory):
    """The three services started singly, with every protection on and the fullest logs."""
    cert, key = mesh.write_certificate(tmp_path_factory.mktemp("tls"), "IP:127.0.0.1")
    variables = {"REPLIQUE_RPC_SECRET": "between-services", "REPLIQUE_API_KEY": "for-clients"}
    logs = ("--log-format", "json", "--log-level", "debug")
    server, client = ("--rpc-tls-cert", cert, "--rpc-tls-key", key), ("--rpc-tls-ca", cert)
    options = {"wait": False, "variables": variables}
    with ExitStack() as stack:
        pod = stack.enter_context(mesh.start_grammar(*server, *logs, **options))
        worker = stack.enter_context(
            mesh.start_worker(tiny_model, pod, *mesh.LIGHT, *server, *client, *logs, **options)
        )
        gateway = stack.enter_context(
            mesh.start_gateway(tiny_model, worker, *client, *logs, **options)
        )
        pod.wait_ready()
        worker.wait_ready()
        mesh.wait_for_pods(worker, 1)
        mesh.wait_until_healthy(gateway)
        yield SimpleNamespace(
            pod=pod,
            worker=worker,
            gateway=gateway,
            security=Security("between-services", tls_ca=cert),
            headers={"Authorization": "Bearer for-clients"},
        )
