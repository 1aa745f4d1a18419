"""Bounds what the gateway holds at once, so that overload costs a 429 and no memory."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from replique.errors import OverloadedError
from replique.gateway.config import GatewayConfig

_LARGEST_BODIES_HELD = 32


class Admission:
    def __init__(self, config: GatewayConfig) -> None:
        self._max_requests = config.max_concurrent_requests
        self._max_bytes = _LARGEST_BODIES_HELD * config.max_body_bytes
        self.requests = 0
        self._bytes = 0

    @contextmanager
    def admit(self) -> Iterator[Callable[[int], None]]:
        """Hold a place for one request. The function yielded holds bytes of its body too."""
        if self.requests >= self._max_requests:
            raise OverloadedError(f"The gateway is serving its limit of {self.requests} requests.")
        held = 0

        def hold(size: int) -> None:
            nonlocal held
            if self._bytes + size > self._max_bytes:
                raise OverloadedError("The gateway is holding too many large requests.")
            held += size
            self._bytes += size

        self.requests += 1
        try:
            yield hold
        finally:
            self.requests -= 1
            self._bytes -= held
