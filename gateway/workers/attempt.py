"""One attempt to run a request on a worker. A failover starts another."""

import asyncio
from collections import deque
from collections.abc import Sequence
from enum import Enum
from itertools import chain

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


class Attempt:
    """Buffers a worker's events until the request's task takes them."""

    __slots__ = ("_events", "_interruption", "_unread", "_waiter", "wire_id")

    def __init__(self, wire_id: str) -> None:
        self.wire_id = wire_id
        self._events: deque[TokenEvent] = deque()
        self._unread = 0
        self._interruption: Interruption | None = None
        self._waiter: asyncio.Future[None] | None = None

    def push(self, event: TokenEvent) -> bool:
        """Return whether there is room for more."""
        if self._events:
            self._unread += event_weight(event)
        self._events.append(event)
        self._wake()
        return self._unread < MAX_UNREAD

    def interrupt(self, reason: Interruption) -> None:
        self._interruption = reason
        self._wake()

    async def take(self) -> TokenEvent | Interruption:
        """The next event. Queued token events are merged, so that a busy gateway catches up."""
        events = self._events
        while not events:
            if self._interruption:
                return self._interruption
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        event = events.popleft()
        if events and event.token_ids:
            run = [event]
            while events and events[0].token_ids:
                run.append(events.popleft())
            event = _merge(run)
        if not events:
            self._unread = 0
        return event

    def _wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)


def _merge(run: Sequence[TokenEvent]) -> TokenEvent:
    merged = run[-1]
    merged.token_ids = tuple(chain.from_iterable(event.token_ids for event in run))
    merged.logprobs = tuple(chain.from_iterable(event.logprobs for event in run))
    merged.prompt_logprobs = run[0].prompt_logprobs
    merged.queue_seconds = run[0].queue_seconds
    return merged
