"""The pool's settings. None of them changes a reply."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class PoolConfig:
    max_failovers: int = 2
    """Failovers allowed to one request. They are limited, since it may be crashing the workers."""
    failover_timeout: float = 5.0
    """Seconds that an interrupted request waits for a worker with its fingerprint."""
    worker_timeout: float = 10.0
    """Seconds of silence after which a worker's requests move to another."""
    control_timeout: float = 1800.0
    """Seconds that a worker has for an update, a pause or a sleep. Past them it counts as hung."""
    load_factor: float = 1.25
    """A worker is preferred for its cached prefixes until its load is this many times the mean."""
    tokenizer_digest: str = ""
    """Of the gateway's tokenizer. A worker with a different one is never used."""
    logprobs_mode: str = "raw_logprobs"
    """The gateway's. A worker that is too old for it is never used."""
