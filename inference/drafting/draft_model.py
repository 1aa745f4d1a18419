"""Rounds of a draft model, which has a cache of its own.

It runs only in rounds, so it takes no time under load, and is then behind. A round starts with the
tokens that it has not read. It keeps only what it computed from confirmed tokens, so nothing has to
be taken back, and its prefix cache has no page with a gap.
"""

from collections.abc import Mapping
from dataclasses import replace

from replique.inference.drafting.rounds import Round, RoundPlanner
from replique.inference.scheduling.caches.manager import CacheManager
from replique.inference.scheduling.plan import Capacity, Piece, Plan
from replique.inference.scheduling.sequence import Sequence

_MAX_READ_PER_OUTPUT = 256
"""Reading more tokens than this, for each that may still be generated, would never pay."""


class DraftModelPlanner(RoundPlanner):
    def __init__(self, capacity: Capacity, context: int, prefix_cache: bool, overlap: bool) -> None:
        self.cache = CacheManager(capacity, prefix_cache)
        self._step_tokens, self._context = capacity.step_tokens, context
        # A recurrent state is folded by the first pass, so that one must always run.
        self._reads_ahead = overlap and not self.cache.states
        self._copies: dict[Sequence, Sequence] = {}
        """Each sequence as the draft model has it. The two share their slot and their tokens."""

    def plan(self, wanted: Mapping[Sequence, int]) -> Round:
        for sequence, copy in list(self._copies.items()):
            if sequence.slot != copy.slot:  # It was preempted, and its slot may be another's.
                self.remove(sequence)
        self.cache.slide()
        round, budget = Round(), self._step_tokens
        (first,) = round.passes
        for sequence, length in wanted.items():
            length = min(length, self._context - len(sequence.tokens))
            if not budget:
                round.lengths[sequence] = 0
            elif length > 0 and self._make_room(sequence, first):
                round.add(sequence, self._schedule(self._copies[sequence], length, budget, first))
                budget -= first.pieces[-1].size
                if self._reads_ahead and round.lengths[sequence]:
                    self._plan_ahead(self._copies[sequence], round.lengths[sequence], round)
            else:
                self.remove(sequence)
        return round

    def remove(self, sequence: Sequence) -> None:
        if copy := self._copies.pop(sequence, None):
            self.cache.release(copy)
            self.cache.forget(copy)

    def reset_cache(self) -> None:
        for sequence in list(self._copies):
            self.remove(sequence)
        self.cache.pool.forget_idle()

    def _make_room(self, sequence: Sequence, plan: Plan) -> bool:
        """For all its tokens."""
        known = len(sequence.tokens)
        if copy := self._copies.get(sequence):
            return self.cache.grow(copy, known, plan)
        copy = replace(sequence, scored_end=0)
        copy.computed = hit = self.cache.match(copy)
        pays = known - hit <= _MAX_READ_PER_OUTPUT * (copy.max_length - known)
        if not pays or not self.cache.has_room(copy, hit, spare=len(self._copies)):
            self.cache.forget(copy)
            return False
        self.cache.start(copy, hit, plan)
        self._copies[sequence] = copy
        return True

    def _schedule(self, copy: Sequence, length: int, budget: int, plan: Plan) -> int:
        """Add its piece to the first pass, and return how many guesses there is room for."""
        cache, start, known = self.cache, copy.computed, len(copy.tokens)
        spare = len(self._copies) - 1
        end = min(known, start + budget, cache.step_limit(copy))
        copy.computed = end = cache.stretch(copy, end, spare, plan)
        plan.pieces.append(
            Piece(copy.number, copy.request, copy.slot, start, end, samples=int(end == known))
        )
        cache.commit(copy, plan)
        if end < known:
            return 0
        reach = known + length - 1  # The last guess is not read.
        if not cache.grow(copy, reach, plan):
            return 1
        return cache.rewind(copy, cache.stretch(copy, reach, spare, plan)) - known + 1

    def _plan_ahead(self, copy: Sequence, length: int, round: Round) -> None:
        cache, first, known = self.cache, round.passes[0], len(copy.tokens)
        end = known + length + 1
        fits = end <= self._context and cache.grow(copy, end, first)
        if fits and cache.stretch(copy, end, len(self._copies) - 1, first) == end:
            round.ahead.pieces.append(
                Piece(copy.number, copy.request, copy.slot, known, end, samples=length + 1)
            )
