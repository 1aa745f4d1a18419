"""A grammar pod's gRPC service, from warm-up to drain."""

import asyncio
import contextlib
import logging
import re
import sys
from functools import partial

import grpc
from google.protobuf.message import DecodeError
from prometheus_client import CollectorRegistry

from replique.core.vocabulary import Vocabulary
from replique.errors import RequestError, UnavailableError
from replique.grammar_service.admission import MemoryBudget
from replique.grammar_service.compiler_pool import CompilerPool
from replique.grammar_service.config import GrammarServiceConfig
from replique.grammar_service.connection import Connection, parse_message
from replique.grammar_service.garbage import collect_in_short_pauses, keep_collecting
from replique.grammar_service.metrics import PodCollector
from replique.grammar_service.protocol.version import GRAMMAR_VERSION
from replique.grammar_service.scheduler import JobScheduler
from replique.grammar_service.stats import Stats
from replique.grammar_service.warmup import warm_up
from replique.proto import grammar_pb2 as messages
from replique.proto.grammar_conversions import vocabulary_from_message
from replique.runtime.rpc import RpcServer

SERVICE = messages.DESCRIPTOR.services_by_name["Grammar"].full_name
MAX_SLOTS = 2**16

_HANDSHAKE_SECONDS = 30.0
_SWITCH_SECONDS = 0.0005
_VOCABULARIES_AND_SESSIONS_BYTES = 512 << 20
"""A generous guess at what a busy pod holds outside its cache."""

logger = logging.getLogger(__name__)


async def serve_grammar(
    server: RpcServer,
    config: GrammarServiceConfig,
    registry: CollectorRegistry,
    stop: asyncio.Event,
) -> None:
    """Serve masks until `stop` is set, then drain. It changes process-wide settings."""
    stats, scheduler, budget = Stats(), JobScheduler(), MemoryBudget(config.session_bytes)
    compilers = CompilerPool(config, stats)
    registry.register(PodCollector(stats, compilers, config.limits.cache_bytes, budget))
    await asyncio.to_thread(warm_up)
    logger.info("compiler warmed up", extra={"grammar_version": GRAMMAR_VERSION})
    allowance = 2 * config.limits.cache_bytes + _VOCABULARIES_AND_SESSIONS_BYTES
    collect_in_short_pauses(stats)
    collecting = asyncio.create_task(keep_collecting(allowance))
    # Redis calls and indexing a vocabulary have no checkpoints, so the GIL must switch often.
    sys.setswitchinterval(_SWITCH_SECONDS)

    servicer = GrammarServicer(compilers, scheduler, stats, config.max_sessions, budget)
    masks = grpc.stream_stream_rpc_method_handler(
        servicer.Masks, parse_message, messages.PodMessage.SerializeToString
    )
    service = grpc.method_handlers_generic_handler(SERVICE, {"Masks": masks})
    server.grpc.add_generic_rpc_handlers([service])
    await server.start(SERVICE, healthy=lambda: not stop.is_set())
    publishing = asyncio.create_task(compilers.keep_publishing())
    try:
        await stop.wait()
        logger.info("draining", extra={"sessions": stats.sessions})
        await servicer.drain(config.drain_timeout)
    finally:
        publishing.cancel()
        collecting.cancel()
        await server.stop()
        await asyncio.to_thread(scheduler.close)
        await asyncio.to_thread(compilers.close)


class GrammarServicer:
    def __init__(
        self,
        compilers: CompilerPool,
        scheduler: JobScheduler,
        stats: Stats,
        max_sessions: int,
        budget: MemoryBudget,
    ) -> None:
        self._compilers = compilers
        self._scheduler = scheduler
        self._stats = stats
        self._max_sessions = max_sessions
        self._budget = budget
        self._connections: set[Connection] = set()
        self._draining = False
        self._drained = asyncio.Event()

    async def Masks(self, _: object, context: grpc.aio.ServicerContext) -> None:
        try:
            await self._serve(context)
            return
        except RequestError as error:
            ending = grpc.StatusCode.INVALID_ARGUMENT, str(error)
        except DecodeError:
            ending = grpc.StatusCode.INVALID_ARGUMENT, "message: is not a WorkerMessage"
        except UnavailableError as error:
            ending = grpc.StatusCode.UNAVAILABLE, str(error)
        # Outside the handlers, or gRPC would keep the error, and through it the whole message.
        await context.abort(*ending)

    async def drain(self, timeout: float) -> None:
        """Tell the workers to leave, and go on answering until they have."""
        self._draining = True
        for connection in self._connections:
            connection.drain()
        if self._connections:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._drained.wait(), timeout)

    async def _serve(self, context: grpc.aio.ServicerContext) -> None:
        hello = (await _expect(context, "hello")).hello
        if hello.grammar_version != GRAMMAR_VERSION:
            await _welcome(context, needs_vocabulary=False)  # So that the worker sees our version.
            raise RequestError("hello.grammar_version", f"this pod has {GRAMMAR_VERSION}")
        if not re.fullmatch("[0-9a-f]{32}", hello.vocabulary_digest):
            raise RequestError("hello.vocabulary_digest", "must be 32 hexadecimal digits")
        if not 1 <= hello.slots <= MAX_SLOTS:
            raise RequestError("hello.slots", f"must be between 1 and {MAX_SLOTS}")

        ask_worker = partial(_ask_for_vocabulary, context)
        async with self._compilers.compiler(hello.vocabulary_digest, ask_worker) as compiler:
            if self._draining:
                raise UnavailableError("the pod is stopping")
            prefetch = partial(self._compilers.prefetch, compiler)
            connection = Connection(
                context,
                hello.slots,
                compiler,
                self._scheduler,
                self._stats,
                prefetch,
                self._max_sessions,
                self._budget,
            )
            self._connections.add(connection)
            self._stats.streams += 1
            try:
                await _welcome(context, needs_vocabulary=False)
                await connection.serve()
            finally:
                self._stats.streams -= 1
                self._connections.remove(connection)
                if self._draining and not self._connections:
                    self._drained.set()


async def _expect(context: grpc.aio.ServicerContext, kind: str) -> messages.WorkerMessage:
    try:
        async with asyncio.timeout(_HANDSHAKE_SECONDS):
            message = await context.read()
    except TimeoutError:
        raise RequestError(kind, f"did not come within {_HANDSHAKE_SECONDS:g} s") from None
    if message is grpc.aio.EOF or not message.HasField(kind):
        raise RequestError(kind, "must come next")
    return message


async def _welcome(context: grpc.aio.ServicerContext, needs_vocabulary: bool) -> None:
    welcome = messages.Welcome(grammar_version=GRAMMAR_VERSION, needs_vocabulary=needs_vocabulary)
    await context.write(messages.PodMessage(welcome=welcome))


async def _ask_for_vocabulary(context: grpc.aio.ServicerContext) -> Vocabulary:
    await _welcome(context, needs_vocabulary=True)
    message = await _expect(context, "vocabulary")
    return await asyncio.to_thread(vocabulary_from_message, message.vocabulary)
