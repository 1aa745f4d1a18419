"""A stream to a real pod, spoken message by message."""

import queue

import grpc
import pytest

from replique.grammar_service.protocol.calls import Call
from replique.grammar_service.protocol.version import GRAMMAR_VERSION
from replique.grammar_service.protocol.wire import write_calls
from replique.proto.grammar_conversions import spec_to_message, vocabulary_to_message
from replique.proto.grammar_pb2 import Calls, PodMessage, WorkerMessage
from tests.support.masks import (
    VOCABULARY,
)


class Stream:
    def __init__(self, channel, timeout=120):
        self._outbox = queue.SimpleQueue()
        method = channel.stream_stream(
            "/replique.grammar.v1.Grammar/Masks", response_deserializer=PodMessage.FromString
        )
        self.call = method(iter(self._outbox.get, None), timeout=timeout)

    def send(self, raw=None, **fields):
        self._outbox.put(WorkerMessage(**fields).SerializeToString() if raw is None else raw)

    def handshake(self, vocabulary=VOCABULARY, **fields):
        """Return whether the pod had to ask for the vocabulary."""
        self.send(hello=hello(vocabulary) | fields)
        asked = next(self.call).welcome.needs_vocabulary
        if asked:
            self.send(vocabulary=vocabulary_to_message(vocabulary))
            assert not next(self.call).welcome.needs_vocabulary
        return asked

    def ask(self, *calls):
        """The next message that is more than a sign of life."""
        message = Calls(opens=[call["open"] for call in calls if "open" in call])
        fields = ({name: call[name] for name in call.keys() - {"open"}} for call in calls)
        write_calls([Call(**{"tokens": ()} | each) for each in fields], message)
        self.send(calls=message)
        return next(message.answers for message in self.call if message.answers.ByteSize())

    def refusal(self):
        with pytest.raises(grpc.RpcError) as ending:
            list(self.call)
        return ending.value.code().name, ending.value.details()

    def close(self):
        self.call.cancel()
        self._outbox.put(None)


def hello(vocabulary=VOCABULARY):
    return {"grammar_version": GRAMMAR_VERSION, "vocabulary_digest": vocabulary.digest, "slots": 64}


def opening(session, spec, **fields):
    serialised = spec if isinstance(spec, bytes) else spec_to_message(spec).SerializeToString()
    message = {"session": session, "spec": serialised, "request_id": "ticket-7"}
    return {"session": session, "open": message, **fields}
