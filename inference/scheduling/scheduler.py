"""Continuous batching with chunked prefill, by priority and then by arrival."""

from bisect import insort
from collections import deque
from collections.abc import Container, Mapping
from dataclasses import dataclass

from replique.inference.scheduling.adapters import AdapterSlots
from replique.inference.scheduling.caches.manager import CacheManager
from replique.inference.scheduling.plan import Admission, Capacity, Piece, Plan, Sampled
from replique.inference.scheduling.sequence import Sequence, StepEvents

Drafts = Mapping[int, tuple[int, ...]]


@dataclass(slots=True)
class Counters:
    """Totals since the start."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    preemptions: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    late_masks: int = 0
    steps: int = 0


class Scheduler:
    """A plan may be made while the one before it is still running, unless that one has drafts."""

    def __init__(self, capacity: Capacity, prefix_cache: bool = True) -> None:
        self.capacity = capacity
        self.cache = CacheManager(capacity, prefix_cache)
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self.counters = Counters()
        self._sequences: dict[int, Sequence] = {}
        self._adapters = AdapterSlots(capacity.adapters)
        self._free_slots = list(reversed(range(capacity.sequences)))

    def add(self, sequence: Sequence) -> None:
        self._sequences[sequence.number] = sequence
        self._adapters.add(sequence)
        insort(self.waiting, sequence, key=_order)

    def remove(self, sequence: Sequence) -> None:
        """End a sequence wherever it is. Steps in flight ignore it from now on."""
        sequence.finished = True
        if self._sequences.pop(sequence.number, None) is None:
            return
        if sequence.slot >= 0:
            self._release(sequence)
        else:
            self.waiting.remove(sequence)
        self.cache.forget(sequence)
        self._adapters.forget(sequence)

    def reset_cache(self) -> None:
        """Forget all that was computed. Running sequences start again, and lose no token."""
        while self.running:
            self._preempt_last()
        self.cache.pool.forget_idle()

    def forget_weights(self) -> list[Sequence]:
        """Leave nothing that the old weights computed, and return the sequences that go on."""
        self.reset_cache()
        for sequence in self.waiting:
            sequence.forget_results()
        return list(self.waiting)

    def plan(self, drafts: Drafts, stalled: Container[int]) -> Plan:
        """`stalled` are the sequences that missed a step for want of a mask, and still lack it."""
        self.cache.slide()
        plan = Plan()
        budget = self.capacity.step_tokens
        preemptions = self.counters.preemptions
        for sequence in self.running:  # Preemption shortens the list, from its far end only.
            if not budget or sequence.number in stalled:
                continue
            if sequence.number not in drafts and self._decode(sequence, plan):
                budget -= 1
            elif sequence.has_work and self._make_room(sequence, plan):
                budget -= self._schedule(sequence, budget, drafts, plan)
        if self.counters.preemptions == preemptions:  # Otherwise memory is short already.
            self._admit_waiting(budget, drafts, plan)
        self._adapters.end_plan(plan)
        return plan

    def commit(self, plan: Plan, sampled: Sampled) -> StepEvents:
        events, counters = [], self.counters
        for piece in plan.pieces:
            sequence = self._sequences.get(piece.number)
            if sequence is None or not self._take_results(sequence, piece, sampled):
                continue
            event = sequence.extend(sampled, piece.draft)
            if piece.draft:  # Take back the positions of the tokens that were rejected.
                sequence.computed = self.cache.rewind(sequence, len(sequence.tokens) - 1)
                counters.accepted_tokens += len(event.token_ids) - 1
            counters.output_tokens += len(event.token_ids)
            if event.finish_reason:
                self.remove(sequence)
            events.append((sequence, event))
        counters.drafted_tokens += plan.drafted
        counters.steps += 1
        return events

    def _take_results(self, sequence: Sequence, piece: Piece, sampled: Sampled) -> bool:
        """Whether the piece gives the sequence an event."""
        if piece.scored:
            sequence.take_scores(piece, sampled)
        if not piece.samples:
            return piece.end == sequence.max_length  # It only wanted its prompt scored.
        if piece.end - len(piece.draft) != len(sequence.tokens):
            return False  # It was launched on a token that the step before then failed to give.
        if piece.number in sampled.tokens:
            sequence.pending -= 1
            return True
        # Its mask was late. The last token is computed again, once the mask is here.
        self.counters.late_masks += 1
        sequence.pending = 0
        sequence.computed = min(sequence.computed, len(sequence.tokens) - 1)
        return False

    def _make_room(self, sequence: Sequence, plan: Plan) -> bool:
        """Get room for all known tokens, preempting the last in order, at worst this one."""
        while not self.cache.grow(sequence, sequence.known, plan):
            if self._preempt_last() is sequence:
                return False
        return True

    def _preempt_last(self) -> Sequence:
        last = self.running[-1]
        self._release(last)
        insort(self.waiting, last, key=_order)
        self.counters.preemptions += 1
        return last

    def _admit_waiting(self, budget: int, drafts: Drafts, plan: Plan) -> None:
        passed_over = []
        while budget and self.waiting and self._free_slots:
            sequence = self.waiting[0]
            if self._adapters.must_wait(sequence):
                passed_over.append(self.waiting.popleft())
                continue
            hit = self.cache.match(sequence)
            if self.cache.should_wait(sequence, hit):
                passed_over.append(self.waiting.popleft())
            # Leave a page for each running sequence, or the newcomer would soon be preempted.
            elif self.cache.has_room(sequence, hit, spare=len(self.running)):
                self._admit(self.waiting.popleft(), hit, plan)
                budget -= self._schedule(sequence, budget, drafts, plan)
            else:
                break
        self.waiting.extendleft(reversed(passed_over))

    def _admit(self, sequence: Sequence, hit: int, plan: Plan) -> None:
        sequence.slot, sequence.computed = self._free_slots.pop(), hit
        self.cache.start(sequence, hit, plan)
        self._adapters.start(sequence, plan)
        if sequence.cached_tokens is None:
            sequence.first_admitted(hit)
            self.counters.prompt_tokens += sequence.prompt_length
            self.counters.cached_tokens += sequence.cached_tokens or 0
        insort(self.running, sequence, key=_order)
        plan.admissions.append(
            Admission(sequence.slot, sequence.request, sequence.tokens[:], sequence.stop_ids)
        )

    def _decode(self, sequence: Sequence, plan: Plan) -> bool:
        """A shortcut for most pieces: the last token alone, on a page that it does not fill."""
        end = sequence.computed + 1
        if end > sequence.steady_until or end != len(sequence.tokens) + sequence.pending:
            return False
        plan.pieces.append(Piece(sequence.number, sequence.request, sequence.slot, end - 1, end, 1))
        sequence.computed = end
        sequence.pending += 1
        if self.cache.states:
            self.cache.states.commit(sequence, plan)
        return True

    def _schedule(self, sequence: Sequence, budget: int, drafts: Drafts, plan: Plan) -> int:
        """Add the sequence's next piece to the plan, and return its size."""
        start, known = sequence.computed, sequence.known
        end, samples, scored = min(known, start + budget), 0, range(0)
        if end > start + 1:
            end = self._stretch(sequence, min(end, self.cache.step_limit(sequence)), plan)
        draft: tuple[int, ...] = ()
        if end == known < sequence.max_length:  # It reaches the last token, and so samples.
            if sequence.number in drafts and not sequence.pending:
                draft = self._fit_draft(
                    sequence, drafts[sequence.number], start + budget - end, plan
                )
            end, samples = end + len(draft), 1 + len(draft)
            sequence.pending += 1
        if sequence.unscored < sequence.scored_end:
            scored = range(sequence.unscored, min(end + 1, sequence.scored_end))
            sequence.unscored += len(scored)
        sequence.computed = end
        number, request, slot = sequence.number, sequence.request, sequence.slot
        plan.pieces.append(Piece(number, request, slot, start, end, samples, draft, scored))
        plan.drafted += len(draft)
        self.cache.commit(sequence, plan)  # Already now, so that later pieces can share its pages.
        if samples:
            sequence.steady_until = min(self.cache.steady_until(sequence), sequence.max_length - 1)
        return end - start

    def _fit_draft(
        self, sequence: Sequence, draft: tuple[int, ...], budget: int, plan: Plan
    ) -> tuple[int, ...]:
        """As much of the draft as there is room for. A draft never preempts anyone."""
        length = len(sequence.tokens)
        rows = self.capacity.step_drafts - plan.drafted
        draft = draft[: min(budget, rows, sequence.max_length - length - 1)]
        if not self.cache.grow(sequence, length + len(draft), plan):
            return ()
        return draft[: self._stretch(sequence, length + len(draft), plan) - length]

    def _stretch(self, sequence: Sequence, end: int, plan: Plan) -> int:
        """How far a piece can go, if the other sequences are each left a page to grow by."""
        return self.cache.stretch(sequence, end, len(self.running) - 1, plan)

    def _release(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.cache.release(sequence)
        self._adapters.release(sequence)
        self._free_slots.append(sequence.slot)
        sequence.slot, sequence.computed, sequence.steady_until = -1, 0, 0


def _order(sequence: Sequence) -> tuple[int, int]:
    return sequence.request.priority, sequence.number
