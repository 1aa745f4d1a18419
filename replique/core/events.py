"""One request's events, between the code that receives them and the task that reads them."""

import asyncio
from collections import deque

from replique.core.request import TokenEvent


class EventQueue:
    """Unread token events are merged: several tokens cost a reader little more than one does."""

    __slots__ = ("_waiter", "events", "gathered")

    def __init__(self) -> None:
        self.events: deque[TokenEvent] = deque()
        """After adding to it, `wake` the reader, now or later."""
        self.gathered: list[int] = []
        """Tokens that the receiver holds back, for a reader who wants only the whole output."""
        self._waiter: asyncio.Future[None] | None = None

    def wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

    def woken(self) -> asyncio.Future[None]:
        self._waiter = asyncio.get_running_loop().create_future()
        return self._waiter

    def pop(self) -> TokenEvent:
        events = self.events
        first = events.popleft()
        if not (events and first.token_ids and events[0].token_ids):
            return first
        token_ids, logprobs = [*first.token_ids], [*first.logprobs]
        while events and events[0].token_ids:
            last = events.popleft()
            token_ids += last.token_ids
            logprobs += last.logprobs
        last.token_ids, last.logprobs = token_ids, logprobs
        last.prompt_logprobs, last.queue_seconds = first.prompt_logprobs, first.queue_seconds
        return last
