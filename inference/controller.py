"""Brings a worker to the state that a trainer asks for, one change at a time."""

import logging
import threading
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from replique.core.control import KV_CACHE, WEIGHTS, ControlState
from replique.errors import RequestError
from replique.inference.adapters import describe
from replique.inference.execution.commands import Rebuild, Release, Resource
from replique.inference.updates import PATH, Update
from replique.inference.worker import Worker

_RESOURCES: dict[str, Resource] = {WEIGHTS: "weights", KV_CACHE: "cache"}

logger = logging.getLogger(__name__)


class Controller:
    """Its methods block, and are safe from any thread. A refusal is a `RequestError`."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._lock = threading.RLock()

    @property
    def state(self) -> ControlState:
        return self._worker.info.control

    def change(self, transition: Callable[[ControlState], ControlState]) -> None:
        with self._lock:
            self.apply(replace(transition(self.state), version=self.state.version + 1))

    def apply(self, target: ControlState) -> None:
        """A state that is no newer than the worker's is ignored."""
        with self._lock:
            if target.version > self.state.version:
                self._reach(target, self._read_update(target))

    def update_from_tensors(self, named_tensors: Any) -> None:
        with self._lock:
            target = replace(self.state.update_weights(""), version=self.state.version + 1)
            replica = self._worker.replica
            self._reach(target, replica.updates.from_tensors(replica.manifest, named_tensors))

    def reset_cache(self) -> None:
        self._worker.reset_cache()

    def _read_update(self, target: ControlState) -> Update | None:
        replica, path = self._worker.replica, target.weights_path
        if not path or target.weights_digest == replica.digest:
            return None
        update = replica.updates.from_disk(replica.manifest, path)
        if target.weights_digest not in ("", update.digest):
            raise RequestError(PATH, f"{path} does not give the weights that other workers have")
        return update

    def _reach(self, target: ControlState, update: Update | None) -> None:
        worker, before = self._worker, self.state
        adapters = worker.replica.adapter_reader.read(target.adapters, worker.replica.adapters)
        target = replace(target, adapters=describe(adapters))
        try:
            if target.halts_more_than(before):
                worker.halt(target.mode)
            # A worker that missed an update may have to wake its weights for a moment.
            still_asleep = target.asleep - {WEIGHTS} if update else target.asleep
            if waking := _resources(before.asleep - still_asleep):
                worker.control(Rebuild((*waking, "graphs")))
            if update:
                target = replace(target, weights_digest=update.digest)
                worker.change_weights(update, target, adapters)
                logger.info("weights updated", extra={"fingerprint": worker.info.fingerprint})
            else:
                worker.set_state(target, adapters)
        finally:  # After a refusal, this puts the old state back.
            if not self.state.halted:
                worker.proceed()
            elif sleeping := _resources(self.state.asleep):
                worker.control(Release(sleeping))


def _resources(tags: Iterable[str]) -> tuple[Resource, ...]:
    return tuple(_RESOURCES[tag] for tag in sorted(tags) if tag in _RESOURCES)
