"""A replica with its step loop on a thread, and the channels through which callers reach it."""

import gc
import itertools
import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import asdict, dataclass, field, replace

import torch

from replique.core.control import ControlState, PauseMode
from replique.core.request import GenerationRequest, TokenEvent, WorkerInfo
from replique.core.validation import validate
from replique.errors import OverloadedError, RequestError, UnavailableError
from replique.inference.config import WorkerConfig
from replique.inference.drafting.drafter import Drafter
from replique.inference.execution.commands import Control, Release
from replique.inference.execution.device import make_current
from replique.inference.loop import OverlappedLoop, StepLoop
from replique.inference.masks.sessions import TABLE_ROWS, GrammarSessions
from replique.inference.masks.source import MaskSource, MaskSourceFactory
from replique.inference.masks.table import MaskTable
from replique.inference.replica import Replica
from replique.inference.scheduling.pooling import PoolingSequence
from replique.inference.scheduling.scheduler import Scheduler
from replique.inference.scheduling.sequence import Sequence, StepEvents
from replique.inference.updates import Update
from replique.runtime.build_caches import use_build_caches

logger = logging.getLogger(__name__)

Sink = Callable[[list[TokenEvent]], None]

_FREE_ROWS = {"cuda": 32, "cpu": 12}
"""Up to about this many rows, a step's time goes into reading the weights."""
_IDLE_SECONDS = 0.25
_HALT_POLL_SECONDS = 0.02
_LAST_STEP_SECONDS = 2
"""How long closing waits for a step before it ends the other ranks, one of which may be frozen."""


@dataclass(frozen=True, slots=True)
class WorkerStats:
    running: int
    waiting: int
    pages_used: int
    pages_total: int
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    preemptions: int
    drafted_tokens: int
    accepted_tokens: int
    late_masks: int
    steps: int


@dataclass(slots=True)
class _Inbox:
    """What other threads have left for the loop's thread."""

    added: list[Sequence] = field(default_factory=list)
    aborted: list[Sequence] = field(default_factory=list)
    jobs: list[tuple[Callable[[], None], Future[None]]] = field(default_factory=list)


class Channel:
    """One caller's requests. Its methods are safe from any thread."""

    def __init__(self, worker: "Worker", sink: Sink) -> None:
        self._worker = worker
        self.sink = sink
        self.live: dict[str, Sequence] = {}

    def submit(self, *requests: GenerationRequest) -> None:
        """Queue all of the requests, or raise and queue none."""
        self._worker.submit(self, requests)

    def abort(self, request_id: str) -> None:
        self._worker.abort(self, request_id)

    def close(self) -> None:
        for request_id in list(self.live):
            self.abort(request_id)


class Worker:
    def __init__(
        self, config: WorkerConfig, masks: MaskSourceFactory | None = None, progress: bool = True
    ) -> None:
        use_build_caches()
        self._config = config
        self.replica = replica = Replica(config, progress)
        self.tokenizer_source = replica.tokenizer_source
        self.folder, self.model = replica.folder, replica.model
        self.failure: BaseException | None = None

        self._lock = threading.Lock()
        self._channels: dict[Sequence, Channel] = {}
        self._inbox = _Inbox()
        self._numbers = itertools.count()
        self._wake = threading.Event()
        self._stopped = False
        self._step_began: float | None = None
        self._held: dict[Sequence, None] | None = None
        """During a halt, the sequences that have arrived since it began."""
        self._frozen = False

        self._masks: MaskSource | None = None
        try:
            if masks and replica.vocabulary:
                self._masks = masks(replica.vocabulary, TABLE_ROWS, self._wake.set)
        except BaseException:
            replica.close()
            raise
        self._scheduler = Scheduler(replica.capacity, config.prefix_cache)
        self._loop = self._build_loop()
        if replica.followers:
            replica.followers.on_failure(self._fail)
        gc.freeze()  # A full collection over torch and transformers would stall a step by 100 ms.
        self._thread = threading.Thread(target=self._run, name="replique-loop", daemon=True)
        self._thread.start()

    @property
    def info(self) -> WorkerInfo:
        return self.replica.info

    def connect(self, sink: Sink) -> Channel:
        """`sink` gets a step's events at once, on the loop's thread, and must not block."""
        return Channel(self, sink)

    def submit(self, channel: Channel, requests: tuple[GenerationRequest, ...]) -> None:
        for request in requests:
            validate(request, self.info)
            if request.grammar and not self._masks:
                raise RequestError(
                    "response_format", "this worker has no tokenizer or no grammar service"
                )
        kind = PoolingSequence if self.info.pooler else Sequence
        sequences = {
            request.request_id: kind.start(next(self._numbers), request, self.info)
            for request in requests
        }
        with self._lock:
            self.check_serving()
            if len(sequences) < len(requests) or not channel.live.keys().isdisjoint(sequences):
                raise RequestError("request_id", "is already in use")
            queue = self._config.max_queued_requests
            places = self._config.max_num_seqs + (queue or 0)
            if queue is not None and len(self._channels) + len(requests) > places:
                raise OverloadedError(f"The queue of {queue} requests is full; try again shortly.")
            channel.live.update(sequences)
            self._channels.update(dict.fromkeys(sequences.values(), channel))
            self._inbox.added += sequences.values()
        self._wake.set()

    def abort(self, channel: Channel, request_id: str) -> None:
        with self._lock:
            if sequence := channel.live.pop(request_id, None):
                del self._channels[sequence]
                self._inbox.aborted.append(sequence)
        self._wake.set()

    def control(self, command: Control) -> None:
        """While the weights or the cache are released, requests wait and lose nothing."""

        def run() -> None:
            if isinstance(command, Release) and "cache" in command.resources:
                self._scheduler.reset_cache()
            if refusal := self.replica.runner.control(command):
                raise RequestError("", refusal)

        self._between_steps(run)

    def reset_cache(self) -> None:
        self._between_steps(self._scheduler.reset_cache)

    def change_weights(self, update: Update, state: ControlState) -> None:
        def run() -> None:
            self.replica.change_weights(update, state)
            self._report(self._loop.change_fingerprint(self.info.fingerprint))

        if update.digest == self.replica.digest:
            self.set_state(state)
        else:
            self._between_steps(run)

    def set_state(self, state: ControlState) -> None:
        def run() -> None:
            self.replica.info = replace(self.info, control=state)

        self._between_steps(run)

    def halt(self, mode: PauseMode) -> None:
        """Return once no step runs. Until `proceed`, new requests wait."""

        def run() -> None:
            self._held = self._held or {}
            if mode == "abort":
                self._abort_all()
            scheduler = self._scheduler
            busy = scheduler.running or scheduler.waiting or self._loop.masks.unstarted
            self._frozen |= mode != "wait" or not busy

        self._between_steps(run)
        while not self._frozen:
            time.sleep(_HALT_POLL_SECONDS)
            self._between_steps(run)

    def proceed(self) -> None:
        def run() -> None:
            held, self._held, self._frozen = self._held or {}, None, False
            self._report(self._loop.update(held, ()))

        self._between_steps(run)

    def check_serving(self) -> None:
        if self._stopped:
            raise UnavailableError(f"The worker has stopped: {self.failure or 'it was shut down'}")

    def stats(self) -> WorkerStats:
        pool, running = self._scheduler.cache.pool, len(self._scheduler.running)
        return WorkerStats(
            running=running,
            waiting=max(0, len(self._channels) - running),
            pages_used=pool.capacity - pool.available,
            pages_total=pool.capacity,
            **asdict(self._scheduler.counters),
        )

    def stalled_for(self) -> float:
        """Seconds that the current step has taken, or 0 when idle."""
        began = self._step_began
        return 0.0 if began is None else time.monotonic() - began

    def masks_available(self) -> bool:
        return self._masks is not None and self._masks.available()

    def close(self) -> None:
        """Fail what is still running, end the other ranks and free the device's memory."""
        self._stop()
        if not hasattr(self, "_loop"):
            return
        self._thread.join(_LAST_STEP_SECONDS)
        if self._thread.is_alive():
            self.replica.end_ranks()
            self._thread.join()
        if self._masks:
            self._masks.shutdown()
        self._inbox, self._held = _Inbox(), None
        del self._loop
        self.replica.close()
        gc.unfreeze()
        if self.replica.device.type == "cuda":
            gc.collect()
            torch.cuda.empty_cache()

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _build_loop(self) -> StepLoop:
        config, replica, device = self._config, self.replica, self.replica.device.type
        assert replica.shard
        rows = TABLE_ROWS if self._masks else 0
        table = MaskTable(replica.shard.kernels, rows, self.info.vocab_size)
        overlap = device == "cuda" if config.overlap is None else config.overlap
        return (OverlappedLoop if overlap else StepLoop)(
            self._scheduler,
            replica.runner,
            GrammarSessions(self._masks, table, self.info.eos_token_ids),
            Drafter(_FREE_ROWS[device] if config.speculation else 0),
            self.info.fingerprint,
        )

    def _between_steps(self, job: Callable[[], None]) -> None:
        """Run it on the loop's thread. Any error but a `RequestError` ends the worker."""
        done: Future[None] = Future()
        with self._lock:
            self.check_serving()
            self._inbox.jobs.append((job, done))
        self._wake.set()
        while not wait([done], _IDLE_SECONDS).done:
            self.check_serving()
        done.result()

    def _abort_all(self) -> None:
        with self._lock:  # Those in the inbox came after the halt.
            live = self._channels.keys() - self._inbox.added
        self._held = {}
        self._report(self._loop.update((), live))
        self._report([(each, each.aborted(self.info.fingerprint)) for each in live])

    def _turn(self) -> bool:
        """Take in what has arrived, and run a step. False if there was none to run."""
        with self._lock:
            inbox, self._inbox = self._inbox, _Inbox()
        if self._held is not None:
            self._held |= dict.fromkeys(inbox.added)
            inbox.added = []
            for sequence in inbox.aborted:
                self._held.pop(sequence, None)
        self._report(self._loop.update(inbox.added, inbox.aborted))
        for job, done in inbox.jobs:
            self._report(self._loop.drain())
            self._step_began = None  # Loading weights may take longer than any step.
            try:
                job()
                done.set_result(None)
            except RequestError as error:
                done.set_exception(error)
            self._step_began = time.monotonic()
        shard = self.replica.shard
        events = self._loop.step() if shard and shard.can_step and not self._frozen else None
        self._report(events or [])
        return events is not None

    def _run(self) -> None:
        try:
            make_current(self.replica.device)
            while not self._stopped:
                self._wake.clear()
                self._step_began = time.monotonic()
                worked = self._turn()
                self._step_began = None
                if not worked:
                    self._wake.wait(_IDLE_SECONDS)
        except BaseException as error:
            if self._stopped:
                return
            followers = self.replica.followers
            if followers and (cause := followers.cause_of_failure()):
                self._fail(UnavailableError(str(cause)))
            else:
                logger.exception("The step loop failed")
                self._fail(error)

    def _report(self, events: StepEvents) -> None:
        outboxes: dict[Channel, list[TokenEvent]] = {}
        with self._lock:
            for sequence, event in events:
                if channel := self._channels.get(sequence):  # Otherwise it was just aborted.
                    outboxes.setdefault(channel, []).append(event)
                    if event.finish_reason or event.error:
                        del self._channels[sequence], channel.live[event.request_id]
        for channel, outbox in outboxes.items():
            try:
                channel.sink(outbox)
            except Exception:  # Its event loop may have closed. Other callers must go on.
                logger.exception("A caller cannot take its tokens, so its requests are aborted")
                channel.close()

    def _fail(self, error: BaseException) -> None:
        if not self._stopped:
            self.failure = error
            self._stop()
            self.replica.abort()

    def _stop(self) -> None:
        with self._lock:
            self._stopped = True
            live = list(self._channels)
        self._wake.set()
        error = UnavailableError(f"The worker has stopped: {self.failure or 'it was shut down'}")
        self._report([(each, TokenEvent(each.request.request_id, error=error)) for each in live])
