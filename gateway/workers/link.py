"""The gRPC stream that multiplexes all of this gateway's requests to one worker."""

import asyncio
import itertools
import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import grpc

from replique.core.adapters import adapter_fingerprint
from replique.core.request import GenerationRequest
from replique.errors import UnavailableError, encodable
from replique.gateway.workers.attempt import Attempt, Interruption
from replique.gateway.workers.config import PoolConfig
from replique.gateway.workers.pacing import Pacer
from replique.proto import worker_pb2 as messages
from replique.proto.control_conversions import refusal_from_trailers
from replique.proto.large_results import TableJoiner
from replique.proto.worker_commands import CommandsWriter
from replique.proto.worker_conversions import READS_TABLES, events_from_message
from replique.proto.worker_pb2_grpc import WorkerStub
from replique.runtime.discovery import Endpoint
from replique.runtime.rpc import Security, open_channel

STATES = ("serving", "behind", "draining", "stalled", "mismatched", "unreachable")

_TICK_SECONDS = 0.25
_LATE_TICKS = 6  # Three missed heartbeats.
_RECONNECT_SECONDS = 0.25
_MAX_ID_CHARACTERS = 256
_STATE_NAMES = {
    messages.WorkerStatus.STATE_SERVING: "serving",
    messages.WorkerStatus.STATE_DRAINING: "draining",
    messages.WorkerStatus.STATE_STALLED: "stalled",
}

logger = logging.getLogger(__name__)


class WorkerLink:
    """Carries every request to one worker, and reconnects for as long as the worker is listed."""

    def __init__(
        self,
        endpoint: Endpoint,
        security: Security,
        config: PoolConfig,
        on_change: Callable[[], None],
    ) -> None:
        self.address = endpoint.address
        self.state = "unreachable"
        self.status = messages.WorkerStatus()
        self.listed = True
        """Whether DNS still lists it. If not, the link closes once its requests have finished."""
        self._adapter_digests: dict[str, str] = {}
        self._endpoint = endpoint
        self._security = security
        self._config = config
        self._on_change = on_change
        self._attempt_numbers = itertools.count()
        self._attempts: dict[str, Attempt] = {}
        self._commands = CommandsWriter()
        self._has_commands = asyncio.Event()
        self._other_gateways_load = 0
        self._silent_ticks = 0
        self._tables = TableJoiner()
        self._failures = 0
        self._stub: Any = None
        self._calls: set[Any] = set()

    @property
    def load(self) -> int:
        """Our requests now, and other gateways' as of the last heartbeat."""
        return len(self._attempts) + self._other_gateways_load

    @property
    def own_requests(self) -> int:
        return len(self._attempts)

    @property
    def own_waiting(self) -> int:
        """Our share of the worker's queue. A heartbeat does not say whose requests are in it."""
        ours = len(self._attempts)
        return min(round(self.status.waiting * ours / self.load), ours) if ours else 0

    @property
    def is_late(self) -> bool:
        """It has missed heartbeats, but has not timed out yet."""
        return self._silent_ticks > _LATE_TICKS

    def fingerprint_for(self, adapter: str) -> str | None:
        """Of a new request with the adapter of that name, or with none. None if it lacks it."""
        if not adapter:
            return self.status.fingerprint
        digest = self._adapter_digests.get(adapter)
        return None if digest is None else adapter_fingerprint(self.status.fingerprint, digest)

    def submit(self, request: GenerationRequest) -> Attempt:
        # The number keeps an aborted attempt's late events from reaching the next.
        name = encodable(request.request_id)[:_MAX_ID_CHARACTERS]
        wire_id = f"{name}#{next(self._attempt_numbers)}"
        self._commands.submit(replace(request, request_id=wire_id))
        self._attempts[wire_id] = attempt = Attempt(wire_id)
        self._has_commands.set()
        return attempt

    def abort(self, attempt: Attempt) -> None:
        """Safe to call on an attempt that has ended."""
        if self._attempts.pop(attempt.wire_id, None):
            self._commands.abort(attempt.wire_id)
            self._has_commands.set()

    def hand_over(self) -> None:
        """Move its requests to other workers."""
        self._interrupt_all(Interruption.DRAINED)

    async def control(self, request: messages.ControlRequest) -> None:
        await self._call("Control", request)

    async def read_status(self) -> None:
        await self._call("GetStatus", messages.GetStatusRequest())

    async def _call(self, method: str, request: Any) -> None:
        """It ends early if the worker stops serving."""
        lost = UnavailableError(f"The worker at {self.address} was lost.")
        if self.state != "serving":
            raise lost
        timeout, metadata = self._config.control_timeout, self._security.metadata
        call = getattr(self._stub, method)(request, timeout=timeout, metadata=metadata)
        self._calls.add(call)
        try:
            status = await call
        except grpc.aio.AioRpcError as error:
            if error.code() == grpc.StatusCode.INVALID_ARGUMENT:
                trailers = dict(error.trailing_metadata() or ())
                raise refusal_from_trailers(trailers, error.details() or "") from None
            cause = error.details()
            if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
                cause = f"it has not finished in {timeout:g} s; see its log and --control-timeout"
            raise UnavailableError(f"The worker at {self.address}: {cause}") from None
        except asyncio.CancelledError:
            if call in self._calls:
                raise
            raise lost from None
        finally:
            self._calls.discard(call)
        if self.state != "serving":
            raise lost
        self._update_status(status)

    async def run(self) -> None:
        while self.listed:
            try:
                async with open_channel(self._endpoint, self._security) as channel:
                    reason = await self._run_stream(channel)
            finally:
                self._disconnect()
            self._failures += 1
            # A worker that has never answered may be starting, so it gets a few tries unlogged.
            if self.listed and self._failures == (1 if self.status.fingerprint else 4):
                left = self.status.state == messages.WorkerStatus.STATE_DRAINING
                level = logging.INFO if left else logging.WARNING
                logger.log(
                    level, "worker unreachable", extra={"worker": self.address, "why": reason}
                )
            await asyncio.sleep(_RECONNECT_SECONDS)

    async def _run_stream(self, channel: grpc.aio.Channel) -> str:
        """Use one stream until it ends, and say why it did."""
        self._stub = WorkerStub(channel)
        call = self._stub.Multiplex(metadata=(*self._security.metadata, READS_TABLES))
        self._silent_ticks, self._tables = 0, TableJoiner()
        pacer = Pacer(self._deliver)
        jobs = self._read(call, pacer), pacer.run(), self._write(call), self._watch_heartbeats()
        tasks = [asyncio.create_task(job) for job in jobs]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            return done.pop().result()
        except grpc.aio.AioRpcError as error:
            return f"{error.code().name}: {error.details()}"
        except Exception as error:
            logger.exception("stream failed", extra={"worker": self.address})
            return type(error).__name__
        finally:
            call.cancel()
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _read(self, call: Any, pacer: Pacer[messages.Events]) -> str:
        try:
            while (message := await call.read()) is not grpc.aio.EOF:
                self._silent_ticks = 0
                pacer.put(message)
        finally:
            pacer.flush()
        return "it closed the stream"

    def _deliver(self, batch: list[messages.Events]) -> None:
        """A status applies after the events of earlier messages, and before those of its own."""
        start = 0
        for index, message in enumerate(batch):
            if message.HasField("status"):
                self._deal(batch[start:index])
                self._update_status(message.status)
                start = index
        self._deal(batch[start:])

    def _deal(self, batch: list[messages.Events]) -> None:
        attempts = self._attempts
        for event in events_from_message(*batch):
            if event.prompt_logprobs and not self._tables.take(event):
                continue
            if (attempt := attempts.get(event.request_id)) is None:
                continue
            has_room = attempt.push(event)
            if event.finish_reason or event.error:
                del attempts[attempt.wire_id]
            elif not has_room:
                self.abort(attempt)
                attempt.interrupt(Interruption.UNREAD)

    async def _write(self, call: Any) -> str:
        try:
            while True:
                await self._has_commands.wait()
                commands = self._commands.take(self.status.reads_shared)
                if not self._commands:
                    self._has_commands.clear()
                await call.write(commands)
        except (grpc.aio.AioRpcError, asyncio.InvalidStateError):
            await asyncio.sleep(1)  # Lets `_read` take the worker's last events.
            return "the stream broke"

    async def _watch_heartbeats(self) -> str:
        # Counts ticks and not time, so that a stall of the gateway does not time workers out.
        while self.listed or self._attempts:
            await asyncio.sleep(_TICK_SECONDS)
            self._silent_ticks += 1
            if self._silent_ticks * _TICK_SECONDS > self._config.worker_timeout:
                return "it does not answer" if self.status.fingerprint else "it may be loading"
        return "it is no longer listed"

    def _update_status(self, status: messages.WorkerStatus) -> None:
        old = self.status
        if self.state != "unreachable" and status.control.version < old.control.version:
            return  # A heartbeat that the reply to a call overtook.
        self.status = messages.WorkerStatus()
        self.status.CopyFrom(status)  # A reference would keep the whole message in memory.
        self._adapter_digests = {each.name: each.digest for each in status.control.adapters}
        self._other_gateways_load = max(status.running + status.waiting - len(self._attempts), 0)
        mismatch = _mismatch(status, self._config)
        state = "mismatched" if mismatch else _STATE_NAMES.get(status.state, "stalled")
        if state != self.state:
            level = logging.INFO if state in ("serving", "draining") else logging.WARNING
            facts = {"worker": self.address, "fingerprint": status.fingerprint}
            if mismatch:
                facts["why"] = mismatch
            logger.log(level, f"worker {state}", extra=facts)
            self._failures = 0
            self._set_state(state)
        elif status.control.version != old.control.version:
            self._on_change()
        if state == "stalled":
            self._interrupt_all(Interruption.LOST)

    def _disconnect(self) -> None:
        self._interrupt_all(Interruption.DRAINED if self.state == "draining" else Interruption.LOST)
        self._commands = CommandsWriter()
        self._has_commands.clear()
        if self.state != "unreachable":
            self._set_state("unreachable")

    def _set_state(self, state: str) -> None:
        self.state = state
        while state not in ("serving", "draining") and self._calls:
            self._calls.pop().cancel()
        self._on_change()

    def _interrupt_all(self, reason: Interruption) -> None:
        for attempt in list(self._attempts.values()):
            self.abort(attempt)
            attempt.interrupt(reason)


def _mismatch(status: messages.WorkerStatus, config: PoolConfig) -> str:
    """Why the worker's replies would not be those that the gateway's fingerprint promises."""
    if len({status.tokenizer_digest, config.tokenizer_digest} - {""}) > 1:
        return "its tokenizer is not this gateway's; give both the same model"
    # One that cannot read shared parts would drop `Sampling.options` too, and give raw logprobs.
    if config.logprobs_mode != "raw_logprobs" and not status.reads_shared:
        return f"it is too old for --logprobs-mode {config.logprobs_mode}; upgrade it"
    return ""
