"""Packs one step's calls to a pod into messages that keep to the protocol's limits."""

from collections.abc import Callable

from replique.core.constraints import GrammarSpec
from replique.errors import GrammarError
from replique.grammar_service.protocol.calls import Call
from replique.grammar_service.protocol.limits import (
    MAX_CALLS,
    MAX_REQUEST_ID_LENGTH,
    MAX_SPEC_BYTES,
    MAX_TOKENS,
)
from replique.grammar_service.protocol.wire import write_calls
from replique.proto import grammar_pb2 as messages
from replique.proto.grammar_conversions import spec_to_message

_OPEN_BYTES = 32
_MAX_OPEN_BYTES = 2**18
"""Apart from the specs. If they shared a limit, a large spec would leave room for few sessions."""


def serialise(spec: GrammarSpec) -> bytes | GrammarError:
    """A refusal is returned and not raised, so that it can be cached too."""
    try:
        serialised = spec_to_message(spec).SerializeToString()
    except GrammarError as error:
        return error.at(error.field)
    if len(serialised) > MAX_SPEC_BYTES:
        return GrammarError("grammar", f"is larger than {MAX_SPEC_BYTES} bytes; shorten it")
    return serialised


class Outbox:
    """Sends a message whenever one is full. Call `flush` for the rest."""

    def __init__(self, send: Callable[[messages.WorkerMessage], None]) -> None:
        self._send = send
        self._reset()

    def call(self, call: Call) -> None:
        self._make_room(call)
        self._add(call)

    def open(self, call: Call, spec: bytes, request_id: str) -> None:
        """A session's first call. Sessions of one message send an equal spec only once."""
        spec_bytes = self._spec_bytes + len(spec) * (spec not in self._specs)
        if spec_bytes > MAX_SPEC_BYTES or self._open_bytes > _MAX_OPEN_BYTES:
            self.flush()
        self._make_room(call)
        opens = self._message.calls.opens
        request_id = request_id[:MAX_REQUEST_ID_LENGTH].encode(errors="replace").decode()
        if (index := self._specs.setdefault(spec, len(opens))) == len(opens):
            opens.add(session=call.session, spec=spec, request_id=request_id)
            self._spec_bytes += len(spec)
        else:
            opens.add(session=call.session, same_spec_as=index, request_id=request_id)
        self._open_bytes += _OPEN_BYTES + len(request_id.encode())
        self._add(call)

    def close(self, session: int) -> None:
        if len(self._closed) == MAX_CALLS:
            self.flush()
        self._closed.append(session)

    def flush(self) -> None:
        if self._calls or self._closed:
            write_calls(self._calls, self._message.calls)
            self._message.calls.closed.extend(self._closed)
            self._send(self._message)
            self._reset()

    def _make_room(self, call: Call) -> None:
        tokens = self._tokens + len(call.tokens) + len(call.draft)
        if len(self._calls) == MAX_CALLS or tokens > MAX_TOKENS:
            self.flush()

    def _add(self, call: Call) -> None:
        self._calls.append(call)
        self._tokens += len(call.tokens) + len(call.draft)

    def _reset(self) -> None:
        self._message = messages.WorkerMessage()
        self._calls: list[Call] = []
        self._closed: list[int] = []
        self._specs: dict[bytes, int] = {}
        self._tokens = self._spec_bytes = self._open_bytes = 0
