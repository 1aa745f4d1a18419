"""The pod's end of one worker's stream, once the handshake is over."""

import asyncio
from collections.abc import Callable, Iterator

import grpc
from google.protobuf.message import DecodeError

from replique.constraints import GrammarSpec
from replique.errors import GrammarError, RequestError, UnavailableError
from replique.grammar_service.calls import MAX_DRAFT_TOKENS, Call, Failure, Outcome
from replique.grammar_service.compiler import GrammarCompiler
from replique.grammar_service.lane import SlowLane
from replique.grammar_service.sessions import SessionGroup
from replique.grammar_service.stats import Stats
from replique.grammar_service.wire import AnswerWriter
from replique.proto import grammar_pb2 as messages
from replique.proto.grammar_conversions import spec_from_message

HEARTBEAT_SECONDS = 0.5

_TURN_SECONDS = 0.005
"""After this long on one message, what is ready is sent and other workers get a turn."""
_MESSAGE_BYTES = 2**22
_MAX_REQUEST_ID_LENGTH = 256


class Connection:
    def __init__(
        self,
        context: grpc.aio.ServicerContext,
        slots: int,
        compiler: GrammarCompiler,
        lane: SlowLane,
        stats: Stats,
        prefetch: Callable[[GrammarSpec], None],
        max_sessions: int,
    ) -> None:
        self._context = context
        self._stats = stats
        self._max_sessions = max_sessions
        self._loop = asyncio.get_running_loop()
        max_draft = min(slots - 1, MAX_DRAFT_TOKENS)
        self._sessions = SessionGroup(compiler, lane, stats, self._defer, prefetch, max_draft)
        self._writer = AnswerWriter(slots)
        self._writing = asyncio.Lock()
        self._unsent: list[Outcome] = []
        self._stirred = asyncio.Event()
        self._spoke_at = 0.0
        self._draining = False

    async def serve(self) -> None:
        """Answer until the worker leaves. Raises `RequestError` if it breaks the protocol."""
        speaking = asyncio.create_task(self._speak_unasked())
        try:
            while (message := await self._context.read()) is not grpc.aio.EOF:
                if not message.HasField("calls"):
                    raise RequestError("kind", "only calls may follow the handshake")
                await self._answer(message.calls)
        finally:
            self._sessions.close_all()
            speaking.cancel()
            await asyncio.gather(speaking, return_exceptions=True)

    def drain(self) -> None:
        self._draining = True
        self._stirred.set()

    async def _answer(self, message: messages.Calls) -> None:
        entries = message.calls[:]
        entries.reverse()
        while entries:
            outcomes = self._sessions.answer(self._take_calls(entries), _TURN_SECONDS)
            self._unsent += outcomes
            # Waiting here also stops a worker that does not read from piling up answers.
            await (self._send() if self._unsent else asyncio.sleep(0))
        for session in message.closed:
            self._sessions.close(session)

    def _take_calls(self, entries: list[messages.Call]) -> Iterator[Call]:
        while entries:
            entry = entries.pop()
            if not entry.HasField("open") or self._open(entry.session, entry.open):
                yield Call(entry.session, entry.tokens[:], entry.draft[:], entry.max_forced)

    def _open(self, session: int, message: messages.Open) -> bool:
        self._sessions.close(session)
        try:
            if self._stats.sessions >= self._max_sessions:
                raise UnavailableError(f"the pod is at its limit of {self._max_sessions} sessions")
            spec = _parse_spec(message.spec)
        except (GrammarError, UnavailableError) as error:
            self._unsent.append(Failure(session, error))
            return False
        self._sessions.open(session, spec, message.request_id[:_MAX_REQUEST_ID_LENGTH])
        return True

    def _defer(self, finish: Callable[[], Outcome | None]) -> None:
        self._loop.call_soon_threadsafe(self._collect, finish)

    def _collect(self, finish: Callable[[], Outcome | None]) -> None:
        if outcome := finish():
            self._unsent.append(outcome)
            self._stirred.set()

    async def _speak_unasked(self) -> None:
        """Send the slow lane's answers, the notice to leave, and signs of life."""
        warned = False
        while True:
            beat = self._loop.call_later(HEARTBEAT_SECONDS, self._stirred.set)
            await self._stirred.wait()
            self._stirred.clear()
            beat.cancel()
            if self._draining and not warned:
                warned = True
                async with self._writing:
                    await self._context.write(messages.PodMessage(draining=messages.Draining()))
            if self._unsent or self._loop.time() - self._spoke_at > HEARTBEAT_SECONDS / 2:
                await self._send()

    async def _send(self) -> None:
        # Slots are assigned under the lock, so that they are written in the order they are read.
        async with self._writing:
            outcomes, self._unsent = iter(self._unsent), []
            size = _MESSAGE_BYTES
            while size >= _MESSAGE_BYTES:
                message, size = messages.PodMessage(), 0
                answers = message.answers
                answers.SetInParent()
                for outcome in outcomes:
                    if written := self._writer.write(outcome, answers):
                        self._stats.slot_writes += len(written)
                        size += sum(written)
                        if size >= _MESSAGE_BYTES:
                            break
                await self._context.write(message)
            self._spoke_at = self._loop.time()


def _parse_spec(serialised: bytes) -> GrammarSpec:
    try:
        return spec_from_message(messages.GrammarSpec.FromString(serialised))
    except DecodeError:
        raise GrammarError("spec", "is not a serialised GrammarSpec") from None
