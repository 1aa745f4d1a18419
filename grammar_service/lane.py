"""Keeps slow grammar work from holding up quick work.

Python threads share one lock and take it from each other blindly, so threads alone would let each
slow grammar slow down every session. Here work stops at the compiler's checkpoints and gives way.
"""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from replique.grammar_service.compiler.work import pacing

MAX_STARTED_JOBS = 64
"""Of each kind, urgent or not. A started job holds a thread, and further ones wait their turn."""

_HEAD_START_SECONDS = 0.05
"""Of an urgent job over the others."""
_LONG_SECONDS = 0.1
"""Jobs that have had this long finish in order of arrival, so that few hold much memory at once."""
_SLICE_SECONDS = 0.005
"""How long a job runs before one that has had less time may take over."""
_BREATH_SECONDS = 0.00025
"""How long a job keeps the interpreter before offering it to threads outside the lane."""
_LONGEST_PAUSE_SECONDS = 0.001
"""The most that a job waits for quick work at one checkpoint, so that a busy pod still compiles."""


class Interrupted(BaseException):
    """Raised at a checkpoint, to stop work that is too slow for its thread or no longer wanted."""


@dataclass(eq=False, slots=True)
class Job:
    work: Callable[[Callable[[], None]], None]
    """Takes a checkpoint, to call in loops of its own."""
    prepare: Callable[[], None] | None = None
    """Runs first, without holding up other jobs. It may wait, but not compute."""
    urgent: bool = False
    """Somebody's output is under way, and waits for it."""
    cancelled: bool = False
    seconds: float = 0.0
    arrival: float = field(default_factory=time.monotonic)

    def rank(self) -> tuple[float, float]:
        """The lowest runs next."""
        return min(self.seconds - self.urgent * _HEAD_START_SECONDS, _LONG_SECONDS), self.arrival


class SlowLane:
    """Runs one job at a time, in slices, preferring those that have had the least time so far."""

    def __init__(self) -> None:
        self._threads = {
            urgent: ThreadPoolExecutor(MAX_STARTED_JOBS, "grammar") for urgent in (False, True)
        }
        self._lock = threading.Lock()
        self._chains: dict[Hashable, deque[Job]] = {}
        self._waiting: dict[Job, threading.Event] = {}
        self._running: Job | None = None
        self._quiet = threading.Event()
        self._quiet.set()
        self._closed = False

    def submit(self, job: Job, key: Hashable | None = None) -> None:
        """Jobs with equal keys run one after another, so that each finds the last one's work."""
        key = job if key is None else key
        with self._lock:
            chain = self._chains.setdefault(key, deque())
            chain.append(job)
            if len(chain) == 1:
                self._threads[job.urgent].submit(self._run_chain, key, chain)

    def is_busy(self) -> bool:
        return bool(self._chains)

    @contextlib.contextmanager
    def giving_way(self) -> Iterator[None]:
        """Pause the lane's jobs during quick work."""
        self._quiet.clear()
        try:
            yield
        finally:
            self._quiet.set()

    def close(self) -> None:
        """Interrupt every job, and wait for the threads."""
        self._closed = True
        for threads in self._threads.values():
            threads.shutdown(cancel_futures=True)

    def _run_chain(self, key: Hashable, chain: deque[Job]) -> None:
        while True:
            with contextlib.suppress(Interrupted):
                self._run(chain[0])
            with self._lock:
                chain.popleft()
                if not chain:
                    del self._chains[key]
                    return

    def _run(self, job: Job) -> None:
        slice_began = breathed = 0.0

        def check_wanted() -> None:
            if job.cancelled or self._closed:
                raise Interrupted

        def checkpoint() -> None:
            nonlocal slice_began, breathed
            now = time.perf_counter()
            if now - breathed < _BREATH_SECONDS:
                return
            check_wanted()
            job.seconds += now - breathed
            if job.seconds - slice_began > _SLICE_SECONDS:
                slice_began = job.seconds
                self._pass_turn(leaving=job, joining=job)
            if self._quiet.is_set():
                time.sleep(1e-6)
            else:
                self._quiet.wait(_LONGEST_PAUSE_SECONDS)
            breathed = time.perf_counter()

        check_wanted()
        if job.prepare is not None:
            job.prepare()
        self._pass_turn(joining=job)
        breathed = time.perf_counter()
        try:
            with pacing(checkpoint):
                job.work(checkpoint)
        finally:
            self._pass_turn(leaving=job)

    def _pass_turn(self, leaving: Job | None = None, joining: Job | None = None) -> None:
        """Give up the turn of `leaving`, then wait for that of `joining`."""
        turn = threading.Event()
        with self._lock:
            if joining is not None:
                self._waiting[joining] = turn
            if self._running is leaving:
                self._running = min(self._waiting, key=Job.rank, default=None)
                if self._running is not None:
                    self._waiting.pop(self._running).set()
        if joining is not None:
            turn.wait()
