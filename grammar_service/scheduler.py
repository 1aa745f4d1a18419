"""Least-attained-service scheduling of slow grammar work, cooperative and one job at a time.

Threads compete for the GIL as equals, so with threads alone every slow grammar would slow down
every session. Here a job yields at the compiler's checkpoints, to quick calls and to shorter jobs.
"""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from enum import Enum, auto

from replique.grammar_service.compiler.work import checkpoint_hook

MAX_STARTED_JOBS = 64
"""For each kind of job. A started job holds a thread; the rest queue."""

_HEAD_START_SECONDS = 0.05
"""A mask is ranked as if it had run for this much less."""
_LONG_SECONDS = 0.1
"""Jobs that have run this long finish in order of arrival, so that few hold much memory at once."""
_ENDLESS_SECONDS = 2.0
"""No compilation takes this long. A job that does goes behind all the others."""
_STALL_SECONDS = 0.02
"""A job that uses this much CPU time with no checkpoint loses its turn, but cannot be stopped."""
_SLICE_SECONDS = 0.005
"""How long a job runs before one that has run for less may take over."""
_YIELD_SECONDS = 0.00025
"""How long a job holds the GIL before it offers it to other threads."""
_MAX_PAUSE_SECONDS = 0.001
"""The longest wait for quick calls at one checkpoint, so that a busy pod still compiles."""


class Interrupted(BaseException):
    """Raised at a checkpoint, to stop work that is too slow for its thread or no longer wanted."""


class JobKind(Enum):
    """Each kind has threads of its own, so that a flood of one kind does not block the rest."""

    MASK = auto()
    """One step of a running request."""
    COMPILE = auto()
    BULK = auto()
    """A call with many tokens, such as the replay of a session that has moved here."""


@dataclass(eq=False, slots=True)
class Job:
    work: Callable[[Callable[[], None]], None] | None
    """Is given the checkpoint function, to call in any long loop outside the compiler."""
    prepare: Callable[[], None] | None = None
    """Runs before `work`, beside other jobs. It may wait for I/O, but must not compute."""
    kind: JobKind = JobKind.COMPILE
    cancelled: bool = False
    seconds: float = 0.0
    arrival: float = field(default_factory=time.monotonic)

    def rank(self) -> tuple[float, float]:
        """The lowest runs next."""
        if self.seconds > _ENDLESS_SECONDS:
            return _ENDLESS_SECONDS, self.arrival
        head_start = _HEAD_START_SECONDS if self.kind is JobKind.MASK else 0
        return min(self.seconds - head_start, _LONG_SECONDS), self.arrival

    def cancel(self) -> None:
        """Stop it at its next checkpoint, and let go of all that it refers to."""
        self.cancelled, self.work, self.prepare = True, None, None


class JobScheduler:
    """Runs one job at a time, in slices, preferring those that have run the least so far."""

    def __init__(self) -> None:
        self._threads = {kind: ThreadPoolExecutor(MAX_STARTED_JOBS, "grammar") for kind in JobKind}
        self._lock = threading.Lock()
        self._queues: dict[Hashable, deque[Job]] = {}
        self._waiting: dict[Job, threading.Event] = {}
        self._running: Job | None = None
        self._checked_in = 0.0
        """The process's CPU time when the running job last reached a checkpoint."""
        self._unpaused = threading.Event()
        self._unpaused.set()
        self._closed = False

    def submit(self, job: Job, key: Hashable | None = None) -> None:
        """Jobs with equal keys run one after another, so that the later ones hit the cache."""
        key = job if key is None else key
        with self._lock:
            queue = self._queues.setdefault(key, deque())
            queue.append(job)
            if len(queue) == 1:
                self._threads[job.kind].submit(self._run_queue, key, queue)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Pause the jobs while the caller answers quick calls."""
        self._unpaused.clear()
        try:
            yield
        finally:
            self._unpaused.set()

    def close(self) -> None:
        """Interrupt every job, and wait for the threads."""
        self._closed = True
        for threads in self._threads.values():
            threads.shutdown(cancel_futures=True)

    def _run_queue(self, key: Hashable, queue: deque[Job]) -> None:
        while True:
            with contextlib.suppress(Interrupted):
                self._run(queue[0])
            with self._lock:
                queue.popleft().cancel()  # Its work may refer back to it.
                if not queue:
                    del self._queues[key]
                    return

    def _run(self, job: Job) -> None:
        slice_began = yielded_at = 0.0

        def check_cancelled() -> None:
            if job.cancelled or self._closed:
                raise Interrupted

        def checkpoint() -> None:
            nonlocal slice_began, yielded_at
            now = time.perf_counter()
            if now - yielded_at < _YIELD_SECONDS:
                return
            check_cancelled()
            job.seconds += now - yielded_at
            if job.seconds - slice_began > _SLICE_SECONDS or self._running is not job:
                slice_began = job.seconds
                self._switch(leaving=job, joining=job)
            if self._unpaused.is_set():
                time.sleep(1e-6)
            else:
                self._unpaused.wait(_MAX_PAUSE_SECONDS)
            self._checked_in = time.process_time()
            yielded_at = time.perf_counter()

        work, prepare = job.work, job.prepare
        if work is None or self._closed:
            return
        if prepare is not None:
            prepare()
        self._switch(joining=job)
        yielded_at = time.perf_counter()
        try:
            with checkpoint_hook(checkpoint):
                work(checkpoint)
        finally:
            self._switch(leaving=job)

    def _switch(self, leaving: Job | None = None, joining: Job | None = None) -> None:
        """Stop running `leaving`, then block until it is the turn of `joining`."""
        turn = threading.Event()
        with self._lock:
            if joining is not None:
                self._waiting[joining] = turn
            if self._running is leaving or self._running is None:
                self._run_next()
        while joining is not None and not turn.wait(_STALL_SECONDS):
            with self._lock:
                if self._waiting and time.process_time() - self._checked_in > _STALL_SECONDS:
                    self._run_next()

    def _run_next(self) -> None:
        self._running = min(self._waiting, key=Job.rank, default=None)
        self._checked_in = time.process_time()
        if self._running is not None:
            self._waiting.pop(self._running).set()
