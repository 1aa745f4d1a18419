"""The workers that discovery lists, and which of them may take a request."""

import asyncio
import logging
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from prometheus_client.core import GaugeMetricFamily, InfoMetricFamily, Metric
from prometheus_client.registry import Collector

from replique.core.adapters import Adapter
from replique.core.control import ControlState
from replique.core.request import WorkerInfo
from replique.gateway.workers.config import PoolConfig
from replique.gateway.workers.link import STATES, WorkerLink
from replique.proto import worker_pb2 as messages
from replique.proto.control_conversions import control_from_message
from replique.proto.worker_conversions import info_from_message
from replique.runtime.discovery import Endpoint, discover
from replique.runtime.rpc import Security

logger = logging.getLogger(__name__)


class Load(NamedTuple):
    """This gateway's requests on all workers, and the mean use of the serving workers' caches."""

    running: int = 0
    waiting: int = 0
    kv_cache_usage: float = 0.0


class Fleet(Collector):
    def __init__(self, addresses: Sequence[str], security: Security, config: PoolConfig) -> None:
        self.info: WorkerInfo | None = None
        """The model that new requests get, or None if no worker is serving."""
        self.target = ControlState()
        """The newest that any worker has had. One with an older state gets no requests."""
        self._addresses = addresses
        self._security = security
        self._config = config
        self._links: dict[Endpoint, WorkerLink] = {}
        self._serving: list[WorkerLink] = []
        self._changed = asyncio.Event()

    async def run(self) -> None:
        """Keep a link to every listed worker, until cancelled."""
        async with asyncio.TaskGroup() as tasks:
            async for endpoints in discover(self._addresses):
                if not endpoints:
                    names = ",".join(self._addresses)
                    logger.warning("no worker is listed under these names", extra={"names": names})
                for endpoint in self._links.keys() - endpoints:
                    self._links.pop(endpoint).listed = False
                for endpoint in sorted(endpoints - self._links.keys()):
                    link = WorkerLink(endpoint, self._security, self._config, self._refresh)
                    self._links[endpoint] = link
                    tasks.create_task(link.run())
                self._refresh()

    def current(self) -> list[WorkerLink]:
        return self._serving

    def behind(self) -> list[WorkerLink]:
        return [link for link in self._links.values() if self._state(link) == "behind"]

    def candidates(
        self,
        fingerprint: str,
        needs_masks: bool,
        avoid: Collection[WorkerLink],
        adapter: Adapter | None = None,
    ) -> list[WorkerLink]:
        """The serving workers with `fingerprint`, which defaults to that of new requests.

        Workers in `avoid`, late with heartbeats or without a needed grammar pod are a last resort.
        `adapter` is the request's, as it was at its arrival.
        """
        name = adapter.name if adapter else ""
        # After a trainer's change, a request goes on under the newest, in a span of its own.
        is_replaced = adapter and self.target.version and adapter not in self.target.adapters
        if not fingerprint or self.target.weights_digest or is_replaced:
            if not self.info or (name and not self.info.control.adapter(name)):
                return []
            fingerprint = self.info.fingerprint_for(name)
        links = [link for link in self._serving if link.fingerprint_for(name) == fingerprint]
        links = [link for link in links if link not in avoid] or links
        links = [link for link in links if not link.is_late] or links
        if needs_masks:
            links = [link for link in links if link.status.masks_available] or links
        return links

    def load(self) -> Load:
        links = self._links.values()
        waiting = sum(link.own_waiting for link in links)
        usages = [link.status.kv_cache_usage for link in self.candidates("", False, ())]
        usage = sum(usages) / len(usages) if usages else 0.0
        return Load(sum(link.own_requests for link in links) - waiting, waiting, usage)

    async def wait_for_change(self, timeout: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self._changed.wait()

    def collect(self) -> Iterator[Metric]:
        links = list(self._links.values())
        states = Counter(map(self._state, links))
        workers = GaugeMetricFamily("replique_gateway_workers", "Listed workers.", labels=["state"])
        for state in STATES:
            workers.add_metric([state], states[state])
        yield workers
        for name, field, description in (
            ("running_requests", "running", "Requests in a worker's batch."),
            ("waiting_requests", "waiting", "Requests in a worker's queue."),
            ("kv_cache_usage_ratio", "kv_cache_usage", "The share of a worker's pages in use."),
        ):
            gauge = GaugeMetricFamily(
                f"replique_gateway_worker_{name}", description, labels=["worker"]
            )
            for link in links:
                if link.state != "unreachable":
                    gauge.add_metric([link.address], getattr(link.status, field))
            yield gauge
        if tokens := sum(link.status.kv_cache_tokens for link in self.candidates("", False, ())):
            labels = {"engine": "0", "kv_cache_size_tokens": str(tokens)}
            yield InfoMetricFamily("vllm:cache_config", "Of the serving workers together.", labels)

    def _state(self, link: WorkerLink) -> str:
        is_behind = link.status.control.version < self.target.version
        return "behind" if link.state == "serving" and is_behind else link.state

    def _refresh(self) -> None:
        links = self._links.values()
        for link in links:
            if link.state == "serving" and link.status.control.version > self.target.version:
                self.target = control_from_message(link.status.control)
        self._serving = [link for link in links if self._state(link) == "serving"]
        self.info = self._elect()
        self._changed.set()
        self._changed = asyncio.Event()

    def _elect(self) -> WorkerInfo | None:
        """Choose the majority's fingerprint, so that no reply depends on where it is routed."""
        votes = Counter(link.status.fingerprint for link in self._serving)
        if not votes:
            return None
        current = self.info.fingerprint if self.info else ""
        chosen = max(votes, key=lambda name: (votes[name], name == current, name))
        if len(votes) > 1:
            facts = {"using": chosen, "idle_workers": votes.total() - votes[chosen]}
            logger.warning("workers have different fingerprints", extra=facts)
        statuses = [link.status for link in self._serving if link.status.fingerprint == chosen]
        info = info_from_message(min(statuses, key=lambda status: status.max_model_len))
        if self.target.version:
            return info
        return replace(info, control=replace(info.control, adapters=self._elect_adapters(statuses)))

    def _elect_adapters(self, statuses: Sequence[messages.WorkerStatus]) -> tuple[Adapter, ...]:
        """Until the first change, each worker has those that it was started with."""
        started = [control_from_message(status.control).adapters for status in statuses]
        votes = Counter((each.name, each.digest) for adapters in started for each in adapters)
        if min(votes.values(), default=len(started)) < len(started):
            logger.warning("workers were started with different adapters")
        current = self.info.control.adapters if self.info else ()
        ranked = sorted(
            (each for adapters in started for each in adapters),
            key=lambda each: (votes[each.name, each.digest], each in current, each.digest),
        )
        best = {each.name: each for each in ranked}
        names = dict.fromkeys(each.name for adapters in started for each in adapters)
        return tuple(best[name] for name in names)
