"""Starts a large call's requests in waves, so that its first step need not wait for them all."""

import asyncio
from collections.abc import Callable

_WAVE, _WAVE_SECONDS = 64, 0.012
"""Submitting a wave takes about half that time. The rest leaves the GIL to the step loop."""


class Waves:
    """Runs on the background loop only.

    `pause()` blocks until all waves have started, so on a caller's own loop it would deadlock.
    """

    def __init__(self) -> None:
        self._starting: set[asyncio.Event] = set()

    async def start(self, count: int, start_one: Callable[[], None]) -> None:
        self._starting.add(started := asyncio.Event())
        try:
            for index in range(count):
                if index and index % _WAVE == 0:
                    await asyncio.sleep(_WAVE_SECONDS)
                start_one()
        finally:
            self._starting.remove(started)
            started.set()

    async def all_started(self) -> None:
        for started in list(self._starting):
            await started.wait()
        await asyncio.sleep(0)  # The last wave's tasks have yet to reach the worker.
