"""The step loop: plan, forward, sample, commit. docs/architecture.md follows a sequence in it."""

from collections.abc import Iterable
from typing import Any, Protocol

from replique.core.request import TokenEvent
from replique.inference.drafting.drafter import Drafter
from replique.inference.masks.sessions import GrammarSessions
from replique.inference.masks.step import StepMasks
from replique.inference.scheduling.plan import Plan, Sampled
from replique.inference.scheduling.scheduler import Scheduler
from replique.inference.scheduling.sequence import Sequence, StepEvents


class Sampling(Protocol):
    """A sampler that has been launched, and may still be running."""

    def result(self) -> Sampled:
        """Wait for the device, and meanwhile give it the masks that arrive."""
        ...


class StepRunner(Protocol):
    """The device. Work runs in the order of its launch, and a launch may return before it has."""

    def forward(self, plan: Plan) -> Any: ...

    def sample(self, logits: Any, masks: StepMasks) -> Sampling: ...

    def launches_at_once(self, plan: Plan) -> bool:
        """Whether `forward` will replay a CUDA graph, which takes the host next to no time."""
        ...


class StepLoop:
    """Finishes each step before it plans the next. Only the worker's step thread calls it."""

    def __init__(
        self,
        scheduler: Scheduler,
        runner: StepRunner,
        masks: GrammarSessions,
        drafter: Drafter,
        fingerprint: str,
    ) -> None:
        self.scheduler = scheduler
        self.runner = runner
        self.masks = masks
        self.drafter = drafter
        self.fingerprint = fingerprint

    def step(self) -> StepEvents | None:
        """Run one step. None means that nothing can run until a request or a mask arrives."""
        plan = self._plan()
        if not plan.pieces:
            return None
        logits = self.runner.forward(plan)
        sampling = self.runner.sample(logits, self.masks.for_plan(plan))
        return self._commit(plan, sampling.result())

    def drain(self) -> StepEvents:
        """Finish whatever has been launched, so that a control command can run."""
        return []

    def update(self, added: Iterable[Sequence], aborted: Iterable[Sequence]) -> StepEvents:
        """Between steps: let sequences in and out. One with a grammar waits until it compiles.

        Returns each new sequence's first event: that it is accepted, or its grammar's error.
        """
        accepted, events = [], []
        for sequence in added:
            self.drafter.add(sequence)
            if sequence.request.grammar:
                self.masks.open(sequence, self.drafter.drafts.get(sequence.number, ()))
            else:
                accepted.append(sequence)
        for sequence in aborted:
            self._remove(sequence)
        compiled, failed = self.masks.poll()
        for sequence, error in failed:
            self._remove(sequence)
            events.append((sequence, TokenEvent(sequence.request.request_id, error=error)))
        for sequence in accepted + compiled:
            if not sequence.finished:
                self.scheduler.add(sequence)
                event = self._fingerprint_event(sequence)
                event.warnings = self.masks.warnings(sequence)
                events.append((sequence, event))
        return events

    def change_fingerprint(self, fingerprint: str) -> StepEvents:
        """Once drained. Each accepted sequence is told what makes its tokens from now on."""
        self.fingerprint = fingerprint
        return [(each, self._fingerprint_event(each)) for each in self.scheduler.forget_weights()]

    def _fingerprint_event(self, sequence: Sequence) -> TokenEvent:
        fingerprint = sequence.fingerprint(self.fingerprint)
        return TokenEvent(sequence.request.request_id, fingerprint=fingerprint)

    def _plan(self, device_idle: bool = True) -> Plan:
        if device_idle and self.drafter.max_length:  # It is 0 while no rows are spare for drafts.
            self.masks.wait_for_drafts(len(self.scheduler.running))
        drafts = self.masks.allowed_drafts(self.drafter.drafts)
        return self.scheduler.plan(drafts, self.masks.stalled)

    def _commit(self, plan: Plan, sampled: Sampled, device_idle: bool = True) -> StepEvents:
        events = self.scheduler.commit(plan, sampled)
        self.drafter.update(plan, events, self._load())
        if device_idle:
            self.drafter.run_round()
        self.masks.advance(events, self.drafter.drafts, self.drafter.max_length)
        return events

    def _load(self) -> int:
        """How many sequences the coming steps may hold."""
        scheduler = self.scheduler
        present = len(scheduler.running) + len(scheduler.waiting) + self.masks.unstarted
        return min(present, scheduler.capacity.sequences)

    def _remove(self, sequence: Sequence) -> None:
        self.scheduler.remove(sequence)
        self.drafter.remove(sequence)
        self.masks.close(sequence)


class OverlappedLoop(StepLoop):
    """Launches the next forward pass before it reads a step's tokens, which hides the host's work.

    That pass needs no token from the host: the sampler leaves each one on the device.
    """

    _ahead: tuple[Plan, Any] | None = None
    """The plan and logits of a forward pass that is launched, and whose sampler is not."""

    def step(self) -> StepEvents | None:
        launched = self._ahead or self._launch(self._plan())
        if launched is None:
            return None
        plan, logits = launched
        masks = self.masks.for_plan(plan)
        sampling = self.runner.sample(logits, masks)
        self._ahead = self._launch_next(plan, masks)
        return self._commit(plan, sampling.result(), device_idle=self._ahead is None)

    def drain(self) -> StepEvents:
        if self._ahead is None:
            return []
        (plan, logits), self._ahead = self._ahead, None
        return self._commit(plan, self.runner.sample(logits, self.masks.for_plan(plan)).result())

    def _launch(self, plan: Plan) -> tuple[Plan, Any] | None:
        return (plan, self.runner.forward(plan)) if plan.pieces else None

    def _launch_next(self, running: Plan, masks: StepMasks) -> tuple[Plan, Any] | None:
        """Launch the step after `running`, whose sampler may still be waiting for its `masks`."""
        if self.drafter.awaits_idle_device:
            return None
        if self.drafter.max_length:
            masks.supply_all()  # A constrained sequence's draft arrives with its mask.
        # A draft builds on confirmed tokens, so while there are any, steps do not overlap.
        drafts = self.masks.allowed_drafts(self.drafter.drafts)
        pieces = running.pieces if drafts else ()
        if running.drafted or any(piece.samples and piece.number in drafts for piece in pieces):
            return None
        plan = self._plan(device_idle=False)
        if plan.pieces and self.runner.launches_at_once(plan):
            masks.supply()
        else:
            masks.supply_all()  # The device would give up on them during a slow launch.
        return self._launch(plan)
