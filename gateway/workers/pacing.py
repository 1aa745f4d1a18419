"""Keeps a busy gateway level with its worker, by writing to each stream less often."""

import asyncio
import time
from collections.abc import Callable
from typing import Generic, NoReturn, TypeVar

_TURNS_TO_SOCKET = 2
"""Turns of the event loop in which a delivered token is read as text, and then written."""
_SHORTEST_REST_SECONDS = 0.001  # The resolution of the loop's timers.
_LONGEST_REST_SECONDS = 0.02

_Message = TypeVar("_Message")


class Pacer(Generic[_Message]):
    """Delivers messages in rounds, and after a long round rests so that more can be read.

    A write to a client costs the same for one token as for several. Without the rest, gRPC would
    yield one message a round however many were waiting, and the backlog would only grow.
    """

    def __init__(self, deliver: Callable[[_Message], None]) -> None:
        self._deliver = deliver
        self._messages: list[_Message] = []
        self._has_messages = asyncio.Event()

    def put(self, message: _Message) -> None:
        self._messages.append(message)
        self._has_messages.set()

    def flush(self) -> None:
        messages, self._messages = self._messages, []
        self._has_messages.clear()
        for message in messages:
            self._deliver(message)

    async def run(self) -> NoReturn:
        while True:
            await self._has_messages.wait()
            began = time.monotonic()
            self.flush()
            for _ in range(_TURNS_TO_SOCKET):
                await asyncio.sleep(0)
            if (busy := time.monotonic() - began) > _SHORTEST_REST_SECONDS:
                rest = max(busy / 4, _SHORTEST_REST_SECONDS)
                await asyncio.sleep(min(rest, _LONGEST_REST_SECONDS))
