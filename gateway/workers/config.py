"""The pool's settings. None of them changes a reply."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class PoolConfig:
    max_failovers: int = 2
    """Times that one request may move after losing its worker. It may be what kills them."""
    failover_timeout: float = 5.0
    """Seconds that an interrupted request waits for a worker with its fingerprint."""
    worker_timeout: float = 10.0
    """Seconds of silence after which a worker's requests move to another."""
    load_factor: float = 1.25
    """How far above the mean load a worker may go for the sake of its prefix cache."""
    tokenizer_digest: str = ""
    """A worker that reports another is never used."""
