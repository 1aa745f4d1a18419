"""Scripted workers that take control calls, and a gateway in front of them."""

from contextlib import asynccontextmanager
from dataclasses import replace
from types import SimpleNamespace

import httpx
from prometheus_client import CollectorRegistry

from replique.core.adapters import Adapter
from replique.core.control import ControlState
from replique.errors import RequestError
from replique.frontend import Frontend
from replique.gateway.app import create_app
from replique.gateway.config import GatewayConfig
from replique.gateway.workers.config import PoolConfig
from replique.gateway.workers.pool import WorkerPool
from replique.runtime.rpc import Security
from tests.support.scripted_worker import until


def controlled(worker, **adapters):
    """Its fingerprint is the path that it last read, and an adapter's digest is its path."""

    def apply(state):
        if state.weights_path in worker.unreadable:
            raise RequestError("model_path", "cannot be read")
        if any(each.path in worker.unreadable for each in state.adapters):
            raise RequestError("lora_path", "cannot be read")
        if state.version > worker.info.control.version:
            read = tuple(replace(each, digest=each.path) for each in state.adapters)
            state = replace(state, weights_digest=state.weights_path, adapters=read)
            fingerprint = state.weights_path or worker.info.fingerprint
            worker.info = replace(worker.info, fingerprint=fingerprint, control=state)

    started = tuple(Adapter(name, path, path) for name, path in adapters.items())
    state = ControlState(adapters=started)
    worker.info = replace(worker.info, control=state, max_lora_rank=16, max_loras=4)
    worker.unreadable = set()
    worker.server._controller = SimpleNamespace(apply=apply, reset_cache=lambda: None)
    return worker


@asynccontextmanager
async def gateway(folder, workers, control_timeout=60, **settings):
    addresses = [each.address for each in workers]
    patient = PoolConfig(2, 60, 60, control_timeout)
    async with WorkerPool(addresses, Security(), CollectorRegistry(), patient) as pool:
        fleet = pool._fleet
        await until(lambda: len(fleet.current()) + len(fleet.behind()) == len(workers))
        config = GatewayConfig(**{"enable_control_routes": True, **settings})
        app = create_app(Frontend(folder, pool), config, control=pool.control)
        transport = httpx.ASGITransport(app)
        async with httpx.AsyncClient(transport=transport, base_url="http://test") as client:
            yield client
