"""The step loop's side of constrained output: one grammar session for each constrained sequence."""

import time
from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING

from replique.errors import RepliqueError
from replique.inference.masks.source import GRACE_SECONDS, MaskSource, SessionMasks
from replique.inference.masks.step import StepMasks
from replique.inference.scheduling.plan import Plan
from replique.inference.scheduling.scheduler import Drafts
from replique.inference.scheduling.sequence import Sequence, StepEvents

if TYPE_CHECKING:
    from replique.inference.masks.table import MaskTable

TABLE_ROWS = 4096


class GrammarSessions:
    """A session has the number of its sequence. Without a `source`, none may be opened."""

    def __init__(
        self,
        source: MaskSource | None,
        table: "MaskTable",
        eos_token_ids: Iterable[int],
        max_sessions: int = TABLE_ROWS // 2,
    ) -> None:
        self.table = table
        self.ready: dict[int, SessionMasks] = {}
        """The masks for each session's next token, once they have arrived."""
        self.stalled: set[int] = set()
        """Sessions that missed a step for want of their masks, and still lack them."""
        self._source = source
        self._eos_token_ids = frozenset(eos_token_ids)
        self._max_sessions = max_sessions
        self._queued: dict[int, tuple[Sequence, tuple[int, ...]]] = {}
        self._open: dict[int, Sequence] = {}
        self._compiling: set[int] = set()
        self._compiled: list[Sequence] = []
        self._failed: dict[int, RepliqueError] = {}
        """They stay open until `poll`, so that their rows never pass for unconstrained."""

    @property
    def unstarted(self) -> int:
        """Sequences that wait for their first mask."""
        return len(self._queued) + len(self._compiling)

    def open(self, sequence: Sequence, draft: tuple[int, ...]) -> None:
        self._queued[sequence.number] = sequence, draft

    def close(self, sequence: Sequence) -> None:
        number = sequence.number
        self._queued.pop(number, None)
        self.ready.pop(number, None)
        self._compiling.discard(number)
        self.stalled.discard(number)
        failed = self._failed.pop(number, None)
        if self._open.pop(number, None) and not failed and self._source:
            self._source.close(number)

    def poll(self) -> tuple[list[Sequence], list[tuple[Sequence, RepliqueError]]]:
        """The sequences whose grammars have compiled since the last call, and those that failed."""
        self._flush()
        self.receive(0)
        failed = [(self._open.pop(number), error) for number, error in self._failed.items()]
        compiled, self._compiled, self._failed = self._compiled, [], {}
        return compiled, failed

    def warnings(self, sequence: Sequence) -> tuple[str, ...]:
        """The keywords that were relaxed in its grammar, which has just compiled."""
        masks = self.ready.get(sequence.number)
        return masks.warnings if masks else ()

    def allowed_drafts(self, drafts: Drafts) -> Drafts:
        """A constrained sequence's draft is the one that came back with its masks, if any."""
        if not self._open:
            return drafts
        free = {number: draft for number, draft in drafts.items() if number not in self._open}
        return free | {number: masks.draft for number, masks in self.ready.items() if masks.draft}

    def for_plan(self, plan: Plan) -> StepMasks:
        """Launch the fetch of the plan's masks, once the step before has been committed."""
        pieces = [piece for piece in plan.pieces if piece.samples]
        if not self._open:
            return StepMasks(self, pieces, ())
        constrained = {
            piece.number
            for piece in pieces
            # A piece planned on a token that a late mask withheld is dropped, and needs no mask.
            if (sequence := self._open.get(piece.number))
            and piece.first_sampled == len(sequence.tokens)
        }
        if not self.table.is_asynchronous:
            self._wait_for(constrained, len(pieces))
        return StepMasks(self, pieces, constrained)

    def wait_for_drafts(self, running: int) -> None:
        """Drafts come back with the masks, so an idle device waits for those before it plans."""
        self._wait_for(self._open.keys() - self._compiling - self.stalled, running)

    def advance(self, events: StepEvents, drafts: Drafts, max_forced: int) -> None:
        """Ask for the masks that follow a committed step."""
        if not self._source or not self._open:
            return
        for sequence, event in events:
            number = sequence.number
            if sequence.finished:
                self.close(sequence)
            elif number in self._open:
                del self.ready[number]
                if number not in self._failed:
                    tokens = self._text_tokens(event.token_ids)
                    self._source.advance(number, tokens, drafts.get(number, ()), max_forced)
        self._flush()

    def receive(self, timeout: float) -> None:
        if not self._source or not self._open:
            return
        update = self._source.poll(timeout)
        self.table.write(update.writes)
        for masks in update.ready:
            if sequence := self._open.get(masks.session):
                self.ready[masks.session] = masks
                self.stalled.discard(masks.session)
                if masks.session in self._compiling:
                    self._compiling.remove(masks.session)
                    self._compiled.append(sequence)
        for session, error in update.failed:
            if session in self._open:
                self._failed[session] = error

    def _wait_for(self, sessions: Collection[int], batch: int) -> None:
        """Wait for their masks, up to `GRACE_SECONDS` times the share of `batch` that lacks one."""
        began = time.monotonic()
        while sessions := [each for each in sessions if each not in self.ready]:
            left = (
                began + GRACE_SECONDS * len(sessions) / max(batch, len(sessions)) - time.monotonic()
            )
            self.receive(max(left, 0))
            if left <= 0:
                return

    def _flush(self) -> None:
        if not self._source:
            return
        # Every open session pins a row of the mask table, so a very long queue waits here.
        while self._queued and len(self._open) < self._max_sessions:
            sequence, draft = self._queued.pop(next(iter(self._queued)))
            number, request = sequence.number, sequence.request
            assert request.grammar is not None
            self._open[number] = sequence
            self._compiling.add(number)
            tokens = self._text_tokens(request.resume_ids)
            self._source.open(number, request.grammar, tokens, draft, request_id=request.request_id)
        self._source.flush()

    def _text_tokens(self, tokens: Iterable[int]) -> list[int]:
        """With `ignore_eos` an end token stays in the output, but it is no part of the text."""
        return [token for token in tokens if token not in self._eos_token_ids]
