"""One attempt to run a request on a worker. A failover starts another."""

from enum import Enum

from replique.core.events import EventQueue
from replique.core.request import TokenEvent
from replique.proto.worker_conversions import event_weight

MAX_UNREAD = 16_384
"""Tokens and top logprobs buffered for a slow client. Past this, the attempt is aborted, and the
request is resumed once the client has caught up."""


class Interruption(Enum):
    """Why an attempt ended before its request did."""

    LOST = "lost"
    """The worker died, hung or failed."""
    DRAINED = "drained"
    """The worker is shutting down."""
    UNREAD = "unread"
    """The client fell too far behind."""


class Attempt(EventQueue):
    """Buffers a worker's events until the request's task takes them."""

    __slots__ = ("_interruption", "_unread", "wire_id")

    def __init__(self, wire_id: str) -> None:
        super().__init__()
        self.wire_id = wire_id
        self._unread = 0
        self._interruption: Interruption | None = None

    def push(self, event: TokenEvent) -> bool:
        """Return whether there is room for more."""
        if self.events:
            self._unread += event_weight(event)
        else:
            self._unread = 0
            self.wake()
        self.events.append(event)
        return self._unread < MAX_UNREAD

    def interrupt(self, reason: Interruption) -> None:
        self._interruption = reason
        self.wake()

    async def take(self) -> TokenEvent | Interruption:
        while not self.events:
            if self._interruption:
                return self._interruption
            await self.woken()
        return self.pop()
