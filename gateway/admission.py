"""Admission control: past a limit on open requests or buffered bodies, the answer is 429."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from replique.errors import OverloadedError
from replique.gateway.config import GatewayConfig
from replique.gateway.siblings import Siblings

_LARGEST_BODIES_HELD = 32


class Admission:
    """The limits hold for all the gateways on a port together."""

    def __init__(self, config: GatewayConfig, siblings: Siblings) -> None:
        self._max_requests = config.max_concurrent_requests
        self._max_bytes = _LARGEST_BODIES_HELD * config.max_body_bytes
        self._siblings = siblings

    @contextmanager
    def admit(self) -> Iterator[Callable[[int], None]]:
        """Count one open request. Call the yielded function with the size of each body chunk."""
        own, total, limit = self._siblings.own, self._siblings.total, self._max_requests
        if total("requests") >= limit:
            raise OverloadedError(f"The gateway is serving its limit of {limit} requests.")
        held = 0

        def reserve(size: int) -> None:
            nonlocal held
            if total("body_bytes") + size > self._max_bytes:
                raise OverloadedError("The gateway is holding too many large requests.")
            held += size
            own["body_bytes"] += size

        own["requests"] += 1
        try:
            yield reserve
        finally:
            own["requests"] -= 1
            own["body_bytes"] -= held
