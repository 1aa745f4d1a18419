"""One stream to one grammar pod, from its handshake to its end."""

import queue
import time
from collections.abc import Iterator

import grpc

from replique.core.vocabulary import Vocabulary
from replique.grammar_service.protocol.calls import MAX_DRAFT_TOKENS, Outcome
from replique.grammar_service.protocol.version import GRAMMAR_VERSION
from replique.grammar_service.protocol.wire import AnswerReader
from replique.proto import grammar_pb2 as messages
from replique.proto.grammar_conversions import vocabulary_to_message
from replique.proto.grammar_pb2_grpc import GrammarStub
from replique.runtime.discovery import Endpoint
from replique.runtime.rpc import Security, open_blocking_channel

SLOTS = MAX_DRAFT_TOKENS + 1


class StreamEnded(Exception):
    """Its message gives the cause."""


class PodStream:
    """Read and closed by one thread; `send` and `cancel` are safe from any.

    It uses blocking gRPC because all `grpc.aio` loops of a process share one poller, so masks
    would queue behind the tokens that the worker is sending.
    """

    def __init__(self, endpoint: Endpoint, security: Security, vocabulary: Vocabulary) -> None:
        self.endpoint = endpoint
        self.ready = False
        """The handshake is over and the stream has not ended."""
        self.leaving = False
        """The pod is draining, or DNS no longer lists it."""
        self.received_at = time.monotonic()
        self.sessions: set[int] = set()
        self.chosen_at = 0.0
        self.full_until = 0.0
        self._vocabulary = vocabulary
        self._reason = ""
        # Bounded by the protocol, since a session has at most one unanswered call.
        self._outbox: queue.SimpleQueue[messages.WorkerMessage | None] = queue.SimpleQueue()
        self._channel = open_blocking_channel(endpoint, security)
        self._call = GrammarStub(self._channel).Masks(
            iter(self._outbox.get, None), metadata=security.metadata
        )

    def handshake(self) -> None:
        """Agree on the grammar version and the vocabulary, or raise `StreamEnded`."""
        hello = messages.Hello(
            grammar_version=GRAMMAR_VERSION,
            vocabulary_digest=self._vocabulary.digest,
            slots=SLOTS,
        )
        self.send(messages.WorkerMessage(hello=hello))
        while self._welcome().needs_vocabulary:
            self.send(messages.WorkerMessage(vocabulary=vocabulary_to_message(self._vocabulary)))
        self.ready = True

    def outcomes(self) -> Iterator[list[Outcome]]:
        """Yield each message's outcomes (none when it sets `leaving`), until `StreamEnded`."""
        reader = AnswerReader(SLOTS, len(self._vocabulary))
        while True:
            message = self._receive()
            try:
                outcomes = reader.read(message.answers)
            except ValueError as error:
                raise StreamEnded(f"it broke the protocol: {error}") from error
            if message.HasField("draining"):
                self.leaving = True
                yield []
            elif outcomes:
                yield outcomes

    def send(self, message: messages.WorkerMessage) -> None:
        self._outbox.put(message)

    def cancel(self, reason: str) -> None:
        """Make the reading thread raise `StreamEnded(reason)`."""
        self.ready = False
        self._reason = self._reason or reason
        self._call.cancel()

    def close(self) -> None:
        self.cancel("the stream was closed")
        self._outbox.put(None)
        self._channel.close()

    def _welcome(self) -> messages.Welcome:
        welcome = self._receive().welcome
        if welcome.grammar_version != GRAMMAR_VERSION:
            raise StreamEnded(
                f"it has grammar version {welcome.grammar_version!r} and this worker has "
                f"{GRAMMAR_VERSION!r}; run the same release on both"
            )
        return welcome

    def _receive(self) -> messages.PodMessage:
        try:
            message = next(self._call, None)
        except grpc.RpcError as error:
            raise StreamEnded(self._reason or error.details() or error.code().name) from error
        if message is None:
            raise StreamEnded("it ended the stream")
        self.received_at = time.monotonic()
        return message
