"""Admission control: past a limit on open requests or buffered bodies, the answer is 429."""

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
        """Count one open request. Call the yielded function with the size of each body chunk."""
        if self.requests >= self._max_requests:
            raise OverloadedError(f"The gateway is serving its limit of {self.requests} requests.")
        held = 0

        def reserve(size: int) -> None:
            nonlocal held
            if self._bytes + size > self._max_bytes:
                raise OverloadedError("The gateway is holding too many large requests.")
            held += size
            self._bytes += size

        self.requests += 1
        try:
            yield reserve
        finally:
            self.requests -= 1
            self._bytes -= held
