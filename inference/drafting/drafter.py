"""Which sequences get a draft, and how long it is."""

from dataclasses import dataclass

from replique.inference.drafting.ngram import continue_ngram
from replique.inference.scheduling.plan import Plan
from replique.inference.scheduling.sequence import Sequence, StepEvents

FREE_ROWS = {"cuda": 32, "cpu": 12}
"""Up to about this many rows, a step's time goes into reading the weights."""
MAX_DRAFT = 8
MAX_GIVEN_DRAFT = 512
_MAX_DRAFTED_BIASES = 2**19
"""Each drafted row carries its own copy of the request's `logit_bias`."""
_MAX_BACKOFF = 32


@dataclass(slots=True)
class _History:
    """How well drafting has gone for one sequence."""

    length: int = 4
    misses: int = 0
    backoff: int = 0
    """Tokens to let pass before drafting again."""


class Drafter:
    """`free_rows` is how many rows a step can have before more rows cost time.

    Drafts only use the rows that running sequences leave over, so they fade out as load grows.
    """

    def __init__(self, free_rows: int) -> None:
        self.drafts: dict[int, tuple[int, ...]] = {}
        """By sequence number: a guess at what follows its confirmed tokens."""
        self.max_length = 0
        """The longest draft that each sequence may have under the present load."""
        self.awaits_idle_device = False
        """Whether a model has a round to run, for which steps must stop overlapping."""
        self._free_rows = free_rows
        self._histories: dict[int, _History] = {}

    def add(self, sequence: Sequence) -> None:
        if draft := _rest_of_given_draft(sequence):
            self.drafts[sequence.number] = draft

    def update(self, plan: Plan, events: StepEvents, load: int) -> None:
        """Learn from a committed step, and draft anew for each sequence that it extended."""
        self.max_length = max(0, min(MAX_DRAFT, self._free_rows // max(load, 1) - 1))
        if not (self.max_length or self.drafts):  # Under load, only what has ended matters.
            for sequence in [each for each, _ in events if each.finished]:
                self.remove(sequence)
            return
        drafted = {piece.number: len(piece.draft) for piece in plan.pieces if piece.draft}
        for sequence, event in events:
            number = sequence.number
            if sequence.finished:
                self.remove(sequence)
                continue
            if number in drafted:
                self._learn(sequence, drafted[number], len(event.token_ids) - 1)
            if draft := _rest_of_given_draft(sequence) or self._propose(sequence):
                self.drafts[number] = draft
            else:
                self.drafts.pop(number, None)

    def run_round(self) -> None:
        """After `update`, if no step is in flight: let a model draft, if there is one."""

    def reset_cache(self) -> None:
        """Forget what that model has computed."""

    def remove(self, sequence: Sequence) -> None:
        self.drafts.pop(sequence.number, None)
        self._histories.pop(sequence.number, None)

    def _propose(self, sequence: Sequence) -> tuple[int, ...]:
        if not self.max_length:
            return ()
        history = self._histories.setdefault(sequence.number, _History())
        if history.backoff:
            history.backoff -= 1
            return ()
        return continue_ngram(sequence.tokens, min(self.max_length, history.length))

    def _learn(self, sequence: Sequence, drafted: int, accepted: int) -> None:
        history = self._histories.setdefault(sequence.number, _History())
        grown = 2 * history.length if accepted == drafted else accepted + 2
        history.length = min(MAX_DRAFT, grown)
        history.misses = 0 if accepted else history.misses + 1
        history.backoff = min(_MAX_BACKOFF, 2**history.misses // 4)


def _rest_of_given_draft(sequence: Sequence) -> tuple[int, ...]:
    """What is left of the request's `draft_ids`, while the output has followed them."""
    given, done = sequence.request.draft_ids, sequence.output_length
    if not given or list(given[:done]) != sequence.tokens[sequence.prompt_length :].tolist():
        return ()
    affordable = _MAX_DRAFTED_BIASES // max(len(sequence.request.sampling.logit_bias), 1)
    return tuple(given[done : done + min(MAX_GIVEN_DRAFT, affordable)])
