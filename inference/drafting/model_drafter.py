"""When a model drafts, and when n-grams do."""

from collections.abc import Sequence as Tokens
from dataclasses import dataclass

from replique.inference.drafting.drafter import MAX_DRAFT, Drafter
from replique.inference.drafting.rounds import RoundPlanner, RoundRunner
from replique.inference.scheduling.plan import UNSEEN, Plan
from replique.inference.scheduling.sequence import Sequence, StepEvents

# Costs and credit are in plain steps. A right guess saves one.
_CHECK_COST = 0.1
"""Of a step's added rows, and of not overlapping it."""
_MAX_PASS_COST = 0.5
"""A draft model that was asked for gets its chance, however large it is."""
_FIRST_ROUNDS, _MOST_ROUNDS = 4, 8
"""A sequence's credit at the start and at most, as the rounds of wrong guesses that it pays for."""
_FIRST_PAUSE, _LONGEST_PAUSE = 16, 256
"""In tokens."""
_SMOOTHING = 0.25


@dataclass(slots=True)
class _Record:
    """How each kind of draft has done for one sequence."""

    credit: float
    model_gain: float
    """Right tokens in a draft, as a moving average."""
    ngram_gain: float = 0.0
    """The same for n-grams, whether or not their drafts were the ones checked."""
    paused_until: int = 0
    next_pause: int = _FIRST_PAUSE

    start: int = 0
    """The position of the latest two drafts."""
    ngram: tuple[int, ...] = ()
    guess: tuple[int, ...] = ()
    """The model's, if it made one. It may be `UNSEEN`."""


class ModelDrafter(Drafter):
    """`length` is a round's most guesses, and `pass_cost` what each costs, in plain steps."""

    def __init__(
        self,
        free_rows: int,
        planner: RoundPlanner,
        runner: RoundRunner,
        length: int,
        pass_cost: float,
    ) -> None:
        super().__init__(free_rows)
        self.planner, self._runner, self._length = planner, runner, length
        self._pass_cost = min(pass_cost, _MAX_PASS_COST)
        self._records: dict[Sequence, _Record] = {}
        self._due: dict[Sequence, int] = {}
        """The guesses that the step being committed calls for."""
        self._checked: dict[int, tuple[int, ...]] = {}
        """The drafts that it had, by sequence number."""

    def update(self, plan: Plan, events: StepEvents, load: int) -> None:
        self._due = {}
        self._checked = {piece.number: piece.draft for piece in plan.pieces if piece.draft}
        super().update(plan, events, load)
        self.awaits_idle_device = bool(self._due)

    def run_round(self) -> None:
        # A first token goes out before a draft model reads the prompt.
        wanted = {each: length for each, length in self._due.items() if each.output_length > 1}
        if not wanted:
            return
        round = self.planner.plan(wanted)
        if round.passes[0].pieces:
            self._runner.propose(round)
        for sequence in wanted:
            record = self._records[sequence]
            if sequence not in round.lengths:
                self._pause(record, sequence)
            elif length := round.lengths[sequence]:
                self.drafts[sequence.number] = record.guess = self._guess(sequence, length)

    def remove(self, sequence: Sequence) -> None:
        super().remove(sequence)
        self._records.pop(sequence, None)
        self.planner.remove(sequence)

    def reset_cache(self) -> None:
        self.planner.reset_cache()

    def _propose(self, sequence: Sequence) -> tuple[int, ...]:
        """The n-gram draft, which stands unless a round replaces it."""
        ngram, known = super()._propose(sequence), len(sequence.tokens)
        length = min(self._length, self.max_length, sequence.max_length - known - 1)
        if length < 1 or sequence.slot < 0:
            if record := self._records.get(sequence):
                record.ngram = record.guess = ()
            return ngram
        if not (record := self._records.get(sequence)):
            credit = _FIRST_ROUNDS * self._cost(length)
            record = self._records[sequence] = _Record(credit, model_gain=length / 2)
        self._score(record, sequence)
        record.start, record.ngram, record.guess = known, ngram, ()
        model_speed = (1 + record.model_gain) / (1 + self._cost(length))
        ngram_is_better = ngram and (1 + record.ngram_gain) / (1 + _CHECK_COST) >= model_speed
        if known >= record.paused_until and not ngram_is_better:
            self._due[sequence] = length
        return ngram

    def _learn(self, sequence: Sequence, drafted: int, accepted: int) -> None:
        record = self._records.get(sequence)
        if not (record and record.guess):  # N-grams' length follows their own results.
            super()._learn(sequence, drafted, accepted)

    def _score(self, record: _Record, sequence: Sequence) -> None:
        """Compare the latest drafts with the tokens that came."""
        came = sequence.tokens[record.start : record.start + MAX_DRAFT + 1]
        if record.ngram:
            record.ngram_gain += _SMOOTHING * (_matching(record.ngram, came) - record.ngram_gain)
        if not (guess := record.guess):
            return
        cost = self._cost(len(guess))
        # Under a grammar, the draft that was checked may be forced text in the guess's place.
        if guess[0] == UNSEEN:
            guess = self._checked.get(sequence.number, ())
        right = _matching(guess, came)
        record.model_gain += _SMOOTHING * (right - record.model_gain)
        record.credit += right - cost
        if record.credit < 0:
            self._pause(record, sequence)
        elif record.credit >= _MOST_ROUNDS * cost:
            record.credit, record.next_pause = _MOST_ROUNDS * cost, _FIRST_PAUSE

    def _pause(self, record: _Record, sequence: Sequence) -> None:
        record.paused_until = len(sequence.tokens) + record.next_pause
        record.next_pause = min(2 * record.next_pause, _LONGEST_PAUSE)
        record.credit = self._cost(min(self._length, self.max_length))

    def _guess(self, sequence: Sequence, length: int) -> tuple[int, ...]:
        """Only a grammar needs the tokens before they are checked, to make their masks."""
        if not sequence.request.grammar:
            return (UNSEEN,) * length
        known = len(sequence.tokens)
        return self._runner.read_history(sequence.slot, known, known + length)

    def _cost(self, length: int) -> float:
        return length * self._pass_cost + _CHECK_COST


def _matching(draft: Tokens[int], tokens: Tokens[int]) -> int:
    """The length of their common start."""
    pairs = list(zip(draft, tokens, strict=False))
    return next((index for index, (one, other) in enumerate(pairs) if one != other), len(pairs))
