"""One request's events, between the code that receives them and the task that reads them."""

import asyncio
from collections import deque

from replique.core.request import TokenEvent


class TokenRun:
    """Consecutive events that have tokens, on their way to being one."""

    __slots__ = ("_first", "_last", "_logprobs", "_token_ids")

    def __init__(self, first: TokenEvent) -> None:
        self._first = self._last = first
        self._token_ids, self._logprobs = [*first.token_ids], [*first.logprobs]

    def add(self, event: TokenEvent) -> None:
        self._token_ids += event.token_ids
        if event.logprobs:
            self._logprobs += event.logprobs
        self._last = event

    def merged(self) -> TokenEvent:
        first, event = self._first, self._last
        event.token_ids, event.logprobs = self._token_ids, self._logprobs
        event.prompt_logprobs, event.queue_seconds = first.prompt_logprobs, first.queue_seconds
        return event


class EventQueue:
    """Unread token events are merged: several tokens cost a reader little more than one does."""

    __slots__ = ("_waiter", "events", "gathered")

    def __init__(self) -> None:
        self.events: deque[TokenEvent] = deque()
        """After adding to it, `wake` the reader, now or later."""
        self.gathered: TokenRun | None = None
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
        run = TokenRun(first)
        while events and events[0].token_ids:
            run.add(events.popleft())
        return run.merged()
