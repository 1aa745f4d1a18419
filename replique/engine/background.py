"""An event loop on a thread of its own, so that blocking calls work wherever they are made."""

import asyncio
import threading
from collections.abc import AsyncGenerator, Coroutine, Generator
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from typing import Any, TypeVar

from replique.errors import UnavailableError

Value = TypeVar("Value")

SHUT_DOWN = "This model has been shut down."


class BackgroundLoop:
    """Safe from any thread, even one that runs its own event loop, as in a notebook."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._closing = asyncio.Event()
        self._lock = threading.RLock()  # A dropped stream may close itself while this is held.
        self._closed = False
        self._thread = threading.Thread(target=self._serve, name="replique-engine", daemon=True)
        self._thread.start()

    def run(self, work: Coroutine[Any, Any, Value]) -> Value:
        """Wait for the result. If the wait is interrupted, the work is cancelled."""
        future = self._start(work)
        try:
            return future.result()
        except CancelledError:
            raise UnavailableError(SHUT_DOWN) from None
        finally:
            future.cancel()

    def iterate(self, items: AsyncGenerator[Value, None]) -> Generator[Value, None, None]:
        """A blocking iterator over `items`. Leaving it early closes them."""
        stepping = asyncio.Lock()  # `close` must wait for an interrupted step to unwind.

        async def step() -> Value | None:
            async with stepping:
                return await anext(items, None)

        async def close() -> None:
            async with stepping:
                await items.aclose()

        try:
            while (item := self.run(step())) is not None:
                yield item
        finally:
            # No waiting: the garbage collector may be doing this on the loop's own thread.
            with suppress(UnavailableError):
                self._start(close())

    def close(self) -> None:
        """Cancel what still runs."""
        with self._lock:
            self._closed = True
            self._loop.call_soon_threadsafe(self._closing.set)
        self._thread.join()

    def _start(self, work: Coroutine[Any, Any, Value]) -> Future[Value]:
        with self._lock:
            if self._closed:
                work.close()
                raise UnavailableError(SHUT_DOWN)
            return asyncio.run_coroutine_threadsafe(work, self._loop)

    def _serve(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._closing.wait())
