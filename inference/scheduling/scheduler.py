"""First come, first served, under one token budget a step."""

from collections import deque
from dataclasses import dataclass

from replique.inference.scheduling.page_pool import PagePool
from replique.inference.scheduling.plan import Piece, Plan, Sampled
from replique.inference.scheduling.prefix_cache import PrefixCache
from replique.inference.scheduling.sequence import News, Sequence


@dataclass(frozen=True, slots=True)
class Capacity:
    pages: int
    page_size: int
    sequences: int
    step_tokens: int
    step_drafts: int
    """Drafted tokens in a step. Each costs a row of logits."""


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
        self.pool = PagePool(capacity.pages)
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self.counters = Counters()
        self._cache = PrefixCache(self.pool, capacity.page_size) if prefix_cache else None
        self._free_slots = list(reversed(range(capacity.sequences)))

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        """End a sequence wherever it is. Steps in flight ignore it from now on."""
        sequence.finished = True
        if sequence.slot >= 0:
            self._release(sequence)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def plan(self) -> Plan:
        plan = Plan()
        budget = self.capacity.step_tokens
        preemptions = self.counters.preemptions
        for sequence in self.running:  # Preemption shortens the list, from its far end only.
            if budget and self._has_work(sequence) and self._make_room(sequence, plan):
                budget -= self._schedule(sequence, budget, plan)
        if self.counters.preemptions == preemptions:
            while budget and self.waiting and self._admit(self.waiting[0], plan):
                budget -= self._schedule(self.waiting.popleft(), budget, plan)
        return plan

    def revise(self, plan: Plan) -> None:
        """Once the step before is committed: drop the samples that built on a token it lost."""
        for piece in plan.pieces:
            if piece.samples and piece.end > len(piece.sequence.tokens) + len(piece.draft):
                self._sit_out(piece)

    def commit(self, plan: Plan, sampled: Sampled) -> News:
        news = []
        for piece in plan.pieces:
            sequence = piece.sequence
            if sequence.finished:
                continue
            if piece.scored:
                sequence.prompt_logprobs += sampled.prompt_logprobs[sequence.number]
            if piece.samples and sequence.number not in sampled.tokens:
                self.counters.late_masks += 1
                self._sit_out(piece)
            if piece.samples:
                sequence.pending -= 1
            elif piece.end < sequence.max_length:  # Otherwise it only wanted its prompt scored.
                continue
            event = sequence.extend(
                sampled.tokens.get(sequence.number, []),
                piece.draft,
                sampled.logprobs.get(sequence.number, []),
            )
            if piece.draft:
                sequence.computed = len(sequence.tokens) - 1
                self.counters.accepted_tokens += len(event.token_ids) - 1
            self.counters.output_tokens += len(event.token_ids)
            if event.finish_reason:
                self.remove(sequence)
            news.append((sequence, event))
        self.counters.drafted_tokens += plan.drafted
        self.counters.steps += 1
        return news

    @staticmethod
    def _sit_out(piece: Piece) -> None:
        """Take back a sample. The sequence's last token is computed again once it has a mask."""
        sequence = piece.sequence
        piece.samples = 0
        sequence.pending -= 1
        sequence.computed = min(sequence.computed, len(sequence.tokens) - 1)
        sequence.late = sequence.masks is None

    @staticmethod
    def _has_work(sequence: Sequence) -> bool:
        if sequence.pending:  # The last token of all is never fed back.
            return sequence.known < sequence.max_length
        return not sequence.late and sequence.computed < len(sequence.tokens)

    def _make_room(self, sequence: Sequence, plan: Plan) -> bool:
        """Get pages for all known tokens, preempting the newest sequences, at worst this one."""
        while not self._grow(sequence, sequence.known, plan):
            newest = self.running[-1]
            self._release(newest)
            self.waiting.appendleft(newest)
            self.counters.preemptions += 1
            if newest is sequence:
                return False
        return True

    def _grow(self, sequence: Sequence, length: int, plan: Plan) -> bool:
        missing = self._pages_for(length) - len(sequence.pages)
        if missing > self.pool.available:
            return False
        if missing > 0:
            plan.grown.append((sequence, len(sequence.pages)))
            sequence.pages += self.pool.allocate(missing)
        return True

    def _admit(self, sequence: Sequence, plan: Plan) -> bool:
        if not self._free_slots:
            return False
        cached = self._cache.match(sequence) if self._cache else []
        missing = self._pages_for(len(sequence.tokens)) - len(cached)
        # Leave a page for each running sequence, or the newcomer would soon be preempted.
        if missing + self.pool.count_idle(cached) + len(self.running) > self.pool.available:
            return False
        self.pool.share(cached)
        sequence.pages = cached + self.pool.allocate(missing)
        sequence.published = len(cached)
        sequence.computed = len(cached) * self.capacity.page_size
        sequence.slot = self._free_slots.pop()
        if sequence.cached_tokens is None:
            sequence.cached_tokens = min(sequence.computed, sequence.prompt_length)
            self.counters.prompt_tokens += sequence.prompt_length
            self.counters.cached_tokens += sequence.cached_tokens
        self.running.append(sequence)
        plan.admitted.append(sequence)
        plan.grown.append((sequence, 0))
        return True

    def _schedule(self, sequence: Sequence, budget: int, plan: Plan) -> int:
        """Add the sequence's next piece to the plan, and return its size."""
        known = sequence.known
        count = min(known - sequence.computed, budget)
        piece = Piece(sequence, sequence.slot, sequence.computed, count)
        if piece.end == known < sequence.max_length:
            if sequence.draft and not sequence.pending:
                piece.draft = self._fit_draft(sequence, budget - piece.count, plan)
                piece.count += len(piece.draft)
                plan.drafted += len(piece.draft)
            piece.samples = 1 + len(piece.draft)
            sequence.pending += 1
        if sequence.unscored < sequence.prompt_length:
            piece.scored = range(sequence.unscored, min(piece.end + 1, sequence.prompt_length))
            sequence.unscored += len(piece.scored)
        sequence.computed = piece.end
        if self._cache:
            self._cache.publish(sequence)
        plan.pieces.append(piece)
        return piece.count

    def _fit_draft(self, sequence: Sequence, budget: int, plan: Plan) -> tuple[int, ...]:
        """As much of the draft as there is room for. A guess never preempts anyone."""
        length = len(sequence.tokens)
        room = min(
            budget, self.capacity.step_drafts - plan.drafted, sequence.max_length - length - 1
        )
        draft = sequence.draft[:room]
        return draft if self._grow(sequence, length + len(draft), plan) else ()

    def _release(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.pool.release(sequence.pages)
        self._free_slots.append(sequence.slot)
        sequence.pages, sequence.slot, sequence.computed, sequence.late = [], -1, 0, False

    def _pages_for(self, length: int) -> int:
        return -(-length // self.capacity.page_size)
