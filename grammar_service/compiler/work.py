"""Work limits (what llguidance calls fuel), and checkpoints at which long work can be paused."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_STEPS_BETWEEN_CHECKPOINTS = 48

_callback: ContextVar[Callable[[], None] | None] = ContextVar("pacing", default=None)


class Refusal(Exception):
    """Why a constraint cannot be used. A caller that knows its path makes it a `GrammarError`."""


class LimitExceeded(Refusal):
    """The constraint is valid, but too large."""

    def __init__(self, what: str, name: str, value: int) -> None:
        super().__init__(f"{what}; simplify it, or raise the grammar limit {name} ({value:,})")
        self.name = name


@contextmanager
def checkpoint_hook(callback: Callable[[], None]) -> Iterator[None]:
    """Have this thread's work call `callback` every few tenths of a millisecond.

    It may sleep, as no lock is held, or raise, which leaves every matcher and cache valid.
    """
    token = _callback.set(callback)
    try:
        yield
    finally:
        _callback.reset(token)


def checkpoint() -> None:
    if callback := _callback.get():
        callback()


class Meter:
    """Counts one job's steps, and raises `LimitExceeded` when they pass the limit called `name`."""

    def __init__(self, name: str, limit: int) -> None:
        self.spent = 0
        self._name = name
        self._limit = limit
        self._next_check = 0

    @property
    def left(self) -> int:
        return self._limit - self.spent

    def require(self, steps: int) -> None:
        """Raise now if so many steps, which will be spent later, are more than are left."""
        self.spend(steps if steps > self.left else 0)

    def spend(self, steps: int = 1) -> None:
        self.spent += steps
        if self.spent > self._next_check:
            if self.spent > self._limit:
                raise LimitExceeded("takes too much work", self._name, self._limit)
            self._next_check = min(self.spent + _STEPS_BETWEEN_CHECKPOINTS, self._limit)
            checkpoint()
