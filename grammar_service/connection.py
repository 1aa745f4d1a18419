"""The pod's end of one worker's stream, once the handshake is over."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterator

import grpc
from google.protobuf.message import DecodeError

from replique.core.constraints import GrammarSpec
from replique.errors import GrammarError, RequestError, UnavailableError
from replique.grammar_service.compiler import GrammarCompiler
from replique.grammar_service.protocol.calls import MAX_DRAFT_TOKENS, Call, Failure, Outcome
from replique.grammar_service.protocol.wire import AnswerWriter, read_calls
from replique.grammar_service.scheduler import JobScheduler
from replique.grammar_service.sessions import SessionGroup
from replique.grammar_service.stats import Stats
from replique.proto import grammar_pb2 as messages
from replique.proto.grammar_conversions import spec_from_message

HEARTBEAT_SECONDS = 0.5

_TURN_SECONDS = 0.005
"""After this long on one message, the pod sends what is ready and serves other workers."""
_MAX_REQUEST_ID_LENGTH = 256


class Connection:
    def __init__(
        self,
        context: grpc.aio.ServicerContext,
        slots: int,
        compiler: GrammarCompiler,
        scheduler: JobScheduler,
        stats: Stats,
        prefetch: Callable[[GrammarSpec], None],
        max_sessions: int,
    ) -> None:
        self._context = context
        self._stats = stats
        self._max_sessions = max_sessions
        self._loop = asyncio.get_running_loop()
        max_draft = min(slots - 1, MAX_DRAFT_TOKENS)
        self._sessions = SessionGroup(compiler, scheduler, stats, self._defer, prefetch, max_draft)
        self._writer = AnswerWriter(slots)
        self._writing = asyncio.Lock()
        self._unsent: list[Outcome] = []
        self._wakeup = asyncio.Event()
        self._sent_at = 0.0
        self._draining = False

    async def serve(self) -> None:
        """Answer until the worker leaves. Raises `RequestError` if it breaks the protocol."""
        sender = asyncio.create_task(self._send_in_background())
        try:
            while (message := await self._context.read()) is not grpc.aio.EOF:
                if not message.HasField("calls"):
                    raise RequestError("kind", "only calls may follow the handshake")
                await self._answer(message.calls)
        finally:
            self._sessions.close_all()
            sender.cancel()
            await asyncio.gather(sender, return_exceptions=True)

    def drain(self) -> None:
        self._draining = True
        self._wakeup.set()

    async def _answer(self, message: messages.Calls) -> None:
        try:
            calls = deque(read_calls(message))
        except ValueError:
            raise RequestError("calls", "its columns must be as long as its counts say") from None
        opens = {each.session: each for each in message.opens}
        while calls:
            self._unsent += self._sessions.answer(self._take(calls, opens), _TURN_SECONDS)
            # Waiting here also stops a worker that does not read from piling up answers.
            await (self._send() if self._unsent else asyncio.sleep(0))
        for session in message.closed:
            self._sessions.close(session)

    def _take(self, calls: deque[Call], opens: dict[int, messages.Open]) -> Iterator[Call]:
        """Open a session only when its call is reached, so that parsing counts towards the turn."""
        while calls:
            call = calls.popleft()
            if call.session not in opens or self._open(opens.pop(call.session)):
                yield call

    def _open(self, message: messages.Open) -> bool:
        session = message.session
        self._sessions.close(session)
        try:
            if self._stats.sessions >= self._max_sessions:
                raise UnavailableError(f"the pod is at its limit of {self._max_sessions} sessions")
            spec = _parse_spec(message.spec)
        except (GrammarError, UnavailableError) as error:
            self._unsent.append(Failure(session, error.with_traceback(None)))
            return False
        self._sessions.open(session, spec, message.request_id[:_MAX_REQUEST_ID_LENGTH])
        return True

    def _defer(self, finish: Callable[[], list[Outcome]]) -> None:
        self._loop.call_soon_threadsafe(self._collect, finish)

    def _collect(self, finish: Callable[[], list[Outcome]]) -> None:
        if outcomes := finish():
            self._unsent += outcomes
            self._wakeup.set()

    async def _send_in_background(self) -> None:
        """Send the background jobs' answers, the draining notice, and heartbeats."""
        warned = False
        while True:
            beat = self._loop.call_later(HEARTBEAT_SECONDS, self._wakeup.set)
            await self._wakeup.wait()
            self._wakeup.clear()
            beat.cancel()
            if self._draining and not warned:
                warned = True
                async with self._writing:
                    await self._context.write(messages.PodMessage(draining=messages.Draining()))
            if self._unsent or self._loop.time() - self._sent_at > HEARTBEAT_SECONDS / 2:
                await self._send()

    async def _send(self) -> None:
        # Assign slots under the lock, so that the worker sees their writes in the same order.
        async with self._writing:
            outcomes, self._unsent = iter(self._unsent), []
            has_more = True
            while has_more:
                message = messages.PodMessage()
                message.answers.SetInParent()
                has_more = self._writer.write(outcomes, message.answers)
                self._stats.slot_writes += len(message.answers.writes)
                await self._context.write(message)
            self._sent_at = self._loop.time()


def _parse_spec(serialised: bytes) -> GrammarSpec:
    try:
        return spec_from_message(messages.GrammarSpec.FromString(serialised))
    except DecodeError:
        raise GrammarError("spec", "is not a serialised GrammarSpec") from None
