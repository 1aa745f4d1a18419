"""A worker: a replica, its step loop on a thread, and the channels that callers reach it by."""

import gc
import itertools
from dataclasses import asdict, dataclass, replace

import torch

from replique.core.adapters import UnknownAdapterError
from replique.core.control import ControlState, PauseMode
from replique.core.request import GenerationRequest, WorkerInfo
from replique.core.validation import validate
from replique.errors import RequestError
from replique.inference.adapters import Adapters
from replique.inference.channels import Channel, Channels, Sink
from replique.inference.config import WorkerConfig
from replique.inference.execution.commands import Control, Release
from replique.inference.loop import OverlappedLoop, StepLoop
from replique.inference.loop_thread import LoopThread
from replique.inference.masks.sessions import TABLE_ROWS, GrammarSessions
from replique.inference.masks.source import MaskSource, MaskSourceFactory
from replique.inference.masks.table import MaskTable
from replique.inference.replica import Replica
from replique.inference.scheduling.pooling import PoolingSequence
from replique.inference.scheduling.scheduler import Scheduler
from replique.inference.scheduling.sequence import Sequence
from replique.inference.speculation import make_drafter
from replique.inference.updates import Update
from replique.runtime.build_caches import use_build_caches

_GC_THRESHOLD = 10_000
"""At the usual 700 objects, each step of a full batch would start a collection."""


@dataclass(frozen=True, slots=True)
class WorkerStats:
    running: int
    waiting: int
    pages_used: int
    pages_total: int
    cache_tokens: int
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    preemptions: int
    drafted_tokens: int
    accepted_tokens: int
    late_masks: int
    steps: int


class Worker:
    def __init__(
        self, config: WorkerConfig, masks: MaskSourceFactory | None = None, progress: bool = True
    ) -> None:
        use_build_caches()
        self._config = config
        self.replica = replica = Replica(config, progress)
        self.tokenizer_source = replica.tokenizer_source
        self.folder, self.model = replica.folder, replica.model
        self._channels = Channels(config)
        self._numbers = itertools.count()

        self._masks: MaskSource | None = None
        try:
            if masks and replica.vocabulary:
                self._masks = masks(replica.vocabulary, TABLE_ROWS, self._channels.wake.set)
        except BaseException:
            replica.close()
            raise
        self._scheduler = Scheduler(replica.capacity, config.prefix_cache)
        loop = self._build_loop()
        gc.freeze()  # A full collection over torch and transformers would stall a step by 100 ms.
        self._gc_threshold = gc.get_threshold()[0]
        if 0 < self._gc_threshold < _GC_THRESHOLD:
            gc.set_threshold(_GC_THRESHOLD)
        self._thread = LoopThread(loop, replica, self._channels)

    @property
    def info(self) -> WorkerInfo:
        return self.replica.info

    @property
    def failure(self) -> BaseException | None:
        return self._channels.failure

    def connect(self, sink: Sink) -> Channel:
        """`sink` gets a step's events at once, on the loop's thread, and must not block."""
        return Channel(self._channels, self._admit, sink)

    def control(self, command: Control) -> None:
        """While the weights or the cache are released, requests wait and lose nothing."""

        def run() -> None:
            if isinstance(command, Release) and "cache" in command.resources:
                self._reset_caches()
            if refusal := self.replica.runner.control(command):
                raise RequestError("", refusal)

        self._thread.between_steps(run)

    def reset_cache(self) -> None:
        self._thread.between_steps(self._reset_caches)

    def change_weights(self, update: Update, state: ControlState, adapters: Adapters) -> None:
        def run() -> None:
            self.replica.change_weights(update, state)
            self.replica.adapters = adapters
            self._channels.report(self._thread.loop.change_fingerprint(self.info.fingerprint))

        if update.digest == self.replica.digest:
            self.set_state(state, adapters)
        else:
            self._thread.between_steps(run)

    def set_state(self, state: ControlState, adapters: Adapters) -> None:
        def run() -> None:
            self.replica.adapters = adapters
            self.replica.info = replace(self.info, control=state)

        self._thread.between_steps(run)

    def halt(self, mode: PauseMode) -> None:
        self._thread.halt(mode)

    def proceed(self) -> None:
        self._thread.proceed()

    def check_serving(self) -> None:
        self._channels.check_serving()

    def stats(self) -> WorkerStats:
        pool, running = self._scheduler.cache.pool, len(self._scheduler.running)
        capacity = self.replica.capacity
        return WorkerStats(
            running=running,
            waiting=max(0, self._channels.live_count - running),
            pages_used=pool.capacity - pool.available,
            pages_total=pool.capacity,
            cache_tokens=pool.capacity // max(capacity.page_tables, 1) * capacity.page_size,
            **asdict(self._scheduler.counters),
        )

    def stalled_for(self) -> float:
        return self._thread.stalled_for()

    def masks_available(self) -> bool:
        return self._masks is not None and self._masks.available()

    def close(self) -> None:
        """Fail what is still running, end the other ranks and free the device's memory."""
        self._channels.stop()
        if not self.replica.shard:
            return
        self._thread.close()
        if self._masks:
            self._masks.shutdown()
        self.replica.close()
        gc.unfreeze()
        if self._gc_threshold < _GC_THRESHOLD:
            gc.set_threshold(self._gc_threshold)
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
            make_drafter(config, replica, self._scheduler.cache, overlap),
            self.info.fingerprint,
        )

    def _reset_caches(self) -> None:
        self._scheduler.reset_cache()
        self._thread.loop.drafter.reset_cache()

    def _admit(self, request: GenerationRequest) -> Sequence:
        validate(request, self.info)
        if request.grammar and not self._masks:
            raise RequestError(
                "response_format", "this worker has no tokenizer or no grammar service"
            )
        kind = PoolingSequence if self.info.pooler else Sequence
        sequence = kind.start(next(self._numbers), request, self.info)
        if request.adapter:
            if not (loaded := self.replica.adapters.get(request.adapter)):  # It was just unloaded.
                raise UnknownAdapterError.of("model", request.adapter)
            sequence.adapter = loaded.weights
        return sequence
