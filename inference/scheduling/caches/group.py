"""The interface of a cache group: all the layers that keep one kind of cache."""

from typing import Protocol

from replique.inference.scheduling.plan import Plan
from replique.inference.scheduling.sequence import Sequence


class CacheGroup(Protocol):
    """Lengths are in tokens. Every group draws its blocks from the one pool."""

    def match(self, sequence: Sequence, limit: int) -> int:
        """The longest cached prefix, up to `limit`, from which the group can resume."""
        ...

    def should_wait(self, sequence: Sequence, hit: int) -> bool:
        """Whether a running sequence is about to cache a longer prefix of it than `hit`."""
        return False

    def blocks_to_start(self, sequence: Sequence, hit: int) -> int:
        """What `start`, and then room for all the sequence's tokens, would take from the pool."""
        ...

    def start(self, sequence: Sequence, hit: int, plan: Plan) -> None:
        """Take on a sequence that resumes after `hit` cached tokens."""
        ...

    def blocks_to_grow(self, sequence: Sequence, length: int) -> int:
        return 0

    def grow(self, sequence: Sequence, length: int, plan: Plan) -> None:
        """Make room for this many tokens, or in a window for the next of them."""
        return

    def step_limit(self, sequence: Sequence) -> int:
        """The position that its next piece may not pass."""
        return sequence.max_length

    def rewind(self, sequence: Sequence, position: int) -> int:
        """The latest position, up to this one, from which it can go on after a draft."""
        return position

    def commit(self, sequence: Sequence, plan: Plan) -> None:
        """The plan now reaches `sequence.computed`. Offer what is final to the prefix cache."""
        ...

    def release(self, sequence: Sequence) -> None: ...
