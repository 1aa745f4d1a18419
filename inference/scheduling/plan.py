"""What one step computes, and what it gives back."""

from dataclasses import dataclass, field

from replique.core.request import TokenLogprobs
from replique.inference.scheduling.sequence import Sequence


@dataclass(slots=True)
class Piece:
    """Consecutive positions of one sequence. Drafted tokens come last."""

    sequence: Sequence
    slot: int
    """The sequence may end, and give up its slot, while the step is in flight."""
    start: int
    count: int
    samples: int = 0
    """How many of its last positions predict a token that is sampled: none, or 1 + the draft."""
    draft: tuple[int, ...] = ()
    scored: range = range(0)
    """Prompt positions whose logprobs it yields."""

    @property
    def end(self) -> int:
        return self.start + self.count


@dataclass(slots=True)
class Plan:
    pieces: list[Piece] = field(default_factory=list)
    admitted: list[Sequence] = field(default_factory=list)
    """Sequences that took a slot in this step."""
    grown: list[tuple[Sequence, int]] = field(default_factory=list)
    """Sequences with new pages, and how many they had before."""
    drafted: int = 0


@dataclass(slots=True)
class Sampled:
    """A step's results on the host."""

    tokens: dict[int, list[int]] = field(default_factory=dict)
    """By sequence number, as are the others. A sequence whose mask came too late has none."""
    logprobs: dict[int, list[TokenLogprobs]] = field(default_factory=dict)
    prompt_logprobs: dict[int, list[TokenLogprobs]] = field(default_factory=dict)
