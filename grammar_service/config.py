"""A grammar pod's settings. None of them changes a mask."""

from dataclasses import dataclass, field

from replique.grammar_service.compiler.limits import Limits


@dataclass(frozen=True, slots=True)
class GrammarServiceConfig:
    limits: Limits = field(default_factory=Limits)
    redis_url: str | None = field(default=None, repr=False)
    """Where pods share their work: redis://:PASSWORD@HOST:PORT, or rediss:// for TLS."""
    redis_ttl: float = 86400.0
    """Seconds that an unused entry stays in Redis."""
    max_sessions: int = 65536
    """Open sessions, for all workers together. Further ones go to another pod."""
    session_bytes: int = 1 << 30
    """Memory for the open sessions' grammars and waiting calls. Past it, they go elsewhere."""
    max_vocabularies: int = 8
    """Vocabularies held at once. One that no worker uses makes room for a new one."""
    drain_timeout: float = 10.0
    """Seconds that workers get to move their sessions once the pod is told to stop."""
