"""The step loop: plan, forward, mask, sample, commit."""

from collections.abc import Callable
from typing import Any, Protocol

from replique.core.request import TokenEvent
from replique.inference.grammars import Grammars
from replique.inference.scheduling.drafter import Drafter
from replique.inference.scheduling.plan import Plan, Sampled
from replique.inference.scheduling.scheduler import Scheduler
from replique.inference.scheduling.sequence import News, Sequence


class Sampling(Protocol):
    """A step whose sampler has been launched, perhaps ahead of its masks."""

    def post_masks(self) -> bool:
        """Pass on the masks that have arrived. True while the device could still use more."""
        ...

    def read(self) -> Sampled:
        """Wait for the device."""
        ...


class StepRunner(Protocol):
    """The device. Work runs in the order of its launch."""

    is_asynchronous: bool
    """Whether a launch returns before its work is done."""

    def launches_at_once(self, plan: Plan) -> bool:
        """Whether `forward` is sure to take the host next to no time."""
        ...

    def forward(self, plan: Plan) -> Any: ...

    def sample(self, plan: Plan, outputs: Any) -> Sampling: ...


class StepLoop:
    """Belongs to one thread. With `overlap`, the host's work hides behind the next forward pass."""

    def __init__(
        self,
        scheduler: Scheduler,
        runner: StepRunner,
        grammars: Grammars | None,
        drafter: Drafter,
        report: Callable[[News], None],
        fingerprint: str,
        overlap: bool,
    ) -> None:
        self.scheduler = scheduler
        self._runner = runner
        self._grammars = grammars
        self._drafter = drafter
        self._report = report
        self._fingerprint = fingerprint
        self._overlap = overlap
        self._in_flight: tuple[Plan, Sampling] | None = None
        self._allowance = 0
        self._news: News = []

    def step(self) -> bool:
        """Run one step. False means that nothing can happen until a request or a mask arrives."""
        self._read_grammars()
        plan = self.scheduler.plan()
        if not plan.pieces:
            worked = self._collect()
            self._publish()
            return worked
        if not self._runner.launches_at_once(plan):
            self._post_masks()  # Or they would be late for the step in flight.
        outputs = self._runner.forward(plan)
        self._collect()  # The step before: its tokens decide this one's masks.
        self._publish()
        self._sample(plan, outputs)
        if not self._overlap:
            self._collect()
            self._publish()
        elif self._speculating(plan):
            self._collect()  # The device is idle now, so callers hear once it has work again.
        return True

    def add(self, sequence: Sequence) -> None:
        sequence.draft = self._drafter.propose(sequence, allowance=0)
        if self._grammars and sequence.request.grammar:
            self._grammars.open(sequence)
        else:
            self._accept([sequence])

    def remove(self, sequence: Sequence) -> None:
        if not sequence.finished:
            self.scheduler.remove(sequence)
        self._drafter.forget(sequence)
        if self._grammars:
            self._grammars.close(sequence)

    def abandon(self) -> None:
        """Wait out the step in flight: it reads host memory that goes when the loop does."""
        if self._in_flight:
            self._in_flight[1].read()

    @property
    def waiting(self) -> int:
        return len(self.scheduler.waiting) + (self._grammars.unstarted if self._grammars else 0)

    def _accept(self, sequences: list[Sequence]) -> None:
        news = []
        for sequence in sequences:
            self.scheduler.add(sequence)
            event = TokenEvent(sequence.request.request_id, fingerprint=self._fingerprint)
            news.append((sequence, event))
        self._report(news)

    def _read_grammars(self) -> None:
        """Queue the sequences whose grammars have compiled, and end those whose grammars failed."""
        if not self._grammars:
            return
        self._grammars.flush()
        if self._allowance and not self._in_flight:
            # Drafts come back with the masks, and the plan needs them.
            expected = [sequence for sequence in self.scheduler.running if not sequence.late]
            self._grammars.wait_for(expected)
        arrivals = self._grammars.arrivals()
        if self._in_flight:
            self._in_flight[1].post_masks()
        if arrivals.compiled:
            self._accept([sequence for sequence in arrivals.compiled if not sequence.finished])
        for sequence, error in arrivals.failed:
            if not sequence.finished:
                self.remove(sequence)
                self._news.append((sequence, TokenEvent(sequence.request.request_id, error=error)))

    def _sample(self, plan: Plan, outputs: Any) -> None:
        """A row whose mask is late yields no token, and sits out until the mask is here."""
        self.scheduler.revise(plan)
        if self._grammars and not self._runner.is_asynchronous:
            self._grammars.wait_for([piece.sequence for piece in plan.pieces if piece.samples])
        self._in_flight = plan, self._runner.sample(plan, outputs)
        if self._allowance:
            self._post_masks()  # They may bring drafts, which decide how the next step is planned.

    def _post_masks(self) -> None:
        if self._grammars and self._in_flight:
            self._grammars.receive_while(self._in_flight[1].post_masks)

    def _speculating(self, plan: Plan) -> bool:
        """Drafts build on confirmed tokens, so while there are any, each step is read at once."""
        return bool(plan.drafted) or any(
            piece.samples and piece.sequence.draft for piece in plan.pieces
        )

    def _collect(self) -> bool:
        """Wait for the step in flight, if there is one, and act on its tokens."""
        if self._in_flight is None:
            return False
        self._post_masks()
        (plan, sampling), self._in_flight = self._in_flight, None
        news = self.scheduler.commit(plan, sampling.read())
        drafted = {piece.sequence: len(piece.draft) for piece in plan.pieces if piece.draft}
        self._allowance = self._drafter.allowance(len(self.scheduler.running) + self.waiting)
        for sequence, event in news:
            if sequence.finished:
                self.remove(sequence)
                continue
            if sequence in drafted:
                self._drafter.learn(sequence, drafted[sequence], len(event.token_ids) - 1)
            sequence.draft = self._drafter.propose(sequence, self._allowance)
            if self._grammars and sequence.request.grammar:
                self._grammars.advance(sequence, event.token_ids, self._allowance)
        if self._grammars:
            self._grammars.flush()
        self._news += news
        return True

    def _publish(self) -> None:
        if self._news:
            news, self._news = self._news, []
            self._report(news)
