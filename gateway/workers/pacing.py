"""Write coalescing: a busy gateway sends clients several tokens at a time, to keep up."""

import asyncio
import time
from collections.abc import Callable
from typing import Generic, NoReturn, TypeVar

_TURNS_TO_SOCKET = 2
"""Event loop iterations that a delivered token needs: one to be detokenised, one to be written."""
_SHORTEST_PAUSE_SECONDS = 0.001  # The resolution of the loop's timers.
_LONGEST_PAUSE_SECONDS = 0.02

_Message = TypeVar("_Message")


class Pacer(Generic[_Message]):
    """Delivers a worker's messages in batches. After a slow batch it pauses, so that more queue up.

    A write to a client costs the same for one token as for several. Without the pause, gRPC would
    supply one message for each round of writes however many were waiting, and fall ever behind.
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
            if (busy := time.monotonic() - began) > _SHORTEST_PAUSE_SECONDS:
                pause = max(busy / 4, _SHORTEST_PAUSE_SECONDS)
                await asyncio.sleep(min(pause, _LONGEST_PAUSE_SECONDS))
