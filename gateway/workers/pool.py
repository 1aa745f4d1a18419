"""Routes each request to a worker, and fails over to another if that one is lost."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Collection, Sequence
from dataclasses import dataclass, field
from typing import Self

from prometheus_client import CollectorRegistry, Counter

from replique.core.request import GenerationRequest, TokenEvent, WorkerInfo
from replique.core.shared import once
from replique.core.validation import validate
from replique.errors import OverloadedError, RepliqueError, UnavailableError
from replique.gateway.workers.attempt import Attempt, Interruption
from replique.gateway.workers.config import PoolConfig
from replique.gateway.workers.control import FleetControl
from replique.gateway.workers.fleet import Fleet, Load
from replique.gateway.workers.link import WorkerLink
from replique.gateway.workers.routing import Router, prefix_keys
from replique.gateway.workers.transcript import Transcript
from replique.runtime.rpc import Security

_MAX_FULL_QUEUES = 3
"""Full workers that a new request tries before it is refused."""
_FULL_QUEUE_PAUSE_SECONDS = 0.1

logger = logging.getLogger(__name__)


@dataclass(slots=True)
class _RetryState:
    """One request's failed attempts."""

    links: list[WorkerLink] = field(default_factory=list)
    """The workers that it has tried."""
    losses: list[int] = field(default_factory=list)
    """How many tokens it had each time that it lost a worker."""
    full_queues: int = 0
    deadline: float = 0.0
    """When it stops waiting for a worker. Only an interrupted request waits."""

    @property
    def may_crash_workers(self) -> bool:
        """Two workers were lost at the same token, so this request may be the cause."""
        return len(self.losses) > 1 and self.losses[-1] == self.losses[-2]


class WorkerPool:
    """A `TokenStream` over gRPC workers. Use it as an async context manager."""

    def __init__(
        self,
        addresses: Sequence[str],
        security: Security,
        registry: CollectorRegistry,
        config: PoolConfig | None = None,
    ) -> None:
        self._config = config or PoolConfig()
        self._fleet = Fleet(addresses, security, self._config)
        self.control = FleetControl(self._fleet)
        self._router = Router(self._config.load_factor)
        registry.register(self._fleet)
        self._failovers = Counter(
            "replique_gateway_failovers", "Interrupted attempts.", ["reason"], registry=registry
        )
        for reason in Interruption:
            self._failovers.labels(reason.value)
        self._cached_tokens = Counter(
            "replique_gateway_cached_tokens",
            "Prompt tokens that workers found in their prefix caches.",
            registry=registry,
        )

    async def __aenter__(self) -> Self:
        self._tasks = [asyncio.create_task(job.run()) for job in (self._fleet, self.control)]
        return self

    async def __aexit__(self, *exception: object) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks)

    def masks_available(self) -> bool:
        """Whether a constrained request could be served now."""
        return any(link.status.masks_available for link in self._fleet.candidates("", True, ()))

    def load(self) -> Load:
        return self._fleet.load()

    def info(self) -> WorkerInfo:
        if (info := self._fleet.info) is None:
            raise UnavailableError("no worker is ready; try again shortly")
        return info

    async def generate(self, request: GenerationRequest) -> AsyncGenerator[TokenEvent, None]:
        validate(request, info := self.info())
        keys = once(prefix_keys, request.prompt_ids, request.cache_salt + request.adapter)
        transcript = Transcript(request, info.control.adapter(request.adapter))
        retries = _RetryState()
        while True:
            candidates = await self._wait_for_candidates(request, transcript, retries)
            link = self._router.choose(keys, candidates)
            self._router.remember(keys, link.address)
            attempt = link.submit(transcript.resume_request())
            try:
                while isinstance(event := await attempt.take(), TokenEvent) and not event.error:
                    if event.cached_tokens and not transcript.token_ids:
                        self._cached_tokens.inc(event.cached_tokens)
                    if transcript.record(event):
                        yield event
                    if event.finish_reason:
                        return
            finally:
                link.abort(attempt)

            cause = event if isinstance(event, Interruption) else event.error
            retries.links.append(link)
            if isinstance(cause, OverloadedError):
                await self._after_full_queue(cause, len(candidates), retries)
            elif isinstance(cause, Interruption):
                self._after_interruption(cause, attempt, transcript, retries)
            elif isinstance(cause, UnavailableError) and link.state == "draining":
                self._after_interruption(Interruption.DRAINED, attempt, transcript, retries)
            elif isinstance(cause, UnavailableError) and self._has_untried(transcript, retries):
                self._after_interruption(Interruption.LOST, attempt, transcript, retries)
            else:
                assert cause is not None
                raise cause

    async def _wait_for_candidates(
        self, request: GenerationRequest, transcript: Transcript, retries: _RetryState
    ) -> list[WorkerLink]:
        needs_masks = request.grammar is not None
        while True:
            links = self._candidates(transcript, needs_masks, retries.links)
            if self._is_unloaded(request.adapter):
                raise UnavailableError("the request left its worker, and its adapter is unloaded")
            if not links:
                reason = "lost its worker, and no other with the same fingerprint is ready"
            elif retries.may_crash_workers and self._is_last_worker(transcript, retries):
                reason = "lost two workers at the same token, and is not given the last one"
            else:
                return links
            if (remaining := retries.deadline - time.monotonic()) <= 0:
                raise UnavailableError(f"the request {reason}")
            await self._fleet.wait_for_change(remaining)

    def _candidates(
        self, transcript: Transcript, needs_masks: bool, avoid: Collection[WorkerLink]
    ) -> list[WorkerLink]:
        fingerprint, adapter = transcript.fingerprint, transcript.adapter
        return self._fleet.candidates(fingerprint, needs_masks, avoid, adapter)

    def _is_unloaded(self, adapter: str) -> bool:
        target = self._fleet.target
        return bool(adapter and target.version and not target.adapter(adapter))

    def _is_last_worker(self, transcript: Transcript, retries: _RetryState) -> bool:
        links = self._candidates(transcript, False, ())
        return len(links) == 1 and links[0] not in retries.links

    async def _after_full_queue(
        self, error: RepliqueError, candidates: int, retries: _RetryState
    ) -> None:
        retries.full_queues += 1
        if candidates > 1 and retries.full_queues < _MAX_FULL_QUEUES:
            return
        if time.monotonic() >= retries.deadline:
            raise error
        await asyncio.sleep(_FULL_QUEUE_PAUSE_SECONDS)

    def _has_untried(self, transcript: Transcript, retries: _RetryState) -> bool:
        links = self._candidates(transcript, False, retries.links)
        return any(link not in retries.links for link in links)

    def _after_interruption(
        self, reason: Interruption, attempt: Attempt, transcript: Transcript, retries: _RetryState
    ) -> None:
        self._failovers.labels(reason.value).inc()
        facts = {"worker": retries.links[-1].address, "tokens": len(transcript.token_ids)}
        logger.info(
            "request interrupted",
            extra={"request_id": attempt.wire_id, "reason": reason.value, **facts},
        )
        if reason is Interruption.LOST:
            retries.losses.append(len(transcript.token_ids))
        if (losses := len(retries.losses)) > self._config.max_failovers:
            raise UnavailableError(
                f"the request lost its worker {losses} times, and is not tried again"
            )
        retries.deadline = time.monotonic() + self._config.failover_timeout
