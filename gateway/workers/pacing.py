"""Write coalescing: a busy gateway sends clients several tokens at a time, to keep up."""

import asyncio
import time
from collections.abc import Callable
from typing import Generic, NoReturn, TypeVar

_TURNS_TO_SOCKET = 2
"""Event loop iterations that a delivered token needs: one to be detokenised, one to be written."""
_SHORTEST_PAUSE_SECONDS = 0.001  # The resolution of the loop's timers.
_LONGEST_PAUSE_SECONDS = 0.05

_Message = TypeVar("_Message")


class Pacer(Generic[_Message]):
    """Delivers a worker's messages in batches. After a slow batch it pauses, so that more queue up.

    A write to a client costs the same for one token as for several. Without the pause, gRPC would
    supply one message for each round of writes however many were waiting, and fall ever behind.
    """

    def __init__(self, deliver: Callable[[list[_Message]], None]) -> None:
        self._deliver = deliver
        self._messages: list[_Message] = []
        self._has_messages = asyncio.Event()

    def put(self, message: _Message) -> None:
        self._messages.append(message)
        self._has_messages.set()

    def flush(self) -> None:
        messages, self._messages = self._messages, []
        self._has_messages.clear()
        if messages:
            self._deliver(messages)

    async def run(self) -> NoReturn:
        while True:
            await self._has_messages.wait()
            began = time.monotonic()
            self.flush()
            for _ in range(_TURNS_TO_SOCKET):
                await asyncio.sleep(0)
            if (busy := time.monotonic() - began) > _SHORTEST_PAUSE_SECONDS:
                await _pause(busy)


async def _pause(busy: float) -> None:
    """It goes on while the gateway has other work, or new requests would wait behind the writes."""
    pause = min(max(busy / 4, _SHORTEST_PAUSE_SECONDS), _LONGEST_PAUSE_SECONDS)
    latest = time.monotonic() + min(4 * busy, _LONGEST_PAUSE_SECONDS) - pause
    while True:
        cpu_before = time.process_time()
        await asyncio.sleep(pause)
        if time.process_time() - cpu_before < pause / 2 or time.monotonic() > latest:
            return
