"""Keeps one live stream to every grammar pod behind a list of addresses."""

import logging
import threading
import time
from collections.abc import Callable, Sequence

from replique.core.vocabulary import Vocabulary
from replique.grammar_service.protocol.calls import Outcome
from replique.inference.masks.stream import PodStream, StreamEnded
from replique.runtime.discovery import POLL_SECONDS, Endpoint, Resolver
from replique.runtime.rpc import Security

_WATCH_SECONDS = 0.25
_FIRST_RETRY_SECONDS = 0.05
_LAST_RETRY_SECONDS = 1.0
_HANDSHAKE_SECONDS = 30.0
"""Long enough for a busy pod to index a new vocabulary."""

logger = logging.getLogger(__name__)


class PodPool:
    """Reads each pod on a thread of its own. Two more threads poll DNS and drop silent pods.

    They call `on_outcomes` with what a stream answers. They call `on_change` when a stream begins,
    starts to drain or ends, and also a few times a second.
    """

    def __init__(
        self,
        addresses: Sequence[str],
        security: Security,
        vocabulary: Vocabulary,
        heartbeat_timeout: float,
        on_outcomes: Callable[[PodStream, list[Outcome]], None],
        on_change: Callable[[], None],
    ) -> None:
        self.last_error = f"none was found at {', '.join(addresses)}"
        """Why a pod was last lost or could not be reached."""
        self._resolver = Resolver(addresses)
        self._security = security
        self._vocabulary = vocabulary
        self._heartbeat_timeout = heartbeat_timeout
        self._on_outcomes = on_outcomes
        self._on_change = on_change
        self._listed: frozenset[Endpoint] = frozenset()
        self._readers: dict[Endpoint, threading.Thread] = {}
        self._streams: dict[Endpoint, PodStream] = {}
        self._closing = threading.Event()
        self._watcher = _start("grammar-pods", self._watch)
        # On its own thread, because a DNS look-up may hang.
        _start("grammar-names", self._poll_dns)

    def usable(self) -> list[PodStream]:
        """The streams that take new sessions."""
        streams = self._streams.copy().values()
        return [stream for stream in streams if stream.ready and not stream.leaving]

    def close(self) -> None:
        self._closing.set()
        self._watcher.join()

    def _poll_dns(self) -> None:
        while not self._closing.is_set():
            self._listed = self._resolver.resolve()
            self._closing.wait(POLL_SECONDS)

    def _watch(self) -> None:
        while not self._closing.wait(_WATCH_SECONDS):
            self._start_readers()
            self._drop_streams()
            self._on_change()
        for stream in self._streams.copy().values():
            stream.cancel("the worker is stopping")
        for reader in self._readers.values():
            reader.join()

    def _start_readers(self) -> None:
        self._readers = {pod: reader for pod, reader in self._readers.items() if reader.is_alive()}
        for endpoint in self._listed - self._readers.keys():
            self._readers[endpoint] = _start("grammar-pod", self._keep_stream, endpoint)

    def _drop_streams(self) -> None:
        # Leave an unlisted pod only for a listed one, since DNS may wrongly list none.
        replaceable = any(stream.endpoint in self._listed for stream in self.usable())
        for stream in self._streams.copy().values():
            limit = self._heartbeat_timeout if stream.ready else _HANDSHAKE_SECONDS
            if time.monotonic() - stream.received_at > limit:
                stream.cancel(f"it was silent for {limit:g} s")
            elif stream.leaving and not stream.sessions:
                stream.cancel("it left")
            elif replaceable and stream.endpoint not in self._listed:
                stream.leaving = True

    def _keep_stream(self, endpoint: Endpoint) -> None:
        pause, last_reason = _FIRST_RETRY_SECONDS, ""
        while endpoint in self._listed and not self._closing.is_set():
            stream = PodStream(endpoint, self._security, self._vocabulary)
            self._streams[endpoint] = stream
            try:
                if self._closing.is_set():
                    return
                stream.handshake()
                pause, last_reason = _FIRST_RETRY_SECONDS, ""
                self._read(stream)
            except StreamEnded as end:
                if str(end) != last_reason and not self._closing.is_set():
                    last_reason = str(end)
                    self._report(stream, last_reason)
            finally:
                stream.close()
                del self._streams[endpoint]
                self._on_change()
            self._closing.wait(pause)
            pause = min(2 * pause, _LAST_RETRY_SECONDS)

    def _read(self, stream: PodStream) -> None:
        logger.info("grammar pod ready", extra={"pod": stream.endpoint.address})
        self._on_change()
        for outcomes in stream.outcomes():
            if outcomes:
                self._on_outcomes(stream, outcomes)
            else:
                self._on_change()

    def _report(self, stream: PodStream, reason: str) -> None:
        address = stream.endpoint.address
        self.last_error = f"{address}: {reason}"
        level = logging.INFO if stream.leaving else logging.WARNING
        logger.log(level, "grammar pod unavailable", extra={"pod": address, "reason": reason})


def _start(name: str, target: Callable[..., None], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=target, args=arguments, name=name, daemon=True)
    thread.start()
    return thread
