"""Brings every worker to one `ControlState`.

Workers report their states, and the newest is the one that all should have. So gateways need share
nothing: any of them may make a change, and any may bring up a worker that has missed one.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import replace

from replique.core.control import ControlState
from replique.errors import RepliqueError, RequestError, UnavailableError
from replique.gateway.workers.fleet import Fleet
from replique.gateway.workers.link import WorkerLink
from replique.proto import worker_pb2 as messages
from replique.proto.control_conversions import control_from_message, control_to_message

_FIRST_TRIES = 2
"""Workers that may be lost to one update, since its checkpoint may be what crashes them."""
_MOST_ATTEMPTS = 8
_RETRY_SECONDS = 10.0
"""After a refusal. Each try may read a whole checkpoint."""

logger = logging.getLogger(__name__)


class FleetControl:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._lock = asyncio.Lock()
        self._catching_up: set[WorkerLink] = set()

    async def run(self) -> None:
        """Bring up the workers that are behind, until cancelled."""
        async with asyncio.TaskGroup() as tasks:
            while True:
                for link in set(self._fleet.behind()) - self._catching_up:
                    self._catching_up.add(link)
                    tasks.create_task(self._catch_up(link))
                await self._fleet.wait_for_change(1)

    def count_workers(self) -> int:
        return len(self._fleet.current())

    async def state(self) -> ControlState:
        """Asks the workers, since another gateway may just have changed it."""
        links = self._links()
        await asyncio.gather(*(link.read_status() for link in links), return_exceptions=True)
        fleet = self._fleet
        # Before the first change, it has the adapters that the workers were started with.
        return fleet.info.control if fleet.info and not fleet.target.version else fleet.target

    async def change(self, transition: Callable[[ControlState], ControlState]) -> list[str]:
        """Returns the addresses of the workers that are left behind. Raises if all are."""
        async with self._lock:
            for _ in range(_MOST_ATTEMPTS):
                if await self._attempt(transition):
                    return [link.address for link in self._fleet.behind()]
            raise UnavailableError("Other gateways keep making changes meanwhile; try again.")

    async def reset_cache(self) -> None:
        await self._on_all(messages.ControlRequest(reset_cache=True))

    async def _attempt(self, transition: Callable[[ControlState], ControlState]) -> bool:
        """A compare-and-swap, so that no gateway undoes another's change. False if it lost."""
        before = await self.state()
        # The clock keeps two gateways from giving one version to two states.
        target = replace(transition(before), version=max(before.version + 1, time.time_ns()))
        if target.has_unread_paths:
            read = await self._update_one(_request(target, before))
            if read.version != target.version:
                return False
            target = read
        await self._on_all(_request(target, before))
        newest = self._fleet.target
        if newest.keeps_change(before, target):
            return True
        if newest.keeps_change(target, before):  # It was lost to a change of something else.
            return False
        raise UnavailableError("Another gateway made a change meanwhile; try again.")

    def _links(self) -> list[WorkerLink]:
        """Those that are up to date come first, in an order that every gateway agrees on."""
        current = sorted(self._fleet.current(), key=lambda link: link.address)
        if not (links := [*current, *self._fleet.behind()]):
            raise UnavailableError("no worker is ready; try again shortly")
        return links

    async def _update_one(self, request: messages.ControlRequest) -> ControlState:
        """One worker goes first. It refuses bad files for all, or finds their digest."""
        for link in self._links()[:_FIRST_TRIES]:
            try:
                await link.control(request)
            except UnavailableError as error:
                logger.warning("update failed", extra={"worker": link.address, "why": str(error)})
            else:
                return control_from_message(link.status.control)
        raise UnavailableError(
            "Each worker that tried the update was lost or ran out of time; read their logs "
            "before you send it again."
        )

    async def _on_all(self, request: messages.ControlRequest) -> None:
        calls = (link.control(request) for link in self._links())
        errors = await asyncio.gather(*calls, return_exceptions=True)
        if None not in errors:
            raise next(error for error in errors if error)

    async def _catch_up(self, link: WorkerLink) -> None:
        target = self._fleet.target
        try:
            await link.control(messages.ControlRequest(state=control_to_message(target)))
        except RepliqueError as error:
            logger.warning("worker is behind", extra={"worker": link.address, "why": str(error)})
            if isinstance(error, RequestError):
                link.hand_over()  # It may be paused, and could then never be resumed.
            retry_at = time.monotonic() + _RETRY_SECONDS
            while self._fleet.target is target and link.state == "serving":
                if (remaining := retry_at - time.monotonic()) <= 0:
                    break
                await self._fleet.wait_for_change(remaining)
        finally:
            self._catching_up.remove(link)


def _request(target: ControlState, before: ControlState) -> messages.ControlRequest:
    return messages.ControlRequest(state=control_to_message(target), based_on=before.version)
