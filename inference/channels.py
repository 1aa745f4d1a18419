"""Where callers' threads meet the loop's: requests go into an inbox, and events out to sinks."""

import logging
import threading
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field

from replique.core.request import GenerationRequest, TokenEvent
from replique.errors import OverloadedError, RequestError, UnavailableError
from replique.inference.config import WorkerConfig
from replique.inference.scheduling.sequence import Sequence, StepEvents

logger = logging.getLogger(__name__)

Sink = Callable[[list[TokenEvent]], None]
Admit = Callable[[GenerationRequest], Sequence]
"""Checks a request, and makes its sequence."""


@dataclass(slots=True)
class Inbox:
    """What other threads have left for the loop's thread."""

    added: list[Sequence] = field(default_factory=list)
    aborted: list[Sequence] = field(default_factory=list)
    jobs: list[tuple[Callable[[], None], Future[None]]] = field(default_factory=list)


class Channel:
    """One caller's requests. Its methods are safe from any thread."""

    def __init__(self, channels: "Channels", admit: Admit, sink: Sink) -> None:
        self._channels, self._admit = channels, admit
        self.sink = sink
        self.live: dict[str, Sequence] = {}

    def submit(self, *requests: GenerationRequest) -> None:
        """Queue all of the requests, or raise and queue none."""
        self._channels.add(self, [self._admit(request) for request in requests])

    def abort(self, request_id: str) -> None:
        self._channels.abort(self, request_id)

    def close(self) -> None:
        for request_id in list(self.live):
            self.abort(request_id)


class Channels:
    """Every live sequence, and whose it is. Its methods are safe from any thread."""

    def __init__(self, config: WorkerConfig) -> None:
        self._config = config
        self._lock = threading.Lock()
        self._owners: dict[Sequence, Channel] = {}
        self._inbox = Inbox()
        self.wake = threading.Event()
        """Set when the loop has something to do."""
        self.stopped = False
        self.failure: BaseException | None = None

    @property
    def live_count(self) -> int:
        return len(self._owners)

    def add(self, channel: Channel, added: list[Sequence]) -> None:
        sequences = {sequence.request.request_id: sequence for sequence in added}
        with self._lock:
            self.check_serving()
            if len(sequences) < len(added) or not channel.live.keys().isdisjoint(sequences):
                raise RequestError("request_id", "is already in use")
            queue = self._config.max_queued_requests
            places = self._config.max_num_seqs + (queue or 0)
            if queue is not None and len(self._owners) + len(added) > places:
                raise OverloadedError(f"The queue of {queue} requests is full; try again shortly.")
            channel.live.update(sequences)
            self._owners.update(dict.fromkeys(added, channel))
            self._inbox.added += added
        self.wake.set()

    def abort(self, channel: Channel, request_id: str) -> None:
        with self._lock:
            if sequence := channel.live.pop(request_id, None):
                del self._owners[sequence]
                self._inbox.aborted.append(sequence)
        self.wake.set()

    def add_job(self, job: Callable[[], None]) -> Future[None]:
        done: Future[None] = Future()
        with self._lock:
            self.check_serving()
            self._inbox.jobs.append((job, done))
        self.wake.set()
        return done

    def take_inbox(self) -> Inbox:
        with self._lock:
            inbox, self._inbox = self._inbox, Inbox()
        return inbox

    def taken(self) -> set[Sequence]:
        """The live sequences that have left the inbox."""
        with self._lock:
            return self._owners.keys() - self._inbox.added

    def report(self, events: StepEvents) -> None:
        outboxes: dict[Channel, list[TokenEvent]] = defaultdict(list)
        with self._lock:
            for sequence, event in events:
                if channel := self._owners.get(sequence):  # Otherwise it was just aborted.
                    outboxes[channel].append(event)
                    if event.finish_reason or event.error:
                        del self._owners[sequence], channel.live[event.request_id]
        for channel, outbox in outboxes.items():
            try:
                channel.sink(outbox)
            except Exception:  # Its event loop may have closed. Other callers must go on.
                logger.exception("A caller cannot take its tokens, so its requests are aborted")
                channel.close()

    def check_serving(self) -> None:
        if self.stopped:
            raise self._unavailable()

    def stop(self) -> None:
        """Fail every live sequence, and take no more."""
        with self._lock:
            self.stopped = True
            live = list(self._owners)
        self.wake.set()
        error = self._unavailable()
        self.report([(each, TokenEvent(each.request.request_id, error=error)) for each in live])

    def _unavailable(self) -> UnavailableError:
        return UnavailableError(f"The worker has stopped: {self.failure or 'it was shut down'}")
