"""The pod's end of one worker's stream, once the handshake is over."""

import asyncio
from collections import Counter, deque
from collections.abc import Callable, Iterator

import grpc
from google.protobuf.message import DecodeError

from replique.core.constraints import GrammarSpec
from replique.errors import GrammarError, RequestError, UnavailableError
from replique.grammar_service.admission import MemoryBudget
from replique.grammar_service.compiler import GrammarCompiler
from replique.grammar_service.grammar_table import GrammarTable
from replique.grammar_service.protocol.calls import MAX_DRAFT_TOKENS, Call, Failure, Outcome
from replique.grammar_service.protocol.limits import (
    MAX_CALLS,
    MAX_REQUEST_ID_LENGTH,
    MAX_SPEC_BYTES,
    MAX_TOKENS,
)
from replique.grammar_service.protocol.wire import AnswerWriter, read_calls
from replique.grammar_service.scheduler import JobScheduler
from replique.grammar_service.sessions import SessionGroup
from replique.grammar_service.stats import Stats
from replique.proto import grammar_pb2 as messages
from replique.proto.grammar_conversions import spec_from_message
from replique.proto.wire_format import split_fields

HEARTBEAT_SECONDS = 0.5

_MAX_USED_SLOTS = 4096
_SMALL_MESSAGE_BYTES = 2**18
_MAX_VARINT_BYTES = 10
_TURN_SECONDS = 0.005
"""After this long on one message, the pod sends what is ready and serves other workers."""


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
        budget: MemoryBudget,
    ) -> None:
        self._context = context
        self._stats = stats
        self._max_sessions = max_sessions
        self._loop = asyncio.get_running_loop()
        max_draft = min(slots - 1, MAX_DRAFT_TOKENS)
        grammars = GrammarTable(compiler, stats, budget, _parse_spec, prefetch)
        self._sessions = SessionGroup(grammars, scheduler, stats, self._defer, max_draft)
        self._writer = AnswerWriter(min(slots, _MAX_USED_SLOTS))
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
                del message  # It may be large, and the next may be long in coming.
        finally:
            self._sessions.close_all()
            del self._sessions  # It refers back to this connection.
            sender.cancel()
            await asyncio.gather(sender, return_exceptions=True)

    def drain(self) -> None:
        self._draining = True
        self._wakeup.set()

    async def _answer(self, message: messages.Calls) -> None:
        _check_size(message)
        try:
            calls = deque(read_calls(message))
        except ValueError:
            raise RequestError("calls", "its columns must be as long as its counts say") from None
        opens = _read_opens(message)
        while calls:
            self._unsent += self._sessions.answer(self._take(calls, opens), _TURN_SECONDS)
            # Waiting here also stops a worker that does not read from piling up answers.
            await (self._send() if self._unsent else asyncio.sleep(0))
        for session in message.closed:
            self._sessions.close(session)

    def _take(self, calls: deque[Call], opens: dict[int, tuple[bytes, str]]) -> Iterator[Call]:
        """Open a session only when its call is reached, so that this counts towards the turn."""
        while calls:
            call = calls.popleft()
            if call.session not in opens or self._open(call.session, *opens.pop(call.session)):
                yield call

    def _open(self, session: int, spec: bytes, request_id: str) -> bool:
        self._sessions.close(session)
        try:
            if self._stats.sessions >= self._max_sessions:
                raise UnavailableError(f"the pod is at its limit of {self._max_sessions} sessions")
            if len(spec) > MAX_SPEC_BYTES:
                raise GrammarError("spec", f"may have {MAX_SPEC_BYTES} bytes at most")
            self._sessions.open(session, spec, request_id)
        except (GrammarError, UnavailableError) as error:
            self._unsent.append(Failure(session, error.with_traceback(None)))
            return False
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


def parse_message(data: bytes) -> messages.WorkerMessage:
    """A large one is measured first, since millions of entries would take seconds to parse."""
    if len(data) > _SMALL_MESSAGE_BYTES:
        sizes = Counter[int]()
        for count, (number, content) in enumerate(_fields_of_calls(memoryview(data))):
            if count > 2 * MAX_CALLS:  # The columns are packed, so only opens are many.
                raise _too_many("opens")
            sizes[number] += len(content)
        for name in ("sessions", "closed"):
            number = messages.Calls.DESCRIPTOR.fields_by_name[name].number
            if sizes[number] > MAX_CALLS * _MAX_VARINT_BYTES:
                raise _too_many(name)
    return messages.WorkerMessage.FromString(data)


def _fields_of_calls(data: memoryview) -> Iterator[tuple[int, memoryview]]:
    """The outer message's own come too, numbered 0, since a parser merges any number of them."""
    for number, content in split_fields(data):
        yield 0, content
        if number == messages.WorkerMessage.CALLS_FIELD_NUMBER:
            yield from split_fields(content)


def _too_many(name: str) -> RequestError:
    return RequestError(f"calls.{name}", f"may have {MAX_CALLS} entries at most")


def _check_size(message: messages.Calls) -> None:
    for name in ("opens", "sessions", "token_counts", "draft_counts", "max_forced", "closed"):
        if len(getattr(message, name)) > MAX_CALLS:
            raise _too_many(name)
    if len(message.tokens) + len(message.drafts) > MAX_TOKENS:
        raise RequestError("calls.tokens", f"may have {MAX_TOKENS} entries at most, with drafts")


def _read_opens(message: messages.Calls) -> dict[int, tuple[bytes, str]]:
    """Each new session's serialised spec and request id."""
    opens, specs = {}, list[bytes]()
    for each in message.opens:
        if not each.HasField("same_spec_as"):
            specs.append(each.spec)
        elif each.same_spec_as < len(specs):
            specs.append(specs[each.same_spec_as])
        else:
            raise RequestError("calls.opens.same_spec_as", "must be the index of an earlier open")
        opens[each.session] = specs[-1], each.request_id[:MAX_REQUEST_ID_LENGTH]
    return opens


def _parse_spec(serialised: bytes) -> GrammarSpec:
    try:
        return spec_from_message(messages.GrammarSpec.FromString(serialised))
    except DecodeError:
        raise GrammarError("spec", "is not a serialised GrammarSpec") from None
