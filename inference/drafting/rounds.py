"""A round: the passes in which a model guesses some tokens for each of a few sequences."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

from replique.inference.scheduling.plan import Fold, Piece, Plan
from replique.inference.scheduling.sequence import Sequence


@dataclass(slots=True)
class Round:
    """Each pass samples one token a sequence, which the next pass finds on the device."""

    passes: list[Plan] = field(default_factory=lambda: [Plan()])
    lengths: dict[Sequence, int] = field(default_factory=dict)
    """How many guesses each gets. It is 0 while a draft model is still reading its prompt."""
    ahead: Plan = field(default_factory=Plan)
    """The tokens that the check will sample, for a draft model to read ahead."""

    def add(self, sequence: Sequence, length: int) -> None:
        """Give it `length` guesses. Its piece is the first pass's last, and the others follow."""
        first = self.passes[0]
        piece = first.pieces[-1]
        self.lengths[sequence] = length
        self.passes += [Plan() for _ in range(len(self.passes), length)]
        for position, plan in enumerate(self.passes[1:length], piece.end):
            plan.pieces.append(
                Piece(piece.number, piece.request, piece.slot, position, position + 1, samples=1)
            )
            if fold := first.folds.get(piece.slot):  # A guess never goes into a stored state.
                plan.folds[piece.slot] = Fold(fold.to, fold.to)


class RoundPlanner(Protocol):
    def plan(self, wanted: Mapping[Sequence, int]) -> Round:
        """Up to so many guesses for each. Those that it cannot serve are left out."""
        ...

    def remove(self, sequence: Sequence) -> None:
        return

    def reset_cache(self) -> None:
        return


class RoundRunner(Protocol):
    def propose(self, round: Round) -> None:
        """Launch its passes. The guesses follow each sequence's tokens in the device's history."""
        ...

    def read_history(self, slot: int, start: int, end: int) -> tuple[int, ...]: ...
