"""The gateway's workers as one `TokenStream`: discovery, routing and exact failover."""

from replique.gateway.workers.config import PoolConfig
from replique.gateway.workers.pool import WorkerPool

__all__ = ["PoolConfig", "WorkerPool"]
