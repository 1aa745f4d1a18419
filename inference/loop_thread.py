"""The thread that runs the step loop, and between two steps the jobs of other threads."""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import wait

from replique.core.control import PauseMode
from replique.errors import RequestError, UnavailableError
from replique.inference.channels import Channels
from replique.inference.execution.device import make_current
from replique.inference.loop import StepLoop
from replique.inference.replica import Replica
from replique.inference.scheduling.sequence import Sequence

logger = logging.getLogger(__name__)

_IDLE_SECONDS = 0.25
_HALT_POLL_SECONDS = 0.02
_LAST_STEP_SECONDS = 2
"""How long closing waits for a step before it ends the other ranks, one of which may be frozen."""


class LoopThread:
    """Its public methods are for other threads."""

    def __init__(self, loop: StepLoop, replica: Replica, channels: Channels) -> None:
        self.loop = loop
        self._replica, self._channels = replica, channels
        self._step_began: float | None = None
        self._held: dict[Sequence, None] | None = None
        """During a halt, the sequences that have arrived since it began."""
        self._frozen = False
        if replica.followers:
            replica.followers.on_failure(self._fail)
        self._thread = threading.Thread(target=self._run, name="replique-loop", daemon=True)
        self._thread.start()

    def between_steps(self, job: Callable[[], None]) -> None:
        """Run it on this thread. Any error but a `RequestError` ends the worker."""
        done = self._channels.add_job(job)
        while not wait([done], _IDLE_SECONDS).done:
            self._channels.check_serving()
        done.result()

    def halt(self, mode: PauseMode) -> None:
        """Return once no step runs. Until `proceed`, new requests wait."""

        def run() -> None:
            self._held = self._held or {}
            if mode == "abort":
                self._abort_all()
            scheduler = self.loop.scheduler
            busy = scheduler.running or scheduler.waiting or self.loop.masks.unstarted
            self._frozen |= mode != "wait" or not busy

        self.between_steps(run)
        while not self._frozen:
            time.sleep(_HALT_POLL_SECONDS)
            self.between_steps(run)

    def proceed(self) -> None:
        def run() -> None:
            held, self._held, self._frozen = self._held or {}, None, False
            self._channels.report(self.loop.update(held, ()))

        self.between_steps(run)

    def stalled_for(self) -> float:
        """Seconds that the current step has taken, or 0 when idle."""
        began = self._step_began
        return 0.0 if began is None else time.monotonic() - began

    def close(self) -> None:
        """Once the channels have stopped: wait for the thread, and let go of all that it held."""
        self._thread.join(_LAST_STEP_SECONDS)
        if self._thread.is_alive():
            self._replica.end_ranks()
            self._thread.join()
        self._channels.take_inbox()
        self._held = None
        del self.loop

    def _run(self) -> None:
        channels = self._channels
        try:
            make_current(self._replica.device)
            while not channels.stopped:
                channels.wake.clear()
                self._step_began = time.monotonic()
                worked = self._turn()
                self._step_began = None
                if not worked:
                    channels.wake.wait(_IDLE_SECONDS)
        except BaseException as error:
            if channels.stopped:
                return
            followers = self._replica.followers
            if followers and (cause := followers.cause_of_failure()):
                self._fail(UnavailableError(str(cause)))
            else:
                logger.exception("The step loop failed")
                self._fail(error)

    def _turn(self) -> bool:
        """Take in what has arrived, and run a step. False if there was none to run."""
        inbox, report = self._channels.take_inbox(), self._channels.report
        if self._held is not None:
            self._held |= dict.fromkeys(inbox.added)
            inbox.added = []
            for sequence in inbox.aborted:
                self._held.pop(sequence, None)
        report(self.loop.update(inbox.added, inbox.aborted))
        for job, done in inbox.jobs:
            report(self.loop.drain())
            self._step_began = None  # Loading weights may take longer than any step.
            try:
                job()
                done.set_result(None)
            except RequestError as error:
                done.set_exception(error)
            self._step_began = time.monotonic()
        shard = self._replica.shard
        events = self.loop.step() if shard and shard.can_step and not self._frozen else None
        report(events or [])
        return events is not None

    def _abort_all(self) -> None:
        live = self._channels.taken()  # Those in the inbox came after the halt.
        self._held = {}
        self._channels.report(self.loop.update((), live))
        self._channels.report([(each, each.aborted(self.loop.fingerprint)) for each in live])

    def _fail(self, error: BaseException) -> None:
        if not self._channels.stopped:
            self._channels.failure = error
            self._channels.stop()
            self._replica.abort()
