"""The step loop's side of constrained output: one grammar session for each constrained sequence."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from replique.errors import RepliqueError
from replique.inference.masks.source import GRACE_SECONDS, MaskSource
from replique.inference.scheduling.sequence import Sequence

_POLL_SECONDS = 0.0005


@dataclass(slots=True)
class Arrivals:
    """What the mask source has said since the loop last asked."""

    compiled: list[Sequence] = field(default_factory=list)
    failed: list[tuple[Sequence, RepliqueError]] = field(default_factory=list)


class Grammars:
    """Keeps `Sequence.masks` and the device's mask table up to date."""

    def __init__(
        self,
        source: MaskSource,
        write_masks: Callable[[dict[int, NDArray[np.int32]]], None],
        eos_token_ids: Iterable[int],
        max_sessions: int,
    ) -> None:
        self._source = source
        self._write_masks = write_masks
        self._eos_token_ids = frozenset(eos_token_ids)
        self._max_sessions = max_sessions
        self._queued: dict[int, Sequence] = {}
        self._open: dict[int, Sequence] = {}
        self._compiling: set[int] = set()
        self._arrivals = Arrivals()

    @property
    def unstarted(self) -> int:
        """Sequences that wait for their first mask."""
        return len(self._queued) + len(self._compiling)

    def open(self, sequence: Sequence) -> None:
        self._queued[sequence.number] = sequence

    def advance(self, sequence: Sequence, tokens: Iterable[int], max_forced: int) -> None:
        draft = self._take_draft(sequence)
        self._source.advance(sequence.number, self._spelled(tokens), draft, max_forced)

    def close(self, sequence: Sequence) -> None:
        self._queued.pop(sequence.number, None)
        self._compiling.discard(sequence.number)
        if self._open.pop(sequence.number, None):
            self._source.close(sequence.number)

    def flush(self) -> None:
        # Every open session pins a row of the mask table, so a very long queue waits here.
        while self._queued and len(self._open) < self._max_sessions:
            self._start(self._queued.pop(next(iter(self._queued))))
        self._source.flush()

    def wait_for(self, sequences: list[Sequence]) -> None:
        """Keep an idle device waiting for these sequences' masks, for as long as that pays."""
        began, missing = time.monotonic(), sequences
        while missing := [each for each in missing if self._awaits_mask(each)]:
            left = began + GRACE_SECONDS * len(missing) / len(sequences) - time.monotonic()
            self._receive(max(left, 0))
            if left <= 0:
                return

    def receive_while(self, wanted: Callable[[], bool]) -> None:
        while wanted():
            self._receive(_POLL_SECONDS)

    def arrivals(self) -> Arrivals:
        if self._open:
            self._receive(0)
        arrivals, self._arrivals = self._arrivals, Arrivals()
        return arrivals

    def _awaits_mask(self, sequence: Sequence) -> bool:
        return sequence.masks is None and sequence.number in self._open

    def _start(self, sequence: Sequence) -> None:
        request = sequence.request
        assert request.grammar is not None
        self._open[sequence.number] = sequence
        self._compiling.add(sequence.number)
        self._source.open(
            sequence.number,
            request.grammar,
            self._spelled(request.resume_ids),
            self._take_draft(sequence),
            request_id=request.request_id,
        )

    def _receive(self, timeout: float) -> None:
        update = self._source.poll(timeout)
        if update.writes:
            self._write_masks(update.writes)
        for masks in update.ready:
            if sequence := self._open.get(masks.session):
                sequence.masks, sequence.draft, sequence.late = masks, masks.draft, False
                if masks.session in self._compiling:
                    self._compiling.remove(masks.session)
                    self._arrivals.compiled.append(sequence)
        for session, error in update.failed:
            if sequence := self._open.pop(session, None):
                self._arrivals.failed.append((sequence, error))

    def _spelled(self, tokens: Iterable[int]) -> list[int]:
        """With `ignore_eos` an end token stays in the output, but it is no part of the text."""
        return [token for token in tokens if token not in self._eos_token_ids]

    @staticmethod
    def _take_draft(sequence: Sequence) -> tuple[int, ...]:
        """A constrained sequence's draft counts only once it has come back with masks."""
        draft, sequence.draft = sequence.draft, ()
        return draft
