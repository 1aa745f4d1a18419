"""One gRPC call's requests, and their events on the way from the step loop to the wire."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from replique.core.request import GenerationRequest, TokenEvent
from replique.errors import RepliqueError, UnavailableError
from replique.proto.worker_conversions import event_weight

if TYPE_CHECKING:
    from replique.inference.worker import Worker

MAX_BACKLOG = 2**20
"""Tokens and alternatives that may wait for a caller who is not reading, before it is dropped."""

_MAX_EVENTS_PER_MESSAGE = 4096

logger = logging.getLogger(__name__)


class Connection:
    """Lives on the event loop. The step loop's thread only hands it one list a step."""

    def __init__(self, worker: "Worker", on_close: Callable[["Connection"], None]) -> None:
        self.end_reason = "the worker is shutting down"
        self._on_close = on_close
        self._loop = asyncio.get_running_loop()
        self._live: set[str] = set()
        self._steps: deque[tuple[list[TokenEvent], int]] = deque()
        self._backlog = 0
        self._news = asyncio.Event()
        self._finished = False
        self._channel = worker.connect(self._hand_over)

    @property
    def live(self) -> int:
        """Requests whose last event has not been taken."""
        return len(self._live)

    def submit(self, request: GenerationRequest) -> None:
        """Queue a request. A refusal becomes its only event."""
        request_id = request.request_id
        if self._finished:
            return
        try:
            self._channel.submit(request)
        except RepliqueError as error:
            self.refuse(request_id, error)
        except Exception:
            # One request must not end the stream that carries the others.
            logger.exception("request not queued", extra={"request_id": request_id})
            self.refuse(request_id, UnavailableError("the worker could not queue the request"))
        else:
            self._queued(request)

    def submit_together(self, requests: list[GenerationRequest]) -> None:
        """The step loop takes them in one turn, so it sends a shared constraint to a pod once."""
        if self._finished or not requests:
            return
        try:
            self._channel.submit(*requests)
        except Exception:  # None was queued. Each gets its own answer.
            for request in requests:
                self.submit(request)
        else:
            for request in requests:
                self._queued(request)

    def refuse(self, request_id: str, error: RepliqueError) -> None:
        self.abort(request_id)  # An id used twice ends both requests, since one event answers it.
        self._push([TokenEvent(request_id, error=error.with_traceback(None))])

    def abort(self, request_id: str) -> None:
        if request_id in self._live:
            self._live.remove(request_id)
            self._channel.abort(request_id)
            logger.debug("request aborted", extra={"request_id": request_id})

    async def take(self, timeout: float | None = None) -> list[TokenEvent] | None:
        """The events so far, which may be none after `timeout`; or None if no more will come."""
        if not self._steps and not self._finished:
            self._news.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout):
                    await self._news.wait()
        if self._finished and not self._steps:
            return None
        events: list[TokenEvent] = []
        while self._steps and len(events) < _MAX_EVENTS_PER_MESSAGE:
            step, weight = self._steps.popleft()
            events += step
            self._backlog -= weight
        self._live.difference_update(
            [event.request_id for event in events if event.finish_reason or event.error]
        )
        return events

    def wake(self) -> None:
        """Have a waiting `take` return now."""
        self._news.set()

    def finish(self) -> None:
        """Abort every request. Events that have arrived can still be taken."""
        if not self._finished:
            self._finished = True
            self._channel.close()
            self._live.clear()
            self._news.set()

    def close(self) -> None:
        self.finish()
        self._on_close(self)

    def _queued(self, request: GenerationRequest) -> None:
        self._live.add(request.request_id)
        facts = {"prompt_tokens": len(request.prompt_ids), "resumed": len(request.resume_ids)}
        logger.info("request queued", extra={"request_id": request.request_id, **facts})

    def _hand_over(self, events: list[TokenEvent]) -> None:
        with suppress(RuntimeError):  # The event loop has closed.
            self._loop.call_soon_threadsafe(self._push, events)

    def _push(self, events: list[TokenEvent]) -> None:
        if self._finished:
            return
        # A caller who keeps up pays nothing for the accounting.
        weight = sum(event_weight(event) for event in events) if self._steps else 0
        self._steps.append((events, weight))
        self._backlog += weight
        self._news.set()
        if self._backlog > MAX_BACKLOG:
            logger.warning("dropping a caller that does not read", extra={"requests": self.live})
            self.end_reason = "the caller fell too far behind; continue with resume_ids"
            self.finish()
