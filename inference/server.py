"""The worker's gRPC server."""

import asyncio
import logging
import math
import secrets
import threading
import time
from collections.abc import AsyncIterator, Callable
from contextlib import closing, suppress
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import grpc
from google.protobuf.message import DecodeError

from replique.core.request import GenerationRequest, TokenEvent
from replique.errors import (
    OverloadedError,
    RepliqueError,
    RequestError,
    UnavailableError,
    encodable,
)
from replique.inference.connection import Connection
from replique.proto import worker_pb2 as messages
from replique.proto.control_conversions import (
    control_from_message,
    control_to_message,
    refusal_to_trailers,
)
from replique.proto.large_results import message_starts, split_tables
from replique.proto.pooling_conversions import pooler_to_message
from replique.proto.worker_commands import CommandsReader, parse_request
from replique.proto.worker_conversions import (
    READS_TABLES,
    event_to_message,
    events_to_message,
    request_from_message,
)
from replique.runtime.rpc import RpcServer

if TYPE_CHECKING:
    from replique.inference.controller import Controller
    from replique.inference.worker import Worker

SERVICE = messages.DESCRIPTOR.services_by_name["Worker"].full_name
HEARTBEAT_SECONDS = 0.5
MAX_CONTROL_BYTES = 3 * 2**20  # Room for the most adapters, with the longest names and paths.

_POLL_SECONDS = 0.1
_SUBMISSIONS_PER_TURN = 64
_SUBMISSIONS_TOGETHER = 1024
_LONG_SCORED_PROMPT = 1024
_MAX_STATUS_CHARACTERS = 600  # A status travels in a header, which clients limit to 8 KiB.

logger = logging.getLogger(__name__)


class WorkerServer:
    """Serves one `Worker` until it is stopped or fails."""

    def __init__(
        self,
        worker: "Worker",
        server: RpcServer,
        stall_timeout: float,
        tokenizer_digest: str = "",
        controller: "Controller | None" = None,
    ) -> None:
        """Without a `controller`, nothing can change the worker."""
        self._controller = controller
        self._worker = worker
        self._server = server
        self._stall_timeout = stall_timeout
        self._tokenizer_digest = tokenizer_digest
        self._connections: set[Connection] = set()
        self._control_deadlines: list[float] = []
        self._control_lock = threading.Lock()
        self._draining = False

    async def start(self) -> None:
        # Requests arrive as bytes, so that a malformed one is the caller's error and not ours.
        def handler(kind: Callable[..., Any], method: Callable[..., Any]) -> Any:
            return kind(
                _aborting(method), response_serializer=lambda reply: reply.SerializeToString()
            )

        methods = {
            "GetStatus": handler(grpc.unary_unary_rpc_method_handler, self._get_status),
            "Generate": handler(grpc.unary_stream_rpc_method_handler, self._generate),
            "Multiplex": handler(grpc.stream_stream_rpc_method_handler, self._multiplex),
            "Control": handler(grpc.unary_unary_rpc_method_handler, self._control),
        }
        service = grpc.method_handlers_generic_handler(SERVICE, methods)
        self._server.grpc.add_generic_rpc_handlers([service])
        await self._server.start(
            SERVICE, healthy=lambda: self._state() == messages.WorkerStatus.STATE_SERVING
        )

    async def wait_for(self, stop: asyncio.Event) -> None:
        """Return once `stop` is set or the worker has failed."""
        await self._wait_while(lambda: not stop.is_set())

    async def drain(self, timeout: float, hurry: asyncio.Event) -> None:
        """Finish what is running, until `timeout` or `hurry`. Raise if the worker failed."""
        self._draining = True
        deadline = time.monotonic() + timeout
        if self._live_requests() and self._worker.failure is None:
            logger.info("draining", extra={"requests": self._live_requests()})
        await self._wait_while(
            lambda: self._live_requests() > 0 and time.monotonic() < deadline and not hurry.is_set()
        )
        # Gateways resume elsewhere whatever is left.
        for connection in self._connections:
            connection.finish()
        await self._server.stop(grace=1)
        if (failure := self._worker.failure) is not None:
            reason = f"{type(failure).__name__}: {failure}"
            raise UnavailableError(f"The worker failed ({reason}); restart it.") from failure

    async def _wait_while(self, condition: Callable[[], bool]) -> None:
        while condition() and self._worker.failure is None:
            await asyncio.sleep(_POLL_SECONDS)

    def _live_requests(self) -> int:
        return sum(connection.live for connection in self._connections)

    async def _get_status(self, request: bytes, context: Any) -> messages.WorkerStatus:
        return self._status()

    async def _control(self, request: bytes, context: Any) -> messages.WorkerStatus:
        try:
            if self._controller is None:
                raise RequestError("", "The worker was started without --enable-control-routes.")
            if len(request or b"") > MAX_CONTROL_BYTES:
                raise RequestError("", f"the message is over {MAX_CONTROL_BYTES} bytes")
            message = messages.ControlRequest.FromString(request or b"")
            remaining = context.time_remaining()
            deadline = math.inf if remaining is None else time.monotonic() + remaining
            await asyncio.to_thread(self._run_control, self._controller, message, deadline)
        except DecodeError:
            raise RequestError("", "the message is not a valid ControlRequest") from None
        except RequestError as error:
            context.set_trailing_metadata(refusal_to_trailers(error))
            raise error.at("") from None
        for connection in self._connections:
            connection.wake()  # The caller's next request may go through another gateway.
        return self._status()

    def _run_control(
        self, controller: "Controller", message: messages.ControlRequest, deadline: float
    ) -> None:
        """It cannot be cancelled, so from its caller's deadline on the worker counts as hung."""
        self._control_deadlines.append(deadline)
        try:
            state = control_from_message(message.state)
            with self._control_lock:
                version = self._worker.info.control.version
                if not message.HasField("based_on") or version <= message.based_on:
                    controller.apply(state)
            if message.reset_cache:
                controller.reset_cache()
        finally:
            self._control_deadlines.remove(deadline)

    async def _generate(self, request: bytes, context: Any) -> None:
        message = parse_request(request or b"")
        if not message.sampling.HasField("seed"):
            message.sampling.seed = secrets.randbits(53)
        generation = request_from_message(message, self._worker.info.max_model_len)
        del message  # Parsed, it can take twenty times its size.
        with closing(self._connect()) as connection:
            self._submit(connection, [generation])
            while (events := await connection.take()) is not None:
                for event in events:
                    if event.error:
                        raise event.error
                    reply = event_to_message(event)
                    if event.fingerprint:
                        reply.seed = generation.sampling.seed
                    await context.write(reply)
                    if event.finish_reason:
                        return
        raise UnavailableError(connection.end_reason)

    async def _multiplex(self, requests: AsyncIterator[bytes], context: Any) -> None:
        with closing(self._connect()) as connection:
            reader = asyncio.create_task(self._read_commands(requests, connection))
            try:
                await self._write_events(connection, context)
            finally:
                reader.cancel()
            with suppress(asyncio.CancelledError):
                if not await reader:
                    raise RequestError("", "the message is not a valid Commands")

    async def _read_commands(self, requests: AsyncIterator[bytes], connection: Connection) -> bool:
        """Return whether every message was well formed."""
        try:
            async for request in requests:
                commands = CommandsReader(request or b"", self._worker.info.max_model_len)
                await self._submit_all(connection, commands)
                for request_id in commands.aborts():
                    connection.abort(request_id)
        except DecodeError:
            return False
        finally:
            connection.finish()
        return True

    async def _write_events(self, connection: Connection, context: Any) -> None:
        reported = self._worker.info
        as_table = READS_TABLES in tuple(context.invocation_metadata())
        await context.write(messages.Events(status=self._status()))
        next_status = time.monotonic() + HEARTBEAT_SECONDS
        while (events := await connection.take(next_status - time.monotonic())) is not None:
            if reported is not self._worker.info:  # An update is announced before its tokens.
                reported = self._worker.info
                await context.write(messages.Events(status=self._status()))
            if as_table:
                events = list(split_tables(events))
            starts = message_starts(events)
            for start, stop in pairwise(starts):
                await context.write(await self._to_message(events[start:stop], as_table, context))
            message = await self._to_message(events[starts[-1] :], as_table, context)
            if self._draining or time.monotonic() >= next_status:
                message.status.CopyFrom(self._status())
                next_status = time.monotonic() + HEARTBEAT_SECONDS
            await context.write(message)
        # A final status tells a gateway whether its requests are handed over or lost.
        await context.write(messages.Events(status=self._status()))

    async def _to_message(
        self, events: list[TokenEvent], as_table: bool, context: Any
    ) -> messages.Events:
        """A long scored prompt takes seconds. Heartbeats go on meanwhile."""
        if sum(len(each.prompt_logprobs) for each in events) < _LONG_SCORED_PROMPT:
            return events_to_message(events, as_table)
        converting = asyncio.create_task(asyncio.to_thread(events_to_message, events, as_table))
        while not (await asyncio.wait([converting], timeout=HEARTBEAT_SECONDS))[0]:
            await context.write(messages.Events(status=self._status()))
        return converting.result()

    def _connect(self) -> Connection:
        connection = Connection(self._worker, on_close=self._connections.discard)
        self._connections.add(connection)
        return connection

    async def _submit_all(self, connection: Connection, commands: CommandsReader) -> None:
        requests: list[GenerationRequest] = []
        for count, (request_id, submission) in enumerate(commands.submissions(), 1):
            if isinstance(submission, RepliqueError) or len(requests) == _SUBMISSIONS_TOGETHER:
                self._submit(connection, requests)  # Before the refusal, to keep the order.
                requests = []
            if isinstance(submission, RepliqueError):
                connection.refuse(request_id, submission)
            else:
                requests.append(submission)
            if count % _SUBMISSIONS_PER_TURN == 0:
                await asyncio.sleep(0)  # Other requests' tokens are waiting to be sent.
        self._submit(connection, requests)

    def _submit(self, connection: Connection, requests: list[GenerationRequest]) -> None:
        if not self._draining:
            connection.submit_together(requests)
            return
        for request in requests:
            connection.refuse(request.request_id, UnavailableError("the worker is shutting down"))

    def _state(self) -> messages.WorkerStatus.State:
        is_overdue = min(self._control_deadlines, default=math.inf) < time.monotonic()
        if is_overdue or self._worker.failure or self._worker.stalled_for() > self._stall_timeout:
            return messages.WorkerStatus.STATE_STALLED
        if self._draining:
            return messages.WorkerStatus.STATE_DRAINING
        return messages.WorkerStatus.STATE_SERVING

    def _status(self) -> messages.WorkerStatus:
        info, stats = self._worker.info, self._worker.stats()
        return messages.WorkerStatus(
            state=self._state(),
            fingerprint=info.fingerprint,
            vocab_size=info.vocab_size,
            max_model_len=info.max_model_len,
            eos_token_ids=info.eos_token_ids,
            masks_available=self._worker.masks_available(),
            running=stats.running,
            waiting=stats.waiting,
            kv_cache_usage=stats.pages_used / stats.pages_total,
            kv_cache_tokens=stats.cache_tokens,
            tokenizer_digest=self._tokenizer_digest,
            reads_shared=True,
            pooler=pooler_to_message(info.pooler),
            dtype=info.dtype,
            tp_size=info.tp_size,
            control=control_to_message(info.control),
            max_lora_rank=info.max_lora_rank,
            max_loras=info.max_loras,
        )


def _aborting(method: Callable[..., Any]) -> Callable[..., Any]:
    """Ends the call with the status for the error that `method` raises.

    gRPC keeps an abort's traceback in a reference cycle, so no frame in it may hold the request.
    """

    async def handle(request: Any, context: Any) -> Any:
        try:
            return await method(request, context)
        except RepliqueError as error:
            code, details = _status_code(error), encodable(str(error))[:_MAX_STATUS_CHARACTERS]
            error.__traceback__ = error.__context__ = None
        del request
        return await context.abort(code, details)

    return handle


def _status_code(error: RepliqueError) -> grpc.StatusCode:
    if isinstance(error, RequestError):
        return grpc.StatusCode.INVALID_ARGUMENT
    if isinstance(error, OverloadedError):
        return grpc.StatusCode.RESOURCE_EXHAUSTED
    return grpc.StatusCode.UNAVAILABLE
